"""DataFrames, AnnData and DataArrays, reduced to a matrix with named rows and columns."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from kpnn2_pyg.arguments import is_from, name_list, repeated, require
from kpnn2_pyg.data.backed import Backed
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, advice, brief, preview
from kpnn2_pyg.io.labels.joining import join_samples
from kpnn2_pyg.io.notes import Measurements
from kpnn2_pyg.registry import Indices, NameRegistry

if TYPE_CHECKING:
    import xarray as xr
    from anndata import AnnData

_SAMPLE_DIMS = ("sample", "samples", "observation", "obs", "cell", "cells")
_CHANNEL_DIMS = ("channel", "channels")
_ONLY_CHANNEL = "value"


@dataclass(frozen=True)
class Table:
    """A matrix with samples in rows. ``annotations`` holds what else is known per sample.

    The matrix is dense, sparse, a DataFrame or `Backed`. `take` and `frame` need it `in_memory`.
    """

    matrix: Any
    samples: list[str]
    features: list[str]
    annotations: Mapping[Any, Any] = field(default_factory=dict)

    @classmethod
    def in_memory(cls, data: Measurements) -> Self:
        """What `read_table` gave, as an array or a CSR matrix with its names."""
        if isinstance(data, pd.DataFrame):
            matrix, axes = data.to_numpy(), data.axes
        elif data.X is not None:
            matrix = data.X.tocsr() if hasattr(data.X, "tocsr") else np.asarray(data.X)
            axes = data.obs_names, data.var_names
        elif choices := [*filter(None, data.layers), *["raw"] * (data.raw is not None)]:
            fault = "The h5ad file has no X. Choose its matrix with `layer={}`; it has {}."
            raise Kpnn2Error(advice(fault, choices[0], preview(choices)))
        else:
            raise Kpnn2Error("The h5ad file has no X, and no layer. Export it with its values.")
        return cls(matrix, name_list(axes[0], "samples"), name_list(axes[1], "features"))

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, rows: Indices | slice | None = None, names: Iterable[str] | None = None) -> Self:
        """These samples, and the features of these names in the table's own order."""
        matrix, samples, features = self.matrix, self.samples, self.features
        if rows is not None:
            matrix, samples = matrix[rows], np.array(samples, object)[rows].tolist()
        if names is not None and not (kept := pd.Index(features).isin(names)).all():
            matrix, features = matrix[:, kept], list(compress(features, kept))
        return type(self)(matrix, samples, features)

    def frame(self) -> pd.DataFrame:
        values = self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.toarray()
        return pd.DataFrame(values, self.samples, self.features, copy=False)


def as_tables(
    data: object,
    registry: NameRegistry,
    *,
    layer: str | None,
    use_raw: bool,
    sample_dim: str | None,
    feature_dim: str | None,
) -> dict[str, Table]:
    """One table per channel."""
    several = isinstance(data, Mapping | list | tuple)
    given: list[tuple[str, Any]] = [(_ONLY_CHANNEL, data)]
    if isinstance(data, Mapping | list | tuple):
        parts = data.items() if isinstance(data, Mapping) else enumerate(data)
        given = [(str(name), part) for name, part in parts]
    if require(use_raw, bool, "use_raw") and layer is not None:
        raise Kpnn2Error("`layer` and `use_raw` both choose the matrix. Pass one of them.")
    if (use_raw or layer is not None) and not any(is_anndata(part) for _, part in given):
        raise Kpnn2Error("`layer` and `use_raw` apply to an AnnData only. Leave them out.")
    if (sample_dim, feature_dim) != (None, None) and not any(
        is_from(part, "xarray", "DataArray") for _, part in given
    ):
        raise Kpnn2Error(
            "`sample_dim` and `feature_dim` apply to a DataArray only. Leave them out."
        )

    tables: list[tuple[str, Table]] = []
    for name, part in given:
        if isinstance(part, Table):
            tables.append((name, part))
        elif isinstance(part, pd.DataFrame):
            names = name_list(part.index, "table.index"), name_list(part.columns, "table.columns")
            tables.append((name, Table(part, *names)))
        elif is_anndata(part):
            tables.append((name, _from_anndata(part, layer, use_raw)))
        elif is_from(part, "xarray", "DataArray"):
            for channel, table in _from_array(part, registry, sample_dim, feature_dim):
                full = name if channel is None else f"{name}/{channel}" if several else channel
                tables.append((full, table))
        else:
            raise Kpnn2Error(
                "The data must be a DataFrame, AnnData or DataArray, or a dict or list of them, "
                f"not {type(part).__name__}. Pass the table itself; to name an array's columns, "
                "use pd.DataFrame(x, columns=...)."
            )
    if not tables:
        raise Kpnn2Error("`table` has no channel. Give it at least one table.")
    if twice := repeated(name for name, _ in tables):
        raise AlignmentError(f"Several channels are named {preview(twice)}. Rename them.", twice)
    return dict(tables)


def in_sample_order(values: pd.Series, samples: pd.Index, what: str, fix: str) -> pd.Series:
    """``values``, joined by name to ``samples``, which may repeat."""
    if values.index.equals(samples):
        return values
    codes, names = samples.map(str).factorize()
    return values.iloc[join_samples(list(names), list(map(str, values.index)), what, fix)[codes]]


def is_anndata(value: object) -> bool:
    return is_from(value, "anndata", "AnnData")


def _from_anndata(adata: "AnnData", layer: str | None, use_raw: bool) -> Table:
    if use_raw and adata.raw is None:
        raise Kpnn2Error("The AnnData has no `.raw`. Leave out `use_raw`.")
    holder = adata.raw if use_raw else adata
    layers = [name for name in adata.layers if name is not None]
    if layer is None:
        matrix = Backed(adata, use_raw) if adata.isbacked else holder.X
    elif layer in layers:
        matrix = adata.layers[layer]
    else:
        raise Kpnn2Error(
            f"The AnnData has no layer {brief(layer)}; it has {preview(layers) or 'none'}.", [layer]
        )
    if matrix is None:
        raise Kpnn2Error(f"The AnnData has no X. Choose a `layer`: {preview(layers) or 'none'}.")
    if not isinstance(matrix, np.ndarray | Backed) and not hasattr(matrix, "tocsr"):
        raise Kpnn2Error(
            f"The AnnData holds its matrix as {type(matrix).__name__}, which cannot be read by "
            "row here. Call .to_memory(), or open an h5ad file with backed='r'."
        )
    names = name_list(adata.obs_names, "obs_names"), name_list(holder.var_names, "var_names")
    return Table(matrix, *names, adata.obs)


def _from_array(
    array: "xr.DataArray", registry: NameRegistry, sample_dim: Hashable, feature_dim: Hashable
) -> list[tuple[str | None, Table]]:
    dims = list(array.dims)
    if len(dims) not in (2, 3):
        raise AlignmentError(
            "A DataArray needs an axis of samples, one of features and at most one of channels, "
            f"not {preview(dims) or 'none'}. Select from or stack the others."
        )
    for argument, dim in (("sample_dim", sample_dim), ("feature_dim", feature_dim)):
        if dim is not None and dim not in dims:
            raise AlignmentError(f"`{argument}` must be one of {preview(dims)}, not {brief(dim)}.")
    if feature_dim is None:
        feature_dim = _feature_dim(array, [dim for dim in dims if dim != sample_dim], registry)
    elif feature_dim == sample_dim:
        raise AlignmentError("`sample_dim` and `feature_dim` must be different axes.")
    elif feature_dim not in array.coords:
        raise AlignmentError(
            f"Axis {brief(feature_dim)} has no coordinate, so its features have no names. Add "
            "them with assign_coords."
        )
    dims.remove(feature_dim)
    sample_dim = _sample_dim(dims) if sample_dim is None else sample_dim
    dims.remove(sample_dim)
    array = array.transpose(*dims, sample_dim, feature_dim)
    about = {name: c.to_numpy() for name, c in array.coords.items() if c.dims == (sample_dim,)}
    names = _axis_names(array, sample_dim), _axis_names(array, feature_dim)
    values = array.to_numpy()
    if not dims:
        return [(None, Table(values, *names, about))]
    return [
        (channel, Table(matrix, *names, about))
        for channel, matrix in zip(_axis_names(array, dims[0]), values, strict=True)
    ]


def _axis_names(array: "xr.DataArray", dim: Hashable) -> list[str]:
    return name_list(array.get_index(dim), str(dim))


def _feature_dim(array: "xr.DataArray", dims: list[Hashable], registry: NameRegistry) -> Hashable:
    inputs = set(registry.names_at(registry.inputs))
    found = [d for d in dims if d in array.coords and not inputs.isdisjoint(_axis_names(array, d))]
    if len(found) != 1:
        raise AlignmentError(
            f"{'Several' if found else 'None'} of the axes {preview(dims)} have a coordinate that "
            f"names the prior's inputs ({preview(sorted(inputs))}). Label the features with "
            "those names, or name their axis with `feature_dim`.",
            found,
        )
    return found[0]


def _sample_dim(dims: list[Hashable]) -> Hashable:
    named: list[Hashable] = [dim for dim in dims if dim in _SAMPLE_DIMS]
    found = dims if len(dims) == 1 else named or [dim for dim in dims if dim not in _CHANNEL_DIMS]
    if len(found) != 1:
        raise AlignmentError(
            f"Either of {preview(dims)} could be the axis of samples. Name it with `sample_dim`.",
            dims,
        )
    return found[0]
