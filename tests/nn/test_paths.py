"""A stack says which path it takes, and takes the one it says."""

from unittest.mock import Mock

import pytest
import torch
from support import graphs, random_spec
from torch import nn

import kpnn2_pyg as kp
from kpnn2_pyg.kernels.cpu import backend

SPEC = random_spec(1)
X = torch.randn(5, len(SPEC.input_nodes))


def hooked(part):
    def change(stack):
        getattr(stack, part)[1].register_forward_hook(lambda *_: None)

    return change


@pytest.mark.parametrize(
    ("options", "change", "returns", "name", "reason"),
    [
        ({}, None, True, "fused", "every step"),
        ({"norm": "batch"}, None, False, "fused", "every step"),
        ({}, nn.Module.bfloat16, False, "fused", "every step"),
        ({"norm": "batch"}, None, True, "staged", "Activations are wanted"),
        ({"norm": nn.LayerNorm}, None, False, "staged", "BatchNorm1d"),
        ({"act": "softsign"}, None, False, "staged", "lack the activation"),
        ({}, hooked("acts"), False, "staged", "hooked"),
        ({}, hooked("hops"), False, "modules", "hops[1]"),
        ({"act": "softsign"}, nn.Module.bfloat16, False, "modules", "float32 or float64"),
    ],
)
def test_the_path_that_is_told_is_taken(options, change, returns, name, reason, monkeypatch):
    stack = kp.HopStack(SPEC, **options)
    if change:
        change(stack)
    path = stack.path(X, return_activations=returns)
    assert path.name == name and reason in path.reason
    monkeypatch.setattr(backend, "forward", kernel := Mock(wraps=backend.forward))
    monkeypatch.setattr(stack, "_layer_by_layer", loop := Mock(wraps=stack._layer_by_layer))
    stack(X, return_activations=returns)
    assert loop.called == (name != "fused")
    assert (kernel.call_count == 1) == (name != "modules")


def test_the_edge_weights_of_a_batch_count():
    stack, batch = kp.HopStack(SPEC), graphs(SPEC, X)
    assert stack.path(batch).name == "fused"
    batch.edge_weight = torch.ones(batch.num_edges)
    assert stack.path(batch) == ("modules", "`edge_weight` gives each sample its own weights.")
