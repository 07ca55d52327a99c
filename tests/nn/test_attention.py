"""Attention on every path, against a dense reference, torch and kpnn2."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import assert_same_function, prior, random_dag, random_spec, small_spec
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch_geometric.data import Batch, Data
from torch_geometric.explain import (
    AttentionExplainer,
    CaptumExplainer,
    Explainer,
    GNNExplainer,
)
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import kpnn2_pyg as kp
from kpnn2_pyg.graph import prior_edges, tile_edges

Attention = kp.PackedMultiheadAttention
CYCLE = "a>H b>H c>H H>G G>H G>G b>G G>Y c>Y"
PATHS = {"kernel": (True, None), "portable": (False, None), "chunked": (False, 4)}


@pytest.fixture(params=PATHS)
def path(request):
    """Puts a layer on one path, in float64 and with biases that matter."""

    def prepare(layer):
        layer.fuse, layer.chunk_size = PATHS[request.param]
        for name, parameter in layer.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter)
        return layer.double()

    return prepare


def cyclic(embed=4, heads=2, text=CYCLE, **options):
    return Attention.from_adjacency(kp.parse_adjacency(prior(text)), embed, heads, **options)


def unnamed(embed=4, heads=2, **options):
    """Unsorted slots from 4 keys to 7 queries, most of which have no source."""
    return Attention([3, 0, 1, 2, 0, 1], [5, 1, 5, 1, 5, 2], 7, 4, embed, heads, **options)


def tokens(layer, *batch):
    counts = layer.query_features, layer.key_features, layer.key_features
    shapes = [(*batch, count, layer.embed_dim) for count in counts]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def dense(layer, query, key, value, factor=1.0):
    """Output and per-head weights, through a [queries, keys] matrix. ``factor`` is per slot."""
    sources, targets = layer.source_index, layer.target_index
    q, k, v = (
        projection(x).unflatten(-1, (layer.num_heads, layer.head_dim))
        for projection, x in ((layer.q_proj, query), (layer.k_proj, key), (layer.v_proj, value))
    )
    allowed = query.new_zeros(*query.shape[:-1], layer.key_features)
    allowed[..., targets, sources] = factor
    terms = (torch.einsum("...qhc,...khc->...qkh", q, k) / layer.head_dim**0.5).exp()
    terms = terms * allowed.unsqueeze(-1)
    totals = terms.sum(-2, keepdim=True)
    weights = terms / torch.where(totals == 0, torch.inf, totals)
    out = layer.out_proj(torch.einsum("...qkh,...khc->...qhc", weights, v).flatten(-2))
    return out, weights[..., targets, sources, :]


def per_head(layer, *inputs, **options):
    return layer(*inputs, need_weights=True, average_attn_weights=False, **options)


def graph(layer, samples):
    registry = layer.slots.spec.registry
    x = torch.randn(samples * registry.num_nodes, layer.embed_dim, dtype=torch.float64)
    return x.requires_grad_(), tile_edges(prior_edges(registry), registry.num_nodes, samples)


def edge_names(layer, edge_index):
    registry = layer.slots.spec.registry
    return list(zip(*registry.names_at(edge_index % registry.num_nodes), strict=True))


@pytest.mark.parametrize("batch", [(), (0,), (1,), (11,), (2, 3)], ids=str)
@pytest.mark.parametrize(("embed", "heads"), [(6, 2), (16, 2), (19, 1)])
def test_equals_dense(path, batch, embed, heads):
    for layer in map(path, [unnamed(embed, heads), cyclic(embed, heads, add_self_loops=True)]):
        inputs = tokens(layer, *batch)
        leaves = [*inputs, *layer.parameters()]
        assert_same_function(per_head(layer, *inputs), dense(layer, *inputs), leaves)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("loops", [True, False])
def test_shared_inputs(path, bias, loops):
    layer = path(cyclic(bias=bias, add_self_loops=loops))
    assert (layer.live is None) == loops
    x, other, _ = tokens(layer, 3)
    for inputs in ((x, x, x), (other, x, x), (x, x, other)):
        leaves = [x, other, *layer.parameters()]
        assert_same_function(per_head(layer, *inputs), dense(layer, *inputs), leaves)


def test_equals_torch_with_padding_and_sequence_first(path):
    layer = path(cyclic(8, 2, add_self_loops=True, batch_first=False))
    torchs = nn.MultiheadAttention(8, 2).double()
    inward = layer.q_proj, layer.k_proj, layer.v_proj
    torchs.in_proj_weight.data = torch.cat([p.weight for p in inward])
    torchs.in_proj_bias.data = torch.cat([p.bias for p in inward])
    torchs.out_proj.load_state_dict(layer.out_proj.state_dict())
    blocked = torch.ones(6, 6, dtype=torch.bool)
    blocked[layer.target_index, layer.source_index] = False
    padded = torch.zeros(3, 6, dtype=torch.bool)
    padded[1, 0] = padded[2, 1] = True
    inputs = [x.transpose(0, 1) for x in tokens(layer, 3)]
    out, weights = torchs(*inputs, key_padding_mask=padded, attn_mask=blocked)
    expected = out, weights[:, layer.target_index, layer.source_index].T
    assert_same_function(layer(*inputs, padded, True), expected, inputs)


@pytest.mark.parametrize("options", [{}, {"add_self_loops": True, "batch_first": False}], ids=str)
def test_equals_kpnn2_by_name(kpnn2, options):
    edges, parsing = random_dag(0, nodes=20, density=0.25)
    specs = [library.parse_adjacency(edges, **parsing) for library in (kp, kpnn2)]
    ours = Attention.from_adjacency(specs[0], 8, 2, **options).double()
    theirs = kpnn2.PackedMultiheadAttention.from_adjacency(specs[1], 8, 2, **options).double()
    theirs.load_state_dict(dict(ours.named_parameters()), strict=False)
    assert [n for n, _ in ours.named_parameters()] == [n for n, _ in theirs.named_parameters()]
    for name in filter(lambda name: name[0] != "_", vars(theirs)):
        assert name == "identity" or getattr(ours, name) == getattr(theirs, name)
    inputs = [x if ours.batch_first else x.transpose(0, 1) for x in tokens(ours, 3)]
    padded = torch.rand(3, ours.key_features) < 0.4
    results = []
    for layer, spec in zip((ours, theirs), specs, strict=True):
        slots = list(spec.edge_index(edges.source, edges.target))
        slots = torch.tensor(slots + list(range(len(slots), layer.nnz)))
        out, weights = per_head(layer, *inputs, key_padding_mask=padded)
        results.append((out, weights.index_select(int(ours.batch_first), slots)))
    assert_same_function(*results, inputs)


@pytest.mark.parametrize("loops", [False, True])
def test_derivatives(path, loops):
    layer = path(cyclic(add_self_loops=loops))
    x = tokens(layer, 2)[0]
    weight = layer.k_proj.weight.detach().requires_grad_()

    def call(x, weight):
        arguments = x, x, x, None, True
        return torch.func.functional_call(layer, {"k_proj.weight": weight}, arguments)

    assert gradcheck(call, (x, weight), fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(call, (x, weight), fast_mode=True)


def test_torch_func_and_forward_mode(path):
    layer = path(cyclic())
    x, direction, _ = (t.detach() for t in tokens(layer, 3))
    ours, reference = (lambda x: layer(x, x, x)[0]), (lambda x: dense(layer, x, x, x)[0])
    for transform in (torch.func.vmap, torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(ours)(x), transform(reference)(x))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ours(forward_ad.make_dual(x, direction))).tangent
    torch.testing.assert_close(tangent, torch.func.jvp(reference, (x,), (direction,))[1])


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_compiles_whole(chunk_size):
    layer = cyclic(chunk_size=chunk_size).double()
    x, edge_index = graph(layer, 2)
    padded = torch.rand(2, 6) < 0.3

    def call(x):
        hidden = layer(x, edge_index).view(2, 6, 4)
        return layer(hidden, hidden, hidden, padded, True)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert_same_function(compiled(x), call(x), [x, *layer.parameters()])


def test_threads_split_the_work(threads):
    layer = Attention.from_hop(random_spec(0, nodes=120).hops[0], 32, 4)
    inputs = [x.detach().float().requires_grad_() for x in tokens(layer, 9)]
    results = []
    for count in (1, 3):
        threads(count)
        out, weights = per_head(layer, *inputs)
        results.append((out, weights, *torch.autograd.grad(out.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(results[1][:2], dense(layer, *inputs))


def test_large_scores_and_queries_without_a_source(path):
    layer = path(unnamed()).float()
    inputs = [(x * 300).float() for x in tokens(layer, 2)]
    padded = torch.tensor([[True] * 4, [False] * 4])
    out, weights = layer(*inputs, padded, True)
    torch.testing.assert_close(out[0], layer.out_proj.bias.expand(7, 4))
    torch.testing.assert_close(weights.sum(1), torch.tensor([0.0, 3.0]))
    assert all(g.isfinite().all() for g in torch.autograd.grad(out.sum(), inputs))


def test_nan_reaches_only_the_children(path):
    layer = path(unnamed())
    query, key, value = (x.detach() for x in tokens(layer))
    key[3] = torch.nan
    assert layer(query, key, value)[0].isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(("fuse", "chunk_size"), [(True, None), (False, 16)])
def test_no_token_is_kept_per_slot(fuse, chunk_size):
    sources, targets = np.divmod(np.arange(400), 20)
    layer = Attention(sources, targets, 20, 20, 32, 1, chunk_size=chunk_size)
    layer.fuse = fuse
    x, kept = torch.randn(2, 20, 32, requires_grad=True), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer(x, x, x)
    assert sum(kept.values()) < 2 * 400 * 32 * 4


def test_dtypes_and_devices():
    layer = cyclic(8, 2)
    x = torch.randn(3, 6, 8)
    expected = layer(x, x, x)[0]
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x.double(), x, x)[0], expected)
    for dtype in (torch.bfloat16, torch.float16):
        out, weights = copy.deepcopy(layer).to(dtype)(x, x, x, need_weights=True)
        assert out.dtype == weights.dtype == dtype
        torch.testing.assert_close(out.float(), expected, atol=0.1, rtol=0.1)
    with torch.device("meta"):
        x = torch.empty(3, 6, 8)
        assert cyclic(8, 2)(x, x, x)[0].shape == x.shape


def test_dropout(path):
    layer = path(unnamed(dropout=0.5))
    inputs = tokens(layer, 20)
    out, weights = per_head(layer, *inputs)
    full = per_head(layer.eval(), *inputs)[1]
    assert 0.35 < (weights == 0).double().mean() < 0.65
    torch.testing.assert_close(weights, 2 * full * (weights != 0))
    values = layer.v_proj(inputs[2]).view(20, 4, 2, 2)[:, layer.source_index]
    mixed = torch.zeros(20, 7, 2, 2).double()
    mixed = mixed.index_add(1, layer.target_index, values * weights.unsqueeze(-1))
    assert_same_function(out, layer.out_proj(mixed.flatten(2)), inputs[2:])
    layer.train().dropout = 1.0
    assert not per_head(layer, *inputs)[1].any()


def test_hooked_projections_see_every_token():
    layer = cyclic().double()
    x, seen = tokens(layer, 2)[0], []
    expected = layer(x, x, x)[0]
    for projection in (layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj):
        projection.register_forward_hook(lambda _, __, out: seen.append(out.shape))
    assert_same_function(layer(x, x, x)[0], expected, [x])
    assert seen == [x.shape] * 4


def test_a_generator_spares_the_global_one():
    before = torch.get_rng_state()
    first, second = (cyclic(generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(before, torch.get_rng_state())
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert not first.q_proj.bias.any() and not torch.equal(first.q_proj.weight, first.k_proj.weight)


def test_copies_and_checkpoints(tmp_path):
    layer = cyclic(add_self_loops=True).double()
    inputs = tokens(layer, 2)
    kp.save_checkpoint(tmp_path / "model", layer)
    loaded = cyclic(add_self_loops=True, chunk_size=2).double()
    kp.load_checkpoint(tmp_path / "model", loaded)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        torch.testing.assert_close(per_head(other, *inputs), per_head(layer, *inputs))
    assert layer.identity == layer.slots.spec.fingerprint
    renamed = cyclic(text=CYCLE.replace("c", "d"), add_self_loops=True)
    for other in (renamed, cyclic(), cyclic(heads=1, add_self_loops=True)):
        with pytest.raises(kp.CheckpointError):
            other.load_state_dict(layer.state_dict(), strict=False)


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 3},
        {"embed": 0},
        {"dropout": True},
        {"dropout": 1.5},
        {"kdim": 5},
        {"vdim": 4.0},
        {"bias": 1},
        {"batch_first": None},
        {"add_self_loops": True},
        {"chunk_size": 0},
        {"identity": 3},
        {"generator": 0},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(kp.Kpnn2Error, match=next(iter(options))):
        unnamed(**options)


def test_bad_calls():
    layer, wide = cyclic(), Attention.from_hop(small_spec(widths={"H": 2}).hops[0], 4, 2)
    x, (rows, edge_index) = torch.randn(2, 6, 4), graph(layer, 1)
    for match, call in {
        "attn_mask": lambda: layer(x, x, x, attn_mask=x),
        "is_causal": lambda: layer(x, x, x, is_causal=True),
        "need_weights": lambda: layer(x, x, x, need_weights=1),
        "`key` must be a dense": lambda: layer(x, x.long(), x),
        "`value` must be a dense": lambda: layer(x, x),
        "channels": lambda: layer(x[..., :3], x, x),
        "one token per unit": lambda: layer(x, x[:, :5], x),
        "same batch": lambda: layer(x, x[:1], x[:1]),
        "batch_first=False": lambda: cyclic(batch_first=False)(x[None], x[None], x[None]),
        "bool tensor": lambda: layer(x, x, x, torch.zeros(2, 6)),
        r"\[2, 6\]": lambda: layer(x, x, x, torch.zeros(6, dtype=torch.bool)),
        "lacks the prior's edge": lambda: layer(rows, edge_index[:, 1:]),
        "row per node of the prior": lambda: layer(rows[1:], edge_index),
        "no registry": lambda: layer(Data(rows, edge_index)),
        "bare indices": lambda: unnamed()(rows, edge_index),
        "wide nodes": lambda: wide(rows, edge_index),
        "self-loops": lambda: Attention.from_hop(small_spec().hops[0], 4, 2, add_self_loops=True),
        "AdjacencySpec": lambda: Attention.from_adjacency(small_spec(), 4, 2),
    }.items():
        with pytest.raises(kp.Kpnn2Error, match=match):
            call()


@pytest.mark.parametrize("hop", [None, 0, 1])
def test_graph_forms_agree(path, hop):
    spec = small_spec()
    layer = path(cyclic() if hop is None else Attention.from_hop(spec.hops[hop], 4, 2))
    registry, (x, edge_index) = layer.slots.spec.registry, graph(layer, 3)
    nodes, one = x.view(3, -1, 4), prior_edges(registry)
    sources, targets = layer.slots.source_axis.tolist(), layer.slots.target_axis.tolist()
    expected = nodes.clone()
    expected[:, targets] = layer(nodes[:, targets], nodes[:, sources], nodes[:, sources])[0]
    items = [Data(rows, one, registry=registry, n_id=torch.arange(len(rows))) for rows in nodes]
    for found in (
        layer(x, edge_index).view_as(nodes),
        layer(nodes, one.flip(1)),
        layer(Batch.from_data_list(items)).view_as(nodes),
        torch.stack([layer(item) for item in items]),
    ):
        torch.testing.assert_close(found, expected)
    assert_same_function(layer(x, edge_index).view_as(nodes), expected, [x])
    assert layer(x[:0], edge_index[:, :0]).shape == (0, 4)
    assert layer(x, edge_index, need_weights=True)[1].shape == (3, layer.nnz)
    items[0].registry = random_spec(0).registry
    with pytest.raises(kp.AlignmentError, match="another prior"):
        layer(items[0])


@pytest.mark.parametrize("loops", [False, True])
def test_a_zero_in_the_mask_deletes_the_edge(path, loops):
    layer = path(cyclic(add_self_loops=loops))
    smaller = cyclic(text=CYCLE.replace("b>H ", ""), add_self_loops=loops).double()
    for theirs, ours in zip(smaller.parameters(), layer.parameters(), strict=True):
        theirs.data = ours.data
    x, edge_index = graph(layer, 2)
    x = x * 100  # The deleted edge's score must not push the others to zero.
    edge_index = edge_index[:, torch.randperm(edge_index.shape[1])]
    mask = torch.tensor([pair != ("b", "H") for pair in edge_names(layer, edge_index)])
    mask = mask.double().requires_grad_()
    set_masks(layer, mask, edge_index, apply_sigmoid=False)
    out = layer(x, edge_index)
    assert torch.autograd.grad(out.sum(), mask, retain_graph=True)[0].isfinite().all()
    assert_same_function(out, smaller(x, edge_index), [x])
    clear_masks(layer)


def test_masks_enter_the_softmax(path):
    layer = path(cyclic())
    inputs = tokens(layer, 3)
    mask = torch.rand(3, layer.nnz, dtype=torch.float64)
    mask[0], mask[1, 2] = 0, 0
    layer.prior_mask = mask.requires_grad_()
    expected = dense(layer, *inputs, mask[:, layer.slot_edges().tolist()])
    assert_same_function(per_head(layer, *inputs), expected, [*inputs, mask])
    with pytest.raises(kp.AlignmentError, match="for 3 samples"):
        layer(*tokens(layer, 2))


class Net(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, edge_index):
        for layer in self.layers:
            x = layer(x, edge_index).tanh()
        return x.sum(1, keepdim=True)


def explain(model, algorithm, x, edge_index, level="node", **options):
    config = {"mode": "regression", "task_level": level, "return_type": "raw"}
    explainer = Explainer(model, algorithm, "model", config, edge_mask_type="object")
    return explainer(x.detach(), edge_index, **options).edge_mask


def test_stock_explainers():
    pytest.importorskip("captum")
    layer = cyclic()
    model, (x, edge_index) = Net(layer), graph(layer, 1)
    x, edge_index = x.float(), edge_index.flip(1)
    (index,) = layer.slots.spec.registry.positions(["H"]).tolist()
    into = [target == "H" for _, target in edge_names(layer, edge_index)]
    before = explain(model, CaptumExplainer("Saliency"), x, edge_index, index=index)
    learned = explain(model, GNNExplainer(epochs=3), x, edge_index, index=index)
    after = explain(model, CaptumExplainer("Saliency"), x, edge_index, index=index)
    assert (before != 0).tolist() == (learned != 0).tolist() == into
    assert torch.equal(before, after)


@pytest.mark.parametrize("layered", [False, True])
def test_stock_attention_explainer_places_its_scores(path, layered):
    hops = [Attention.from_hop(hop, 4, 2) for hop in small_spec().hops]
    model = Net(*map(path, hops if layered else [cyclic(add_self_loops=True)]))
    first = model.layers[0]
    x, edge_index = graph(first, 2)
    edge_index = edge_index[:, torch.randperm(edge_index.shape[1])]
    found = explain(model, AttentionExplainer("mean"), x, edge_index, level="graph")
    expected, hidden = {}, x
    for layer in model.layers:
        hidden, weights = layer(hidden, edge_index, need_weights=True)
        named = layer.label_weights(weights, ["observation", "edge"])
        hidden, table = hidden.tanh(), named.to_dataframe().reset_index()
        expected |= {(r.observation, (r.source, r.target)): r.attention for r in table.itertuples()}
    samples = (edge_index[0] // (len(x) // 2)).tolist()
    scores = [expected[key] for key in zip(samples, edge_names(first, edge_index), strict=True)]
    np.testing.assert_allclose(found * len(model.layers), scores)
    with pytest.raises(ValueError, match="Cannot reduce attention coefficients"):
        one = prior_edges(first.slots.spec.registry)
        explain(copy.deepcopy(model), AttentionExplainer(), x.view(2, -1, 4), one, level="graph")
    plain = model(x, edge_index)
    first.register_message_forward_hook(lambda *_: None)
    assert_same_function(model(x, edge_index), plain, [x])


def test_probe_and_sink():
    layer = cyclic(add_self_loops=True, batch_first=False).double()
    x, calls = tokens(layer, 3)[0].transpose(0, 1), []
    out, weights = per_head(layer, x, x, x)
    layer.attention_sink = lambda *given: calls.append(given)
    layer.probe = lambda values, units: values * torch.tensor(units).unsqueeze(-1)
    torch.testing.assert_close(layer(x, x, x)[0], out * torch.arange(6).view(6, 1, 1))
    ((alpha, edges),) = calls
    assert not alpha.requires_grad and edges.tolist() == [*layer.slots.edges, *[-1] * 5]
    torch.testing.assert_close(alpha, weights.transpose(0, 1))


@pytest.mark.parametrize("batch_first", [True, False])
def test_labels(batch_first):
    spec = kp.parse_adjacency(prior("a>H b>H H>Y"), widths={"H": 2})
    layer = Attention.from_adjacency(spec, 4, 2, batch_first=batch_first, add_self_loops=True)
    x, padded = torch.randn(3, 5, 4), torch.zeros(3, 5, dtype=torch.bool)
    padded[1, spec.node_units("b")] = True
    x = x if batch_first else x.transpose(0, 1)
    named = layer.label_weights(per_head(layer, x, x, x, key_padding_mask=padded)[1])
    assert dict(named.sizes) == {"observation": 3, "edge": 11, "head": 2}
    zeros = named.to_dataframe().reset_index().query("attention == 0")
    assert set(zip(zeros.observation, zeros.source, strict=True)) == {(1, "b")}
    assert set(zip(zeros.target, zeros.target_unit, strict=True)) == {("H", 0), ("H", 1), ("b", 0)}
    averaged = layer.label_weights(layer(x, x, x, padded, True)[1])
    np.testing.assert_allclose(averaged, named.mean("head"), rtol=1e-6)


def test_labels_never_guess():
    layer = cyclic(text="a>Y b>Y")
    with pytest.raises(kp.Kpnn2Error, match="Say which"):
        layer.label_weights(torch.ones(2, 2))
    assert layer.label_weights(torch.ones(2, 2), ["edge", "head"]).dims == ("edge", "head")
    with pytest.raises(kp.AlignmentError, match="do not fit"):
        layer.label_weights(torch.ones(2, 5))
    with pytest.raises(kp.Kpnn2Error, match="`dims` must list 4"):
        layer.label_weights(torch.ones(2, 2, 2, 2))
