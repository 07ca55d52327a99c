"""A prior, a table and labels, cut to what they share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.preparation.genes import matched, merging_rule
from kpnn2_pyg.analysis.preparation.normalisation import Normalisation
from kpnn2_pyg.analysis.workflow.gaps import count_gaps, gap_notes, lacking_inputs
from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, advice, brief, preview
from kpnn2_pyg.io.genes.translation import IdTable
from kpnn2_pyg.io.labels.joining import refuse_repeated_samples
from kpnn2_pyg.io.notes import Measurements, left_out, notes_of
from kpnn2_pyg.prior.adjacency import parse_adjacency
from kpnn2_pyg.prior.edgelist.signs import SIGN
from kpnn2_pyg.prior.edit.inspection import check_prior
from kpnn2_pyg.prior.edit.pruning import PruneReport, prune
from kpnn2_pyg.prior.edit.shaping import cut_depth, filter_sets
from kpnn2_pyg.prior.layered import parse_layered
from kpnn2_pyg.prior.spec import Spec, input_names

_VALUES_AT_ONCE = 2**22


class Origin(NamedTuple):
    """What new data must share with the training data. A checkpoint keeps it.

    ``merging`` is the rule for several features of one gene, or None if genes were not matched.
    """

    counts: str | None = None
    layer: str | None = None
    features: int = 0
    negative_share: float | None = None
    merging: str | None = None
    ids: IdTable | None = None


@dataclass(frozen=True)
class Study:
    """Ready for `rank_nodes`. ``coverage`` and ``notes`` say what was left out or changed."""

    spec: Spec
    table: Table
    labels: pd.Series
    groups: pd.Series | None
    origin: Origin
    coverage: dict[str, str]
    notes: list[str]
    covariates: pd.DataFrame
    normalisation: Normalisation


def prepare(
    edges: pd.DataFrame,
    data: Measurements,
    labels: pd.Series,
    groups: pd.Series | None = None,
    layer: str | None = None,
    covariates: Sequence[pd.Series] = (),
    *,
    counts: str | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
    depth: int | None = None,
    cyclic: bool = False,
    drop_class: Sequence[str] = (),
    match: bool = True,
    ids: IdTable | None = None,
    merging: str | None = None,
) -> Study:
    """Keep the labelled samples and the measured part of the prior.

    Sizes count measured inputs. ``counts`` is as for `rank_nodes`, by default ``"auto"``.
    ``layer`` is the h5ad layer that ``data`` was read from. With ``match``, the features are named
    as by `match_genes`, where ``merging`` is called ``repeats``.
    """
    notes = [*notes_of(edges), *notes_of(data), *notes_of(labels)]
    notes += [note for values in covariates for note in notes_of(values) if note not in notes]
    table = _without_classes(Table.in_memory(data), labels, drop_class, notes)
    table = _labelled(table, labels, groups, covariates, notes)
    outcomes = (values.loc[table.samples] for values in (labels, groups) if values is not None)
    if copies := [name for values in outcomes for name in _copies(table, values)]:
        table = table.take(names=set(table.features).difference(copies))
        notes.append(
            f"{preview(copies)} in the data repeats the labels or groups, and was left out."
        )
    if match:
        merging = merging or ("sum" if counts in ("bulk", "log") else merging_rule(table))
        table, matches = matched(table, input_names(edges), ids, merging)
        notes += matches
    features, normalisation = (
        pd.Index(table.features),
        Normalisation.fitted(table, counts or "auto"),
    )
    table, stated = normalisation.apply(table), counts
    if normalisation.method != "keep":
        stated = normalisation.method
        notes.append(normalisation.note(was_chosen=counts is None))

    empty = features[count_gaps(table)[1] == len(table)].tolist()
    if len(empty) == len(features):
        raise Kpnn2Error("The labelled samples have no value at all. Check the data.")
    notes += left_out(empty, "features without any value")
    measured, report = prune(edges, inputs=features[~features.isin(empty)])
    notes += report.hints
    expressed = report
    if (
        silent := features[normalisation.unexpressed(table)]
        .intersection(report.kept_inputs)
        .tolist()
    ):
        notes.append(
            f"{len(silent):,} of the prior's {len(report.kept_inputs):,} measured inputs were left "
            "out as not expressed: fewer than 2 samples have a normalised count of 10."
        )
        if len(silent) == len(report.kept_inputs):
            raise Kpnn2Error(notes[-1] + advice(" If these are single cells, pass `counts=log`."))
        measured, expressed = prune(
            measured, inputs=sorted(set(report.kept_inputs).difference(silent))
        )
    spec = _parsed(measured, expressed, min_size, max_size, depth, cyclic)
    computed = set(spec.registry.names).difference(spec.input_nodes)
    if unread := [name for name in features if name in computed]:
        table = table.take(names=set(features).difference(unread))
        notes.append(
            f"The data have {preview(unread)}, which the model computes and does not read. "
            + advice("To read them too, use <separate_nodes>.")
        )
    lacking = lacking_inputs(table, spec.input_nodes)
    if (blank := lacking.to_numpy() == len(spec.input_nodes)).any():
        notes += left_out(lacking.index[blank].tolist(), "samples without a value for any input")
        table, lacking = table.take(np.flatnonzero(~blank)), lacking[~blank]
    labels = labels.loc[table.samples]
    groups = None if groups is None else groups.loc[table.samples].astype(str)
    notes += gap_notes(lacking, len(spec.input_nodes), labels)
    inputs = len(report.kept_inputs) + len(report.unmeasured_inputs)
    nodes = len({*edges["source"].unique(), *edges["target"].unique()}) - inputs
    coverage = {
        "Samples used": _share(len(table), len(data)),
        "Inputs of the prior that were measured": _share(len(report.kept_inputs), inputs),
        "Features of the data that the model reads": _share(len(spec.input_nodes), len(features)),
        "Other nodes of the prior that were tested": _share(len(computed), nodes),
    }
    negative = negative_share(next(blocks(table, spec.input_nodes)))
    origin = Origin(stated, layer, len(features), negative, merging if match else None, ids)
    adjusted = pd.DataFrame({values.name: values.loc[labels.index] for values in covariates})
    return Study(spec, table, labels, groups, origin, coverage, notes, adjusted, normalisation)


def blocks(table: Table, names: Sequence[str]) -> Iterator[pd.DataFrame]:
    """Dense runs of samples with these columns, NaN in those that the table lacks."""
    wanted, step = set(names), max(1, _VALUES_AT_ONCE // len(names))
    if twice := repeated(name for name in table.features if name in wanted):
        raise AlignmentError(f"The data repeat {preview(twice)}. Keep one column for each.", twice)
    for first in range(0, len(table), step):
        yield table.take(slice(first, first + step), names).frame().reindex(columns=names)


def negative_share(block: pd.DataFrame) -> float:
    return float((block < 0).sum().sum() / max(block.count().sum(), 1))


def _copies(table: Table, values: pd.Series) -> list[str]:
    """The features that have the name of ``values``, or are the same numbers."""
    names, matrix = pd.Index(table.features), table.matrix
    same = np.asarray(names == values.name)
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(np.float32, na_value=np.nan)
    # A gene may well equal a label of 0 and 1, so only richer numbers show a copy.
    if isinstance(matrix, np.ndarray) and len(np.unique(numbers)) > 2:
        for column in np.flatnonzero(matrix[0] == numbers[0]):
            same[column] |= np.array_equal(matrix[:, column], numbers)
    return names[same].tolist()


def _without_classes(
    table: Table, labels: pd.Series, classes: Sequence[str], notes: list[str]
) -> Table:
    if not classes:
        return table
    written = (
        labels.dropna()
        .astype(object)
        .map(lambda v: f"{v:.15g}" if isinstance(v, float) else str(v))
    )
    if unknown := sorted(set(classes).difference(written)):
        fault = "`drop_class` names {}, but the classes are {}. Correct it."
        raise Kpnn2Error(advice(fault, preview(unknown), preview(sorted(set(written)))), unknown)
    dropped = pd.Index(table.samples).isin(written.index[written.isin(classes)])
    notes += left_out(list(compress(table.samples, dropped)), f"samples of {preview(classes)}")
    return table.take(np.flatnonzero(~dropped))


def _labelled(
    table: Table,
    labels: pd.Series,
    groups: pd.Series | None,
    covariates: Sequence[pd.Series],
    notes: list[str],
) -> Table:
    samples = pd.Index(table.samples)
    refuse_repeated_samples(samples, "the labels")
    kept = np.ones(len(samples), dtype=bool)
    others = [(f"value of {brief(values.name)}", values) for values in covariates]
    for what, values in [("label", labels), ("group", groups), *others]:
        if values is None:
            continue
        known = values.dropna()
        blank = kept & ~samples.isin(known.index[known.astype(str).str.strip() != ""])
        kept &= ~blank
        if not kept.any():
            raise AlignmentError(f"No sample is left with a {what}. Check that column.")
        if names := samples[blank].tolist():
            notes.append(
                f"{len(names):,} of {len(samples):,} samples have no {what} and were left out: "
                f"{preview(names)}."
            )
    return table if kept.all() else table.take(np.flatnonzero(kept))


def _parsed(
    edges: pd.DataFrame,
    report: PruneReport,
    min_size: int | None,
    max_size: int | None,
    depth: int | None,
    cyclic: bool,
) -> Spec:
    sign = SIGN if SIGN in edges else None
    if cyclic:
        if (min_size, max_size, depth) != (None, None, None):
            fault = advice("`min_size`, `max_size` and `depth` need layers. Leave them out.")
            raise Kpnn2Error(fault)
        inputs = report.kept_inputs
        others = sorted(set(edges["target"].unique()).difference(inputs))
        if not others:
            raise Kpnn2Error(
                "Every node of the prior is measured, so none is left to rank. If one name stands "
                + advice("for a factor and a gene, use <separate_nodes>.")
            )
        return parse_adjacency(edges[edges["target"].isin(others)], sign=sign)
    try:
        if depth is not None:
            edges = cut_depth(edges, depth)
        if (min_size, max_size) != (None, None):
            edges = filter_sets(edges, 1 if min_size is None else min_size, max_size)
        return parse_layered(edges, sign=sign)
    except Kpnn2Error:
        facts = check_prior(edges).facts
        if not (facts["cycles"] or facts["self-loops"]):
            raise
        raise Kpnn2Error(
            f"The prior has feedback ({facts.get('nodes on cycles', 0):,} nodes on cycles, "
            f"{facts['self-loops']:,} self-loops), so it has no layers. If one name stands for a "
            + advice("factor and for its gene, as in regulons, use <separate_nodes>. For a ")
            + advice("signalling network, pass `cyclic=True`. `kpnn2-pyg check` names the nodes.")
        ) from None


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.1%})"
