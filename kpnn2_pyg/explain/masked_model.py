"""The stand-in that PyG's explainer algorithms work on, in place of the model."""

from contextlib import ExitStack
from functools import cached_property

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.explain.config import MaskType
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.explain.masked_stack import MaskedStack
from kpnn2_pyg.explain.masking import ExplainedGraph
from kpnn2_pyg.explain.model_call import ModelCall, modules_of
from kpnn2_pyg.explain.probes import NodeGates, NodeLocator, NodeRecorder
from kpnn2_pyg.graph import tile_edges
from kpnn2_pyg.nn.rows import NodeRows, input_rows
from kpnn2_pyg.pyg_private import edge_mask


class _Receiver(NodeRows):
    """Takes an algorithm's edge mask, and shows it embeddings and attention."""

    def show_attention(self, edge_index: Tensor, alpha: Tensor) -> None:
        self.propagate(edge_index, alpha=alpha, size=(int(edge_index.max()) + 1,) * 2)

    def message(self, alpha: Tensor) -> Tensor:
        return alpha


class MaskedModel(nn.Module):
    """The model as an algorithm sees it: its ``x`` holds the node masks."""

    model: nn.Module
    embeddings: Tensor | None = None
    reduce: str | None = None

    def __init__(
        self, model: nn.Module, call: ModelCall, cohort: bool, node_mask_type: MaskType | None
    ) -> None:
        super().__init__()
        # Not a submodule, so that no algorithm finds its layers.
        self.__dict__["model"] = model
        self.call, self.node_mask_type = call, node_mask_type
        self.locator = NodeLocator(model, call)
        self.receiver = _Receiver(call.registry)
        samples, nodes = len(call.features), call.registry.num_nodes
        if samples == 0:
            raise Kpnn2Error("There are no samples to explain.")
        edges = call.edges(1 if cohort else samples)
        if cohort:
            edges = edges[:, edges[0] < nodes]
            if call.lifted and not call.static:
                _check_same_pairs(call.graph, edges, nodes, samples)
        elif call.static:
            edges = tile_edges(edges, nodes, samples)
        self.graph = ExplainedGraph(edges, call.registry, samples, cohort)
        if not call.lifted:
            self.graph.add_edges_read_by(model, lambda: call.run(model, call.features))

    def ones(self) -> Tensor:
        features, per_node = self.call.features, self.node_mask_type in (None, MaskType.object)
        rows = self.graph.graphs * self.call.registry.num_nodes
        return features.new_ones(rows, 1 if per_node else features.shape[2])

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        if self.embeddings is not None:
            self.receiver(self.embeddings)
        if self.reduce is not None:
            return self._attend(self.reduce)
        masks = None if self.node_mask_type is None else x, edge_mask(self.receiver)
        if self._whole is not None and all(m is None or self._whole.takes(m) for m in masks):
            return self._whole(*masks)
        return self.run(*masks)

    @cached_property
    def _whole(self) -> MaskedStack | None:
        gates = self.node_mask_type != MaskType.common_attributes
        return MaskedStack.build(self.model, self.call, self.graph, gates)

    def run(self, node_mask: Tensor | None, mask: Tensor | None) -> Tensor:
        features, registry = self.call.features, self.call.registry
        with ExitStack() as stack:
            if node_mask is not None:
                rows = node_mask.to(features).expand(self.graph.graphs * registry.num_nodes, -1)
                rows = rows.reshape(self.graph.graphs, registry.num_nodes, -1)
                features = features * input_rows(rows, registry)
                if self.node_mask_type != MaskType.common_attributes:
                    stack.enter_context(self.locator.probed(NodeGates(rows.mean(dim=2), registry)))
            if mask is not None:
                stack.enter_context(self.graph.masked(self.model, mask))
            return self.call.run(self.model, features)

    @torch.no_grad()
    def embed(self) -> Tensor:
        """Node rows for ``PGExplainer``: the last layer's that has them, else the nodes' values."""
        call, registry = self.call, self.call.registry
        samples, nodes = len(call.features), registry.num_nodes
        outputs: list[object] = []
        with ExitStack() as stack:
            for layer in modules_of(self.model, MessagePassing):
                keep = layer.register_forward_hook(lambda _, __, out: outputs.append(out))
                stack.enter_context(keep)
            with self.locator.probed(recorder := NodeRecorder()):
                call.run(self.model, call.features)
        shapes = (samples * nodes,), (samples, nodes)
        if fitting := [o for o in outputs if isinstance(o, Tensor) and o.shape[:-1] in shapes]:
            rows = fitting[-1].reshape(samples, nodes, -1)
        else:
            rows = call.all_rows(call.features).sum(dim=2, keepdim=True)
            for values, units in zip(recorder.values, recorder.units, strict=True):
                summed = values.reshape(samples, len(units), -1).sum(dim=2, keepdim=True)
                rows[:, registry.owners(units)[0]] = summed.to(rows)
        return (rows.flatten(0, 1) if self.graph.graphs == samples else rows.mean(dim=0)).float()

    def _attend(self, reduce: str) -> Tensor:
        """Show each edge's attention, over heads and layers; a cohort's is the mean."""
        with self.graph.attention(self.model) as found:
            out = self.call.run(self.model, self.call.features)
        edges, means, owned = self.graph.edge_index, [], []
        for places, alpha in found:
            inside = places >= 0
            by_edge = scatter(alpha[inside], places[inside], 0, edges.shape[1], "mean")
            by_edge = getattr(torch, reduce)(by_edge, dim=1)
            owned.append(places[inside].unique())
            means.append((by_edge[0] if isinstance(by_edge, tuple) else by_edge)[owned[-1]])
        if found:
            scores = scatter(torch.cat(means), torch.cat(owned), 0, edges.shape[1], reduce)
            self.receiver.show_attention(edges, scores[:, None])
        return out


def _check_same_pairs(batch: Data, edges: Tensor, nodes: int, samples: int) -> None:
    """Pairs of simplices are matched by position, as two may have the same ends."""
    types = batch.edge_type[: edges.shape[1]].repeat(samples)
    tiled = tile_edges(edges, nodes, samples)
    if not (torch.equal(batch.edge_index, tiled) and torch.equal(batch.edge_type, types)):
        raise Kpnn2Error(
            "A cohort's graphs must list the same pairs. Make them with one cx.to_data."
        )
