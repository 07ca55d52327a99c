"""Display labels, which travel beside an edge table in ``table.attrs["labels"]``.

They are keyed by node ID, so no reordering or renaming of columns can put one on another node.
"""

from collections.abc import Iterable, Mapping
from typing import Self

import networkx as nx
import pandas as pd

from kpnn2_pyg.errors import PriorError, brief, preview


class Labels(dict[str, str]):
    """pandas copies ``attrs`` deeply at every step, so this dict is shared instead."""

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def labels_of(prior: pd.DataFrame | nx.Graph) -> dict[str, str]:
    """The labels of an edge table, or a graph's node attribute ``label``."""
    if isinstance(prior, nx.Graph):
        return as_labels(nx.get_node_attributes(prior, "label"))
    return as_labels(prior.attrs.get("labels", Labels()))


def as_labels(labels: object) -> dict[str, str]:
    """A dict or Series as text, without its blank entries."""
    if isinstance(labels, Labels):
        return labels
    if not isinstance(labels, Mapping | pd.Series):
        raise PriorError(
            f"`labels` must be a dict or Series from node ID to label, not {type(labels).__name__}."
        )
    given = pd.Series(labels, dtype=object).dropna()
    pairs = {(str(node), str(label)) for node, label in given.items() if str(label).strip()}
    found = Labels(sorted(pairs))
    if twice := sorted({node for node, label in pairs if found[node] != label}):
        raise PriorError(f"`labels` has several labels for {preview(twice)}. Keep one.", twice)
    return found


def with_labels(
    table: pd.DataFrame, labels: Mapping[str, str], nodes: Iterable[str] | None = None
) -> pd.DataFrame:
    """``table``, given the labels of ``nodes``: by default, those of its edges."""
    table.attrs = {}
    if labels:
        if nodes is None:
            nodes = {*table["source"].unique(), *table["target"].unique()}
        kept = sorted((node, labels[node]) for node in nodes if labels.get(node, node) != node)
        if kept:
            table.attrs["labels"] = Labels(kept)
    return table


def id_hint(unknown: list[str], labels: Mapping[str, str]) -> str:
    """A sentence for an error, if a label was given in place of an ID."""
    if ids := [node for node, label in labels.items() if label == unknown[0]]:
        return f" {brief(unknown[0])} is a label; its ID is {preview(ids)}."
    return ""
