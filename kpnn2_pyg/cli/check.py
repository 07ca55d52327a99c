"""``kpnn2-pyg check``."""

from argparse import ArgumentParser, Namespace

import pandas as pd

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.preparation.counts import LIKE_COUNTS
from kpnn2_pyg.analysis.preparation.genes import matched
from kpnn2_pyg.analysis.preparation.normalisation import Normalisation, chosen_method
from kpnn2_pyg.cli import inputs
from kpnn2_pyg.cli.flags import Flags
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.io.labels.joining import refuse_repeated_samples
from kpnn2_pyg.io.notes import notes_of
from kpnn2_pyg.prior.spec import input_names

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
            ids = inputs.read_ids(options, edges)
            data = inputs.read_data(options, edges, ids=ids)
            features, notes = inputs.feature_names(data), notes_of(data)
            table = Table.in_memory(data)
            if not options.ignore_case:
                table, matches = matched(table, input_names(edges), ids, options.repeats_as)
                features, notes = pd.Index(table.features), notes + matches
            if (method := chosen_method(table)) is None:
                notes.append(LIKE_COUNTS)
            elif method != "keep":
                about = Normalisation(method).description
                notes.append(f"The data look like counts, which fit will normalise to {about}.")
            refuse_repeated_samples(table.samples, "labels")
        except kp.Kpnn2Error as error:
            problems.append(error.message)
    found = kp.check_prior(edges, features, cyclic=options.cyclic)
    flags = Flags(**inputs.DATA.flags, counts=inputs.COUNTS)
    found.problems = flags.spelled(found.problems + problems)
    found.notes = flags.spelled(found.notes + notes_of(edges) + notes)
    print(found)
    return 1 if found.problems else 0
