"""Off the CPU: nothing is made on the wrong device, and a warm step never waits for the host.

The ``meta`` device stands in for a GPU. It holds no values, so any attempt to read one fails.
"""

import gc
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support import ConvNet, LoopNet, cyclic_spec, graphs, narrow_spec, prior, random_spec
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.explain import PGExplainer

import kpnn2_pyg as kp
from kpnn2_pyg.kernels import support
from kpnn2_pyg.kernels.cuda import backend as cuda
from kpnn2_pyg.kernels.cuda import schedule, triton_trial
from kpnn2_pyg.kernels.resident import recent, resident
from kpnn2_pyg.simplicial.pairs import prepare

META = torch.device("meta")
SPEC, NARROW = random_spec(1), narrow_spec(0)
SIGNED = kp.parse_layered(prior("a>H b>H H>Y a>Y", sign=[1, -1, 0, 1]), sign="sign")
KITE = kp.lift([("a", "b", "c"), ("c", "d")])
NAMED = {"knockout": [SPEC.input_nodes[0], SPEC.hidden_nodes[0]], "return_activations": True}


class Crossings(TorchDispatchMode):
    """Lists the operations that touch both the host's memory and the device's."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        if len({t.device for t in tensors if t.dim() and t.numel()}) > 1:
            self.found.append(function)
        return result


@pytest.fixture
def launches(monkeypatch):
    """Sends meta tensors down the CUDA path, and lists the kernels that it would launch."""
    found = []

    def kernel(name):
        def launch(*arguments, **_):
            assert all(a.is_meta for a in arguments if isinstance(a, torch.Tensor))
            found.append(name)

        return defaultdict(lambda: launch)

    names = "sum_lists forward_rows backward_rows edge_dots transpose dots mix softmax"
    kernels = SimpleNamespace(**{n: kernel(n) for n in [*names.split(), "softmax_gradient"]})
    monkeypatch.setattr(cuda, "triton_kernels", lambda family: kernels)
    monkeypatch.setattr(support, "is_cpu_float", lambda x: True)
    return found


def features(*shape):
    return torch.empty(shape, device=META, requires_grad=True)


def on_inputs(model, **options):
    return model, (features(3, len(model.spec.input_nodes)),), options


def on_tokens(spec, **options):
    layer = kp.PackedMultiheadAttention.from_adjacency(spec, 4, 2, dropout=0.1, **options)
    return layer, (features(3, spec.state_dim, 4),) * 3, {"need_weights": True}


def known_edges(spec, samples):
    """On the host: a layer reads an edge_index once, which a meta tensor does not allow."""
    return graphs(spec, torch.ones(samples, len(spec.input_nodes))).edge_index


CASES = {
    "stack": lambda: on_inputs(kp.HopStack(SPEC, dropout=0.1)),
    "names": lambda: on_inputs(kp.HopStack(SPEC), **NAMED),
    "signs": lambda: on_inputs(kp.HopStack(SIGNED)),
    "norm": lambda: on_inputs(kp.HopStack(SPEC, "softsign", norm="batch"), **NAMED),
    "loop": lambda: on_inputs(LoopNet(SPEC)),
    "steps": lambda: on_inputs(kp.SteadyState(cyclic_spec(), steps=2), knockout=["A"]),
    "transposed": lambda: (
        kp.PackedLinear.from_hop(SPEC.hops[0]).transpose(),
        (features(3, SPEC.layer_dims[1]),),
        {},
    ),
    "masked": lambda: (kp.MaskedLinear.from_hop(SIGNED.hops[0]), (features(3, 2),), {}),
    "conv": lambda: (ConvNet(NARROW), (features(2 * NARROW.registry.num_nodes, 1), None), {}),
    "attention": lambda: on_tokens(cyclic_spec(), add_self_loops=True),
    "chunks": lambda: on_tokens(kp.parse_adjacency(prior("a>Y b>Y c>Y")), chunk_size=2),
    "hop attention": lambda: (
        kp.PackedMultiheadAttention.from_hop(NARROW.hops[1], 4, 2),
        (features(2 * NARROW.registry.num_nodes, 4), known_edges(NARROW, 2)),
        {},
    ),
}


@pytest.mark.parametrize("with_kernels", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_warm_step_stays_on_the_device(case, with_kernels, request):
    if with_kernels:
        request.getfixturevalue("launches")
    model, arguments, options = CASES[case]()
    model.to(META)
    if case == "masked":
        model.mask = model.mask.to(META)  # It follows the weight to any other device.

    def step():
        results = tree_leaves(model(*arguments, **options))
        sum(result.sum() for result in results).backward()

    step()
    with Crossings() as crossings:
        step()
    assert crossings.found == []


def test_moving_between_ranks_copies_from_the_host_once():
    x = features(2, 4, 3)
    KITE.move(x, 1, 0, signed=False)
    with Crossings() as crossings:
        KITE.move(x, 1, 0, signed=False).sum().backward()
    assert crossings.found == []


def test_a_stack_launches_a_kernel_per_layer_each_way(launches):
    model, (x,), _ = on_inputs(kp.HopStack(NARROW).to(META))
    model(x.detach()).sum().backward()
    hops = len(NARROW.hops)
    assert launches == [
        "transpose",
        *["forward_rows"] * hops,
        *["transpose"] * 2,
        *["backward_rows"] * hops,
        "edge_dots",
    ]


def test_the_loader_moves_the_graph_once():
    table = pd.DataFrame(np.ones((6, len(NARROW.input_nodes))), columns=NARROW.input_nodes)
    loader = iter(kp.DataLoader(kp.PriorDataset(NARROW, table, [0] * 6), 2, device=META))
    first = next(loader)
    with Crossings() as crossings:
        second = next(loader)
    assert all(value.is_meta for _, value in second if isinstance(value, torch.Tensor))
    assert len(crossings.found) == len(["x", "y"]) and second.edge_index is first.edge_index


@pytest.mark.parametrize("seed", range(4))
def test_a_schedule_sums_each_edge_once_and_after_its_source(seed, monkeypatch):
    monkeypatch.setattr(schedule, "PIECE", 3)
    plan = kp.HopStack(random_spec(seed))._joined.plan
    scheduled = schedule.schedule(plan, torch.device("cpu"))
    sources, targets = (
        scheduled.sources[: plan.edges].tolist(),
        scheduled.targets[: plan.edges].tolist(),
    )
    lists, found, summed = scheduled.incoming, [], set()
    for level in lists.levels:
        for start, stop, _, _ in lists.spans[level.pieces].tolist():
            assert (lists.reads[start:stop] < plan.inputs + level.lists.start).all()
        assert summed.isdisjoint(level.pieces)
        summed.update(level.pieces)
        for row in level.lists:
            first, end = (lists.spans[row, 2:] + lists.size).tolist()
            assert set(range(first, end)) <= summed
            for start, stop, _, _ in lists.spans[[*range(first, end), row]].tolist():
                assert stop - start <= 3
                assert (lists.reads[start:stop] < plan.inputs + level.lists.start).all()
                found += [(source, row) for source in lists.reads[start:stop].tolist()]
    assert found == list(zip(sources, targets, strict=True))


def test_device_copies_are_shared_and_die_with_their_source():
    index = torch.arange(6)
    with torch.inference_mode():
        copy = resident(index, META)
    assert resident(index, META) is copy and not copy.is_inference()
    assert resident(index[1:], META).shape == (5,)
    assert recent(torch.arange(3), META) is recent(torch.arange(3), META)
    assert recent(torch.arange(3), META) is not recent(torch.arange(3) + 1, META)
    watched = weakref.ref(copy)
    del index, copy
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_captured_graph_keeps_the_pairs_that_it_reads(is_captured, monkeypatch):
    monkeypatch.setattr("kpnn2_pyg.kernels.resident.is_capturing", lambda device: is_captured)
    data = KITE.to_data(1).clone()
    graph = data.edge_index, data.edge_type, data.edge_weight, data.num_nodes
    watched = weakref.ref(prepare(*graph).bound)
    data.edge_weight.mul_(2)
    prepare(*graph)
    assert (watched() is not None) == is_captured


@pytest.mark.parametrize("name", ["sweep", "sweep_backward", "arrange_pairs"])
def test_the_compiler_leaves_operators_that_use_the_host_out_of_its_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.kpnn2_pyg, name).default.tags


def test_a_pg_explainer_follows_the_model_to_its_device(monkeypatch):
    monkeypatch.setattr(PGExplainer, "train", lambda *_, **__: 0.0)
    model, (x,), _ = on_inputs(kp.HopStack(SIGNED).to(META))
    config = {"mode": "regression", "task_level": "graph", "return_type": "raw"}
    algorithm = PGExplainer(1)
    kp.Explainer(model, algorithm, "phenomenon", config, None, "object").fit(x, torch.zeros(3))
    assert all(parameter.is_meta for parameter in algorithm.parameters())


def test_a_ranking_does_not_depend_on_the_default_device():
    table, y, _ = kp.simulate(NARROW, NARROW.hidden_nodes[0], samples=60)
    options = {"folds": 3, "repeats": 1, "steps": 2, "n_jobs": 1}
    expected = kp.rank_nodes(NARROW, table, y > y.median(), **options)
    with META:
        assert kp.rank_nodes(NARROW, table, y > y.median(), **options).equals(expected)


def test_the_operators_trace_with_cuda_values_and_host_indices():
    plan = kp.HopStack(SPEC)._joined.plan
    with FakeTensorMode(allow_non_fake_inputs=True):
        x, weight = (
            torch.empty(5, plan.inputs, device="cuda"),
            torch.empty(plan.edges, device="cuda"),
        )
        results = torch.ops.kpnn2_pyg.sweep(x, weight, None, None, True, *plan)
        outputs, reported, saved = results
        results += torch.ops.kpnn2_pyg.sweep_backward(
            x, weight, None, saved, outputs, reported, [True] * 3, *plan
        )
    assert all(result.is_cuda for result in results) and results[3].shape == x.shape


def test_stand_in_tensors_are_not_kept():
    index = torch.arange(6)
    with FakeTensorMode(allow_non_fake_inputs=True):
        resident(index, META)
    assert type(resident(index, META)) is torch.Tensor


def test_without_triton_the_portable_path_is_silent(monkeypatch):
    monkeypatch.setattr(triton_trial, "find_spec", lambda name: None)
    assert not triton_trial._passes.__wrapped__(torch.device("cpu"))


@pytest.mark.parametrize("fault", ["Failed to find C compiler", "wrong results"])
def test_a_triton_that_fails_its_trial_is_not_used(fault, monkeypatch):
    def forward(plan, x, *_):
        if fault != "wrong results":
            raise RuntimeError(fault)
        return x.new_zeros(len(x), 1), None, x

    monkeypatch.setattr(triton_trial, "find_spec", lambda name: True)
    monkeypatch.setattr(cuda, "forward", forward)
    monkeypatch.setattr(cuda, "backward", lambda plan, *_: [torch.zeros(plan.parameters)] * 3)
    with pytest.warns(RuntimeWarning, match=f"plain PyTorch.*{fault}"):
        assert not triton_trial._passes.__wrapped__(torch.device("cpu"))
