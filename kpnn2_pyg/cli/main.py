"""The commands, and how they end."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from kpnn2_pyg.cli import check, demo
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.version import __version__

_COMMANDS = (check, demo)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kpnn2-pyg", description="Knowledge-primed networks.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.add_parser(commands).set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return options.run(options)
    except (Kpnn2Error, OSError) as error:
        print(f"kpnn2-pyg: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"kpnn2-pyg: warning: {message}", file=sys.stderr)
