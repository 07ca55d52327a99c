"""An explainer's one kernel call gives the numbers of masked message passing."""

import pytest
import torch
from support import graphs, random_spec
from torch import nn
from torch_geometric.explain.config import MaskType

import kpnn2_pyg as kp
from kpnn2_pyg.explain.masked_model import MaskedModel
from kpnn2_pyg.explain.model_call import ModelCall, frozen_for_eval


def results(stack, batch, cohort, kind, fuse):
    """Whether it fused; the outputs, with first and second derivatives for both masks."""
    for hop in stack.hops:
        hop.fuse = fuse
    with frozen_for_eval(stack):
        proxy = MaskedModel(stack, ModelCall(stack, batch, None, {}), cohort, kind)
        torch.manual_seed(1)
        nodes = torch.rand_like(proxy.ones()).requires_grad_()
        edges = torch.randn(proxy.graph.edge_index.shape[1], dtype=nodes.dtype, requires_grad=True)
        proxy.receiver._edge_mask = edges
        wanted = [edges] if kind is None else [edges, nodes]
        out = proxy(nodes, proxy.graph.edge_index)
        first = torch.autograd.grad(out.sin().sum(), wanted, retain_graph=True)
        nested = torch.autograd.grad(out.sin().sum(), wanted, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in nested), wanted)
        return proxy._whole is not None, (out, first, second)


@pytest.mark.parametrize("kind", [None, MaskType.object, MaskType.common_attributes])
@pytest.mark.parametrize("cohort", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_it_equals_message_passing(seed, cohort, kind, monkeypatch):
    monkeypatch.setattr("kpnn2_pyg.kernels.thresholds.SINGLE_FROM_EDGES", 1 if seed < 4 else 10**9)
    spec = random_spec(seed)
    if seed % 3 == 0:
        spec = kp.parse_layered(spec.to_edgelist()[["source", "target"]])
    constraint = nn.Softplus() if seed == 1 else None
    stack = kp.HopStack(spec, dropout=0.5, bias=seed != 2, constraint=constraint).double()
    batch = graphs(spec, torch.randn(5, len(spec.input_nodes)))
    batch.x = batch.x.double()
    if seed % 2:
        batch.edge_index = batch.edge_index[:, torch.randperm(batch.num_edges)]
    (fused, found), (plain, expected) = (results(stack, batch, cohort, kind, f) for f in (1, 0))
    assert fused and not plain
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda stack: stack.register_forward_hook(lambda _, __, out: 2 * out),
        lambda stack: stack.hops[0].register_forward_hook(lambda _, __, out: 2 * out),
        lambda stack: stack.acts[0].register_forward_hook(lambda _, __, out: 2 * out),
        lambda stack: setattr(stack.hops[0], "explain", False),
    ],
)
def test_a_changed_stack_is_called_itself(change):
    stack = kp.HopStack(spec := random_spec(1))
    change(stack)
    batch = graphs(spec, torch.randn(5, len(spec.input_nodes)))
    assert not results(stack, batch, False, MaskType.object, True)[0]
