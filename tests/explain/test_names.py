"""Aligning inputs, labelling attributions and folding them."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from support import prior, small_spec

import kpnn2_pyg as kp

WIDE = small_spec(widths={"H": 2})
METHODS = kp.list_aggregation_methods().name.tolist()


def test_shuffled_columns_give_the_same_output():
    table = pd.DataFrame(np.random.default_rng(0).random((4, 3)), columns=["z", "extra", "a"])
    stack = kp.HopStack(WIDE)
    x = torch.tensor(table.to_numpy()[:, kp.align_inputs(table.columns, WIDE.registry)])
    assert torch.equal(stack(x), stack(torch.tensor(table[["a", "z"]].to_numpy().copy())))


def test_alignment_reports_every_fault_at_once():
    with pytest.raises(kp.AlignmentError, match="repeat 'x'.*lack 1 .*'z'.*computes 'H'") as caught:
        kp.align_inputs(["a", "x", "x", "H"], WIDE)
    assert caught.value.offenders == ["x", "z", "H"]
    for names in ["az", {"a", "z"}, pd.DataFrame(columns=["a", "z"]), torch.ones(2), 3]:
        with pytest.raises(kp.Kpnn2Error, match="list of names"):
            kp.align_inputs(names, WIDE)


@pytest.mark.parametrize(
    ("selector", "names", "layers"),
    [
        ({"layer": 0}, "az", [0, 0]),
        ({"hop_output": WIDE.hops[0]}, "HHQ", [1, 1, 1]),
        ({"hop_input": WIDE.hops[1]}, "zHHQ", [0, 1, 1, 1]),
        ({"axis": "outputs"}, "QY", [1, 2]),
        ({"axis": "nodes"}, "azHHQY", [0, 0, 1, 1, 1, 2]),
        ({"nodes": ["Y", "a"]}, "Ya", [2, 0]),
    ],
)
def test_selectors(selector, names, layers):
    values = torch.randn(3, len(names), requires_grad=True)
    scores = kp.map_node_attributions(values, WIDE, **selector)
    assert scores.dims == ("observation", "node")
    assert ("".join(scores.node.values), scores.layer.values.tolist()) == (names, layers)
    assert np.array_equal(scores, values.detach())
    assert not np.shares_memory(scores.values, values.detach().numpy())


def test_steps_named_dims_and_adjacency():
    spec = kp.parse_adjacency(prior("L>A A>B B>A"))
    steps = kp.map_node_attributions([torch.ones(3).bfloat16()] * 2, spec)
    assert (steps.dims, steps.dtype, list(steps.coords)) == (
        ("step", "node"),
        "f4",
        ["step", "node"],
    )
    values = torch.arange(27.0).view(3, 3, 3)
    cube = kp.map_node_attributions(
        values, spec, dims=["class", "node", "observation"], coords={"class": list("xyz")}
    )
    assert cube.sel({"class": "y", "node": "L", "observation": 0}) == values[1, 2, 0]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (torch.ones(2), {}),
        (torch.ones(2), {"layer": 0, "axis": "inputs"}),
        (torch.ones(2), {"axis": "hidden"}),
        (torch.ones(2), {"layer": 3}),
        (torch.ones(2), {"hop_input": small_spec().hops[0]}),
        (torch.ones(3), {"layer": 0}),
        (np.ones(2), {"layer": 0}),
        ([], {"layer": 0}),
        ([torch.ones(2), torch.ones(1, 2)], {"layer": 0}),
        (torch.ones(2, 2, 2), {"layer": 0}),
        (torch.ones(2, 2), {"layer": 0, "dims": ["layer", "node"]}),
        (torch.ones(2, 2), {"layer": 0, "coords": {"node": ["x", "y"]}}),
        (torch.ones(2, 2), {"layer": 0, "coords": {"observation": "xy"}}),
        (torch.ones(2, 2), {"layer": 0, "coords": {"observation": ["x"]}}),
    ],
)
def test_unclear_labelling_is_refused(values, options):
    with pytest.raises(kp.Kpnn2Error):
        kp.map_node_attributions(values, WIDE, **options)


def labelled(values, **options):
    return kp.map_node_attributions(torch.as_tensor(values), WIDE, layer=1, **options)


def test_methods_checked_by_hand():
    values = [[3.0, -4.0, 1.0], [-3.0, 4.0, 2.0], [0.0, 0.0, -6.0]]
    scores = labelled(values, coords={"observation": ["x", "y", "z"]})
    plain = kp.aggregate_node_attributions(scores)
    assert plain.score.to_series().to_dict() == pytest.approx({"H": 14 / 3, "Q": 3})
    assert (plain["rank"].values.tolist(), plain.layer.values.tolist()) == ([1, 2], [1, 1])
    rms = kp.aggregate_node_attributions(scores, method="rms").score
    assert rms.values.tolist() == pytest.approx([(50 / 3) ** 0.5, (41 / 3) ** 0.5])
    labels = pd.Series({"z": "T", "y": "B", "x": "B", "unused": "NK"})
    by_class = kp.aggregate_node_attributions(scores, labels)
    assert by_class.class_score.sel({"class": ["B", "T"]}).values.tolist() == [[7, 1.5], [0, 6]]
    assert by_class.score.values.tolist() == [3.5, 3.75]
    difference = kp.aggregate_node_attributions(scores, torch.tensor([0, 0, 1]), method=METHODS[2])
    assert difference.score.values.tolist() == [0, 7.5]


def test_each_class_is_scored_on_its_own_attributions():
    values = torch.arange(12.0).view(2, 2, 3)
    scores = labelled(values, dims=["observation", "class", "node"], coords={"class": ["T", "B"]})
    found = kp.aggregate_node_attributions(scores, ["B", "T"]).class_score.sel(node="Q")
    assert found.to_series().to_dict() == {"B": values[0, 1, 2], "T": values[1, 0, 2]}


def test_seeds_give_a_spread_and_other_dims_are_kept():
    runs = [labelled([[1.0, 0.0, 2.0]]), labelled([[5.0, 0.0, -4.0]])]
    result = kp.aggregate_node_attributions(xr.concat(runs, "seed").expand_dims(step=2))
    assert result.score.dims == ("step", "node")
    first = result.isel(step=0).sel(node="H")
    assert (first.score, first.best_rank, first.worst_rank) == (3, 1, 2)
    assert first.score_sd == pytest.approx(8**0.5)


@pytest.mark.parametrize("method", METHODS)
def test_scores_ignore_the_sign_of_a_tanh_unit(method):
    stack, x, labels = kp.HopStack(WIDE), torch.randn(30, 2), np.arange(30) % 3

    def activations():
        return kp.map_node_attributions(stack(x, return_activations=True)[1], WIDE, axis="nodes")

    before, output = activations(), stack(x)
    with torch.no_grad():
        stack.hops[0].weight[stack.hops[0].target_index == 0] *= -1
        stack.hops[0].bias[0] *= -1
        stack.hops[1].weight[WIDE.edge_location("H", "Y")[1][0]] *= -1
    torch.testing.assert_close(stack(x), output)
    one, both = (
        kp.aggregate_node_attributions(scores, labels, method=method).score
        for scores in (before, xr.concat([before, activations()], "seed"))
    )
    xr.testing.assert_allclose(one, both)


def test_nan_stays_visible():
    result = kp.aggregate_node_attributions(labelled([[1.0, np.nan, 2.0], [1.0, 1.0, 2.0]]))
    assert result.score.isnull().values.tolist() == result["rank"].isnull().values.tolist()
    assert result.score.isnull().values.tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "median"}, "one of 'mean_abs'"),
        ({"power": 2}, "no option"),
        ({"method": "class_difference"}, "give `labels`"),
        ({"labels": [0]}, "each of 2"),
        ({"labels": [0, None]}, "blank"),
        ({"labels": pd.Series([0, 1], index=[1, 0])}, "only numbered"),
    ],
)
def test_bad_aggregation_is_refused(options, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.aggregate_node_attributions(labelled(torch.ones(2, 3)), **options)


def test_labels_are_joined_to_repeated_observations_but_may_not_repeat():
    scores = labelled(torch.tensor([[1.0], [2.0], [5.0]]).expand(3, 3))
    scores = scores.assign_coords(observation=["s", "t", "s"])
    found = kp.aggregate_node_attributions(scores, pd.Series({"t": "B", "s": "A"}))
    expected = kp.aggregate_node_attributions(scores, ["A", "B", "A"])
    assert found.equals(expected)
    for names, message in ((["s", "t", "t"], "'t' is repeated"), (["s", "u", "v"], "absent")):
        with pytest.raises(kp.AlignmentError, match=message):
            kp.aggregate_node_attributions(scores, pd.Series(["A", "B", "A"], names))


def test_a_repeated_node_is_not_counted_twice():
    scores = kp.map_node_attributions(torch.ones(2), WIDE, nodes=["Q", "Q"])
    with pytest.raises(kp.AlignmentError, match="repeats 'Q'"):
        kp.aggregate_node_attributions(scores)


def test_labels_of_wide_specs_join_and_align():
    sizes = enumerate(WIDE.layer_dims)
    layers = [kp.map_node_attributions(torch.ones(size), WIDE, layer) for layer, size in sizes]
    assert "".join(xr.concat(layers, "node").node.values) == "azHHQY"
    named = kp.map_node_attributions(torch.arange(6.0), WIDE, axis="nodes")
    factors = xr.DataArray([10, 20], coords={"node": ["z", "a"]})
    assert (named.sel(node=["a", "z"]) * factors).to_series().to_dict() == {"a": 0, "z": 10}
