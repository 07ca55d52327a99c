"""The commands, and how they end."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kpnn2_pyg.cli import check, demo, fit, predict
from kpnn2_pyg.cli.flags import Parser
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.version import __version__

_COMMANDS = {"demo": demo, "check": check, "fit": fit, "predict": predict}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="kpnn2-pyg", description="Knowledge-primed networks.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        about, usage = command.ABOUT, command.USAGE
        command.add_flags(commands.add_parser(name, help=about, description=about, usage=usage))
    if arguments is None:
        # Files are closed by then, and searching PyTorch's objects for garbage takes a second.
        atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    options = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal lacks
    try:
        with warnings.catch_warnings(), _stopping_cleanly():
            warnings.showwarning = _show_warning
            return _COMMANDS[options.command].run(options)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Kpnn2Error, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"'{error.filename}': {error.strerror}."
        print(f"kpnn2-pyg: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nkpnn2-pyg: interrupted", file=sys.stderr)
        return 130


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat SIGTERM, which a cluster's time limit sends, as Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"kpnn2-pyg: warning: {message}", file=sys.stderr)
