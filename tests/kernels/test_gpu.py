"""Everything that users call gives on a GPU what it gives on the CPU."""

import copy

import networkx as nx
import pandas as pd
import pytest
import torch
import xarray as xr
from support import ConvNet, LoopNet, cyclic_spec, graphs, narrow_spec, random_spec
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_geometric import explain
from torch_geometric.nn import GATConv

import kpnn2_pyg as kp
from kpnn2_pyg.cli import main

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::UserWarning:captum"),
    pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad"),
    # PyTorch says so when a thread's first use of the device is a matrix product.
    pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS"),
]
GPU = "cuda"
SPEC, NARROW, CYCLIC = random_spec(1), narrow_spec(0), cyclic_spec()
KARATE = kp.lift(nx.karate_club_graph(), 2)
# A bias before a batch norm has no gradient, only rounding errors of about 1e-4.
CLOSE = {"rtol": 1e-3, "atol": 1e-3}
CLASSES = {"mode": "multiclass_classification", "task_level": "graph", "return_type": "raw"}


class Tokens(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = kp.PackedMultiheadAttention.from_adjacency(CYCLIC, 4, 2, **options)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=True)


class OnGraph(nn.Module):
    """A model of ``(x, edge_index, ...)`` whose graph moves with it."""

    def __init__(self, model, *graph):
        super().__init__()
        self.model = model
        self.graph = nn.ParameterList(nn.Parameter(t, requires_grad=False) for t in graph)

    def forward(self, x):
        return self.model(x, *self.graph)


def on_inputs(model, *channels):
    return model, (70, len(model.spec.input_nodes), *channels)


def on_rows(model, channels):
    batch = sample(NARROW)
    return OnGraph(model, batch.edge_index), (batch.num_nodes, channels)


def on_edges(**options):
    data, model = KARATE.to_data(1), kp.SAN(2, 4, 2, heads=2, **options)
    return OnGraph(model, data.edge_index, data.edge_type, data.edge_weight), (3, 78, 2)


def sample(spec):
    return graphs(spec, torch.randn(3, len(spec.input_nodes)))


def sparse_mask():
    return kp.MaskedLinear(torch.rand(200, 300) < 0.02), (70, 300)


MODELS = {
    "stack": lambda: on_inputs(kp.HopStack(SPEC)),
    "channels": lambda: on_inputs(kp.HopStack(SPEC, channels=3), 3),
    "norm": lambda: on_inputs(kp.HopStack(SPEC, "softsign", norm="batch")),
    "loop": lambda: on_inputs(LoopNet(SPEC)),
    "masked": sparse_mask,
    "steady": lambda: on_inputs(kp.SteadyState(CYCLIC)),
    "steps": lambda: on_inputs(kp.SteadyState(CYCLIC, steps=3)),
    "convs": lambda: on_rows(ConvNet(NARROW), 1),
    "attention": lambda: (Tokens(add_self_loops=True), (3, CYCLIC.state_dim, 4)),
    "chunks": lambda: (Tokens(chunk_size=4), (3, CYCLIC.state_dim, 4)),
    "hop attention": lambda: on_rows(kp.PackedMultiheadAttention.from_hop(NARROW.hops[1], 4, 2), 4),
    "SAN": on_edges,
    "signed SAN": lambda: on_edges(signed=True),
}
EXPLAINED = {
    "stack": lambda: (kp.HopStack(SPEC), sample(SPEC)),
    "steady": lambda: (kp.SteadyState(CYCLIC), sample(CYCLIC)),
    "gat": lambda: (ConvNet(NARROW, GATConv), sample(NARROW)),
    "SAN": lambda: (
        kp.SimplexReadout(KARATE, 1, 4, 2, body=kp.SAN(2, 4)),
        KARATE.to_data(1, torch.randn(3, 78, 2)),
    ),
}


def step(model, x):
    """The results, and all gradients."""
    results = tree_leaves(model(x := x.detach().requires_grad_()))
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    loss = sum(result.sin().sum() for result in results)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [result.detach() for result in results], gradients


def moved(*things):
    return [copy.deepcopy(thing).to(GPU) for thing in things]


def captured(call):
    """A CUDA graph of ``call``, and the results that each replay overwrites."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


@pytest.mark.parametrize("name", [*MODELS, "custom steady"])
def test_a_step_equals_the_cpus(name):
    model, shape = MODELS.get(name, lambda: on_inputs(kp.SteadyState(CYCLIC, "softsign")))()
    x = torch.randn(shape)
    torch.testing.assert_close(step(*moved(model, x)), step(model, x), check_device=False, **CLOSE)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_captured_in_a_cuda_graph(name):
    model, shape = MODELS[name]()
    model, twin, x = moved(model, model, torch.randn(shape))
    graph, results = captured(lambda: step(model, x))
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, step(twin, x), **CLOSE)


@pytest.mark.parametrize("name", MODELS)
def test_autocast(name):
    model, shape = MODELS[name]()
    model, x = moved(model, torch.randn(shape))
    with torch.autocast(GPU, torch.bfloat16):
        results, gradients = step(model, x)
    expected = step(model, x)[0]
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=0.05, atol=0.05)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_captured_dropout_draws_anew():
    model, shape = on_inputs(kp.HopStack(SPEC, dropout=0.5))
    model, x = moved(model, torch.randn(shape))
    graph, (out, _) = captured(
        lambda: model(x, knockout=SPEC.hidden_nodes[:1], return_activations=True)
    )
    graph.replay()
    first = out.clone()
    graph.replay()
    assert first.isfinite().all() and not torch.equal(first, out)


def test_a_captured_sample_that_does_not_settle_is_nan():
    spec = kp.parse_adjacency(pd.DataFrame({"source": ["L", "A"], "target": "A"}), outputs=["A"])
    model, x = moved(kp.SteadyState(spec, None, bias=False, max_iter=50), torch.zeros(2, 1))
    model.layer.weight.data.fill_(1)
    graph, out = captured(lambda: model(x))
    x[1] = 1
    graph.replay()
    assert out.isnan().tolist() == [[False], [True]] and model.convergence is None
    with pytest.raises(kp.ConvergenceError, match="1 of 2 samples"):
        model(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", ["stack", "loop"])
def test_compile(name, mode):
    torch.compiler.reset()
    model, shape = MODELS[name]()
    compiled = torch.compile(model.to(GPU), fullgraph=True, mode=mode)
    for x in torch.randn(3, *shape, device=GPU):
        torch.testing.assert_close(step(compiled, x), step(model, x), **CLOSE)


def test_reactome_past_two_billion_values():
    """Against the portable path in float64, on samples from both ends of the batch."""
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB on the GPU")
    spec = kp.parse_layered(kp.prune(kp.datasets.reactome(), root="output")[0])
    model = kp.HopStack(spec).to(GPU)
    x = torch.randn(200_001, len(spec.input_nodes), device=GPU, requires_grad=True)
    assert x.numel() > 2**31
    ends = [*range(100), *range(-100, 0)]
    few, twin = x.detach()[ends].double().requires_grad_(), copy.deepcopy(model).double()
    out, expected = model(x)[ends], twin(few)
    for_x, *found = torch.autograd.grad(out.sum(), [x, *model.parameters()])
    wanted = torch.autograd.grad(expected.sum(), [few, *twin.parameters()])
    for ours, theirs in zip([out, for_x[ends], *found], [expected, *wanted], strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize("name", ["attention", "hop attention", "SAN", "signed SAN"])
def test_attention_gives_the_same_bits_every_time(name):
    model, shape = MODELS[name]()
    model, x = moved(model, torch.randn(shape))
    for _ in range(5):
        torch.testing.assert_close(step(model, x), step(model, x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["stack", "steady"])
def test_reactome_gives_the_same_bits_every_time(name):
    edges = kp.prune(kp.datasets.reactome(), root="output")[0]
    if name == "stack":
        model = kp.HopStack(kp.parse_layered(edges))
    else:
        model = kp.SteadyState(kp.parse_adjacency(edges))
    model, x = moved(model, torch.randn(1500, len(model.spec.input_nodes)))
    first = step(model, x)
    for _ in range(5):
        torch.testing.assert_close(step(model, x), first, rtol=0, atol=0)
    expected = step(model.cpu(), x.cpu())
    torch.testing.assert_close(first, expected, check_device=False, **CLOSE)


@pytest.mark.parametrize("method", ["conductance", "activation_x_gradient", "knockout"])
@pytest.mark.parametrize("name", EXPLAINED)
def test_attributions(name, method):
    model, data = EXPLAINED[name]()
    options = {"method": method, "target": 0, "n_steps": 4}
    found = kp.node_attributions(*moved(model, data), **options)
    xr.testing.assert_allclose(found, kp.node_attributions(model, data, **options), **CLOSE)


@pytest.mark.parametrize("name", EXPLAINED)
def test_gradient_explanations(name):
    pytest.importorskip("captum")

    def explained(model, data):
        algorithm = explain.CaptumExplainer("IntegratedGradients", n_steps=3)
        found = kp.Explainer(model, algorithm, "model", CLASSES, "attributes", "object")(data)
        return found.node_scores(), found.edge_scores()

    model, data = EXPLAINED[name]()
    for pair in zip(explained(*moved(model, data)), explained(model, data), strict=True):
        xr.testing.assert_allclose(*pair, **CLOSE)


@pytest.mark.parametrize("cohort", [False, True])
@pytest.mark.parametrize("name", EXPLAINED)
def test_learned_masks(name, cohort):
    model, data = moved(*EXPLAINED[name]())
    explainer = kp.Explainer(model, explain.GNNExplainer(3), "model", CLASSES, "object", "object")
    found = explainer(data, cohort=cohort)
    assert found.edge_mask.is_cuda and found.edge_scores().max() > 0 < found.node_scores().max()

    target = torch.tensor([0, 1, 0], device=GPU)
    algorithm = explain.PGExplainer(2)
    explainer = kp.Explainer(model, algorithm, "phenomenon", CLASSES, None, "object")
    explainer.fit(data, target, cohort)
    assert explainer(data, target=target, cohort=cohort).edge_scores().max() > 0


def test_training_from_the_loader_and_a_checkpoint_on_either_device(tmp_path):
    table, y, _ = kp.simulate(NARROW, NARROW.hidden_nodes[0], samples=64)
    loader = kp.DataLoader(kp.PriorDataset(NARROW, table, y), 16, shuffle=True, device=GPU)
    model, losses = kp.HopStack(NARROW).to(GPU), []
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for batch in (batch for _ in range(20) for batch in loader):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(batch).sum(1), batch.y.flatten().float()))
        losses[-1].backward()
        optimizer.step()
    assert sum(losses[-4:]) < 0.7 * sum(losses[:4])

    kp.save_checkpoint(tmp_path / "model", model)
    for device in ("cpu", GPU):
        loaded, transferred = (kp.HopStack(NARROW).to(device) for _ in range(2))
        kp.load_checkpoint(tmp_path / "model", loaded)
        kp.transfer_weights(model, transferred)
        for twin in (loaded, transferred):
            pd.testing.assert_frame_equal(kp.weight_table(twin), kp.weight_table(model))


@pytest.mark.filterwarnings("default::UserWarning")
def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges = pd.DataFrame({"source": [f"g{i}" for i in range(24)], "target": [*"PQRS"] * 6})
    table, y, _ = kp.simulate(kp.parse_layered(edges), "Q", samples=120)
    edges.to_csv("prior.csv", index=False)
    table.to_csv("data.csv")
    (y > y.median()).map({True: "ill", False: "well"}).to_csv("labels.csv")
    fit = f"fit --prior prior.csv --data data.csv --labels labels.csv --device {GPU} --repeats 1"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    for out in ("first", "second"):
        assert main([*fit.split(), "--folds", "3", "--steps", "30", "--out", out]) == 0
    assert torch.cuda.max_memory_allocated() > before
    first, second = (pd.read_csv(f"{out}/nodes.csv") for out in ("first", "second"))
    assert first.node[0] == "Q" and first.equals(second)
    assert main(["predict", "--checkpoint", "first", "--data", "data.csv", "--out", "new.csv"]) == 0
    assert len(pd.read_csv("new.csv")) == 120
