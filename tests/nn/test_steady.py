import copy
import pickle
from unittest.mock import Mock

import networkx as nx
import pytest
import torch
from support import assert_same_function, cyclic_spec, dense_matrix, prior
from torch import nn

import kpnn2_pyg as kp
from kpnn2_pyg.kernels.cpu import settling

SPEC = cyclic_spec()


def unrolled(model, x, steps, silenced=()):
    spec, matrix = model.spec, dense_matrix(model.layer)
    state = x.new_zeros(len(x), spec.state_dim)
    for step in range(steps + 1):
        if step:
            state = model.acts[0](state @ matrix.T + model.layer.bias)
        state = state.index_copy(1, torch.tensor(spec.input_index), x)
        state = state.index_fill(1, torch.tensor(spec.unit_index(silenced), dtype=torch.long), 0)
    return state[:, spec.output_index], state


@pytest.mark.parametrize("act", ["tanh", "sigmoid", "michaelis_menten", nn.PReLU(), torch.sin])
@pytest.mark.parametrize("silenced", [[], ["B", "M"]])
def test_the_fixed_point_and_its_gradients_equal_a_long_dense_iteration(act, silenced):
    model = kp.SteadyState(SPEC, act, tol=1e-13).double()
    model.layer.weight.data *= 1.5
    x = torch.randn(20, 2, dtype=torch.float64, requires_grad=True)
    found = model(x, knockout=silenced, return_activations=True)
    assert_same_function(found, unrolled(model, x, 300, silenced), [x, *model.parameters()])
    assert model.convergence.converged and model.convergence.iterations < 300


@pytest.mark.parametrize("act", ["tanh", "elu", "michaelis_menten", None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_kernel_takes_the_same_steps_as_plain_pytorch(act, dtype, threads, monkeypatch):
    threads(2)
    graph = nx.gnm_random_graph(600, 3000, seed=0, directed=True)
    spec = kp.parse_adjacency(graph, inputs=range(7), outputs=range(7, 30))
    model = kp.SteadyState(spec, act, tol=1e-5).to(dtype)
    model.layer.weight.data *= 2
    plain = copy.deepcopy(model)
    plain.layer.fuse = False
    plain.layer.weight, plain.layer.bias = model.layer.weight, model.layer.bias
    monkeypatch.setattr(settling, "settle", kernel := Mock(wraps=settling.settle))
    x = torch.randn(37, 7, dtype=dtype, requires_grad=True)
    results = [m(x, knockout=["40"], return_activations=True) for m in (model, plain)]
    assert_same_function(*results, [x, *model.parameters()], atol=1e-3, rtol=1e-3)
    assert model.convergence.iterations == plain.convergence.iterations
    assert kernel.call_count == 2


def test_michaelis_menten_follows_its_definition_and_has_one_slope_at_the_bend():
    x = torch.tensor([-2.0, 0.3, 0.5, 2.0, torch.inf], requires_grad=True)
    y = kp.SteadyState(SPEC, "michaelis_menten").acts[0](x)
    assert y.tolist() == pytest.approx([-0.02, 0.3, 0.5, 0.875, 1])
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == pytest.approx([0.01, 1, 1, 0.0625, 0])


def test_loop_gain_is_the_spectral_radius_at_each_fixed_point():
    model, x = kp.SteadyState(SPEC, tol=1e-13).double(), torch.randn(4, 2, dtype=torch.float64)
    model.layer.weight.data *= 2
    slope = 1 - model(x, return_activations=True)[1].detach() ** 2
    slope[:, SPEC.input_index] = 0
    jacobian = slope[:, :, None] * dense_matrix(model.layer)
    radius = torch.linalg.eigvals(jacobian.detach()).abs().amax(dim=1)
    # Gelfand's formula, as eigvals has no gradient where eigenvalues repeat.
    gelfand = jacobian.matrix_power(400).abs().sum(dim=(1, 2)) ** (1 / 400)
    found = model.loop_gain(x, steps=1000)
    torch.testing.assert_close(found, radius, atol=0.005, rtol=0)
    assert_same_function(found, gelfand, [model.layer.weight], atol=0.02, rtol=0.02)
    with torch.inference_mode():
        torch.testing.assert_close(model.loop_gain(x), radius, atol=0.1, rtol=0)


def test_loop_gain_without_a_loop_is_zero_with_a_finite_gradient():
    model = kp.SteadyState(kp.parse_adjacency(prior("a>B B>Y")))
    gain = model.loop_gain(torch.ones(2, 3, 1))
    gain.sum().backward()
    assert gain.shape == (2, 3) and gain.max() < 1e-6 and not model.layer.weight.grad.any()


def test_fixed_steps_have_second_derivatives():
    model = kp.SteadyState(SPEC, steps=4).double()
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert_same_function(model(x), unrolled(model, x, 4)[0], [x, *model.parameters()])
    assert torch.autograd.gradgradcheck(model, x)


def test_memory_does_not_grow_with_the_iterations():
    def saved_values(tol):
        model, sizes = kp.SteadyState(SPEC, tol=tol).double(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model(torch.ones(8, 2))
        return model.convergence.iterations, sum(sizes)

    (few, small), (many, large) = saved_values(0.1), saved_values(1e-14)
    assert many > 3 * few and large == small > 0


@pytest.mark.parametrize(("act", "gain"), [("tanh", -3.0), (None, 3.0)])
def test_oscillation_and_divergence_are_reported_by_name(act, gain):
    spec = kp.parse_adjacency(prior("L>A A>A L>Y"), outputs=["A", "Y"])
    model = kp.SteadyState(spec, act, max_iter=200)
    model.layer.weight.data[list(spec.edge_location("A", "A"))] = gain
    with pytest.raises(kp.ConvergenceError, match="2 of 2 samples") as caught:
        model(torch.ones(2, 1))
    assert caught.value.offenders == ["A"]
    model.strict = False
    with pytest.warns(RuntimeWarning, match="not settled"):
        model(torch.ones(2, 1))
    assert model.convergence[:2] == (False, 200)


def test_nan_reaches_distant_descendants_and_no_other_sample():
    spec = kp.parse_adjacency(prior("a>B B>C C>D D>E E>Y z>Z"))
    model = kp.SteadyState(spec, bias=False)
    out = model(torch.tensor([[torch.nan, 1.0], [0.0, 1.0]]))
    assert out.isnan().tolist() == [[True, False], [False, False]]


def test_a_faint_distant_signal_is_not_cut_off():
    spec = kp.parse_adjacency(prior("a>B B>C C>D D>E E>F F>Y"))
    model = kp.SteadyState(spec, None, bias=False)
    model.layer.weight.data.copy_(torch.tensor([1e-4, 1e4, 1e4, 1, 1, 1e-4]))
    assert model(torch.ones(1)).item() == pytest.approx(1, rel=1e-5)


def test_shapes_half_precision_and_copies():
    model, x = kp.SteadyState(SPEC), torch.randn(2, 3, 2)
    assert model(x[:0]).shape == (0, 3, 3)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
    torch.testing.assert_close(twin.bfloat16()(x).float(), model(x), atol=0.02, rtol=0)
    with pytest.raises(kp.Kpnn2Error, match="inputs and outputs"):
        kp.SteadyState(kp.parse_adjacency(prior("L>A A>A")))


@pytest.mark.parametrize("steps", [None, 5])
def test_a_trained_activation_in_half_precision(steps):
    half = kp.SteadyState(cyclic_spec(), nn.Sequential(nn.PReLU()), steps=steps).bfloat16()
    full, x = copy.deepcopy(half).float(), torch.randn(6, 2).bfloat16().float()
    results = []
    for model in (half, full):
        out = model(x).float()
        gradients = torch.autograd.grad(out.sum(), list(model.parameters()))
        results.append([out, model.loop_gain(x), *(gradient.float() for gradient in gradients)])
    torch.testing.assert_close(*results, rtol=0.03, atol=0.03)


def test_an_activations_parameters_may_be_unused_and_are_reset():
    act = nn.PReLU()
    act.spare = nn.Parameter(torch.ones(1))
    model = kp.SteadyState(cyclic_spec(), act)
    model(torch.randn(6, 2)).sum().backward()
    assert model.acts[0].spare.grad is None and model.acts[0].weight.grad is not None
    model.acts[0].weight.data.fill_(0.9)
    model.reset_parameters()
    assert model.acts[0].weight.item() == 0.25
