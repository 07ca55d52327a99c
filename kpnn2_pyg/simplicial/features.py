"""Values given by simplex, as a tensor in a complex's order and orientation."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, preview
from kpnn2_pyg.registry import Indices, NameRegistry
from kpnn2_pyg.simplicial.names import simplex_names, vertices_of

BySimplex: TypeAlias = Mapping | pd.Series | pd.DataFrame | xr.DataArray


def locate(
    keys: list[Any], rank: int, vertices: NameRegistry, simplices: NameRegistry
) -> tuple[Indices, Indices]:
    """Each key's position, and -1 where an odd permutation sorts its vertices, else +1."""
    listed = [vertices_of(key, rank, vertices) for key in keys]
    fitting = np.array([len(names) == rank + 1 for names in listed], dtype=bool)
    rows = np.full((len(keys), rank + 1), -1)
    flat = [name for names in listed if len(names) == rank + 1 for name in names]
    rows[fitting] = vertices.find(flat).reshape(-1, rank + 1)
    found = simplices.find(simplex_names(vertices.names, np.sort(rows, axis=1)))
    if unknown := [keys[i] for i in np.flatnonzero((found < 0) | (rows < 0).any(axis=1))]:
        raise AlignmentError(
            f"The complex has no simplex {preview(unknown)} of rank {rank}. Name each by its "
            f"{rank + 1} vertices, as cx.simplices({rank}) does, and drop any others.",
            unknown,
        )
    earlier, later = np.triu_indices(rank + 1, 1)
    return found, 1 - 2 * ((rows[:, earlier] > rows[:, later]).sum(axis=1) % 2)


def keys_and_rows(values: object) -> tuple[list[Any], np.ndarray]:
    """The keys, and their values ``[keys, channels]``, or ``[signals, keys, channels]``."""
    rows: Any
    signals: list[str] = []
    if isinstance(values, xr.DataArray) and "node" in values.indexes:
        signals = ["observation"] if "observation" in values.dims else []
        keys, rows = list(values.indexes["node"]), values.transpose(*signals, "node", ...)
    elif isinstance(values, pd.Series | pd.DataFrame):
        keys, rows = list(values.index), values
    elif isinstance(values, Mapping):
        keys = list(values)
        rows = [v.tolist() if isinstance(v, Tensor) else v for v in values.values()]
        if rows and all(isinstance(row, Mapping | pd.Series) for row in rows):
            rows = pd.DataFrame(list(map(dict, rows)))
    else:
        raise Kpnn2Error(
            "Values by name must be a dict, a Series or DataFrame indexed by simplex, or a "
            f"DataArray with a `node` axis, not {type(values).__name__}."
        )
    try:
        array = np.array(rows, dtype=np.float64)
    except (TypeError, ValueError):
        array = np.empty(())
    if array.ndim - len(signals) not in (1, 2):
        raise AlignmentError(
            "Each simplex needs a number, or as many numbers as the others. If a table has the "
            "vertices in columns, move them into its index with set_index."
        )
    array = array[..., None] if array.ndim - len(signals) == 1 else array
    finite = np.abs(array) <= torch.finfo().max
    if unfit := [keys[i] for i in np.flatnonzero(~finite.all(axis=(0, 2) if signals else 1))]:
        raise AlignmentError(
            f"The values of {preview(unfit)} are missing or infinite in "
            f"{torch.get_default_dtype()}. Fill them in, or scale them.",
            unfit,
        )
    return keys, array


def place(
    rows: np.ndarray, positions: Indices, registry: NameRegistry, fill: float | None
) -> Tensor:
    """``rows`` at their ``positions``, one for each simplex."""
    counts = np.bincount(positions, minlength=registry.num_nodes)
    if twice := registry.names_at(np.flatnonzero(counts > 1)).tolist():
        raise AlignmentError(
            f"{preview(twice)} is given more than once, perhaps with its vertices in another "
            "order. Keep one value for each simplex.",
            twice,
        )
    if fill is None and (missing := registry.names_at(np.flatnonzero(counts == 0)).tolist()):
        raise AlignmentError(
            f"{len(missing):,} of {len(counts):,} simplices have no value: {preview(missing)}. "
            "Add them, or pass `fill=0`.",
            missing,
        )
    if not isinstance(fill, int | float | np.number | None):
        raise Kpnn2Error(f"`fill` must be a number or None, not {type(fill).__name__}.")
    aligned = np.full((*rows.shape[:-2], len(counts), rows.shape[-1]), fill or 0, dtype=np.float64)
    aligned[..., positions, :] = rows
    return torch.from_numpy(aligned).to(torch.get_default_dtype())


def by_position(x: object, size: int, rank: int) -> Tensor:
    """A float tensor ``[..., size, channels]``, or ``[size]``, from a tensor or an array."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        x = torch.tensor(x.copy(), dtype=torch.get_default_dtype())
    if not isinstance(x, Tensor) or x.dim() == 0 or x.shape[-min(x.dim(), 2)] != size:
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise AlignmentError(
            f"Rank {rank} has {size:,} simplices, so `x` must be a tensor [{size}], [{size}, "
            f"channels] or [signals, {size}, channels], not {found}. For values by name, see align."
        )
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())
