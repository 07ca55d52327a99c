"""A prior, a table and labels, cut to what they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.workflow.gaps import empty_features, gap_notes, lacking_inputs
from kpnn2_pyg.analysis.workflow.table import (
    LIKE_COUNTS,
    blocks,
    copies_of,
    drop_features,
    feature_names,
    log_normalised,
    looks_like_counts,
    negative_share,
    sample_names,
    take_samples,
)
from kpnn2_pyg.data.tables import refuse_repeated_samples
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief, preview
from kpnn2_pyg.files.notes import left_out, notes_of
from kpnn2_pyg.prior.adjacency import parse_adjacency
from kpnn2_pyg.prior.edgelist.signs import SIGN
from kpnn2_pyg.prior.edit.inspection import check_prior
from kpnn2_pyg.prior.edit.pruning import PruneReport, prune
from kpnn2_pyg.prior.edit.shaping import cut_depth, filter_sets
from kpnn2_pyg.prior.layered import parse_layered
from kpnn2_pyg.prior.spec import Spec


class Origin(NamedTuple):
    """What new data must share with the training data. A checkpoint keeps it."""

    counts: str | None = None
    layer: str | None = None
    features: int = 0
    negative_share: float | None = None


@dataclass(frozen=True)
class Study:
    """Ready for `rank_nodes`. ``coverage`` and ``notes`` say what was left out or changed."""

    spec: Spec
    table: Any
    labels: pd.Series
    groups: pd.Series | None
    origin: Origin
    coverage: dict[str, str]
    notes: list[str]
    covariates: pd.DataFrame


def prepare(
    edges: pd.DataFrame,
    table: Any,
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
) -> Study:
    """Keep the labelled samples and the measured part of the prior.

    Sizes count measured inputs. ``counts`` is ``"log"`` to normalise them, or ``"keep"``.
    ``layer`` is the h5ad layer that ``table`` was read from.
    """
    everyone = len(table)
    notes = [*notes_of(edges), *notes_of(table), *notes_of(labels)]
    notes += [note for values in covariates for note in notes_of(values) if note not in notes]
    table, labels, groups = _labelled(table, labels, groups, covariates, notes)
    if copies := copies_of(table, labels) + ([] if groups is None else copies_of(table, groups)):
        table = drop_features(table, copies)
        notes.append(
            f"{preview(copies)} in the data repeats the labels or groups, and was left out."
        )
    features = feature_names(table)
    if counts is None and looks_like_counts(table):
        raise Kpnn2Error(LIKE_COUNTS)
    if counts == "log":
        table = log_normalised(table)
        notes.append("Counts were normalised to log(1 + counts per 10,000).")

    empty = empty_features(table)
    if len(empty) == len(features):
        raise Kpnn2Error("The labelled samples have no value at all. Check the data.")
    notes += left_out(empty, "features without any value")
    measured, report = prune(edges, inputs=features[~features.isin(empty)])
    notes += report.hints
    spec = _parsed(measured, report, min_size, max_size, depth, cyclic)
    computed = set(spec.registry.names).difference(spec.input_nodes)
    if unread := [name for name in features if name in computed]:
        table = drop_features(table, unread)
        notes.append(
            f"The data have {preview(unread)}, which the model computes and does not read. To "
            "read them too, use separate_nodes."
        )
    lacking = lacking_inputs(table, spec.input_nodes)
    if (blank := lacking.to_numpy() == len(spec.input_nodes)).any():
        notes += left_out(lacking.index[blank].tolist(), "samples without a value for any input")
        table, labels = take_samples(table, np.flatnonzero(~blank)), labels[~blank]
        groups, lacking = None if groups is None else groups[~blank], lacking[~blank]
    notes += gap_notes(lacking, len(spec.input_nodes), labels)
    inputs = len(report.kept_inputs) + len(report.unmeasured_inputs)
    nodes = len({*edges["source"].unique(), *edges["target"].unique()}) - inputs
    coverage = {
        "Samples used": _share(len(table), everyone),
        "Inputs of the prior that were measured": _share(len(report.kept_inputs), inputs),
        "Features of the data that the model reads": _share(len(spec.input_nodes), len(features)),
        "Other nodes of the prior that were tested": _share(len(computed), nodes),
    }
    negative = negative_share(next(blocks(table, spec.input_nodes)))
    origin = Origin(counts, layer, len(features), negative)
    adjusted = pd.DataFrame({values.name: values.loc[labels.index] for values in covariates})
    return Study(spec, table, labels, groups, origin, coverage, notes, adjusted)


def _labelled(
    table: Any,
    labels: pd.Series,
    groups: pd.Series | None,
    covariates: Sequence[pd.Series],
    notes: list[str],
) -> tuple[Any, pd.Series, pd.Series | None]:
    samples = sample_names(table)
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
    if not kept.all():
        table, samples = take_samples(table, np.flatnonzero(kept)), samples[kept]
    return table, labels.loc[samples], None if groups is None else groups.loc[samples].astype(str)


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
            raise Kpnn2Error("`min_size`, `max_size` and `depth` need layers. Leave them out.")
        inputs = report.kept_inputs
        others = sorted(set(edges["target"].unique()).difference(inputs))
        if not others:
            raise Kpnn2Error(
                "Every node of the prior is measured, so none is left to rank. If one name stands "
                "for a factor and a gene, use separate_nodes."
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
            "factor and for its gene, as in regulons, use separate_nodes. For a signalling "
            "network, pass `cyclic=True`. `kpnn2-pyg check` names the nodes."
        ) from None


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.1%})"
