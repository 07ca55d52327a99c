import copy
import pickle

import matplotlib
import pytest
import torch
import xarray as xr
from matplotlib import pyplot
from support import ConvNet, LoopNet, cyclic_spec, graphs, narrow_spec, prior, random_spec, snapshot
from torch import nn
from torch_geometric import explain
from torch_geometric.explain import (
    AttentionExplainer,
    CaptumExplainer,
    GNNExplainer,
    PGExplainer,
    fidelity,
    unfaithfulness,
)
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import add_self_loops, to_undirected

import kpnn2_pyg as kp
from kpnn2_pyg.explain.quick_masks import quickened

pytest.importorskip("captum")
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:captum"),
    pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad"),
]

SPEC = narrow_spec(0)
CLASSES = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}
MODELS = {
    "stack": lambda: (kp.HopStack(spec := random_spec(1)), spec),
    "steady": lambda: (kp.SteadyState(spec := cyclic_spec()), spec),
    "convs": lambda: (ConvNet(SPEC), SPEC),
}
MIXED = {**MODELS, "gat": lambda: (ConvNet(SPEC, GATConv), SPEC)}


def sample(spec, size=3):
    return graphs(spec, torch.randn(size, len(spec.input_nodes)))


def explainer(model, algorithm, nodes=None, edges="object", kind=kp.Explainer):
    goal = "phenomenon" if isinstance(algorithm, PGExplainer) else "model"
    return kind(model, algorithm, goal, CLASSES, nodes, edges)


@pytest.mark.parametrize("nodes", [None, "object", "common_attributes"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"edge_reduction": "mean", "node_feat_reduction": "sum", "edge_ent": 3.0, "lr": 0.3}],
)
def test_the_quick_penalty_gives_pygs_own_masks(settings, nodes):
    class Stock(GNNExplainer):
        pass

    model, spec = MODELS["stack"]()
    batch, masks = sample(spec), []
    model.hops[0].weight.data[:5] = 0
    for kind in (GNNExplainer, Stock):
        algorithm = kind(30, **settings)
        assert (quickened(algorithm) is algorithm) == (kind is Stock)
        torch.manual_seed(0)
        found = explainer(model, algorithm, nodes)(batch)
        masks.append([found[key] for key in found.available_explanations])
    torch.testing.assert_close(*masks, rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", [{"EPS": 0.1}, {"edge_reduction": "max"}])
def test_an_unusual_penalty_stays_pygs_own(settings):
    assert quickened(algorithm := GNNExplainer(**settings)) is algorithm


def without_edges(model, spec, dropped):
    """A copy whose weights on these edges are 0."""
    twin = copy.deepcopy(model)
    names = spec.registry.names
    for source, target in dropped.T.tolist():
        place = spec.edge_location(names[source], names[target])
        layer, slots = (
            (twin.hops[place[0]], place[1]) if spec.layout == "layered" else (twin.layer, place)
        )
        layer.weight.data[list(slots)] = 0
    return twin


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "reorder",
    [
        lambda edges: edges,
        lambda edges: edges[:, torch.randperm(edges.shape[1])],
        to_undirected,
        lambda edges: add_self_loops(edges)[0],
    ],
)
def test_a_zero_in_the_mask_deletes_that_edge(name, size, reorder):
    model, spec = MODELS[name]()
    batch, nodes = sample(spec, size), spec.registry.num_nodes
    dropped = batch.edge_index[:, torch.rand(batch.num_edges) < 0.3]
    edges = reorder(batch.edge_index)
    mask = 1 - (edges[:, :, None] == dropped[:, None]).all(0).any(1).float()
    expected = [
        without_edges(model, spec, dropped[:, dropped[0] // nodes == i] % nodes)(d.x, d.edge_index)
        for i, d in enumerate(batch.to_data_list())
    ]
    for kind in (explain.Explainer, kp.Explainer):
        masked = explainer(model, GNNExplainer(), kind=kind).get_masked_prediction
        torch.testing.assert_close(masked(batch.x, edges, edge_mask=mask), torch.cat(expected))


@pytest.mark.parametrize("kind", [kp.PackedLinear, kp.MaskedLinear])
def test_a_plain_loop_over_hops_is_masked_like_the_stack(kind):
    stack, loop, batch = kp.HopStack(SPEC), LoopNet(SPEC), sample(SPEC)
    loop.lins = nn.ModuleList(kind.from_hop(hop) for hop in SPEC.hops)
    kp.transfer_weights(stack, loop)
    found = [explainer(m, CaptumExplainer("Saliency"), "attributes")(batch) for m in (stack, loop)]
    xr.testing.assert_allclose(*(e.edge_scores() for e in found), atol=1e-6)
    xr.testing.assert_allclose(*(e.node_scores() for e in found), atol=1e-6)


def test_a_mask_that_cannot_be_read_is_refused():
    stack, batch = kp.HopStack(SPEC), sample(SPEC)
    x = torch.ones(3, len(SPEC.input_nodes))
    set_masks(stack, torch.ones(5), batch.edge_index[:, :5])
    with pytest.raises(kp.Kpnn2Error, match="no edge_index"):
        stack(x)
    with pytest.raises(kp.Kpnn2Error, match="5 entries"):
        stack(batch)
    clear_masks(stack)
    torch.testing.assert_close(stack(graphs(SPEC, x)), stack(x))


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("algorithm", ["gnn", "captum", "pg"])
def test_pygs_own_explainer_and_metrics_run(name, algorithm):
    model, spec = MIXED[name]()
    batch, target = sample(spec), torch.tensor([0, 1, 0])
    choices = {"gnn": GNNExplainer(3), "captum": CaptumExplainer("Saliency"), "pg": PGExplainer(1)}
    stock = explainer(model, choices[algorithm], kind=explain.Explainer)
    if algorithm == "pg":
        stock.algorithm.train(0, model, batch.x, batch.edge_index, target=target)
    found = stock(batch.x, batch.edge_index, target=target if algorithm == "pg" else None)
    assert found.validate() and found.edge_mask.count_nonzero() > 0
    assert all(0 <= value <= 1 for value in fidelity(stock, found.threshold("topk_hard", 5)))


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("form", ["data", "batch", "cohort"])
@pytest.mark.parametrize("algorithm", ["gnn", "captum", "pg"])
def test_named_explanations(name, form, algorithm):
    model, spec = MIXED[name]()
    given = sample(spec)[1] if form == "data" else sample(spec)
    cohort, target = form == "cohort", None
    if algorithm == "pg":
        ours, target = explainer(model, PGExplainer(2)), model(given.x, given.edge_index).argmax(1)
        assert len(ours.fit(given, target, cohort)) == 2
    elif algorithm == "gnn":
        ours = explainer(model, GNNExplainer(3), "object")
    else:
        ours = explainer(model, CaptumExplainer("IntegratedGradients", n_steps=3), "attributes")
    found = ours(given, target=target, cohort=cohort)
    assert isinstance(found, explain.Explanation) and found.validate()
    edges = found.edge_scores()
    assert set(edges.edge.values) == set(map(tuple, spec.to_edgelist().values[:, :2]))
    assert edges.dims == (("edge",) if cohort else ("observation", "edge"))
    if form == "data":
        assert edges.observation.values.tolist() == ["s1"]
    if algorithm != "pg":
        assert (found.node_scores().sel(node=list(spec.hidden_nodes)) != 0).any()
    top = found.threshold("topk_hard", 5)
    assert all(
        0 <= value <= 1 for value in (*fidelity(ours, top), unfaithfulness(ours, top) + 1e-6)
    )
    assert pickle.loads(pickle.dumps(found.clone())).edge_scores().equals(edges)


@pytest.mark.parametrize("name", MIXED)
def test_gradient_masks_equal_activation_times_gradient_and_a_cohort_sums_them(name):
    model, spec = MIXED[name]()
    batch, target = sample(spec, 4), torch.ones(4, dtype=torch.long)
    ours = kp.Explainer(
        model, CaptumExplainer("InputXGradient"), "phenomenon", CLASSES, "attributes", "object"
    )
    each = ours(batch.x, batch.edge_index[:, torch.randperm(batch.num_edges)], target=target)
    expected = kp.node_attributions(
        model, batch.x, batch.edge_index, method="activation_x_gradient", target=1
    )
    xr.testing.assert_allclose(each.node_scores(), expected, atol=1e-5)
    together = ours(batch, target=target, cohort=True)
    xr.testing.assert_allclose(together.node_scores(), expected.sum("observation"), atol=1e-5)
    summed = each.edge_scores().sum("observation")
    xr.testing.assert_allclose(together.edge_scores(), summed, atol=1e-5)


def test_names_follow_a_subgraph():
    model, batch = kp.HopStack(SPEC), sample(SPEC)
    found = explainer(model, GNNExplainer(3), "object")(batch)
    part = found.threshold("topk", 20).get_explanation_subgraph().node_scores()
    assert part.notnull().sum() == 20
    xr.testing.assert_equal(part, found.node_scores().where(part.notnull()))


@pytest.mark.parametrize("gnn", [GCNConv, GATConv, SAGEConv])
def test_captum_after_gnnexplainer_and_after_a_failure_gives_what_it_gave_before(gnn):
    model, batch = ConvNet(SPEC, gnn), sample(SPEC)
    model.head.eval()
    model.embed.requires_grad_(False)

    def state():
        stock = explainer(copy.deepcopy(model), CaptumExplainer("Saliency"), kind=explain.Explainer)
        flags = [m.training for m in model.modules()] + [
            p.requires_grad for p in model.parameters()
        ]
        ours = explainer(model, CaptumExplainer("Saliency"))(batch).edge_mask
        return stock(batch.x, batch.edge_index).edge_mask, ours, snapshot(model), flags

    before = state()
    torch.testing.assert_close(before[0], before[1])
    learner, calls = explainer(model, GNNExplainer(5), "object"), [None] * 3
    with model.head.register_forward_hook(lambda *_: calls.pop()), pytest.raises(IndexError):
        learner(batch)
    learner(sample(SPEC, 2))
    torch.testing.assert_close(state(), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_one_mask_serves_layers_over_a_second_edge_set():
    class TwoGraphs(nn.Module):
        def __init__(self):
            super().__init__()
            self.gnn, self.stack = GCNConv(1, 1), kp.HopStack(SPEC)

        def forward(self, x, edge_index, other_index):
            return self.stack(self.gnn(x, other_index), edge_index)

    model, items = TwoGraphs(), sample(SPEC).to_data_list()
    for data in items:
        data.other_index = torch.tensor([[0, 1, 2], [1, 0, 0]])
    batch = type(sample(SPEC)).from_data_list(items)
    ours = explainer(model, CaptumExplainer("Saliency"))
    scores = ours(batch).edge_scores()
    assert scores.sizes["edge"] == SPEC.registry.num_edges + 3
    together = ours(batch, cohort=True).edge_scores()
    assert together.edge.equals(scores.edge)
    batch.edge_index = torch.cat([batch.edge_index, batch.other_index], dim=1)
    xr.testing.assert_allclose(ours(batch).edge_scores(), scores)
    first, second = SPEC.input_nodes[:2]
    assert (ours(batch).edge_scores().sel(source=first, target=second) > 0).all()


@pytest.mark.parametrize("cohort", [False, True])
def test_attention_lands_on_its_own_edges_wherever_the_self_loops_are(cohort):
    model, data = ConvNet(SPEC, lambda a, b: GATConv(a, b // 2, heads=2)), sample(SPEC, 1)[0]
    edges = add_self_loops(data.edge_index)[0]
    edges = edges[:, torch.randperm(edges.shape[1])]
    found = explainer(model, AttentionExplainer())(data.x, edges, cohort=cohort).edge_scores()
    rows = model.hops[0](model.embed(data.x), edges)
    _, (used, alpha) = model.gnn(rows, edges, return_attention_weights=True)
    for (source, target), expected in zip(used.T, alpha.amax(dim=1), strict=True):
        names = {"source": SPEC.registry.names[source], "target": SPEC.registry.names[target]}
        assert found.sel(names).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("mixed", [False, True])
def test_a_planted_pathway_comes_first(mixed):
    text = " ".join(f"g{p}{g}>P{p}" for p in range(6) for g in range(4))
    spec = kp.parse_layered(prior(text + "".join(f" P{p}>Y" for p in range(6))))
    x = torch.randn(200, 24)
    y = (x[:, 12:16].sum(dim=1) > 0).long()
    model = ConvNet(spec, GATConv) if mixed else nn.Sequential(kp.HopStack(spec), nn.Linear(1, 2))
    batch = graphs(spec, x)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, weight_decay=0.1)
    for _ in range(80):
        optimizer.zero_grad()
        out = model(batch.x, batch.edge_index) if mixed else model(x)
        nn.functional.cross_entropy(out, y).backward()
        optimizer.step()
    for algorithm, nodes in [
        (GNNExplainer(60, lr=0.05), "object"),
        (CaptumExplainer("IntegratedGradients", n_steps=8), "attributes"),
    ]:
        scores = explainer(model, algorithm, nodes, None)(batch, cohort=True).node_scores()
        assert scores.sel(node=list(spec.hidden_nodes)).idxmax() == "P3"


@pytest.mark.parametrize("cohort", [False, True])
def test_our_attention_is_explained_by_name(cohort):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = kp.PackedMultiheadAttention.from_hop(SPEC.hops[0], 4, 2)

        def forward(self, x, edge_index):
            return self.attention(x, edge_index).view(-1, SPEC.registry.num_nodes, 4).sum(dim=1)

    model, batch = Attending(), graphs(SPEC, torch.randn(3, len(SPEC.input_nodes), 4))
    found = explainer(model, AttentionExplainer("mean"))(batch, cohort=cohort).edge_scores()
    totals = found.groupby("target").sum()
    first = totals.target.isin(SPEC.layer_nodes[1])
    xr.testing.assert_allclose(totals, first.astype("f4").broadcast_like(totals), atol=1e-6)
    scores = kp.node_attributions(model, batch, method="knockout", target=0)
    assert (scores.sel(node=[n for n in SPEC.layer_nodes[1] if n in SPEC.hidden_nodes]) != 0).any()


def test_a_flat_regression_target_does_not_broadcast_and_caches_stay_empty():
    model = ConvNet(SPEC, lambda a, b: GCNConv(a, b, cached=True), outputs=1)
    batch, y, masks = sample(SPEC), torch.randn(3), []
    for target in (y, y[:, None], y.tolist()):
        torch.manual_seed(1)
        config = {**CLASSES, "mode": "regression"}
        ours = kp.Explainer(model, GNNExplainer(3), "phenomenon", config, "object")
        masks.append(ours(batch, target=target).node_mask)
    assert torch.equal(masks[0], masks[1]) and torch.equal(masks[0], masks[2])
    assert model.gnn._cached_edge_index is None


class SecondGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.gnn, self.stack = GATConv(1, 1), kp.HopStack(SPEC)

    def forward(self, x, edge_index, other_index):
        return self.stack(self.gnn(x, other_index), edge_index)


def test_pygs_own_explainer_keeps_its_mask_off_a_second_graph():
    model, batch = SecondGraph(), sample(SPEC)
    given = batch.x, batch.edge_index
    masks = []
    # As many edges as the explained graph has, which PyG would mask by position.
    for other in (batch.edge_index[:, :3], batch.edge_index.roll(1, 1)):
        for flag in (None, False):
            model.gnn.explain = flag
            stock = explainer(model, CaptumExplainer("Saliency"), kind=explain.Explainer)
            masks.append(stock(*given, other_index=other).edge_mask)
        torch.testing.assert_close(*masks[-2:])
    assert not model.gnn._propagate_forward_pre_hooks


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_explainer_works_without_autograd_around_it(mode):
    model, masks = ConvNet(SPEC, GATConv), []
    for around in (torch.enable_grad, mode):
        torch.manual_seed(0)
        with around():
            batch = sample(SPEC)
            masks.append(explainer(model, GNNExplainer(3), "object")(batch).node_mask)
            trained = (
                explainer(model, PGExplainer(1)) if around is not torch.inference_mode else None
            )
            assert trained is None or trained.fit(batch, torch.tensor([0, 1, 0]))
    torch.testing.assert_close(*masks)


@pytest.mark.parametrize("cohort", [True, False])
def test_pygs_pictures_show_names(cohort, tmp_path):
    spec = kp.parse_layered(prior("CD3D>R1 CD3E>R1 R1>Y"), labels={"R1": "TCR"})
    model = nn.Sequential(kp.HopStack(spec), nn.Linear(1, 2))
    found = explainer(model, GNNExplainer(3), "object")(sample(spec, 2), cohort=cohort)
    matplotlib.use("Agg")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        found.visualize_graph(str(tmp_path / "graph.svg"), "networkx")
        found.visualize_feature_importance(str(tmp_path / "bars.svg"))
    pyplot.close("all")
    assert (">TCR<" if cohort else ">s1: TCR<") in (tmp_path / "graph.svg").read_text()
    assert ">CD3E<" in (tmp_path / "bars.svg").read_text()
