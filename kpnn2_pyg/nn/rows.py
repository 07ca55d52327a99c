"""Between PyG's form, one row per node and sample, and the layers' own."""

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch_geometric.data import Data

from kpnn2_pyg.errors import AlignmentError, Kpnn2Error
from kpnn2_pyg.graph import check_graph, count_graphs, locate_edges
from kpnn2_pyg.kernels.resident import recent
from kpnn2_pyg.pyg_private import Explainable
from kpnn2_pyg.registry import NameRegistry


def node_rows(
    x: Tensor | Data, edge_index: Tensor | None, registry: NameRegistry
) -> tuple[Tensor, Tensor | None, int]:
    """``[samples, nodes, channels]``, the ``edge_index``, and how many samples that spans."""
    if isinstance(x, Data):
        check_graph(x, registry)
        x, edge_index = x.x, x.edge_index if edge_index is None else edge_index
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise Kpnn2Error(f"Node features must be a floating-point tensor, not {found}.")
    if x.dim() == 3 and x.shape[1] == registry.num_nodes:
        return x, edge_index, 1
    graphs = count_graphs(x, registry)
    return x.reshape(graphs, registry.num_nodes, x.shape[1]), edge_index, graphs


def input_rows(rows: Tensor, registry: NameRegistry) -> Tensor:
    """The input nodes' rows. In layers they come first, so no copy is needed."""
    if registry.layout == "layered":
        return rows[:, : len(registry.inputs)]
    return rows.index_select(1, recent(torch.tensor(registry.inputs, device="cpu"), rows.device))


def input_matrix(
    x: Tensor | Data, edge_index: Tensor | None, registry: NameRegistry
) -> tuple[Tensor, Tensor | None]:
    """``[samples, inputs]`` from a graph with one channel, and its checked ``edge_index``."""
    rows, edge_index, graphs = node_rows(x, edge_index, registry)
    if rows.shape[2] != 1:
        raise AlignmentError(
            f"This layer takes one feature per node, not {rows.shape[2]}. Build a HopStack with "
            "channels=dataset.channels, combine them first, or use HopConv."
        )
    if edge_index is not None and not is_compiling():
        locate_edges(edge_index, registry, graphs)
    return input_rows(rows.squeeze(2), registry), edge_index


class NodeRows(Explainable):
    """Passes node rows on, so that ``PGExplainer`` finds them as the last layer's output."""

    def __init__(self, registry: NameRegistry) -> None:
        super().__init__()
        self.registry = registry

    def forward(self, rows: Tensor) -> Tensor:
        return rows

    def show(self, values: Tensor) -> None:
        """Call the module with ``values`` ``[samples, units]``, a node's units side by side."""
        registry = self.registry
        nodes, numbers = map(torch.from_numpy, registry.owners(np.arange(values.shape[1])))
        rows = values.new_zeros(len(values), registry.num_nodes, int(registry.widths.max()))
        rows[:, nodes, numbers] = values
        self(rows.flatten(0, 1))
