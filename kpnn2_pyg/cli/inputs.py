"""The flags for a prior and a table of data, and reading what they name."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.preparation.genes import id_table
from kpnn2_pyg.cli.flags import Flag, Flags, column, separator, switch, valued, yes_or_no
from kpnn2_pyg.errors import brief, options_spelled
from kpnn2_pyg.io.genes.catalogue import MOUSE_SYMBOL, SYMBOL, are_symbols
from kpnn2_pyg.io.genes.translation import IdTable
from kpnn2_pyg.io.labels.id_table import read_id_table
from kpnn2_pyg.io.notes import Measurements, notes_of, with_notes
from kpnn2_pyg.io.priors.formats import reader_for
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.tables.options import Prior
from kpnn2_pyg.prior.spec import input_names

BUILT_IN_PRIOR = "reactome"

_TRANSLATED = "translated"


def table_flags(prefix: str) -> dict[str, Flag]:
    return {
        "sep": valued(f"--{prefix}-sep", "the separator, such as ';' or tab", separator),
        "sheet": valued(f"--{prefix}-sheet", "the sheet of a spreadsheet"),
    }


def decimal_flag(flag: str) -> Flag:
    return valued(flag, "the decimal mark", choices=[".", ","], metavar="CHAR")


def _sign(text: str) -> str | int:
    return False if text == "no" else column(text)


PRIOR = Flags(
    source=valued(
        "--source", "the column that data flows from: a name, or a number from 0", column
    ),
    target=valued("--target", "the column that data flows to", column),
    sign=valued("--sign", "the column of signs, or 'no' to ignore them", _sign, metavar="COLUMN"),
    skip_incomplete=switch("--skip-incomplete", "leave out rows that lack a source or a target"),
    header=valued("--prior-header", "whether the first row names the columns", yes_or_no),
    decimal=decimal_flag("--prior-decimal"),
    **table_flags("prior"),
    first_member=valued("--first-member", "GMT: the field where genes start, from 0", int),
    names=valued("--names", "GraphML: the attribute that names nodes; Reactome: the names file"),
    undirected=switch("--undirected", "GraphML: take each edge in both directions"),
    ontology=valued("--ontology", "GAF: the OBO file", Path),
    namespace=valued("--namespace", "OBO, GAF: one branch, such as biological_process"),
    mapping=valued(
        "--mapping", "Reactome: the mapping or GMT, the prior being the relations", Path
    ),
    species=valued("--species", "Reactome: the species, by default Homo sapiens"),
)
DATA = Flags(
    features_in=valued("--features-in", "where the features are", choices=["rows", "columns"]),
    index=valued("--data-index", "the column that names the rows, or of an h5ad's var", column),
    drop=valued("--drop", "a column that is no measurement; repeatable", column, action="append"),
    keep=valued(
        "--keep", "a column that is a sample, whatever its name; repeatable", action="append"
    ),
    repeats=valued("--repeats-as", "merge features of one name", choices=["mean", "sum"]),
    layer=valued("--layer", "h5ad: a layer, raw, or X"),
    decimal=decimal_flag("--decimal"),
    **table_flags("data"),
)
COUNTS = valued(
    "--counts",
    "raw counts: median of ratios (bulk), log(1 + counts per 10,000), or keep them as they are",
    choices=["bulk", "log", "keep"],
)


def add_prior_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading the prior, where the file leaves a doubt")
    PRIOR.add_to(group)
    group.add_argument(
        "--map-ids",
        metavar="FILE",
        help="a .chip file, or a table of the prior's and the data's names",
    )
    group.add_argument(
        "--separate-nodes", action="store_true", help="keep factors apart from genes of their name"
    )


def add_data_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading the data, where the file leaves a doubt")
    DATA.add_to(group)
    group.add_argument(
        "--restore-names",
        action="store_true",
        help="undo R's punctuation and version numbers in the features' names",
    )
    group.add_argument("--ignore-case", action="store_true", help="and letter case too")


def read_prior(options: Namespace) -> pd.DataFrame:
    """The edges that ``options.prior`` names. The reader's warnings become their notes."""
    if options.prior.lower() == BUILT_IN_PRIOR and not Path(options.prior).is_file():
        edges = PRIOR.call(kp.datasets.reactome, options)
    else:
        reader = (
            kp.read_reactome
            if options.mapping or options.species
            else reader_for(options.prior, PRIOR.given(options))
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            edges = PRIOR.call(reader, options, options.prior)
        with_notes(edges, notes_of(edges) + [str(warning.message) for warning in caught])
    notes = notes_of(edges)
    if options.separate_nodes:
        edges = kp.separate_nodes(edges)
    if options.map_ids and not _translates_data(options, edges):
        with options_spelled(PRIOR.spell):
            edges = kp.map_ids(edges, read_id_table(options.map_ids, edges))
        edges.attrs[_TRANSLATED] = True
    return with_notes(edges, notes)


def _translates_data(options: Namespace, edges: pd.DataFrame) -> bool:
    """The side that has the symbols keeps its names, so that the results show those."""
    is_chip = Source(options.map_ids).format == ".chip"
    return is_chip or are_symbols(input_names(edges), (SYMBOL, MOUSE_SYMBOL))


def read_ids(options: Namespace, edges: pd.DataFrame) -> IdTable | None:
    """The table of ``--map-ids``, unless `read_prior` has translated the prior with it."""
    if not options.map_ids or _TRANSLATED in edges.attrs:
        return None
    with options_spelled(PRIOR.spell):
        return id_table(options.map_ids, edges)


def read_data(
    options: Namespace,
    prior: Prior,
    annotations: Sequence[str] = (),
    samples: Sequence[str] = (),
    ids: IdTable | None = None,
) -> Measurements:
    """The DataFrame or AnnData that ``options.data`` names. ``samples`` are known to be such."""
    layer = None if options.layer == "X" else options.layer
    options = Namespace(
        **{**vars(options), "layer": layer, "keep": [*(options.keep or ()), *samples]}
    )
    known = prior
    if ids:  # the reader finds the features by their names, so it has to know these too
        known = pd.DataFrame({"source": [*ids, *input_names(prior)], "target": "(gene)"})
        known = known.drop_duplicates()
    table = DATA.call(partial(kp.read_table, annotations=annotations), options, options.data, known)
    if options.restore_names or options.ignore_case:
        written, notes = feature_names(table), notes_of(table)
        table = kp.restore_names(table, known, ignore_case=options.ignore_case)
        if (changed := written != (restored := feature_names(table))).any():
            notes.append(
                f"{changed.sum():,} of the data's names were spelled as in the prior, such as "
                f"{brief(restored[changed][0])} for {brief(written[changed][0])}."
            )
        with_notes(table, notes)
    return table


def feature_names(data: Measurements) -> pd.Index:
    return data.columns if isinstance(data, pd.DataFrame) else data.var_names
