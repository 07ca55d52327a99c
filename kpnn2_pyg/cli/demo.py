"""``kpnn2-pyg demo``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from kpnn2_pyg.analysis.demo import run_demo


def add_parser(commands: Any) -> ArgumentParser:
    demo = commands.add_parser("demo", help="train on the built-in Reactome and blood cell example")
    demo.add_argument("--seed", type=int, default=0, help="for the split and the weights")
    demo.add_argument("--checkpoint", type=Path, metavar="FILE", help="keep the trained model here")
    return demo


def run(options: Namespace) -> int:
    run_demo(options.seed, options.checkpoint)
    return 0
