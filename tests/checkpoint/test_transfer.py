import pytest
import torch
from support import LoopNet, prior, random_dag, snapshot
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import kpnn2_pyg as kp

KEY = ["source", "target", "source_unit", "target_unit"]


def weights(model):
    return kp.weight_table(model).set_index(KEY).weight


def pairs(table):
    return set(table.itertuples(index=False, name=None))


@pytest.mark.parametrize("seed", range(4))
def test_the_function_survives_a_new_layering_and_another_model_class(seed):
    edges, options = random_dag(2 * seed + 1)
    old = LoopNet(kp.parse_layered(edges, **options))
    new = kp.HopStack(kp.parse_layered(edges, widths=options["widths"]))
    report = kp.transfer_weights(old, new)
    x = torch.randn(4, len(old.spec.input_nodes))
    torch.testing.assert_close(new(x), old(x))
    assert (pairs(report.kept), report.untouched) == (pairs(edges), ())


def test_a_revised_prior():
    def build(text, signs, **options):
        spec = kp.parse_layered(prior(text, effect=signs), sign="effect", **options)
        return nn.Sequential(kp.HopStack(spec, norm="batch"), nn.Linear(1, 1))

    old = build("a>H b>H H>Y c>Y", [1, 1, 0, 0])
    new = build("a>H b>H H>Y A>G G>H", [1, -1, 0, 0, 0], widths={"Y": 2})
    old(torch.randn(8, 3))
    initial, head = weights(new), new[1].weight.clone()
    report = kp.transfer_weights(old, new)
    assert pairs(report.kept) == {("a", "H")}
    assert pairs(report.resized) == {("H", "Y")}
    assert pairs(report.new) == {("b", "H"), ("A", "G"), ("G", "H")}
    assert pairs(report.dropped) == {("b", "H"), ("c", "Y")}
    for key, value in weights(new).items():
        copied = key in [("a", "H", 0, 0), ("H", "Y", 0, 0)]
        assert value == (weights(old) if copied else initial)[key]
    assert new[0].hops[1].bias == old[0].hops[0].bias
    assert new[0].norms[1].running_mean == old[0].norms[0].running_mean
    assert report.untouched == ("1.weight", "1.bias")
    assert torch.equal(new[1].weight, head)


def test_weights_act_the_same_under_a_new_constraint_or_count_as_new():
    hop = kp.parse_layered(prior("a>Y b>Y")).hops[0]
    old = kp.PackedLinear.from_hop(hop)
    old.weight.data = torch.tensor([0.4, -0.4])
    new = kp.MaskedLinear.from_hop(hop, constraint=nn.Softplus())
    report = kp.transfer_weights(old, new)
    assert (pairs(report.kept), pairs(report.new)) == ({("a", "Y")}, {("b", "Y")})
    assert new.effective_weight()[0, 0].item() == pytest.approx(0.4)


def test_towers_and_decoders_are_kept_apart():
    def build():
        spec = kp.parse_layered(prior("a>H H>Y a>Y"))
        towers = [kp.HopStack(spec), kp.HopStack(spec)]
        return nn.ModuleList([*towers, *(hop.transpose(tie=False) for hop in towers[0].hops)])

    old, new = build(), build()
    kp.transfer_weights(old, new)
    torch.testing.assert_close(new.state_dict(), snapshot(old))
    with pytest.raises(kp.CheckpointError, match="3 named networks"):
        kp.transfer_weights(old, new[0])


def test_networks_are_paired_by_name_and_narrowing_is_reported():
    def build(names, width):
        spec = kp.parse_layered(prior("a>Y"), widths={"Y": width})
        return nn.ModuleDict({name: kp.HopStack(spec) for name in names})

    old, new = build(["mean", "sd"], 2), build(["sd", "mean"], 1)
    report = kp.transfer_weights(old, new)
    assert new["mean"].hops[0].weight == old["mean"].hops[0].weight[0]
    assert (len(report.kept), len(report.resized)) == (0, 2)


def test_weights_under_torchs_prune_are_current():
    stack = kp.HopStack(kp.parse_layered(prior("a>Y b>Y")))
    prune.custom_from_mask(stack.hops[0], "weight", torch.tensor([1.0, 0.0]))
    stack.hops[0].weight_orig.data.fill_(7)
    assert weights(stack).tolist() == [7, 0]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("both", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda hop, name: parametrize.register_parametrization(hop, name, nn.Softplus()),
        lambda hop, name: parametrizations.weight_norm(hop, name),
        lambda hop, name: parametrizations.weight_norm(hop, name, dim=None),
        lambda hop, name: nn.utils.weight_norm(hop, name),
        lambda hop, name: nn.utils.weight_norm(hop, name, dim=None),
    ],
)
def test_wrapped_parameters_act_the_same_after_a_transfer(wrap, both, name):
    spec, x = kp.parse_layered(prior("a>H b>H a>K H>Y K>Y")), torch.randn(4, 2)
    old, new = kp.HopStack(spec), kp.HopStack(spec)
    for parameter in old.parameters():
        parameter.data.abs_()
    for hop in (*new.hops, *(old.hops if both else ())):
        wrap(hop, name)
    for parameter in old.parameters():  # As an optimiser would, after the last call.
        parameter.data.mul_(1.5)
    report = kp.transfer_weights(old, new)
    assert (len(report.kept), report.untouched) == (5, ())
    torch.testing.assert_close(weights(new).tolist(), weights(old).tolist(), rtol=1e-5, atol=0)
    torch.testing.assert_close(new(x), old(x))


def test_an_overridden_effective_weight_is_applied_once():
    class Doubled(kp.PackedLinear):
        def effective_weight(self):
            return 2 * super().effective_weight()

    hop = kp.parse_layered(prior("a>Y b>Y")).hops[0]
    old, new = kp.PackedLinear.from_hop(hop), Doubled.from_hop(hop)
    kp.transfer_weights(old, new)
    torch.testing.assert_close(new.effective_weight(), old.weight)
