import copy
import io
import json
import os
import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import LoopNet, prior, small_spec, snapshot
from torch import nn
from version1_models import models, output

import kpnn2_pyg as kp

FIXTURES = Path(__file__).parents[1] / "fixtures"
EDGES = prior("a>H b>H c>K H>Y K>Y", effect=[1, -1, 0, 1, 1], note=list("vwxyz"))


def model_on(edges=EDGES, head=2, **options):
    stack = kp.HopStack(kp.parse_layered(edges, sign="effect"), **options)
    return nn.Sequential(nn.BatchNorm1d(3), stack, nn.Linear(1, head))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_round_trip(path):
    model, x = model_on(norm="batch").double(), torch.randn(9, 3).double()
    model(x)
    kp.save_checkpoint(path, model)
    spec = kp.load_spec(str(path))
    assert spec == model[1].spec
    pd.testing.assert_frame_equal(spec.to_edgelist(), model[1].spec.to_edgelist())
    again = model_on(spec.to_edgelist(), norm="batch").double()
    kp.load_checkpoint(path, again)
    assert torch.equal(again.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    "other",
    [
        lambda: model_on(prior("a>H b>K c>K H>Y K>Y", effect=EDGES.effect)),
        lambda: model_on(EDGES.replace("c", "d")),
        lambda: model_on(EDGES.assign(effect=[1, 1, 0, 1, 1])),
        lambda: model_on(constraint=nn.Softplus()),
    ],
    ids=["rewired", "renamed", "flipped sign", "constraint"],
)
def test_another_prior_is_refused_by_layer_name(path, other):
    saved, model = model_on(), other()
    saved(torch.randn(5, 3))
    kp.save_checkpoint(path, saved)
    before = snapshot(model)
    with pytest.raises(kp.CheckpointError, match="layer '1.hops.0'"):
        kp.load_checkpoint(path, model)
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.raises(kp.CheckpointError, match="layer '1.hops.0'"):
        model.load_state_dict(saved.state_dict(), strict=False)


@pytest.mark.parametrize(
    "build",
    [
        lambda hop: kp.PackedLinear.from_hop(hop).transpose(),
        lambda hop: kp.PackedLinear(hop.source_index, hop.target_index, 2, 3),
        lambda hop: kp.PackedLinear(hop.target_index, hop.source_index, 3, 2),
        lambda hop: kp.MaskedLinear(hop.to_mask()),
    ],
)
def test_every_way_to_build_from_a_spec_is_guarded(build):
    old, new = (build(kp.parse_layered(e).hops[0]) for e in (EDGES, EDGES.replace("c", "d")))
    old.load_state_dict(old.state_dict())
    with pytest.raises(kp.CheckpointError, match="another prior"):
        new.load_state_dict(old.state_dict())


def test_a_shared_identity_hides_no_renaming_from_load_checkpoint(path):
    old, new = (
        LoopNet(kp.parse_layered(e), identity="v1") for e in (EDGES, EDGES.replace("c", "d"))
    )
    kp.save_checkpoint(path, old)
    with pytest.raises(kp.CheckpointError, match="another prior"):
        kp.load_checkpoint(path, new)


def test_a_state_dict_is_plain_and_may_omit_whole_layers():
    model, buffer = model_on(), io.BytesIO()
    torch.save({"spec": model[1].spec.to_dict(), "state": model.state_dict()}, buffer)
    buffer.seek(0)
    state = torch.load(buffer, weights_only=True)["state"]
    other = model_on()
    other.load_state_dict({k: v for k, v in state.items() if k.startswith("2.")}, strict=False)
    assert torch.equal(other[2].weight, model[2].weight)


def test_any_failure_leaves_the_model_untouched(path):
    def fail(*_):
        raise KeyboardInterrupt

    kp.save_checkpoint(path, model_on())
    hooked = model_on()
    hooked[2].register_load_state_dict_pre_hook(fail)
    for model, error in [
        (model_on(head=5), "shapes differ for '2.weight'"),
        (model_on(norm="batch"), "it lacks"),
        (model_on(bias=False), "the model lacks"),
        (model_on(act="relu"), r"activation 'Tanh\(\)'"),
        (hooked, None),
    ]:
        before = snapshot(model)
        with pytest.raises(kp.CheckpointError if error else KeyboardInterrupt, match=error):
            kp.load_checkpoint(path, model)
        torch.testing.assert_close(model.state_dict(), before)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    kp.save_checkpoint(path, model_on())
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(kp.CheckpointError, match="No space"):
        kp.save_checkpoint(path, model_on())
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.parametrize("write", [kp.save_checkpoint, kp.write_graphml])
def test_a_replaced_file_keeps_its_permissions(path, write):
    path.touch(mode=0o600)
    write(path, model_on())
    assert path.stat().st_size > 0 and path.stat().st_mode & 0o777 == 0o600


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    kp.save_checkpoint("~/model", model := model_on())
    assert kp.load_spec("~/model") == kp.load_spec(tmp_path / "model") == model[1].spec


def test_a_save_replaces_only_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for place in (tmp_path, tmp_path / "pipe", tmp_path / "absent" / "model"):
        with pytest.raises(kp.CheckpointError, match="Cannot write"):
            kp.save_checkpoint(place, model_on())
    assert (tmp_path / "pipe").is_fifo() and os.listdir(tmp_path) == ["pipe"]


def test_foreign_and_damaged_files_are_refused(path):
    kp.save_checkpoint(path, model_on())
    good, tensors = path.read_bytes(), load_file(path)
    tensors = {key: value.clone() for key, value in tensors.items()}
    for write, message in [
        (lambda: path.write_bytes(good[:-9]), "cut short"),
        (lambda: path.write_bytes(good[:-1] + b"!"), "checksum"),
        (lambda: torch.save(tensors, path), "torch.save"),
        (lambda: save_file(tensors, path), "not written by save_checkpoint"),
        (lambda: save_file(tensors, path, {"kpnn2_pyg_checkpoint": "3"}), "Upgrade"),
        (path.unlink, "no checkpoint file"),
    ]:
        write()
        with pytest.raises(kp.CheckpointError, match=message):
            kp.load_spec(path)


def test_tied_half_and_compiled_models_with_several_priors(path):
    def build():
        layer = kp.PackedLinear.from_hop(small_spec().hops[0])
        cyclic = kp.MaskedLinear.from_adjacency(kp.parse_adjacency(prior("a>b b>a")))
        return nn.Sequential(layer, layer.transpose(), cyclic).bfloat16()

    model, again = build(), build()
    kp.save_checkpoint(path, torch.compile(model, backend="eager"))
    kp.load_checkpoint(path, again)
    assert torch.equal(again(torch.ones(2)), model(torch.ones(2)))
    with pytest.raises(kp.CheckpointError, match="2 specs"):
        kp.load_spec(path)
    assert kp.load_spec(path, layer="2").nodes == ("a", "b")


def test_extra_state_is_json_or_refused(path):
    class Classes(nn.Module):
        def get_extra_state(self):
            return self.names

        def set_extra_state(self, names):
            self.names = names

    model, again = Classes(), Classes()
    model.names, again.names = ["B", "T"], None
    with pytest.raises(kp.CheckpointError, match="spec="):
        kp.save_checkpoint(path, model)
    kp.save_checkpoint(path, model, spec=small_spec())
    kp.load_checkpoint(path, again)
    assert again.names == ["B", "T"]
    model.names = print
    with pytest.raises(kp.CheckpointError, match="JSON"):
        kp.save_checkpoint(path, model, spec=small_spec())


@pytest.mark.parametrize("version", [1, 2])
def test_stored_formats_still_open(version):
    path = FIXTURES / f"checkpoint_v{version}.safetensors"
    spec = kp.load_spec(path)
    pickled = pickle.loads((FIXTURES / "spec_v1.pickle").read_bytes())
    for other in (pickled, torch.load(FIXTURES / "spec_v2.pt", weights_only=True)):
        assert other.to_dict() == spec.to_dict()
    assert kp.LayeredSpec.from_dict(json.loads((FIXTURES / "spec_v1.json").read_text())) == spec
    assert pickle.loads((FIXTURES / "registry_v1.pickle").read_bytes()) is spec.registry
    stack = kp.HopStack(spec, act=None, constraint=nn.Hardtanh(-9.0, 9.0))
    kp.load_checkpoint(path, stack)
    # H = (a - 2b, 3a - 4b), Y = 5 H[0] + 6 H[1] + 7a, and every bias is 0.
    assert stack(torch.tensor([1.0, 10.0])).tolist() == [-310, -19, -37]
    assert spec.to_edgelist().note.tolist() == ["y", "w", "z", "x"]


@pytest.mark.parametrize("name", list(models()))
def test_a_state_in_the_first_slot_order_gives_its_old_outputs(name):
    state, expected = torch.load(FIXTURES / "states_v1.pt")[name]
    model, arguments = models()[name]
    for _ in range(2):
        model.load_state_dict(state)
        torch.testing.assert_close(output(model, arguments), expected)


def test_specs_hops_and_complexes_load_with_weights_only():
    columns = {
        "kind": pd.Categorical(list("xyxyx"), ["y", "x", "z"], ordered=True),
        "count": pd.array([1, None, 3, 4, 5], "Int64"),
        "seen": pd.to_datetime(["2024-01-02", None, "2024-03-04", "2024-01-02", "2024-01-02"]),
    }
    spec = kp.parse_layered(EDGES.assign(**columns), sign="effect", labels={"H": "hub"})
    saved = [spec, spec.hops[1], kp.parse_adjacency(EDGES), kp.lift(spec)]
    torch.save(saved, buffer := io.BytesIO())
    buffer.seek(0)
    loaded = torch.load(buffer, weights_only=True)
    assert loaded == saved and loaded[0].labels["H"] == "hub"
    pd.testing.assert_frame_equal(loaded[0].to_edgelist(), spec.to_edgelist())


def test_a_model_loads_its_own_checkpoints_while_its_settings_are_annealed(path):
    model = kp.HopStack(small_spec(), nn.LeakyReLU(0.5), constraint=nn.Softplus(1))
    fresh = copy.deepcopy(model)
    for beta in (2, 3):
        kp.save_checkpoint(path, model)
        before = model.hops[0].weight.clone()
        model.hops[0].constraint.beta, model.acts[0].negative_slope = beta, 1 / beta**2
        model.reset_parameters()
        kp.load_checkpoint(path, model)
        assert torch.equal(model.hops[0].weight, before)
    with pytest.raises(kp.CheckpointError, match="beta=2"):
        kp.load_checkpoint(path, fresh)


@pytest.mark.parametrize(
    "build",
    [
        lambda hop, same: kp.MaskedLinear(hop.to_mask() if same else hop.to_mask().clone()),
        lambda hop, same: kp.PackedLinear(
            hop.source_index if same else list(hop.source_index), hop.target_index, 2, 3
        ),
        lambda hop, same: kp.PackedMultiheadAttention(
            hop.source_index if same else list(hop.source_index), hop.target_index, 2, 3, 2, 1
        ),
    ],
)
def test_a_layer_without_names_shares_checkpoints_with_one_of_the_same_wiring(build):
    hop = kp.parse_layered(EDGES).hops[0]
    for first in (True, False):
        saved, loaded = build(hop, first), build(hop, not first)
        loaded.load_state_dict(saved.state_dict())
        torch.testing.assert_close(list(loaded.parameters()), list(saved.parameters()))


def test_a_layer_without_names_refuses_signs_and_a_chosen_identity():
    hop, signed = (kp.parse_layered(EDGES, sign=sign).hops[0] for sign in (None, "effect"))
    bare = kp.PackedLinear(list(hop.source_index), hop.target_index, 2, 3)
    for other in (kp.PackedLinear.from_hop(signed), kp.PackedLinear.from_hop(hop, identity="v1")):
        for saved, loaded in ((bare, other), (other, bare)):
            with pytest.raises(kp.CheckpointError):
                loaded.load_state_dict(saved.state_dict())
