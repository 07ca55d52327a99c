"""The ``kpnn2-pyg`` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from kpnn2_pyg.analysis.demo import run_demo
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kpnn2-pyg", description="Knowledge-primed networks.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train on the built-in Reactome and blood cell example")
    demo.add_argument("--seed", type=int, default=0, help="for the split and the weights")
    demo.add_argument("--checkpoint", type=Path, metavar="FILE", help="keep the trained model here")
    options = parser.parse_args(arguments)
    if not 0 <= options.seed < 2**32:
        demo.error(f"--seed must be from 0 to {2**32 - 1}")
    try:
        run_demo(options.seed, options.checkpoint)
    except Kpnn2Error as error:
        print(f"kpnn2-pyg: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
