"""The tensors that all samples have in common, and their batched form, built once."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kpnn2_pyg.data.edges import align_edges
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, brief
from kpnn2_pyg.graph import prior_edges, tile_edges
from kpnn2_pyg.registry import NameRegistry


class SharedTensors:
    """``edge_index``, ``n_id`` and any further graphs of one sample."""

    def __init__(self, registry: NameRegistry, graphs: Mapping[str, object] | None) -> None:
        if graphs is not None and not isinstance(graphs, Mapping):
            raise Kpnn2Error("`graphs` must be a dict, such as {'ppi': align_edges(ppi, spec)}.")
        self.registry = registry
        self.tensors = {
            "edge_index": prior_edges(registry),
            "n_id": torch.arange(registry.num_nodes),
        }
        for name, graph in (graphs or {}).items():
            self.tensors |= _graph_tensors(name, graph, registry)
        # A version, and a tensor per batch size. All are views of the largest, and share it.
        self._tiles: dict[tuple[str, torch.device, bool], tuple[int, dict[int, Tensor]]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_tiles": {}}

    def batched(self, key: str, size: int, device: torch.device, pinned: bool) -> Tensor:
        """Attribute ``key`` of a batch: the same object each time, until someone changes it."""
        version, views = self._tiles.get((key, device, pinned), (0, {}))
        largest = max(views, default=0)
        # Tensors made in inference mode have no version, and could not be used in training.
        with torch.inference_mode(False):
            if size > largest or views[largest]._version != version:
                whole = self._tile(key, size, device)
                views = {size: whole.pin_memory() if pinned else whole}
                self._tiles[key, device, pinned] = views[size]._version, views
            elif size not in views:
                whole, extra = views[largest], int(key == "ptr")
                views[size] = whole[..., : (whole.shape[-1] - extra) // largest * size + extra]
        return views[size]

    def _tile(self, key: str, size: int, device: torch.device) -> Tensor:
        nodes = self.registry.num_nodes
        if key == "ptr":
            return torch.arange(size + 1, device=device) * nodes
        if key == "batch":
            return torch.arange(size, device=device)[:, None].repeat(1, nodes).view(-1)
        single = self.tensors[key].to(device)
        return tile_edges(single, nodes, size) if key.endswith("_index") else single.repeat(size)


def _graph_tensors(name: object, graph: object, registry: NameRegistry) -> dict[str, Tensor]:
    # PyG drops keys that start with "_", and offsets those that hold "batch" or "index".
    if (
        not (isinstance(name, str) and name.isidentifier())
        or name.startswith("_")
        or name == "edge"
        or any(word in name for word in ("batch", "index"))
    ):
        raise Kpnn2Error(
            f"A graph cannot be called {brief(name)}. Use a name such as 'ppi', which becomes "
            "`ppi_index`: not 'edge', without 'batch' or 'index', and no underscore first.",
            [name],
        )
    edge_index, weight = graph if isinstance(graph, tuple) and len(graph) == 2 else (graph, None)
    if not isinstance(edge_index, Tensor):
        edge_index, weight = align_edges(graph, registry), None
    if (
        edge_index.dim() != 2
        or len(edge_index) != 2
        or edge_index.dtype not in (torch.int32, torch.int64)
        or not ((edge_index >= 0) & (edge_index < registry.num_nodes)).all()
    ):
        raise AlignmentError(
            f"Graph {brief(name)} must be an integer tensor [2, edges] of positions below "
            f"{registry.num_nodes:,}. Make it with align_edges, for this prior and one sample.",
            [name],
        )
    tensors = {f"{name}_index": edge_index.to("cpu", torch.int64).contiguous().clone()}
    if weight is not None:
        if not isinstance(weight, Tensor) or weight.shape != edge_index.shape[1:]:
            raise AlignmentError(
                f"Graph {brief(name)} needs a tensor with one weight per edge. Make both with "
                "align_edges(..., weight=).",
                [name],
            )
        tensors[f"{name}_weight"] = weight.detach().to("cpu", torch.float32, copy=True)
    return tensors
