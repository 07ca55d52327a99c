"""A spec as plain dicts and lists: the format of `to_dict`, and a pickled spec's columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_integer
from kpnn2_pyg.collector import collector_paused
from kpnn2_pyg.errors import PriorError, brief
from kpnn2_pyg.prior.build import build_registry
from kpnn2_pyg.prior.edgelist.display_labels import labels_of
from kpnn2_pyg.prior.edgelist.edges import ENDS
from kpnn2_pyg.registry import Indices, NameRegistry

FORMAT = 1
_SIGN_COLUMN = "\0sign"


def edges_by_name(registry: NameRegistry) -> Indices:
    """The registry's edges, sorted by source name and then target name."""
    rank = registry.name_ranks
    return np.argsort(rank[registry.sources] * registry.num_nodes + rank[registry.targets])


@collector_paused()
def to_payload(registry: NameRegistry, attributes: pd.DataFrame) -> dict[str, Any]:
    """Options at their default are left out."""
    order = edges_by_name(registry)
    ends = np.stack([registry.sources[order], registry.targets[order]], axis=1)
    payload: dict[str, Any] = {
        "kpnn2_spec": FORMAT,
        "layout": registry.layout,
        "edges": registry.names_at(ends).tolist(),
    }
    if len(wide := np.flatnonzero(registry.widths > 1)):
        payload["widths"] = {registry.names[node]: int(registry.widths[node]) for node in wide}
    if registry.layout == "layered" and _has_ranks(registry):
        payload["ranks"] = dict(zip(registry.names, registry.layers.tolist(), strict=True))
    for role, declared, others in [
        ("inputs", registry.inputs, registry.targets),
        ("outputs", registry.outputs, np.concatenate([registry.sources, registry.inputs])),
    ]:
        names = registry.names_at(declared).tolist()
        usual = np.flatnonzero(np.bincount(others, minlength=registry.num_nodes) == 0)
        if names != sorted(registry.names_at(usual)):
            payload[role] = names
    if registry.signs.any():
        payload["signs"] = registry.signs[order].tolist()
    if len(attributes.columns):
        payload["edge_attributes"] = {
            str(name): list(map(_plain, column.iloc[order].tolist()))
            for name, column in attributes.items()
        }
    if labels := labels_of(attributes):
        payload["labels"] = dict(labels)
    return payload


def from_payload(payload: object, layout: str) -> tuple[NameRegistry, pd.DataFrame]:
    """Parse the prior in a payload again, so that every check applies."""
    if not isinstance(payload, dict):
        raise PriorError(f"Expected the dict from spec.to_dict(), not {type(payload).__name__}.")
    version = payload.get("kpnn2_spec")
    if not is_integer(version) or version != FORMAT:
        raise PriorError(
            f"The dict has 'kpnn2_spec' {brief(version)}; this release reads {FORMAT}. Pass the "
            "result of spec.to_dict(), and upgrade kpnn2_pyg if a later release wrote it."
        )
    if payload.get("layout") != layout:
        raise PriorError(
            f"The dict has layout {brief(payload.get('layout'))}, not '{layout}'. Read 'layered' "
            "with LayeredSpec.from_dict and 'adjacency' with AdjacencySpec.from_dict."
        )
    pairs = payload.get("edges")
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise PriorError("The dict's 'edges' must be a list of [source, target] pairs.")
    columns = payload.get("edge_attributes") or {}
    signed = payload.get("signs") is not None
    if signed and isinstance(columns, Mapping):
        columns = {**columns, _SIGN_COLUMN: payload["signs"]}
    if not isinstance(columns, Mapping) or not all(
        isinstance(values, list | tuple) and len(values) == len(pairs)
        for values in columns.values()
    ):
        raise PriorError("The dict's 'signs' and 'edge_attributes' must hold one value per edge.")
    table = pd.DataFrame(list(pairs), columns=ENDS, dtype=object)
    if columns:
        table = pd.concat([table, pd.DataFrame(dict(columns))], axis=1)
    options = {name: payload.get(name) for name in ("widths", "ranks", "outputs", "labels")}
    options["inputs"] = payload.get("inputs") if layout == "adjacency" else None
    options["sign"] = _SIGN_COLUMN if signed else None
    registry, attributes = build_registry(layout, table, **options)
    return registry, attributes.drop(columns=_SIGN_COLUMN) if signed else attributes


def _has_ranks(registry: NameRegistry) -> bool:
    """Whether some node sits higher than its parents require."""
    lowest = np.zeros_like(registry.layers)
    np.maximum.at(lowest, registry.targets, registry.layers[registry.sources] + 1)
    return bool((lowest != registry.layers).any())


def _plain(value: object) -> object:
    """A value that JSON can hold; anything else as its text."""
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if pd.isna(value) is True:
        return None
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    return value if isinstance(value, float | int) else str(value)


def stored_column(column: pd.Series) -> dict[str, Any]:
    """An edge attribute in plain values, as far as its type allows."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = stored_column(column.cat.categories.to_series(name=column.name))
        return {**levels, "codes": column.cat.codes.tolist(), "ordered": column.cat.ordered}
    is_time = column.dtype.kind in "mM"
    values = [
        None if value is pd.NA or value is pd.NaT else str(value) if is_time else _builtin(value)
        for value in column.tolist()
    ]
    return {"name": _builtin(column.name), "dtype": str(column.dtype), "values": values}


def _builtin(value: Any) -> Any:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_scalar else value


def restored_column(stored: dict[str, Any]) -> pd.Series:
    values = pd.Series(stored["values"], dtype=object).astype(stored["dtype"])
    if "codes" not in stored:
        return values
    return pd.Series(pd.Categorical.from_codes(stored["codes"], values, stored["ordered"]))
