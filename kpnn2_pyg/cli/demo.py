"""``kpnn2-pyg demo``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import kpnn2_pyg as kp
from kpnn2_pyg.cli import fit

_SOURCES = {
    "Prior": "Human Reactome, January 2025 (CC0), with HGNC's gene symbols (CC0)",
    "Data and labels": "700 blood cells of Zheng et al. 2017, 10x Genomics, by way of scanpy",
}
ABOUT = "fit on the built-in example: Reactome and the types of 700 blood cells"
USAGE = None


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default="kpnn2-demo",
        metavar="FOLDER",
        help="for the results (%(default)s)",
    )
    fit.TRAINING.add_to(parser)


def run(options: Namespace) -> int:
    from kpnn2_pyg.analysis.workflow.fitting import check_folder
    from kpnn2_pyg.analysis.workflow.study import prepare

    check_folder(folder := options.out.expanduser())
    study = prepare(kp.datasets.reactome(), *kp.datasets.pbmc())
    return fit.run_study(study, folder, _SOURCES, options)
