"""Several assays of the same inputs, as one table on a prior with an input for each."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kpnn2_pyg.data.backed import Backed
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief
from kpnn2_pyg.io.labels.joining import join_samples
from kpnn2_pyg.prior.spec import Spec


def assay_input(name: str, assay: str) -> str:
    return f"{name} ({assay})"


def side_by_side(tables: Mapping[str, Table]) -> Table:
    """The features of all assays, named by `assay_input`, for the samples of the first."""
    leader, first = next(iter(tables.items()))
    parts, features = [], []
    annotations: dict[Any, pd.Series] = {}
    for assay, table in tables.items():
        if isinstance(table.matrix, Backed):
            raise Kpnn2Error(f"Assay {brief(assay)} is a backed file. Call .to_memory() on it.")
        fix = "Cut all tables to the samples that they share."
        rows = join_samples(first.samples, table.samples, f"table {brief(assay)}", fix)
        join_samples(table.samples, first.samples, f"table {brief(leader)}", fix)
        parts.append(
            table.matrix.tocsr()[rows]
            if sparse.issparse(table.matrix)
            else pd.DataFrame(table.matrix).iloc[rows].reset_index(drop=True)
        )
        features += [assay_input(name, assay) for name in table.features]
        annotations = {
            k: pd.Series(v).iloc[rows] for k, v in table.annotations.items()
        } | annotations
    if any(map(sparse.issparse, parts)):
        matrix = sparse.hstack([sparse.csr_array(part, dtype=np.float32) for part in parts], "csr")
    else:
        matrix = pd.concat(parts, axis=1)
    return Table(matrix, first.samples, features, annotations)


def with_assays(spec: Spec, tables: Mapping[str, Table]) -> tuple[Spec, dict[str, str]]:
    """The prior with an input for each assay that has one, and the assay of each new input."""
    measured = {assay: set(table.features) for assay, table in tables.items()}
    copies = {
        name: {assay_input(name, assay): assay for assay in tables if name in measured[assay]}
        for name in spec.input_nodes
    }
    if absent := [name for name, found in copies.items() if not found]:
        raise AlignmentError(
            f"No assay has {len(absent):,} of the prior's inputs, such as {brief(absent[0])}. Cut "
            "the prior with prune(edges, inputs=names), giving the names of all assays.",
            absent,
        )

    def renamed(name: str) -> Any:
        return copies.get(name, [name])

    old = spec.to_dict()
    edges = [
        (number, [copy, target])
        for number, (source, target) in enumerate(old["edges"])
        for copy in renamed(source)
        if target not in copies
    ]
    new: dict[str, Any] = {
        key: old[key] for key in ("kpnn2_spec", "layout", "widths", "labels") if key in old
    }
    new["edges"] = [pair for _, pair in edges]
    if "signs" in old:
        new["signs"] = [old["signs"][number] for number, _ in edges]
    if "ranks" in old:
        new["ranks"] = {copy: rank for name, rank in old["ranks"].items() for copy in renamed(name)}
    new["inputs"] = [copy for name in spec.input_nodes for copy in renamed(name)]
    new["outputs"] = [name for name in spec.output_nodes if name not in copies]
    assays = {copy: assay for found in copies.values() for copy, assay in found.items()}
    return type(spec).from_dict(new), assays
