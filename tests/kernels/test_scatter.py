"""With the extra `scatter`, the portable reductions run on torch_scatter."""

import pytest
import torch
import torch_geometric.typing
from support import assert_same_function, random_spec
from torch.autograd import gradgradcheck

import kpnn2_pyg as kp

torch_scatter = pytest.importorskip("torch_scatter", reason="the extra `scatter` is not installed")


@pytest.fixture
def reductions(monkeypatch):
    """The reductions that torch_scatter has been asked for."""
    calls, original = [], torch_scatter.segment_csr

    def segment_csr(*arguments, reduce):
        calls.append(reduce)
        return original(*arguments, reduce=reduce)

    monkeypatch.setattr(torch_scatter, "segment_csr", segment_csr)
    return calls


def attention(**options):
    """A layer on the portable path, a function that calls it, and that function's arguments."""
    layer = kp.PackedMultiheadAttention.from_hop(random_spec(0).hops[0], 4, 2, **options).double()
    layer.fuse = False
    padded = torch.rand(2, layer.key_features) < 0.5
    inputs = [
        torch.randn(2, count, 4, dtype=torch.float64, requires_grad=True)
        for count in (layer.query_features, layer.key_features)
    ]
    return layer, lambda query, key: layer(query, key, key, padded, True), inputs


@pytest.mark.parametrize("chunk_size", [None, 7])
def test_is_called_and_gives_the_same_numbers(reductions, monkeypatch, chunk_size):
    layer, call, inputs = attention(chunk_size=chunk_size)
    found = call(*inputs), call(*inputs)
    assert reductions[:3] == ["max", "sum", "sum"]
    reductions.clear()
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", False)
    for result, layer.fuse in zip(found, (False, True), strict=True):
        assert_same_function(result, call(*inputs), [*inputs, *layer.parameters()])
    assert not reductions


def test_second_derivatives(reductions):
    _, call, inputs = attention()
    assert gradgradcheck(call, inputs, fast_mode=True)
    assert reductions


def test_torch_func_and_compile():
    _, call, inputs = attention()
    found, pull_back = torch.func.vjp(call, *inputs)
    torch.testing.assert_close(pull_back(found), torch.autograd.grad(call(*inputs), inputs, found))
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_same_function(compiled(*inputs), call(*inputs), inputs)
