"""One edge mask over a model's layers, ours and PyG's, matched by each edge's two ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.explain.model_call import assigned, modules_of
from kpnn2_pyg.graph import locate_edges, match_edges, prior_edges, tile_edges
from kpnn2_pyg.nn.base.named import NamedLayer
from kpnn2_pyg.pyg_private import Explainable, stored_attention
from kpnn2_pyg.registry import Indices, NameRegistry
from kpnn2_pyg.simplicial.conv import SANConv

# (layer, the explained graph's position of each of its edges or -1, arguments, messages)
MessageHook = Callable[[MessagePassing, Tensor, dict[str, Any], Tensor], Tensor | None]


class ExplainedGraph:
    """The ``edge_index`` that masks refer to: of all ``samples``, or of one that they share."""

    def __init__(
        self, edge_index: Tensor, registry: NameRegistry, samples: int, shared: bool
    ) -> None:
        self.edge_index, self.registry, self.samples = edge_index, registry, samples
        self.graphs = 1 if shared else samples

    def from_model(self, values: Tensor) -> Tensor:
        """A value per pair that a SAN is given, as one per edge of this graph."""
        edges = self.edge_index.shape[1]
        return values[:edges].repeat(max(1, edges // max(1, len(values))))

    @contextmanager
    def masked(self, model: nn.Module, mask: Tensor) -> Iterator[None]:
        """Scale each message by its edge's entry. Edges outside this graph are left alone."""
        positions = locate_edges(self.edge_index, self.registry, self.graphs)
        prior_mask = mask.view(self.graphs, -1) if positions is None else mask[positions]
        padded = torch.cat([mask, mask.new_ones(1)])
        every_sample = mask.expand(self.samples // self.graphs, -1)

        def scale(layer: MessagePassing, places: Tensor, _: object, messages: Tensor) -> Tensor:
            trailing = messages.dim() - 1 - layer.node_dim % messages.dim()
            return messages * padded[places].view(*places.shape, *[1] * trailing).to(messages)

        with ExitStack() as stack:
            for layer in _explained(model, NamedLayer):
                stack.enter_context(assigned(layer, "prior_mask", prior_mask))
            for layer in _explained(model, SANConv):
                stack.enter_context(assigned(layer, "pair_mask", every_sample))
            stack.enter_context(self._watching(model, scale))
            yield

    def add_edges_read_by(self, model: nn.Module, run: Callable[[], Tensor]) -> None:
        """Take in the edges of further graphs on the same nodes that PyG's layers are given."""
        layers, found = _pyg_layers(model), []

        def note(layer: MessagePassing, inputs: Any) -> None:
            edges = self._edges_of(layer, inputs)[0] if _is_edge_index(inputs[0]) else None
            if edges is not None:
                found.append(edges)

        if layers:
            with ExitStack() as stack, torch.no_grad():
                for layer in layers:
                    stack.enter_context(layer.register_propagate_forward_pre_hook(note))
                run()
        if found:
            edges = torch.cat(found, dim=1)
            edges = edges % self.registry.num_nodes if self.graphs == 1 else edges
            # Self-loops that a layer adds are part of the layer.
            others = edges[:, (self._places(edges) < 0) & (edges[0] != edges[1])]
            if others.numel():
                size = self.graphs * self.registry.num_nodes
                keys = (others[0] * size + others[1]).unique()
                others = torch.stack([keys // size, keys % size]).to(self.edge_index)
                self.edge_index = torch.cat([self.edge_index, others], dim=1)

    @contextmanager
    def attention(self, model: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Collects each attention layer's edge positions and coefficients ``[edges, heads]``."""
        found: list[tuple[Tensor, Tensor]] = []

        def from_pyg(layer: MessagePassing, places: Tensor, arguments: Any, _: Tensor) -> None:
            alpha = arguments.get("alpha", stored_attention(layer))
            if alpha is not None:
                found.append((places.flatten(), alpha.detach().reshape(places.numel(), -1)))

        def from_ours(alpha: Tensor, edges: Indices) -> None:
            own = prior_edges(self.registry).to(alpha.device)[:, edges.clip(min=0)]
            places = self._places(tile_edges(own, self.registry.num_nodes, self.samples))
            added = torch.tensor(edges < 0, device=places.device).repeat(self.samples)
            found.append((places.masked_fill(added, -1), alpha.flatten(0, 1)))

        def from_san(layer: SANConv, inputs: Any, _: Tensor) -> None:
            alpha = inputs[0]["alpha"].unflatten(1, (-1, layer.heads)).transpose(0, 1).flatten(0, 1)
            places = torch.arange(len(alpha), device=alpha.device) % self.edge_index.shape[1]
            found.append((places, alpha.detach()))

        with ExitStack() as stack:
            for layer in _explained(model, SANConv):
                stack.enter_context(layer.register_message_forward_hook(from_san))
            for layer in _explained(model, NamedLayer):
                if layer.slots is not None:
                    stack.enter_context(assigned(layer, "attention_sink", from_ours))
            stack.enter_context(self._watching(model, from_pyg))
            yield found

    def _places(self, edges: Tensor) -> Tensor:
        nodes = self.registry.num_nodes
        if self.graphs == 1:
            edges = edges % nodes
        if torch.equal(edges, self.edge_index):
            return torch.arange(edges.shape[1], device=edges.device)
        return match_edges(edges, self.edge_index, self.graphs * nodes)

    @contextmanager
    def _watching(self, model: nn.Module, hook: MessageHook) -> Iterator[None]:
        """Call ``hook`` on the messages of PyG's own layers, self-loops they add included."""
        places: dict[MessagePassing, Tensor | None] = {}

        def after_message(layer: MessagePassing, inputs: Any, messages: Tensor) -> Tensor | None:
            found = places[layer]
            return None if found is None else hook(layer, found, inputs[0], messages)

        def before_propagate(layer: MessagePassing, inputs: Any) -> None:
            if not _is_edge_index(inputs[0]):
                raise Kpnn2Error(
                    f"{type(layer).__name__} gets a sparse matrix, which cannot be masked. Give it "
                    "an edge_index, or set its `explain` to False."
                )
            edges, shape = self._edges_of(layer, inputs)
            places[layer] = None if edges is None else self._places(edges).view(shape)

        with ExitStack() as stack:
            for layer in _pyg_layers(model):
                stack.enter_context(assigned(layer, "fuse", False))
                stack.enter_context(layer.register_propagate_forward_pre_hook(before_propagate))
                stack.enter_context(layer.register_message_forward_hook(after_message))
            yield

    def _edges_of(
        self, layer: MessagePassing, inputs: Any
    ) -> tuple[Tensor | None, tuple[int, ...]]:
        """A call's edges for all samples, and the shape of a value per message."""
        edges, _, arguments = inputs
        edges = torch.stack([edges[0], edges[1]]).as_subclass(Tensor)
        x = arguments.get("x", next(iter(arguments.values()), None))
        x = x[0] if isinstance(x, tuple | list) else x
        nodes = self.registry.num_nodes
        rows = x.shape[layer.node_dim] if isinstance(x, Tensor) else self.samples * nodes
        if rows == self.samples * nodes:
            return edges, (edges.shape[1],)
        if rows == nodes:
            return tile_edges(edges, nodes, self.graphs), (self.graphs, edges.shape[1])
        return None, ()  # A pooled or unrelated graph.


def _is_edge_index(edges: object) -> bool:
    return isinstance(edges, Tensor) and edges.layout == torch.strided


def _explained(model: nn.Module, kind: type[nn.Module]) -> list[Any]:
    return [m for m in modules_of(model, kind) if getattr(m, "explain", None) is not False]


def _pyg_layers(model: nn.Module) -> list[MessagePassing]:
    return [m for m in _explained(model, MessagePassing) if not isinstance(m, Explainable)]
