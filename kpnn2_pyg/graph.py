"""A prior as a PyG graph: one row of ``x`` per node, in the registry's order.

A batch repeats those rows and edges for each sample. ``n_id`` holds each row's node position and
follows PyG's transforms, so it shows when nodes have moved.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.weak import WeakTensorKeyDictionary
from torch_geometric.data import Data

from kpnn2_pyg.errors import AlignmentError, preview
from kpnn2_pyg.registry import Indices, NameRegistry

T = TypeVar("T")

# What is known of a tensor until it changes. A loader hands out the same ones for every batch.
_known = WeakTensorKeyDictionary()


def prior_edges(registry: NameRegistry) -> Tensor:
    """A new ``edge_index`` of the prior, in the registry's edge order."""
    return torch.from_numpy(np.stack([registry.sources, registry.targets]))


def tile_edges(edge_index: Tensor, num_nodes: int, num_graphs: int) -> Tensor:
    """The ``edge_index`` of a batch of copies of one graph."""
    offsets = torch.arange(num_graphs, device=edge_index.device) * num_nodes
    return (edge_index[:, None, :] + offsets[:, None]).reshape(2, -1)


def check_graph(data: Data, expected: NameRegistry | None = None) -> tuple[NameRegistry, int]:
    """The registry and sample count of a ``Data`` or ``Batch`` whose rows are still in order."""
    found = getattr(data, "registry", None)
    registries = found if isinstance(found, list) else [found]
    if not registries or not isinstance(registry := registries[0], NameRegistry):
        raise AlignmentError(
            "The graph carries no registry, so its rows have no names. Make it with PriorDataset."
        )
    # The rows of a lifted graph are simplices, and its `x` may hold many signals.
    lifted = registry.layout == "simplicial"
    if lifted and any(other is not (expected or registry) for other in registries):
        raise AlignmentError(
            "The graphs come from different complexes or ranks, or from another than the model, "
            "so their rows have other names. Make them all with one cx.to_data(rank)."
        )
    if any(other is not registry for other in registries):
        raise AlignmentError("The batch mixes priors. Batch samples of one PriorDataset only.")
    if expected is not None and registry is not expected:
        raise AlignmentError(
            f"The graph comes from another prior than the model, with other "
            f"{_difference(registry, expected)}. Build the PriorDataset and the model from the "
            "same spec."
        )
    size, n_id = len(registries), getattr(data, "n_id", None)
    rows = size * registry.num_nodes
    if not isinstance(n_id, Tensor):
        raise AlignmentError(
            "The graph has no `n_id`, so the order of its nodes is unknown. Make it with "
            "PriorDataset, and keep that attribute."
        )
    if (
        n_id.shape != (rows,)
        or (data.x is not None and data.x.shape[int(lifted and data.x.dim() == 3)] != rows)
        or not (is_compiling() or remembered(n_id, size, lambda: _counts_up(n_id, size)))
    ):
        raise AlignmentError(
            "The graph's nodes were dropped, added or reordered, so its rows no longer match the "
            "prior's names. Use only transforms that keep every node in place."
        )
    return registry, size


def _difference(first: NameRegistry, second: NameRegistry) -> str:
    if unshared := sorted(set(first.names) ^ set(second.names)):
        return f"nodes: {preview(unshared)}"
    parts = {"edges": ("sources", "targets"), "widths": ("widths",), "signs": ("signs",)}
    for part, fields in parts.items() if first.names == second.names else ():
        if not all(np.array_equal(getattr(first, f), getattr(second, f)) for f in fields):
            return part
    return "layers, inputs or outputs"


def count_graphs(x: Tensor, registry: NameRegistry) -> int:
    """How many samples ``x`` ``[samples * nodes, channels]`` holds."""
    if x.dim() != 2 or x.shape[0] % registry.num_nodes:
        raise AlignmentError(
            f"Beside an edge_index, `x` must be [samples * {registry.num_nodes}, channels], one "
            f"row per node of the prior, not {list(x.shape)}. Take both from a PriorDataset."
        )
    return x.shape[0] // registry.num_nodes


def graphs_in(edge_index: Tensor, registry: NameRegistry) -> int:
    """How many samples an ``edge_index`` spans."""
    return int(edge_index.max()) // registry.num_nodes + 1 if edge_index.numel() else 1


def locate_edges(
    edge_index: Tensor, registry: NameRegistry, num_graphs: int, needed: Indices | None = None
) -> Tensor | None:
    """Where ``edge_index`` has each prior edge, ``[samples, edges]``; None if in the prior's order.

    Further edges are ignored. It is an error if one of the ``needed`` (by default all) is absent.
    """
    if not isinstance(edge_index, Tensor) or edge_index.dim() != 2 or len(edge_index) != 2:
        raise AlignmentError("`edge_index` must be a tensor [2, edges], as in a PriorDataset.")
    key = registry.fingerprint, num_graphs
    places, absent = remembered(edge_index, key, lambda: _search(edge_index, registry, num_graphs))
    if len(absent) and len(absent := absent if needed is None else np.intersect1d(absent, needed)):
        pairs = registry.edge_names(absent)
        raise AlignmentError(
            f"`edge_index` lacks the prior's edge {preview(pairs)}. This layer has a weight for "
            "each, so give it the prior's own edge_index, for every sample. To silence an edge, "
            "mask it.",
            pairs,
        )
    return places


def weights_in_prior_order(
    edge_weight: object, edge_index: Any, registry: NameRegistry, num_graphs: int, needed: Indices
) -> Tensor:
    """A weight per edge of ``edge_index`` as ``[samples, edges]``, as `locate_edges` finds them."""
    positions = locate_edges(edge_index, registry, num_graphs, needed)
    count = edge_index.shape[1]
    if not isinstance(edge_weight, Tensor) or edge_weight.shape not in ((count,), (count, 1)):
        raise AlignmentError(
            f"`edge_weight` must be a tensor with one value for each of the {count:,} edges of "
            "`edge_index`."
        )
    flat = edge_weight.flatten()
    return flat.view(num_graphs, -1) if positions is None else flat[positions]


def edge_weight_of(x: Tensor | Data, edge_weight: Tensor | None) -> Tensor | None:
    """The given weights, or else those of a ``Data`` or ``Batch``."""
    return x.edge_weight if edge_weight is None and isinstance(x, Data) else edge_weight


def match_edges(wanted: Tensor, edge_index: Tensor, num_nodes: int) -> Tensor:
    """The first position in ``edge_index`` of each wanted edge, or -1."""
    if edge_index.shape[1] == 0:
        return torch.full_like(wanted[0], -1)
    keys, order = (edge_index[1].long() * num_nodes + edge_index[0]).sort(stable=True)
    sought = wanted[1].long() * num_nodes + wanted[0]
    found = torch.searchsorted(keys, sought).clamp_(max=len(keys) - 1)
    return torch.where(keys[found] == sought, order[found], -1)


def _search(found: Tensor, registry: NameRegistry, graphs: int) -> tuple[Tensor | None, Indices]:
    """What `locate_edges` returns, and the prior's edges that some sample lacks."""
    wanted = tile_edges(prior_edges(registry).to(found.device), registry.num_nodes, graphs)
    if torch.equal(found, wanted):
        return None, np.zeros(0, dtype=np.int64)
    rows = max(graphs, graphs_in(found, registry)) * registry.num_nodes
    places = match_edges(wanted, found, rows).view(graphs, registry.num_edges)
    return places, np.flatnonzero((places < 0).any(dim=0).cpu().numpy())


def _counts_up(n_id: Tensor, size: int) -> bool:
    rows = n_id.reshape(size, -1)
    return torch.equal(rows, torch.arange(rows.shape[1], device=n_id.device).expand_as(rows))


def remembered(tensor: Tensor, key: object, compute: Callable[[], T]) -> T:
    """``compute()``, kept until ``tensor`` or ``key`` changes. It must not hold ``tensor``."""
    if tensor.is_inference():
        return compute()
    stamp = key, tensor._version
    entry = _known.get(tensor)
    if entry is None or entry[0] != stamp:
        with torch.inference_mode(False):
            entry = _known[tensor] = stamp, compute()
    return entry[1]
