"""``kpnn2-pyg check``."""

from argparse import ArgumentParser, Namespace

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.workflow.counts import LIKE_COUNTS, looks_like_counts
from kpnn2_pyg.cli import inputs
from kpnn2_pyg.cli.flags import Flags
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.io.labels.joining import refuse_repeated_samples
from kpnn2_pyg.io.notes import notes_of

ABOUT = "describe a prior and its overlap with data; the exit status is 1 if there is a problem"
USAGE = "%(prog)s PRIOR [--data FILE] [options]"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("prior", metavar="PRIOR", help=f"a file, or '{inputs.BUILT_IN_PRIOR}'")
    parser.add_argument("--data", metavar="FILE", help="a table of measurements")
    parser.add_argument("--cyclic", action="store_true", help="cycles are intended")
    inputs.add_prior_flags(parser)
    inputs.add_data_flags(parser)


def run(options: Namespace) -> int:
    problems: list[str] = []
    notes, features = [], None
    try:
        edges = inputs.read_prior(options)
    except kp.PriorError as error:
        # Without its signs, an edge list may show further problems.
        try:
            edges = inputs.read_prior(Namespace(**{**vars(options), "sign": False}))
        except kp.Kpnn2Error:
            raise error from None
        problems.append(error.message)
    if options.data is not None:
        try:
            data = inputs.read_data(options, edges)
            features, notes = inputs.feature_names(data), notes_of(data)
            table = Table.in_memory(data)
            notes += [LIKE_COUNTS] * looks_like_counts(table)
            refuse_repeated_samples(table.samples, "labels")
        except kp.Kpnn2Error as error:
            problems.append(error.message)
    found = kp.check_prior(edges, features, cyclic=options.cyclic)
    flags = Flags(**inputs.DATA.flags, counts=inputs.COUNTS)
    found.problems = flags.spelled(found.problems + problems)
    found.notes = flags.spelled(found.notes + notes_of(edges) + notes)
    print(found)
    return 1 if found.problems else 0
