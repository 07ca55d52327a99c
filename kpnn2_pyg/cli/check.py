"""``kpnn2-pyg check``."""

from argparse import ArgumentParser, Namespace
from typing import Any

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.workflow.table import (
    LIKE_COUNTS,
    feature_names,
    looks_like_counts,
    sample_names,
)
from kpnn2_pyg.cli import inputs
from kpnn2_pyg.cli.flags import Flags
from kpnn2_pyg.io.labels.joining import refuse_repeated_samples
from kpnn2_pyg.io.notes import notes_of


def add_parser(commands: Any) -> ArgumentParser:
    about = "describe a prior and its overlap with data; the exit status is 1 if there is a problem"
    parser = commands.add_parser(
        "check", help=about, description=about, usage="%(prog)s PRIOR [--data FILE] [options]"
    )
    parser.add_argument("prior", metavar="PRIOR", help=f"a file, or '{inputs.BUILT_IN_PRIOR}'")
    parser.add_argument("--data", metavar="FILE", help="a table of measurements")
    parser.add_argument("--cyclic", action="store_true", help="cycles are intended")
    inputs.add_prior_flags(parser)
    inputs.add_data_flags(parser)
    return parser


def run(options: Namespace) -> int:
    problems, notes, features = [], [], None
    try:
        edges = inputs.read_prior(options)
    except kp.PriorError as error:
        # Without its signs, an edge list may show further problems.
        try:
            edges = inputs.read_prior(Namespace(**{**vars(options), "sign": False}))
        except kp.Kpnn2Error:
            raise error from None
        problems.append(str(error))
    if options.data is not None:
        try:
            table = inputs.read_data(options, edges)
            features, notes = feature_names(table), notes_of(table)
            notes += [LIKE_COUNTS] * looks_like_counts(table)
            refuse_repeated_samples(sample_names(table), "labels")
        except kp.Kpnn2Error as error:
            problems.append(str(error))
    found = kp.check_prior(edges, features, cyclic=options.cyclic)
    found.problems += problems
    found.notes += map(Flags(counts=inputs.COUNTS).translate, notes_of(edges) + notes)
    print(inputs.DATA.translate(str(found)))
    return 1 if found.problems else 0
