"""A plain `HopStack` under an explainer's masks, as one kernel call.

An algorithm calls the model hundreds of times with the same samples and weights. A mask per sample
gives each sample its own weights, so the samples become one plan over as many copies of the prior.
"""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from kpnn2_pyg.explain.masking import ExplainedGraph
from kpnn2_pyg.explain.model_call import ModelCall
from kpnn2_pyg.explain.naming import final_nodes
from kpnn2_pyg.graph import locate_edges
from kpnn2_pyg.kernels.activations import Formula
from kpnn2_pyg.kernels.autograd import run_plan
from kpnn2_pyg.kernels.columns import permuted, unpermuted
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.support import has_kernel
from kpnn2_pyg.kernels.thresholds import MOST_EXPLAINED_UNITS
from kpnn2_pyg.nn.stack.fusing import edge_units, joined_parameters
from kpnn2_pyg.nn.stack.model import HopStack
from kpnn2_pyg.nn.stack.paths import shared_formula
from kpnn2_pyg.pyg_private import children, is_hooked


class MaskedStack:
    """The outputs of a frozen stack in evaluation mode, from a node mask and an edge mask."""

    @classmethod
    def build(
        cls, model: nn.Module, call: ModelCall, graph: ExplainedGraph, gates: bool
    ) -> Self | None:
        """None unless the model is a stack that fuses. With ``gates``, hidden nodes are masked."""
        if type(model) is not HopStack or is_hooked(model) or is_hooked(model.rows):
            return None
        hops = children(model, "hops")
        x, formula = call.features, shared_formula(list(model.acts))
        is_plain = (
            (model.norms, model.mix, model.probe) == (None, None, None)
            and model._joined.change_in(hops) is None
            and all(hop.explain is not False for hop in hops)
            and not call.arguments
            and call.edge_weight is None
            and x.is_cpu
            and has_kernel(x)
            and (x.shape[2], x.dtype) == (1, hops[0].weight.dtype)
            and (
                graph.graphs == 1 or graph.graphs * call.registry.num_units <= MOST_EXPLAINED_UNITS
            )
        )
        return cls(model, x, graph, gates, formula) if formula and is_plain else None

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self, stack: HopStack, x: Tensor, graph: ExplainedGraph, gates: bool, formula: Formula
    ) -> None:
        registry, copies, hops = graph.registry, graph.graphs, children(stack, "hops")
        self.stack, self.samples, self.copies, self.gates = stack, len(x), copies, gates
        self.x = x.reshape(len(x) // copies, -1)
        self.plan = _copied(stack, copies)._replace(activation=formula[0], slope=formula[1])
        weight, bias = joined_parameters(hops)
        weight = permuted(weight, stack._joined.sorting)
        self.weight, self.bias = (
            weight.repeat(copies),
            None if bias is None else bias.repeat(copies),
        )

        # Where the masks have the factor of each input, row and weight of the plan.
        nodes, inputs = registry.owners(np.arange(registry.num_units))[0], x.shape[1]
        self.inputs, self.rows = (
            torch.from_numpy(_tile(part, registry.num_nodes, copies))
            for part in (nodes[:inputs], nodes[inputs:])
        )
        is_unscored = np.isin(nodes[inputs:], final_nodes(registry), kind="table")
        self.is_unscored = torch.from_numpy(np.tile(is_unscored, copies))
        self.edges = locate_edges(graph.edge_index, registry, copies)
        if registry.num_units != registry.num_nodes:
            edges = np.concatenate(
                [hop.slots.edges[hop.slots.by_target] for hop in stack.spec.hops]
            )
            tiled = torch.from_numpy(_tile(edges, registry.num_edges, copies))
            self.edges = tiled if self.edges is None else self.edges.take(tiled)

    def takes(self, mask: Tensor) -> bool:
        return mask.dtype == self.x.dtype and mask.is_cpu and has_kernel(mask)

    def __call__(self, node_mask: Tensor | None, edge_mask: Tensor | None) -> Tensor:
        """The masks are ``[graphs * nodes, 1]`` and ``[edges]``, as PyG has them."""
        x, weight, gate = self.x, self.weight, None
        if node_mask is not None:
            x = x * node_mask.take(self.inputs)
            if self.gates:
                gate = node_mask.take(self.rows).masked_fill(self.is_unscored, 1)
                gate = gate.expand(x.shape[0], -1)
        if edge_mask is not None:
            weight = weight * (edge_mask if self.edges is None else edge_mask[self.edges].flatten())
        out = run_plan(self.plan, x, weight, self.bias, gate, self._definition)[0]
        return out.view(self.samples, -1)

    def _definition(self, *operands: Any) -> tuple[Tensor]:
        """The stack's own, copy by copy."""
        parts: Any = [
            [None] * self.copies if t is None else t.chunk(self.copies, -1) for t in operands
        ]
        stack, reported_units = self.stack, self.plan.reported_units
        outs = [
            stack._definition(reported_units, x, unpermuted(weight, stack._joined.sorting), *rest)[
                0
            ]
            for x, weight, *rest in zip(*parts, strict=True)
        ]
        return (torch.cat(outs, dim=1),)


def _tile(values: np.ndarray, step: int | np.ndarray, copies: int) -> np.ndarray:
    """``values`` for each copy, ``step`` higher than for the one before."""
    return (values + np.arange(copies)[:, None] * step).ravel()


def _copied(stack: HopStack, copies: int) -> Plan:
    """The inputs of all copies, and then the rows of all copies."""
    plan = stack._joined.plan
    if copies == 1:
        return plan
    inputs, rows, (sources, targets) = plan.inputs, plan.rows, edge_units(stack.spec)
    is_input = sources < inputs
    firsts = np.where(is_input, sources, sources + (copies - 1) * inputs)
    return Plan.build(
        _tile(firsts, np.where(is_input, inputs, rows), copies),
        _tile(targets - inputs, rows, copies),
        copies * inputs,
        copies * rows,
        output_rows=_tile(plan.output_rows.numpy(), rows, copies),
    )
