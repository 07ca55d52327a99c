"""node_attributions, and Captum's own methods on our models."""

import pandas as pd
import pytest
import torch
import xarray as xr
from support import ConvNet, LoopNet, cyclic_spec, graphs, narrow_spec, prior, random_spec, snapshot
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.nn import GATConv

import kpnn2_pyg as kp
from kpnn2_pyg.explain import attribution

attr = pytest.importorskip("captum.attr")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")

SPEC = random_spec(1)
METHODS = attribution.METHODS


def inputs(spec, samples=4):
    return torch.randn(samples, len(spec.input_nodes), dtype=torch.float64)


def assert_scores(found, expected, **tolerance):
    """``expected`` has units; ``found`` must equal their sums on every node that it scores."""
    expected = expected.groupby("node").sum()
    shared = [name for name in expected.node.values if name in found.node.values]
    torch.testing.assert_close(*(s.sel(node=shared).values for s in (found, expected)), **tolerance)
    return set(shared)


class WithHeads(nn.Module):
    """A loop with inline activations and a head on every layer, as in P-NET."""

    def __init__(self, spec):
        super().__init__()
        self.spec = spec
        self.lins = nn.ModuleList(kp.PackedLinear.from_hop(hop) for hop in spec.hops)
        self.marks = nn.ModuleList(nn.Identity() for _ in spec.hops)
        self.heads = nn.ModuleList(nn.Linear(size, 2) for size in spec.layer_dims[1:])

    def forward(self, x):
        saved, out = {0: x}, 0
        for i, hop in enumerate(self.spec.hops):
            h = torch.sigmoid(2 * self.lins[i](kp.gather_hop_inputs(saved, hop)))
            saved[i + 1] = self.marks[i](nn.functional.dropout(h, 0.5, self.training))
            out = out + self.heads[i](saved[i + 1])
        return out


class StackWithHead(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.stack = kp.HopStack(spec, "sigmoid", norm="batch", dropout=0.5)
        self.head = nn.Linear(spec.registry.num_units, 2)
        self.marks = self.stack.acts

    def forward(self, x):
        out, activations = self.stack(x, return_activations=True)
        return self.head(activations) + out[:, :2]


@pytest.mark.parametrize("build", [WithHeads, StackWithHead])
@pytest.mark.parametrize("method", METHODS[:2])
def test_scores_equal_captums_hop_by_hop(build, method):
    model, x, target = build(SPEC).double(), inputs(SPEC), torch.tensor([0, 1, 1, 0])
    found = kp.node_attributions(model, x, method=method, target=target, baseline=0.3)
    assert model.training
    model.eval()
    options, by_input, by_layer = {}, attr.InputXGradient, attr.LayerGradientXActivation
    if method == "conductance":
        options, by_input, by_layer = (
            {"baselines": 0.3},
            attr.IntegratedGradients,
            attr.LayerConductance,
        )
    methods = [by_input(model), *(by_layer(model, mark) for mark in model.marks[:-1])]
    checked = set()
    for layer, captum in enumerate(methods):
        scores = captum.attribute(x.clone().requires_grad_(), target=target, **options)
        checked |= assert_scores(found, kp.map_node_attributions(scores, SPEC, layer))
    assert checked == {*SPEC.input_nodes, *SPEC.hidden_nodes} == set(found.node.values)


@pytest.mark.parametrize("build", [WithHeads, StackWithHead])
def test_knockouts_equal_zeroing_each_activation(build):
    model, x = build(SPEC).double().eval(), inputs(SPEC)
    found = kp.node_attributions(model, x, method="knockout", target=1)
    for name in found.node.values:
        layer, units = SPEC.node_units(name)
        keep = torch.ones(SPEC.layer_dims[layer])
        keep[units] = 0
        with model.marks[layer - 1].register_forward_hook(
            lambda _, __, out, keep=keep, layer=layer: out * keep if layer else out
        ):
            changed = model(x if layer else x * keep)
        expected = (model(x) - changed)[:, 1].detach().numpy()
        torch.testing.assert_close(found.sel(node=name).values, expected)


@pytest.mark.parametrize("method", METHODS)
def test_every_form_of_model_and_input_gives_the_same_scores(method, monkeypatch):
    spec = narrow_spec(2)
    stack, loop, x = kp.HopStack(spec).double(), LoopNet(spec).double(), inputs(spec, 5)
    kp.transfer_weights(stack, loop)

    class Convs(nn.ModuleList):
        def forward(self, data):
            rows = data.x
            for conv in self:
                rows = conv(rows, data.edge_index)
            return rows.view(data.num_graphs, -1)[:, -1]

    acts = ["tanh"] * (len(spec.hops) - 1) + [None]
    convs = Convs(kp.HopConv(h, act=a) for h, a in zip(spec.hops, acts, strict=True)).double()
    kp.transfer_weights(stack, convs)
    top = spec.registry.names[-1]
    column, batch = spec.output_nodes.index(top), graphs(spec, x)
    table = pd.DataFrame(x.numpy(), batch.sample_id, spec.input_nodes).iloc[:, ::-1]
    expected = kp.node_attributions(stack, batch, method=method, target=top, n_steps=5)
    assert expected.observation.values.tolist() == batch.sample_id
    monkeypatch.setattr(attribution, "_VALUES_PER_CALL", 2 * spec.registry.num_units)
    for model, given, target in [
        (stack, table, column),
        (loop, batch, column),
        (stack, kp.PriorDataset(spec, table), [column] * 5),
        (convs, table, None),
    ]:
        found = kp.node_attributions(model, given, method=method, target=target, n_steps=5)
        xr.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_fixed_point_scores_like_its_unrolled_loop(method):
    spec = cyclic_spec()
    models = [kp.SteadyState(spec, tol=1e-12, steps=steps).double() for steps in (None, 60)]
    models[1].load_state_dict(models[0].state_dict())

    class Loop(nn.Module):
        layer = property(lambda self: self.inner)

        def forward(self, x):
            index = torch.tensor(spec.input_index)
            state = x.new_zeros(len(x), spec.state_dim).index_copy(1, index, x)
            for _ in range(60):
                state = self.inner(state).tanh().index_copy(1, index, x)
            return state[:, spec.output_index]

    models.append(Loop())
    models[2].inner = models[0].layer
    x = inputs(spec)
    first, *others = (
        kp.node_attributions(m, x, method=method, target=2, n_steps=3) for m in models
    )
    for other in others:
        xr.testing.assert_allclose(first, other, atol=1e-9)
    assert (first.sel(node=["A", "B", "C"]) != 0).all()


def test_a_mixed_model_equals_captum_on_the_rows_that_each_hop_computes():
    spec = narrow_spec(0)
    model, batch = ConvNet(spec, GATConv).double(), graphs(spec, inputs(spec, 1))
    found = kp.node_attributions(model, batch, method="activation_x_gradient", target=0)
    for layer, hop in enumerate(model.hops[:-1], start=1):
        captum = attr.LayerGradientXActivation(lambda x: model(x, batch.edge_index), hop.act)
        scores = captum.attribute(batch.x, target=0).sum(dim=2)
        assert_scores(found, kp.map_node_attributions(scores, spec, layer))


def test_no_axis_is_guessed_when_samples_nodes_and_classes_are_all_three():
    spec = kp.parse_layered(prior("a>X b>Y c>Z"))
    stack, x = kp.HopStack(spec), torch.randn(3, 3)
    scores = kp.node_attributions(stack, x, target="Y")
    assert scores.dims == ("observation", "node")
    assert (scores != 0).values.tolist() == [[False, True, False]] * 3
    expected = (stack(x) - stack(0 * x))[:, 1].detach().numpy()
    torch.testing.assert_close(scores.sel(node="b").values, expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda: kp.HopStack(SPEC),
        lambda: kp.HopStack(SPEC, torch.relu),
        lambda: kp.SteadyState(cyclic_spec(), steps=6),
        lambda: kp.SteadyState(cyclic_spec(), tol=1e-12),
    ],
)
@pytest.mark.parametrize("method", ["DeepLift", "IntegratedGradients"])
def test_captums_input_scores_sum_to_the_change_in_output(build, method):
    model = build().double()
    x = 3 * inputs(model.spec).requires_grad_()
    scores = getattr(attr, method)(model).attribute(x, target=1)
    tolerance = 1e-8 if method == "DeepLift" else 0.02
    change = (model(x) - model(0 * x))[:, 1]
    torch.testing.assert_close(scores.sum(dim=1), change, atol=tolerance, rtol=0)


def test_the_model_is_left_as_it_was_even_under_inference_mode():
    model = StackWithHead(SPEC).double()
    before = snapshot(model)
    with torch.inference_mode():
        scores = kp.node_attributions(model, inputs(SPEC), target=0, n_steps=2)
    assert scores.attrs == {"method": "conductance", "n_steps": 2, "baseline": 0.0}
    torch.testing.assert_close(model.state_dict(), before)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert model.stack.probe is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`target` must be a column"),
        ({"target": 99}, "`target` must be a column"),
        ({"target": "nobody"}, "output node"),
        ({"target": [0, 1]}, "each of the 4"),
        ({"method": "shap"}, "one of"),
        ({"baseline": torch.zeros(2)}, "`baseline`"),
        ({"n_steps": 10**6}, "limit"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(kp.Kpnn2Error, match=message):
        kp.node_attributions(kp.HopStack(SPEC), inputs(SPEC), **options)


@pytest.mark.parametrize("method", ["knockout", "activation_x_gradient"])
def test_a_layer_read_only_by_a_head_is_scored_at_its_activation(method):
    spec = kp.parse_layered(prior("a>P b>Q P>Y Q>Y"))

    class Headed(nn.Module):
        def __init__(self):
            super().__init__()
            self.hop, self.head = kp.PackedLinear.from_hop(spec.hops[0]), nn.Linear(2, 2)

        def forward(self, x):
            h = self.hop(x).sigmoid()
            self.penalty = h.abs().mean()
            return self.head(h).relu() * 0 + self.head(h)

    model, x = Headed(), torch.randn(3, 2)
    found = kp.node_attributions(model, x, method=method, target=0).sel(node=["P", "Q"])
    expected = model.hop(x).sigmoid() * model.head.weight[0]
    torch.testing.assert_close(found.values, expected.detach().numpy())


def test_arguments_are_filled_by_name_and_targets_matched_by_name():
    spec = narrow_spec(0)

    class Reordered(ConvNet):
        def forward(self, x, other_index, edge_index, scale=None):
            assert other_index.shape[1] == 0 and scale is not None
            return super().forward(x, edge_index)

    model, plain, batch = Reordered(spec), ConvNet(spec), graphs(spec, inputs(spec, 3).float())
    plain.load_state_dict(model.state_dict())
    with pytest.raises(kp.Kpnn2Error, match="needs 'other_index'"):
        kp.node_attributions(model, batch, target=0)
    batch.other_index, batch.scale = batch.edge_index[:, :0], 1
    target = pd.Series({"s2": 1, "s0": 0, "s1": 0})
    xr.testing.assert_equal(
        kp.node_attributions(model, batch, target=target, n_steps=2),
        kp.node_attributions(plain, batch, target=[0, 0, 1], n_steps=2),
    )


def test_a_wrapped_or_annotated_model_is_called_as_it_expects():
    spec = narrow_spec(0)

    class ByAnnotation(ConvNet):
        def forward(self, cells: "Batch"):
            return super().forward(cells.x, cells.edge_index)

    class ByName(ConvNet):
        def forward(self, data: "torch.Tensor", edge_index):
            return super().forward(data, edge_index)

    plain, batch = ConvNet(spec), graphs(spec, inputs(spec, 3).float())
    options = {"method": "activation_x_gradient", "target": 0}
    expected = kp.node_attributions(plain, batch, **options)
    models = [ByAnnotation(spec), ByName(spec)]
    for model in models:
        model.load_state_dict(plain.state_dict())
    for model in [*models, nn.DataParallel(plain)]:
        xr.testing.assert_equal(kp.node_attributions(model, batch, **options), expected)


def test_an_output_that_feeds_another_node_is_scored():
    stack = kp.HopStack(kp.parse_layered(prior("a>H H>Y"), outputs=["Y", "H"]))
    x = torch.randn(4, 1)
    scores = kp.node_attributions(stack, x, method="knockout", target="Y")
    expected = (stack(x) - stack(x, knockout=["H"]))[:, 0].detach().numpy()
    torch.testing.assert_close(scores.sel(node="H").values, expected)
    assert "Y" not in scores.node


def test_every_kind_of_table_and_subset_keeps_its_names():
    anndata = pytest.importorskip("anndata")
    spec = kp.parse_layered(prior("a>H b>H H>Y"))
    table = pd.DataFrame(torch.randn(5, 3).numpy(), list("pqrst"), ["b", "other", "a"])
    stack, subset = kp.HopStack(spec), torch.utils.data.Subset
    expected = kp.node_attributions(stack, table.iloc[[4, 1]], n_steps=2)
    for given in (
        anndata.AnnData(table)[[4, 1]],
        xr.DataArray(table.iloc[[4, 1]], dims=["sample", "gene"]),
        subset(subset(kp.PriorDataset(spec, table), torch.tensor([1, 0, 4])), [2, 0]),
    ):
        xr.testing.assert_allclose(kp.node_attributions(stack, given, n_steps=2), expected)
