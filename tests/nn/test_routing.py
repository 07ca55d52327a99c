import pytest
import torch
from support import assert_same_function, random_spec, small_spec

import kpnn2_pyg as kp


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (20_000,), (2, 10_000)])
def test_gather_takes_named_columns_and_scatter_is_its_adjoint(seed, dtype, leading):
    spec = random_spec(seed)
    saved = {i: torch.randn(*leading, n, dtype=dtype) for i, n in enumerate(spec.layer_dims)}
    saved[0] = saved[0].movedim(-1, 0).contiguous().movedim(0, -1)
    leaves = [tensor.requires_grad_() for tensor in saved.values()]
    for hop in spec.hops:
        places = map(spec.node_units, hop.source_nodes)
        expected = torch.cat([saved[layer][..., units] for layer, units in places], dim=-1)
        assert_same_function(kp.gather_hop_inputs(saved, hop), expected, leaves)
        direction = torch.randn_like(expected)
        adjoint = torch.autograd.grad(expected, [saved[i] for i in hop.source_layers], direction)
        pieces = kp.scatter_hop_outputs(direction, hop)
        torch.testing.assert_close(pieces, dict(zip(hop.source_layers, adjoint, strict=True)))


def test_one_whole_layer_is_passed_through():
    x, hop = torch.randn(3, 2), small_spec().hops[0]
    assert kp.gather_hop_inputs({0: x, 7: None}, hop) is kp.scatter_hop_outputs(x, hop)[0] is x


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ([torch.ones(2)] * 2, "must be a dict"),
        ({1: torch.ones(2)}, "no tensor for layer 0"),
        ({0: torch.ones(1), 1: torch.ones(2)}, "whole of layer 0"),
        ({0: torch.ones(3, 2), 1: torch.ones(4, 2)}, "alike"),
        ({0: torch.ones(2), 1: torch.ones(2).double()}, "alike"),
    ],
)
def test_bad_layers_are_refused(saved, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.gather_hop_inputs(saved, small_spec().hops[1])


def test_scatter_checks_the_width():
    with pytest.raises(kp.Kpnn2Error, match="source axis"):
        kp.scatter_hop_outputs(torch.ones(9), small_spec().hops[1])
