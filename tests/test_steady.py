import copy
import pickle

import pytest
import torch
from support import assert_same_function, cyclic_spec, dense_matrix, prior
from torch import nn

import kpnn2_pyg as kp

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


@pytest.mark.parametrize("act", ["tanh", "sigmoid", nn.PReLU(), torch.sin])
@pytest.mark.parametrize("silenced", [[], ["B", "M"]])
def test_the_fixed_point_and_its_gradients_equal_a_long_dense_iteration(act, silenced):
    model = kp.SteadyState(SPEC, act, tol=1e-13).double()
    model.layer.weight.data *= 1.5
    x = torch.randn(20, 2, dtype=torch.float64, requires_grad=True)
    found = model(x, knockout=silenced, return_activations=True)
    assert_same_function(found, unrolled(model, x, 300, silenced), [x, *model.parameters()])
    assert model.convergence.converged and model.convergence.iterations < 300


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
    model.layer.weight.data.copy_(torch.tensor([1e-4, 1e-4, 1e4, 1e4, 1, 1]))
    assert model(torch.ones(1)).item() == pytest.approx(1, rel=1e-5)


def test_shapes_half_precision_and_copies():
    model, x = kp.SteadyState(SPEC), torch.randn(2, 3, 2)
    assert model(x[:0]).shape == (0, 3, 3)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
    torch.testing.assert_close(twin.bfloat16()(x).float(), model(x), atol=0.02, rtol=0)
    with pytest.raises(kp.Kpnn2Error, match="inputs and outputs"):
        kp.SteadyState(kp.parse_adjacency(prior("L>A A>A")))
