"""An edge table or a NetworkX graph, checked and turned into integer codes."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

from kpnn2_pyg.arguments import name_collection, repeated
from kpnn2_pyg.errors import Kpnn2Error, PriorError, preview
from kpnn2_pyg.prior.edgelist.display_labels import id_hint, labels_of, with_labels
from kpnn2_pyg.registry import Indices

MAX_EDGES = 50_000_000
ENDS = ["source", "target"]

Mask = NDArray[np.bool_]
Edgelist: TypeAlias = pd.DataFrame | nx.DiGraph


@dataclass(frozen=True)
class Edges:
    """One entry per table row. ``sources`` and ``targets`` index the sorted ``names``."""

    names: NDArray[np.object_]
    sources: Indices
    targets: Indices
    attributes: pd.DataFrame
    labels: dict[str, str]

    def take(self, rows: Mask | Indices) -> "Edges":
        """These rows, among the same names."""
        sources, attributes = self.sources[rows], self.attributes
        if len(attributes.columns):
            attributes = attributes.iloc[rows].reset_index(drop=True)
        else:
            attributes = _no_columns(len(sources))
        return replace(self, sources=sources, targets=self.targets[rows], attributes=attributes)

    def to_table(self) -> pd.DataFrame:
        """``source`` and ``target`` as text, then the other columns."""
        ends = {"source": self.names[self.sources], "target": self.names[self.targets]}
        table = pd.DataFrame({**ends, **dict(self.attributes.copy().items())}, copy=False)
        used = self.marks(self.sources) | self.marks(self.targets)
        return with_labels(table, self.labels, self.names[used])

    def pairs(self, rows: Mask | Indices) -> list[tuple[str, str]]:
        """The distinct named edges among ``rows``."""
        ends = self.names[self.sources[rows]], self.names[self.targets[rows]]
        return list(dict.fromkeys(zip(*ends, strict=True)))

    def keys(self) -> pd.Index:
        """One integer per row, equal where rows repeat an edge."""
        return pd.Index(self.sources * len(self.names) + self.targets)

    def has_repeats(self) -> bool:
        keys = np.sort(self.sources * len(self.names) + self.targets)
        return bool((keys[1:] == keys[:-1]).any())

    def marks(self, nodes: Indices | list[int]) -> Mask:
        """A flag per node, set for ``nodes``."""
        flags = np.zeros(len(self.names), dtype=bool)
        flags[nodes] = True
        return flags

    @property
    def parentless(self) -> Mask:
        return ~self.marks(self.targets)

    @property
    def childless(self) -> Mask:
        return ~self.marks(self.sources)

    def find(self, names: list[str]) -> Indices:
        """The code of each name, or -1."""
        return pd.Index(self.names, dtype=object).get_indexer(pd.Index(names, dtype=object))

    def codes(self, given: object, argument: str) -> Indices:
        """The code of each name. Unknown and repeated names raise."""
        found = self.find(names := name_collection(given, argument))
        if unknown := [names[i] for i in np.flatnonzero(found < 0)]:
            raise PriorError(
                f"`{argument}` names {preview(unknown)}, which the prior lacks. "
                f"Correct or remove them.{id_hint(unknown, self.labels)}",
                unknown,
            )
        if twice := repeated(names):
            raise PriorError(f"`{argument}` repeats {preview(twice)}. Name each node once.", twice)
        return found


def as_edges(prior: Edgelist) -> Edges:
    """Check the names in a DataFrame or directed graph. Repeated rows are kept."""
    table = _graph_table(prior) if isinstance(prior, nx.Graph) else prior
    check_columns(table, ENDS, "prior", PriorError)
    _check_size(table)
    columns = [table[end] for end in ENDS]
    if sorted(column.dtype.kind for column in columns) in (["f", "i"], ["f", "u"]):
        raise PriorError(
            "One of 'source' and 'target' holds integers and the other floats, so 2 and 2.0 would "
            "be two nodes. Read names as text, with dtype=str, or use read_edgelist."
        )
    names, sources, targets = encode_names(*map(_as_text, columns))
    _check_spelling(names.tolist())
    attributes = _no_columns(len(table))
    if table.shape[1] > len(ENDS):
        attributes = table.drop(columns=ENDS).reset_index(drop=True)
        attributes.attrs = {}
    return Edges(names, sources, targets, attributes, labels_of(prior))


def _no_columns(rows: int) -> pd.DataFrame:
    return pd.DataFrame(np.empty((rows, 0)), copy=False)


def encode_names(sources: pa.Array, targets: pa.Array) -> tuple[np.ndarray, Indices, Indices]:
    """The sorted names in two Arrow arrays of text, and each entry's position among them."""
    parts = [part for end in (sources, targets) for part in getattr(end, "chunks", [end])]
    encoded = pa.chunked_array([part.cast(pa.large_string()) for part in parts]).dictionary_encode()
    names = encoded.chunks[-1].dictionary
    order = pc.sort_indices(names)
    position = np.argsort(order.to_numpy())
    codes = position[np.concatenate([part.indices.to_numpy() for part in encoded.chunks])]
    sorted_names = names.take(order).to_numpy(zero_copy_only=False)
    return sorted_names, codes[: len(sources)], codes[len(sources) :]


def append_rows(*tables: pd.DataFrame) -> pd.DataFrame:
    """The tables, one below another. Integers stay integers where another table lacks a column."""
    parts = [table for table in tables if len(table)]
    shared = set.intersection(*(set(table.columns) for table in parts))
    for i, table in enumerate(parts):
        exact = [name for name in table if name not in shared and table[name].dtype.kind in "iub"]
        parts[i] = table.astype({name: table[name].convert_dtypes().dtype for name in exact})
    return pd.concat(parts, ignore_index=True)


def isolated_nodes(prior: Edgelist) -> list[str]:
    return sorted(map(str, nx.isolates(prior))) if isinstance(prior, nx.Graph) else []


def _graph_table(graph: nx.Graph) -> pd.DataFrame:
    if not graph.is_directed():
        raise PriorError(
            "The graph is undirected, so it does not say which way data flows. Pass a "
            "networkx.DiGraph; graph.to_directed() gives both directions, for parse_adjacency."
        )
    check_distinct_nodes(graph, PriorError)
    return table_of(graph.edges(data=True))


def check_distinct_nodes(graph: nx.Graph, error: type[Kpnn2Error]) -> None:
    if merged := repeated(map(str, graph)):
        raise error(
            f"Different nodes of the graph are all written {preview(merged)}. Rename them.", merged
        )


def table_of(
    edges: Iterable[tuple[Any, Any, dict[Any, Any]]], only: list[str] | None = None
) -> pd.DataFrame:
    """A row for each edge as NetworkX lists it, with all its attributes or ``only`` these."""
    rows = list(edges)
    found = [data for _, _, data in rows]
    chosen = found if only is None else {key: [data.get(key) for data in found] for key in only}
    table = pd.DataFrame(chosen, index=range(len(rows)))
    table = table.rename(columns={end: f"edge_{end}" for end in ENDS})
    for side, end in enumerate(ENDS):
        table.insert(side, end, pd.Series([row[side] for row in rows], dtype=object))
    return table


def check_columns(table: object, wanted: list[str], what: str, error: type[Kpnn2Error]) -> None:
    """``table`` must be a DataFrame with these columns. Messages call it the ``what``."""
    if not isinstance(table, pd.DataFrame):
        advice = " Unpack what prune gives: edges, report = ..." * isinstance(table, tuple)
        raise error(
            f"A {what} is a pandas DataFrame with columns 'source' and 'target', or a "
            f"networkx.DiGraph, not {type(table).__name__}.{advice}"
        )
    columns = list(table.columns)
    if missing := [name for name in wanted if name not in columns]:
        raise error(
            f"The {what} has no column {preview(missing)}; it has {preview(columns) or 'none'}. "
            "Rename its columns; data flows from 'source' to 'target'.",
            missing,
        )
    if twice := repeated(map(str, columns)):
        raise error(f"The {what} has several columns {preview(twice)}. Keep one.", twice)


def check_filled(names: pd.Series, what: str, error: type[Kpnn2Error]) -> None:
    if rows := names.index[names.isna()].tolist():
        raise error(
            f"The {what} lacks a name in row {preview(rows)}. Fill in or drop those rows. pandas "
            "reads names such as NA as missing unless given keep_default_na=False.",
            rows,
        )


def _check_size(table: pd.DataFrame) -> None:
    if len(table) == 0:
        raise PriorError("The prior has no edges. Give it at least one row.")
    if len(table) > MAX_EDGES:
        raise PriorError(
            f"The prior has {len(table):,} rows; the limit is {MAX_EDGES:,}. Filter it first."
        )


def _as_text(column: pd.Series) -> pa.Array:
    """A column of names as an Arrow array of text."""
    if isinstance(column.dtype, pd.StringDtype) or infer_dtype(column, skipna=False) == "string":
        try:
            text = pa.array(column.array if column.dtype != object else column.to_numpy())
        except UnicodeEncodeError as cause:
            raise PriorError(f"The name {cause.object!a:.80} is not valid text.") from None
        if not text.null_count:
            return text
    check_filled(column, "prior", PriorError)
    names = column.tolist()
    kinds = set(map(type, names))
    inexact = (float, bool, np.floating, np.bool_)
    if odd := [name for name in names if not isinstance(name, (str, int, np.integer, *inexact))]:
        raise PriorError(f"Node names must be text or numbers, not {preview(odd)}.", odd)
    if any(issubclass(kind, inexact) for kind in kinds):
        warnings.warn(
            "Some node names are floats or booleans. They become text, so 1.0 and 1 are two "
            "nodes. Read names as text, with dtype=str.",
            stacklevel=5,
        )
    return pa.array(list(map(str, names)), pa.large_string())


def _check_spelling(names: list[str]) -> None:
    stripped = list(map(str.strip, names))
    if "" in stripped:
        raise PriorError("The prior has an empty node name. Fill in or drop those rows.", [""])
    if stripped != names:
        counts = Counter(stripped)
        if split := [name for name in names if counts[name.strip()] > 1]:
            raise PriorError(
                f"Names differ only by surrounding spaces, which would split one node in two: "
                f"{preview(split)}. Strip both columns with .str.strip().",
                split,
            )
