"""SANConv and SAN beside a dense transcription of their equations, and inside PyG."""

import copy
import pickle
import warnings

import networkx as nx
import numpy as np
import pytest
import torch
from support import assert_same_function, snapshot
from torch import nn
from torch_geometric import explain
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv

import kpnn2_pyg as kp

KARATE = kp.lift(nx.karate_club_graph())
KITE = kp.lift([("a", "b", "c"), ("c", "d")])


def signal(cx, rank, channels=3, *signals):
    x = torch.randn(*signals, cx.shape[rank], channels, dtype=torch.float64, requires_grad=True)
    return cx.to_data(rank, x)


def graph_of(data):
    return data.edge_index, data.edge_type, data.edge_weight


def dense_layer(conv, x, cx, rank, masks=(1, 1)):
    """The output for one signal, and each branch's attention ``[heads, targets, sources]``."""
    parts = [torch.tensor(m(rank).toarray()) for m in (cx.down_laplacian, cx.up_laplacian)]
    heads, attention = [0] * conv.heads, torch.zeros(2, conv.heads, len(x), len(x)).double()
    for slot, branch in enumerate({"both": [0, 1], "down": [0], "up": [1]}[conv.branches]):
        for head in range(conv.heads):
            hops = [x @ conv.weight[:, p, slot, head] for p in range(conv.hops)]
            h = torch.cat(hops, dim=1).abs() if conv.signed else torch.cat(hops, dim=1)
            target, source = (h @ half[:, slot, head].flatten() for half in conv.attention)
            scores = nn.functional.leaky_relu(target[:, None] + source, conv.negative_slope)
            terms = scores.exp() * (parts[branch] != 0)
            a = attention[branch, head] = terms / terms.sum(1, keepdim=True).clamp(min=1e-100)
            a = a * masks[branch] * (parts[branch].sign() if conv.signed else 1)
            heads[head] += sum(a.matrix_power(p + 1) @ hop for p, hop in enumerate(hops))
    out = torch.cat(heads, dim=1) if conv.concat else sum(heads) / conv.heads
    if conv.harmonic_steps is not None:
        rows, step = sum(parts).abs().sum(1), torch.zeros(len(x), 1).double()
        for part in map(list, nx.connected_components(nx.Graph(sum(map(abs, parts)).numpy()))):
            step[part] = 1 / rows[part].max().clamp(min=1)
        q = torch.eye(len(x)) - step * (parts[0] * masks[0] + parts[1] * masks[1])
        out = out + q.matrix_power(conv.harmonic_steps) @ x @ conv.harmonic_weight
    return out, attention


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("rank", "channels", "options"),
    [
        (0, 4, {}),
        (0, 4, {"branches": "up", "hops": 1}),
        (1, 16, {}),
        (1, 19, {"heads": 2, "hops": 3, "signed": True}),
        (1, 2, {"heads": 5, "concat": False, "harmonic_steps": 0}),
        (1, 2, {"branches": "down", "negative_slope": 0.5}),
        (2, 2, {"signed": True, "harmonic_steps": 9}),
        (3, 8, {"harmonic_steps": None}),
        (4, 4, {}),
    ],
)
def test_values_and_gradients_equal_the_equations(rank, channels, options, fuse):
    conv, data = kp.SANConv(3, channels, **options).double(), signal(KARATE, rank)
    conv.fuse = fuse
    out, alpha = conv(data, need_weights=True)
    expected, attention = dense_layer(conv, data.x, KARATE, rank)
    picked = attention[data.edge_type, :, data.edge_index[1], data.edge_index[0]]
    assert_same_function((out, alpha), (expected, picked), [data.x, *conv.parameters()])


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("signals", [0, 1, 9])
def test_signals_share_a_complex_in_any_pair_order(signals, fuse):
    conv, data = kp.SANConv(3, 4, heads=2, signed=True).double(), signal(KARATE, 1, 3, signals)
    conv.fuse, order = fuse, torch.randperm(data.num_edges)
    out, alpha = conv(data.x, *(t[..., order] for t in graph_of(data)), need_weights=True)
    assert out.shape == (signals, 78, 8)
    torch.testing.assert_close(alpha, conv(data, need_weights=True)[1][:, order])
    if signals:
        expected = torch.stack([dense_layer(conv, x, KARATE, 1)[0] for x in data.x])
        assert_same_function(out, expected, [data.x, *conv.parameters()])


def test_second_derivatives_and_transforms():
    conv, data = kp.SANConv(3, 2).double(), signal(KITE, 1)

    def call(x):
        return conv(x, *graph_of(data))

    assert torch.autograd.gradgradcheck(call, [data.x], fast_mode=True)
    expected = torch.autograd.functional.jacobian(call, data.x)
    torch.testing.assert_close(torch.func.jacrev(call)(data.x), expected)
    torch.testing.assert_close(torch.vmap(call)(data.x[None])[0], call(data.x))


def test_rank_zero_is_gat():
    conv, data = kp.SANConv(3, 4, hops=1, heads=2, harmonic_steps=None), signal(KARATE, 0)
    gat = GATConv(3, 4, heads=2, bias=False)
    gat.lin.weight.data = conv.weight[:, 0, 1].flatten(1).T.detach()
    gat.att_dst.data, gat.att_src.data = conv.attention[:, :, 1].detach()
    edges = torch.tensor(list(nx.karate_club_graph().to_directed().edges)).T
    torch.testing.assert_close(conv.double()(data), gat.double()(data.x, edges))


@pytest.mark.parametrize(
    ("graph", "rank", "steps"),
    [
        (nx.karate_club_graph(), 1, 1000),
        (nx.star_graph(200), 0, 6000),
        (nx.star_graph(200), 1, 3000),
        (nx.disjoint_union(nx.cycle_graph(5), nx.empty_graph(2)), 0, 100),
        (nx.empty_graph(3), 0, 2),
    ],
)
def test_harmonic_term_converges_to_the_projector(graph, rank, steps):
    cx = kp.lift(graph)
    x = torch.randn(cx.shape[rank], 2, dtype=torch.float64)
    laplacian = cx.hodge_laplacian(rank).toarray()
    projected = x - torch.tensor(np.linalg.pinv(laplacian, 1e-9) @ laplacian) @ x
    errors = []
    for count in (0, 1, 5, 50, steps):
        conv = kp.SANConv(2, 2, harmonic_steps=count).double().requires_grad_(False)
        conv.weight.zero_()
        conv.harmonic_weight.copy_(torch.eye(2))
        errors.append(float((conv(cx.to_data(rank, x)) - projected).norm() / x.norm()))
    assert errors[-1] < 1e-6 and (np.diff(errors) < 1e-12).all()


def test_signed_mode_does_not_depend_on_orientation():
    graph = nx.karate_club_graph()
    renamed = dict(zip(graph, torch.randperm(34).tolist(), strict=True))
    other, flows = kp.lift(nx.relabel_nodes(graph, renamed)), torch.randn(78, 3)

    def carried(x):
        keys = [(renamed[int(u)], renamed[int(v)]) for u, v in KARATE.simplices(1)]
        return other.to_data(1, dict(zip(keys, x, strict=True)))

    for signed in (True, False):
        model = kp.SAN(3, 8, 3, heads=2, signed=signed)
        found, expected = model(carried(flows)), carried(model(KARATE.to_data(1, flows))).x
        assert torch.allclose(found, expected, atol=1e-5) == signed
    with pytest.raises(kp.Kpnn2Error, match="must be odd"):
        kp.SAN(3, 8, 2, signed=True, act="relu")


def test_stack_has_activations_between_layers_only():
    model, data = kp.SAN(3, 8, 2, out_channels=5, heads=2).double(), signal(KARATE, 1)
    hidden = dense_layer(model.convs[0], data.x, KARATE, 1)[0]
    expected = dense_layer(model.convs[1], hidden.relu(), KARATE, 1)[0]
    out, weights = model(data.x, *graph_of(data), need_weights=True)
    torch.testing.assert_close(out, expected)
    assert out.shape == (78, 5) and [w.shape for w in weights] == [(1471, 2)] * 2


@pytest.mark.parametrize("loader", [DataLoader, kp.DataLoader])
def test_different_complexes_batch(loader):
    complexes = KARATE, kp.lift(nx.star_graph(50)), KITE
    model, items = kp.SAN(3, 4, 2).double(), [signal(cx, 1) for cx in complexes]
    (batch,) = loader(items, batch_size=3)
    torch.testing.assert_close(model(batch), torch.cat([model(item) for item in items]))


def test_changed_pairs_are_noticed():
    conv, data = kp.SANConv(3, 4).double(), signal(KARATE, 1)
    edge_index, edge_type, edge_weight = (t.clone() for t in graph_of(data))
    for change in (lambda: None, lambda: edge_type.zero_(), lambda: edge_weight.mul_(50)):
        change()
        fresh = conv(data.x, edge_index.clone(), edge_type, edge_weight)
        assert torch.equal(conv(data.x, edge_index, edge_type, edge_weight), fresh)


def test_copies_devices_and_precisions():
    model, data = kp.SAN(3, 4, 2, dropout=0.5), KITE.to_data(1, torch.randn(4, 3))
    assert not torch.equal(model(data), model(data))
    expected = model.eval()(data)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(data), expected)
    with torch.inference_mode():
        assert torch.equal(model(data.clone()), expected)
        first_seen = kp.lift([("a", "b", "c"), ("c", "d")]).to_data(1, data.x)
        model(first_seen)
    model(first_seen).sum().backward()
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(data).float(), expected, atol=0.1, rtol=0.1)
    half = copy.deepcopy(model).bfloat16()(data.x.bfloat16(), *graph_of(data))
    torch.testing.assert_close(half, expected.bfloat16(), atol=0.1, rtol=0.1)
    out = model.to("meta")(data.to("meta"))
    out.sum().backward()
    assert out.is_meta and out.shape == (4, 4)


def test_compiles_whole():
    model = kp.SAN(3, 4, signed=True).double()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
        for cx in (KARATE, KITE):
            x, graph = (data := signal(cx, 1)).x, graph_of(data)
            assert_same_function(compiled(x, *graph), model(x, *graph), [x, *model.parameters()])


@pytest.mark.parametrize("fuse", [True, False])
def test_edge_masks_scale_every_message(fuse):
    conv, data = kp.SANConv(3, 4, signed=True).double(), signal(KARATE, 1)
    conv.fuse, order = fuse, torch.randperm(data.num_edges)
    edges, types, weights = (t[..., order] for t in graph_of(data))
    mask = torch.rand(len(types), dtype=torch.float64, requires_grad=True)
    explain.algorithm.utils.set_masks(conv, mask, edges, apply_sigmoid=False)
    masks = mask.new_zeros(2, 78, 78).index_put((types, edges[1], edges[0]), mask)
    expected = dense_layer(conv, data.x, KARATE, 1, masks)[0]
    assert_same_function(conv(data.x, edges, types, weights), expected, [data.x, mask])


def test_stock_explainers():
    model, data = kp.SAN(3, 4, 2, 2, heads=2), KARATE.to_data(1, torch.randn(78, 3))
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    order = torch.randperm(data.num_edges)
    edges, types, weights = (t[..., order] for t in graph_of(data))
    before, rest = model(data), {"edge_type": types, "edge_weight": weights}
    explainer = explain.Explainer(
        model, explain.GNNExplainer(3), "model", config, "object", "object"
    )
    found = explainer(data.x, edges, index=5, **rest)
    assert found.validate() and found.edge_mask.std() > 0 and torch.equal(model(data), before)
    explainer = explain.Explainer(
        model, explain.AttentionExplainer(), "model", config, None, "object"
    )
    expected = torch.cat(model(data, need_weights=True)[1], dim=1).amax(dim=1)[order]
    torch.testing.assert_close(explainer(data.x, edges, **rest).edge_mask, expected)


def test_checkpoints_refuse_another_complex_where_weights_are_tied(tmp_path):
    def build(cx, **options):
        return nn.ModuleList([kp.SAN(3, 4, 2, **options), kp.SimplexReadout(cx, 1, 4, 2)])

    path, saved = tmp_path / "model.safetensors", build(KITE)
    kp.save_checkpoint(path, saved)
    kp.load_checkpoint(path, again := build(kp.load_spec(path)))
    torch.testing.assert_close(again.state_dict(), saved.state_dict())
    renamed = kp.lift([("a", "b", "c"), ("c", "e")])
    for model, message in (
        (build(renamed), "another complex"),
        (build(kp.lift(KITE.simplices(1))), "another complex"),
        (build(KITE, signed=True), "other settings"),
        (build(KITE, act="tanh"), "activation"),
    ):
        before = snapshot(model)
        with pytest.raises(kp.CheckpointError, match=message):
            kp.load_checkpoint(path, model)
        torch.testing.assert_close(snapshot(model), before)
    with pytest.raises(kp.CheckpointError, match="another complex"):
        build(renamed).load_state_dict(saved.state_dict())
    with pytest.raises(kp.AlignmentError, match="different complexes"):
        saved[1](renamed.to_data(1), torch.ones(4, 4))

    kp.save_checkpoint(path, saved[0])
    kp.load_checkpoint(path, kp.SAN(3, 4, 2))
    with pytest.raises(kp.CheckpointError, match="holds no spec"):
        kp.load_spec(path)
    kp.save_checkpoint(path, head := nn.Linear(4, 2), spec=KITE)
    kp.load_checkpoint(path, head, spec=KITE)
    with pytest.raises(kp.CheckpointError, match="not saved with this NamedComplex"):
        kp.load_checkpoint(path, head, spec=renamed)


def test_readout_takes_signals_or_a_batch():
    readout, x = kp.SimplexReadout(KITE, 1, 3, 2), torch.randn(5, 4, 3)
    (batch,) = DataLoader([KITE.to_data(1, rows) for rows in x], batch_size=5)
    expected = torch.einsum("snc,onc->so", x, readout.weight) + readout.bias
    torch.testing.assert_close(readout(batch), expected)
    torch.testing.assert_close(readout(KITE.to_data(1), x), expected)
    with pytest.raises(kp.AlignmentError, match="row per simplex"):
        readout(batch, x.transpose(1, 2))


def test_readout_reads_only_its_own_complex():
    san, x = kp.SAN(3, 4), torch.randn(5, 4, 3)
    before = san(data := KITE.to_data(1, x))
    model = kp.SimplexReadout(KITE, 1, 4, 2, body=san)
    torch.testing.assert_close(model(data), model(data, before))
    renamed = kp.lift([("a", "b", "c"), ("b", "d")])
    for other in (renamed.to_data(1, x), KITE.to_data(0, x)):
        with pytest.raises(kp.AlignmentError, match="another than the model"):
            model(other)
    with pytest.raises(kp.AlignmentError, match="body=model"):
        nn.Sequential(san, kp.SimplexReadout(KITE, 1, 4, 2))(data)


def test_a_graph_needs_a_row_per_simplex():
    model, nodes = kp.SAN(3, 4, harmonic_gain=np.float32(2)), KARATE.to_data(0)
    nodes.x = torch.randn(78, 3)
    (stacked,) = DataLoader([KITE.to_data(1, torch.randn(2, 4, 3))] * 2, batch_size=2)
    for data in (nodes, stacked):
        with pytest.raises(kp.AlignmentError, match="one signal each"):
            model(data)


def test_bad_calls():
    conv, data = kp.SANConv(3, 4).double(), signal(KARATE, 1)
    x, (edges, types, weights) = data.x, graph_of(data)
    for arguments, message in (
        ((x, edges), "needs integer tensors"),
        ((x, edges, weights, types), "in that order"),
        ((x, edges, types + 1, weights), "must be 0"),
        ((x, edges, types, weights / 0), "finite"),
        ((x[:34], edges, types, weights), "has 34 simplices"),
        ((x[:, :2], edges, types, weights), r"not \[78, 2\]"),
        ((KARATE.to_data(1),), "not NoneType"),
        ((data, edges), "alone"),
    ):
        with pytest.raises(kp.Kpnn2Error, match=message):
            conv(*arguments)
    for options in ({"num_layers": 0}, {"heads": 3}, {"harmonic_steps": -1}, {"branches": "in"}):
        with pytest.raises(kp.Kpnn2Error, match=next(iter(options))):
            kp.SAN(3, 4, **options)
