"""Names on the axes of an array of results: the one place that builds a ``DataArray``."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from xarray.core.indexes import PandasMultiIndex
from xarray.indexes import PandasIndex

from kpnn2_pyg.arguments import is_ordered, repeated

_NEIGHBOURHOODS = np.array(["down", "up"], dtype=object)


def are_axis_names(dims: Any, count: int, needed: str) -> bool:
    """Whether ``dims`` lists ``count`` different names, with ``needed`` among them."""
    names = list(dims) if is_ordered(dims) else []
    is_text = all(isinstance(name, str) for name in names)
    return len(names) == count and is_text and not repeated(names) and needed in names


def labelled(
    values: np.ndarray, dims: Sequence[str], labels: Mapping[str, ArrayLike], **about: np.ndarray
) -> xr.DataArray:
    """``values`` with ``labels`` on its axes; an axis that has none is numbered.

    ``about`` describes the entries of the axis ``node``, or else ``edge``.
    """
    along = "node" if "node" in labels else "edge"
    variables = {k: xr.Variable(along, v, fastpath=True) for k, v in about.items() if k not in dims}
    # Ready-made indexes spare xarray most of its checks, which cost more than the labelling.
    indexes: dict[Hashable, xr.Index] = {}
    for dim, size in zip(dims, values.shape, strict=True):
        index = _index(labels[dim] if dim in labels else np.arange(size), dim)
        variables |= (made := index.create_variables())
        indexes |= dict.fromkeys(made, index)
    data = xr.Variable(dims, values, fastpath=True)
    return xr.DataArray(data, variables, indexes=indexes, fastpath=True)


def edge_labels(
    names: np.ndarray, ends: np.ndarray, types: np.ndarray | None = None, **more: np.ndarray
) -> pd.MultiIndex:
    """The labels of the axis ``edge``. ``ends`` index ``names``; ``types`` are a complex's."""
    levels = {"source": names[ends[0]], "target": names[ends[1]]}
    levels |= more if types is None else {"neighbourhood": _NEIGHBOURHOODS[types], **more}
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))


def _index(labels: ArrayLike, dim: str) -> PandasIndex:
    if isinstance(labels, pd.MultiIndex):
        return PandasMultiIndex(labels, dim)
    if dim != "node":
        return PandasIndex(labels, dim)
    names = pd.Index(labels, dtype=object)
    return (PandasIndex if names.is_unique else NodeIndex)(names, dim)


class NodeIndex(PandasIndex):
    """An index on which wide nodes repeat.

    Selecting a list of names gives all units of each; a plain index would refuse.
    """

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> Any:
        (wanted,) = labels.values()
        if isinstance(wanted, slice) or np.ndim(wanted) != 1 or np.asarray(wanted).dtype == bool:
            return super().sel(labels, method, tolerance)
        names = np.asarray(wanted, dtype=object)
        positions, missing = self.index.get_indexer_non_unique(names)
        if len(missing):
            raise KeyError(f"no node named {names[missing][:5].tolist()}")
        return xr.IndexSelResult({self.dim: positions})

    def isel(self, indexers: Mapping[Any, Any]) -> PandasIndex | None:
        """Once names are unique again, a plain index, which aligns with any other."""
        found = super().isel(indexers)
        if found is None or not found.index.is_unique:
            return found
        return PandasIndex(found.index, found.dim, found.coord_dtype)
