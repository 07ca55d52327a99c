"""What every kernel-backed module must withstand."""

import copy
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import pytest
import torch
from support import LoopNet, assert_same_function, dense_reference, prior, random_spec
from torch import nn
from torch.func import functional_call

import kpnn2_pyg as kp

SPEC = random_spec(3, nodes=90)
TINY = random_spec(1, nodes=12, density=0.4)
WIDTH = len(SPEC.input_nodes)
MODELS = pytest.mark.parametrize("build", [kp.HopStack, LoopNet])


def as_stack(model):
    if isinstance(model, kp.HopStack):
        return model
    stack = kp.HopStack(model.spec)
    stack.hops = model.lins
    return stack


def step(model, x):
    out = model(x)
    return out.detach(), *torch.autograd.grad(out.square().sum(), list(model.parameters()))


def same_bits(first, second):
    return all(map(torch.equal, first, second))


@MODELS
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("batch", [0, 1, 15, 16, 33, 500])
def test_any_batch_size_on_any_number_of_threads(build, batch, count, threads):
    threads(count)
    model, x = build(SPEC), torch.randn(batch, WIDTH, requires_grad=True)
    expected = dense_reference(as_stack(model), x)[0]
    assert_same_function(model(x), expected, [x, *model.parameters()], rtol=1e-4, atol=1e-4)
    assert same_bits(step(model, x), step(model, x))


@MODELS
@pytest.mark.parametrize(
    "view",
    [
        lambda big: big[:35, 3 : WIDTH + 3],
        lambda big: big[::3, : 2 * WIDTH : 2],
        lambda big: big[:WIDTH, :35].T,
        lambda big: big[0, :WIDTH].expand(35, -1),
        lambda big: big[:20, :1].expand(-1, WIDTH),
        lambda big: big[:36, :WIDTH].view(4, 9, WIDTH).transpose(0, 1),
    ],
)
def test_strided_input(build, view):
    model, big = build(SPEC), torch.randn(100, 100, requires_grad=True)
    x = view(big)
    assert_same_function(model(x), model(x.contiguous()), [big, *model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("act", [nn.Tanh(), nn.Sigmoid(), nn.ELU(), nn.ReLU(), nn.LeakyReLU()])
def test_activations_are_accurate_over_the_whole_range(act, dtype):
    stack = kp.HopStack(kp.parse_layered(prior("a>Y")), act, bias=False).to(dtype)
    stack.hops[0].weight.data.fill_(1)
    sizes = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 120, 5000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])]).to(dtype)
    _, found = stack(x[:, None], return_activations=["Y"])
    info = torch.finfo(dtype)
    expected = act(x.double()).to(dtype)
    torch.testing.assert_close(
        found[:, 0], expected, rtol=4 * info.eps, atol=info.tiny, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("act", [nn.SiLU(), nn.Mish(), nn.GELU()])
def test_self_gated_activations_and_their_slopes_are_accurate(act, dtype):
    stack = kp.HopStack(kp.parse_layered(prior("a>Y")), act, bias=False).to(dtype)
    stack.hops[0].weight.data.fill_(1)
    sizes = torch.cat([torch.logspace(-30, 15, 451), torch.linspace(0, 120, 5000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).to(dtype).requires_grad_()
    found, expected = stack(x[:, None], return_activations=["Y"])[1][:, 0], act(x.double())
    assert stack.path(torch.ones(len(stack.spec.input_nodes))).name == "fused"
    close = {"rtol": (margin := 40 * torch.finfo(dtype).eps), "atol": margin, "equal_nan": True}
    torch.testing.assert_close(found, expected.to(dtype), **close)
    slopes = [torch.autograd.grad(values.sum(), x)[0] for values in (found, expected)]
    torch.testing.assert_close(*slopes, **close)


@pytest.mark.parametrize("act", ["tanh", "relu", "sigmoid", "gelu", "mish"])
def test_nan_reaches_only_its_descendants_in_its_own_sample(act):
    graph = nx.from_pandas_edgelist(SPEC.to_edgelist(), create_using=nx.DiGraph)
    x = torch.randn(20, WIDTH)
    x[17, 4] = torch.nan
    _, values = kp.HopStack(SPEC, act)(x, return_activations=True)
    named = kp.map_node_attributions(values, SPEC, axis="nodes").isnull()
    source = SPEC.input_nodes[4]
    assert set(named.node[named[17]].values) == {source} | nx.descendants(graph, source)
    assert named.sum() == named[17].sum()


@MODELS
def test_first_and_second_derivatives(build):
    model = build(TINY).double()
    names, parameters = zip(*model.named_parameters(), strict=True)
    x = torch.randn(3, len(TINY.input_nodes), dtype=torch.float64, requires_grad=True)

    def run(x, *values):
        return functional_call(model, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(run, (x, *parameters), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, (x, *parameters), fast_mode=True)


def test_second_derivatives_of_a_reused_layer_and_of_gated_activations():
    layer = kp.PackedLinear([0, 1, 1], [1, 0, 1], 2, 2).double()
    stack = kp.HopStack(TINY).double()
    x = torch.randn(2, len(TINY.input_nodes), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: stack(x, knockout=TINY.hidden_nodes[:1], return_activations=True), x
    )
    out = layer(layer(x[:, :2]).tanh()).sum()
    nested = torch.autograd.grad(out, layer.weight, create_graph=True)
    torch.testing.assert_close(nested, torch.autograd.grad(out, layer.weight))


@MODELS
def test_function_transforms_and_export(build):
    model, x = build(TINY), torch.randn(4, len(TINY.input_nodes))
    jacobian = torch.autograd.functional.jacobian(model, x[0])
    torch.testing.assert_close(torch.vmap(model)(x), model(x))
    torch.testing.assert_close(torch.func.jacrev(model)(x[0]), jacobian)
    torch.testing.assert_close(torch.func.jacfwd(model)(x[0]), jacobian)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_float32(dtype, fuse):
    stack = kp.HopStack(
        kp.parse_layered(prior(" ".join(f"g{i}>Y" for i in range(4096)))), bias=False
    )
    stack.hops[0].weight.data.fill_(1)
    stack.hops[0].fuse = fuse
    x = torch.ones(2, 4096, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(stack(x), torch.full((2, 1), 4096.0))
    out = stack.to(dtype)(x)
    torch.testing.assert_close(out, torch.full((2, 1), 4096, dtype=dtype))
    out.sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (kp.HopStack, "inductor"),
        (lambda spec: kp.HopStack(spec, "softsign", constraint=nn.Tanh()), "aot_eager"),
        (lambda spec: kp.HopStack(spec, norm="batch"), "aot_eager"),
    ],
)
def test_compile_without_graph_breaks(build, backend):
    torch.compiler.reset()
    model = build(TINY)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for batch in (5, 33, 70):
        x = torch.randn(batch, len(TINY.input_nodes), requires_grad=True)
        assert_same_function(compiled(x), model(x), [x, *model.parameters()], rtol=1e-4, atol=1e-4)


def test_compile_with_named_options():
    torch.compiler.reset()
    stack, x = kp.HopStack(TINY, dropout=0.5), torch.randn(5, len(TINY.input_nodes))
    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    assert (compiled(x, return_activations=True)[1] == 0).any()
    stack.eval()
    for name in TINY.hidden_nodes[:2]:
        options = {"knockout": [name], "return_activations": TINY.hidden_nodes}
        assert_same_function(compiled(x, **options), stack(x, **options), list(stack.parameters()))


@MODELS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(build, duplicate):
    model, x = build(SPEC), torch.randn(5, WIDTH)
    before = step(model, x)
    twin = duplicate(model)
    nn.init.zeros_(next(model.parameters()))
    assert same_bits(step(twin, x), before)


def test_a_model_built_without_memory_can_be_filled():
    source, x = kp.HopStack(SPEC), torch.randn(5, WIDTH)
    with torch.device("meta"):
        stack = kp.HopStack(SPEC)
    assert stack(x.to("meta")).shape == source(x).shape
    stack.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(stack(x), source(x))


def test_python_threads_do_not_share_scratch_memory():
    model = kp.HopStack(SPEC)
    batches = [torch.randn(300 + i, WIDTH) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: step(model, x), batches))
    assert all(same_bits(result, step(model, x)) for result, x in zip(found, batches, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_bits(threads):
    threads(2)
    model, x = kp.HopStack(SPEC), torch.randn(5000, WIDTH)
    before = step(model, x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not same_bits(step(model, x), before)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert same_bits(step(model, x), before)


def test_an_unused_nan_activation_spoils_no_gradient():
    stack = kp.HopStack(kp.parse_layered(prior("z>Q Q>Y a>P Q>P")))
    x = torch.tensor([[torch.nan, 1.0]], requires_grad=True)
    stack(x)[:, 1].sum().backward()
    assert x.grad.isfinite().all()


def test_lazily_negated_input():
    stack, x = kp.HopStack(TINY), torch.randn(3, len(TINY.input_nodes))
    torch.testing.assert_close(stack(torch.complex(x, x).conj().imag), stack(-x))


def test_many_models_share_one_compilation():
    torch.compiler.reset()
    x, names = torch.randn(2, len(TINY.input_nodes)), TINY.hidden_nodes
    for stack in (kp.HopStack(TINY) for _ in range(10)):
        compiled = torch.compile(stack, fullgraph=True, backend="eager")
        found, expected = (run(x, return_activations=names) for run in (compiled, stack))
        torch.testing.assert_close(found, expected)
