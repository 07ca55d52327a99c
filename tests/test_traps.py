"""Mistakes that kpnn2 0.3.0 lets through, one test each."""

import hashlib
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support import LoopNet, prior, random_dag, small_spec, snapshot
from torch import nn
from torch.nn.utils import parametrize, prune

import kpnn2_pyg as kp


def test_other_columns_stay_with_their_edges():
    spec = kp.parse_layered(prior("b>Y a>Y", confidence=[0.2, 0.9]))
    assert spec.to_edgelist().values.tolist() == [["a", "Y", 0.9], ["b", "Y", 0.2]]


def test_a_cyclic_prior_needs_no_sink():
    edges = prior("L>A A>B B>A")
    assert kp.parse_adjacency(edges).output_nodes == ()
    assert kp.parse_adjacency(edges, outputs=["B"]).output_nodes == ("B",)


def test_messages_are_short_and_the_exception_holds_every_offender():
    star = pd.DataFrame({"source": range(3000), "target": "Y"})
    ring = pd.DataFrame({"source": range(3000), "target": [*range(1, 3000), 0]})
    for fail in [
        lambda: kp.parse_layered(pd.concat([star, star])),
        lambda: kp.parse_layered(ring),
        lambda: kp.align_inputs([], kp.parse_layered(star)),
    ]:
        with pytest.raises(ValueError) as caught:
            fail()
        error = pickle.loads(pickle.dumps(caught.value))
        assert len(str(error)) < 400
        assert len(error.offenders) == 3000


def test_outputs_below_the_last_layer_are_returned():
    spec = small_spec()
    stack, x = kp.HopStack(spec, act=None), torch.randn(3, 2)
    saved = {0: x, 1: stack.hops[0](x)}
    saved[2] = stack.hops[1](kp.gather_hop_inputs(saved, spec.hops[1]))
    expected = torch.stack([saved[1][:, 1], saved[2][:, 0]], dim=1)
    torch.testing.assert_close(stack(x), expected)
    torch.testing.assert_close(kp.gather_outputs(saved, spec), expected)


def test_row_order_changes_nothing():
    edges, _ = random_dag(0)
    first, second = kp.parse_layered(edges), kp.parse_layered(edges[::-1])
    assert first == second == kp.LayeredSpec.from_dict(first.to_dict())
    assert first.skips == second.skips != ()


def test_the_fingerprint_is_computed_once(monkeypatch):
    spec = small_spec()
    monkeypatch.delattr(hashlib, "sha256")
    assert len(spec.fingerprint) == 64


@pytest.mark.parametrize("kind", [kp.PackedLinear, kp.MaskedLinear])
def test_softplus_starts_at_the_usual_scale(kind):
    hop = kp.parse_layered(pd.DataFrame({"source": range(400), "target": "Y"})).hops[0]
    weights = kind.from_hop(hop, constraint=nn.Softplus()).effective_weight()
    assert 0 < weights.min() < weights.max() <= 0.0501
    assert weights.mean().item() == pytest.approx(0.025, abs=0.003)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 1),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    ],
)
def test_a_reset_reaches_pruned_and_parametrized_weights(wrap):
    stack, x = kp.HopStack(small_spec(), bias=False), torch.ones(2)
    wrap(stack.hops[0])
    before = stack(x)
    stack.hops[0].reset_parameters()
    assert not torch.allclose(stack(x), before)


@pytest.mark.parametrize("key", ["identity", "index_digest"])
def test_a_missing_guard_is_refused(key):
    layer = kp.PackedLinear.from_hop(small_spec().hops[0])
    state = layer.state_dict()
    del state[key]
    with pytest.raises(kp.CheckpointError, match=f"{key} is missing"):
        layer.load_state_dict(state, strict=False)


def test_wiring_is_never_loaded():
    layer = kp.PackedLinear([0, 1], [0, 1], 2, 2)
    with pytest.raises(kp.CheckpointError, match="other edges"):
        layer.load_state_dict(kp.PackedLinear([1, 0], [0, 1], 2, 2).state_dict())
    layer.load_state_dict({**layer.state_dict(), "source_index": torch.ones(2)}, strict=False)
    assert layer.source_index.tolist() == [0, 1]


def test_a_fault_in_a_late_layer_leaves_early_layers_alone(tmp_path):
    path = tmp_path / "model.safetensors"
    loop, stack = LoopNet(small_spec()), kp.HopStack(small_spec())
    loop.lins[1].constraint = stack.hops[1].constraint = nn.Tanh()
    before = snapshot(loop), snapshot(stack)
    kp.save_checkpoint(path, LoopNet(small_spec()))
    with pytest.raises(kp.CheckpointError, match="lins.1"):
        kp.load_checkpoint(path, loop)
    with pytest.raises(kp.CheckpointError, match="hops.1"):
        stack.load_state_dict(kp.HopStack(small_spec()).state_dict())
    torch.testing.assert_close((loop.state_dict(), stack.state_dict()), before)


def test_a_stateless_constraint_is_recorded_with_its_settings():
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, weight):
            return weight * self.factor

    kinds = [None, nn.Softplus(), nn.Softplus(2), Scaled(2), Scaled(3), Scaled(torch.ones(1))]
    kinds += [Scaled(np.float32(4)), Scaled(np.float32(5))]
    layers = [kp.PackedLinear([0], [0], 1, 1, constraint=kind) for kind in kinds]
    for saved in layers:
        saved.load_state_dict(saved.state_dict())
        for other in set(layers) - {saved}:
            with pytest.raises(kp.CheckpointError, match="another constraint"):
                other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_assigning_keeps_transposed_layers_tied(device):
    def build():
        layer = kp.PackedLinear.from_hop(small_spec().hops[0])
        return nn.Sequential(layer, layer.transpose())

    saved = build()
    with torch.device(device):
        model = build()
    model.load_state_dict(snapshot(saved), assign=True)
    assert model[0].weight is model[1].weight
    assert torch.equal(model(torch.ones(2)), saved(torch.ones(2)))


def test_weights_move_to_a_revised_prior():
    old, new = (kp.HopStack(kp.parse_layered(prior(text))) for text in ("b>Y", "a>Y b>Y"))
    kp.transfer_weights(old, new)
    torch.testing.assert_close(new(torch.tensor([0.0, 1.0])), old(torch.ones(1)))


def test_wide_nodes_can_be_selected_by_list():
    scores = kp.map_node_attributions(torch.arange(3.0), small_spec(widths={"H": 2}), layer=1)
    for derived in (scores, abs(scores * 1), xr.concat([scores] * 2, "seed").mean("seed")):
        chosen = derived.sel(node=["Q", "H"])
        assert (chosen.values.tolist(), chosen.unit.values.tolist()) == ([2, 0, 1], [0, 0, 1])
    assert scores.groupby("node").sum().values.tolist() == [1, 2]
    with pytest.raises(KeyError):
        scores.sel(node=["H", "nobody"])


def test_labelling_all_nodes_at_once_cannot_confuse_layers_of_equal_width():
    spec = small_spec()
    stack, x = kp.HopStack(spec), torch.randn(3, 2)
    assert spec.layer_dims[0] == spec.layer_dims[1]
    named = kp.map_node_attributions(stack(x, return_activations=True)[1], spec, axis="nodes")
    assert named.sel(node="z").values.tolist() == x[:, 1].tolist()
    for layer in (x, stack.hops[0](x)):
        with pytest.raises(kp.AlignmentError):
            kp.map_node_attributions(layer, spec, axis="nodes")


@pytest.mark.parametrize("parse", [kp.parse_layered, kp.parse_adjacency])
def test_a_sink_that_reaches_no_output_is_named(parse):
    with pytest.warns(UserWarning, match="sink 'Dangling'"):
        parse(prior("a>Y a>Dangling"), outputs=["Y"])
