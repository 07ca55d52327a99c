"""Names for a tensor that has a value per simplex, or per pair of neighbours."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor
from torch_geometric.data import Data

from kpnn2_pyg.arguments import require
from kpnn2_pyg.data.axes import are_axis_names, edge_labels, labelled
from kpnn2_pyg.errors import AlignmentError, brief
from kpnn2_pyg.registry import NameRegistry

Dims = Sequence[str] | None


def label_simplices(values: Tensor, data: Data | NameRegistry, dims: Dims = None) -> xr.DataArray:
    """Name the rows of an output, a gradient or a node mask.

    Parameters
    ----------
    values, dims
        One, two and three axes mean ``node``, ``(node, channel)`` and ``(observation, node,
        channel)``. Name any others with ``dims``.
    data
        The graph that the values came from, or ``cx.registry(rank)``. For a batch, whose complexes
        may differ, the coordinate ``graph`` says where each row belongs.

    Returns
    -------
    DataArray
        A detached CPU copy, whose axis ``node`` has names such as ``"a|b"``.

    Examples
    --------
    >>> cx = kp.lift([("a", "b", "c")])
    >>> kp.label_simplices(torch.tensor([1.0, 2.0, 3.0]), cx.registry(1)).sel(node="a|c").item()
    2.0
    """
    names, graphs = _row_names(data)
    about = {} if graphs is None else {"graph": graphs}
    return _named(values, dims, ("node", "channel"), names, about)


def label_pairs(values: Tensor, data: Data, dims: Dims = None) -> xr.DataArray:
    """Name attention weights or an edge mask by ``source``, ``target`` and ``neighbourhood``.

    Parameters
    ----------
    values, dims
        One, two and three axes mean ``edge``, ``(edge, head)`` and ``(observation, edge, head)``.
        Name any others with ``dims``.
    data
        The graph or batch that the values came from.

    Returns
    -------
    DataArray
        A detached CPU copy, whose axis ``edge`` is indexed by those three.

    Examples
    --------
    >>> data = kp.lift([("a", "b", "c")]).to_data(rank=1, x=torch.ones(3, 1))
    >>> _, weights = kp.SANConv(1, 4)(data, need_weights=True)
    >>> kp.label_pairs(weights, data).sel(target="a|b", neighbourhood="up").source.values.tolist()
    ['a|b', 'a|c', 'b|c']
    """
    names, graphs = _row_names(require(data, Data, "data"))
    if "edge_type" not in data:
        raise AlignmentError("The graph has no `edge_type`. Make it with cx.to_data(rank).")
    ends, types = data.edge_index.cpu().numpy(), data.edge_type.cpu().numpy()
    more = {} if graphs is None else {"graph": graphs[ends[1]]}
    return _named(values, dims, ("edge", "head"), edge_labels(names, ends, types, **more), {})


def _row_names(data: Data | NameRegistry) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's name and, in a batch, its graph. Names follow ``n_id``, as into a subgraph."""
    if isinstance(data, NameRegistry):
        return data.names_at(np.arange(data.num_nodes)), None
    registry, n_id, batch = (getattr(data, key, None) for key in ("registry", "n_id", "batch"))
    if isinstance(n_id, Tensor) and len(n_id) == data.num_nodes:
        positions = n_id.cpu().numpy()
        if isinstance(registry, NameRegistry):
            return registry.names_at(positions), None
        if isinstance(registry, list) and isinstance(batch, Tensor):
            graphs = batch.cpu().numpy().copy()
            starts = np.cumsum([0, *(one.num_nodes for one in registry)])
            names = np.concatenate([_row_names(one)[0] for one in registry])
            return names[starts[graphs] + positions], graphs
    raise AlignmentError(
        "The rows have no names. Pass a graph from cx.to_data(rank) that still has its `registry` "
        "and `n_id`, a batch of those, or cx.registry(rank)."
    )


def _named(
    values: Tensor, dims: Dims, axes: tuple[str, str], names: pd.Index, about: dict[str, np.ndarray]
) -> xr.DataArray:
    axis, size, count = axes[0], len(names), require(values, Tensor, "values").dim()
    if dims is None:
        dims = {1: [axis], 2: axes, 3: ["observation", *axes]}.get(count, ())
    if not are_axis_names(dims, count, axis) or values.shape[list(dims).index(axis)] != size:
        raise AlignmentError(
            f"Values of shape {list(values.shape)} do not fit the axes {brief(dims)} with {size:,} "
            f"entries along '{axis}'. Pass the graph they came from, and name their axes in `dims`."
        )
    array = values.detach().to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True)
    return labelled(array.numpy(), list(dims), {axis: names}, **about)
