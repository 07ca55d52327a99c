"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so it gets a process of its own.
"""

import mmap
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import (
    LoopNet,
    assert_same_function,
    cyclic_spec,
    dense_matrix,
    dense_reference,
    prior,
    random_spec,
    small_spec,
)
from torch import nn

import kpnn2_pyg as kp
from kpnn2_pyg.kernels import autograd
from kpnn2_pyg.kernels.attention import cuda as attention_cuda
from kpnn2_pyg.kernels.attention import steps as attention
from kpnn2_pyg.kernels.attention.segments import Csr
from kpnn2_pyg.kernels.cpu import settling
from kpnn2_pyg.kernels.cuda import backend as cuda
from kpnn2_pyg.kernels.cuda import schedule, triton_trial
from kpnn2_pyg.kernels.plan import Plan

pytestmark = [
    pytest.mark.skipif(find_spec("triton") is None, reason="needs triton"),
    # The interpreter is NumPy, which remarks on NaN and overflow.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy"),
]
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TINY = random_spec(1, nodes=8, density=0.5)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.skipif(INTERPRETED or DEVICE.type == "cuda", reason="the other tests run directly")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-5000:] + done.stderr


def inputs(spec, batch):
    return torch.randn(batch, len(spec.input_nodes), device=DEVICE, requires_grad=True)


def step(model, x):
    out = model(x)
    return out.detach(), *torch.autograd.grad(out.square().sum(), list(model.parameters()))


class TestKernels:
    __test__ = INTERPRETED or DEVICE.type == "cuda"

    @pytest.fixture(autouse=True)
    def plans(self, monkeypatch):
        """The plans that the Triton kernels ran. Without a GPU they take the CPU kernels' place."""
        if DEVICE.type == "cpu":
            monkeypatch.setattr(autograd, "cpu", cuda)
            monkeypatch.setattr(settling, "settle", cuda.settle)
            monkeypatch.setattr(attention, "attention_cpu", attention_cuda)
            # This fills new tensors with NaN, which shows if a kernel reads what none wrote.
            torch.use_deterministic_algorithms(True)
        else:
            assert triton_trial.triton_works(DEVICE)
        # Small layers would otherwise take a matrix product.
        monkeypatch.setattr("kpnn2_pyg.nn.base.wiring.is_dense_faster", lambda *_: False)
        seen, forward = [], cuda.forward
        monkeypatch.setattr(
            cuda, "forward", lambda *given: seen.append(given[0]) or forward(*given)
        )
        yield seen
        torch.use_deterministic_algorithms(False)
        assert seen or self.is_direct

    is_direct = False

    @pytest.mark.parametrize(("seed", "batch"), [(0, 0), (1, 1), (2, 65), (3, 7)])
    def test_a_stack_is_one_plan(self, seed, batch, plans):
        spec = random_spec(seed, nodes=10, density=0.4)
        stack, x = kp.HopStack(spec, bias=seed != 3).to(DEVICE), inputs(spec, batch)
        leaves = [x, *stack.parameters()]
        assert_same_function(stack(x), dense_reference(stack, x)[0], leaves, **CLOSE)
        assert len(plans) == 1

    def test_single_hops_and_a_transposed_one(self):
        model, x = LoopNet(TINY).to(DEVICE), inputs(TINY, 5)
        stack = kp.HopStack(TINY)
        stack.hops = model.lins
        assert_same_function(model(x), dense_reference(stack, x)[0], [x, *model.parameters()])

        layer = kp.PackedLinear([2, 0, 2], [0, 3, 3], 4, 3).to(DEVICE).transpose()
        x = torch.randn(2, 3, 4, device=DEVICE, requires_grad=True)
        expected = x @ dense_matrix(layer).T + layer.bias
        assert_same_function(layer(x), expected, [x, *layer.parameters()])

    def test_knockouts_and_activations_with_a_repeated_name(self):
        stack, x = kp.HopStack(TINY).to(DEVICE), inputs(TINY, 3)
        closed = [TINY.input_nodes[0], TINY.hidden_nodes[0]]
        names = [*TINY.registry.names, *TINY.hidden_nodes[-1:] * 2]
        out, values = dense_reference(stack, x, knockout=closed)
        units = TINY.registry.units(TINY.registry.positions(names)).tolist()
        found = stack(x, knockout=closed, return_activations=names)
        assert all(result.is_contiguous() for result in found)
        assert_same_function(found, (out, values[:, units]), [x, *stack.parameters()])

    def test_dropout_is_the_same_as_hop_by_hop(self):
        stack, x, results = kp.HopStack(TINY, dropout=0.4).to(DEVICE), inputs(TINY, 9), []
        for fuse in (True, False):
            for hop in stack.hops:
                hop.fuse = fuse
            torch.manual_seed(1)
            results.append(stack(x, return_activations=True))
        assert (results[0][1] == 0).any()
        assert_same_function(*results, [x, *stack.parameters()])

    def test_hubs_and_the_gradient_of_a_gate(self, monkeypatch):
        monkeypatch.setattr(schedule, "PIECE", 2)
        # Rows 0 and 3 are hubs by their sources; unit 0 and row 0 by their targets.
        mask = np.zeros((4, 44), dtype=bool)
        mask[0, :40] = mask[:, 0] = mask[1:, 40] = mask[3, 37:43] = True
        targets, sources = mask.nonzero()
        plan = Plan.build(sources, targets, 40, 4, output_rows=[3, 1])._replace(activation=1)
        shapes = (3, 40), (len(sources),), (4,), (3, 4)
        x, weight, bias, gate = leaves = [
            (torch.randn(shape, device=DEVICE) / 2).requires_grad_() for shape in shapes
        ]
        matrix = x.new_zeros(4, 44).masked_scatter(torch.tensor(mask, device=DEVICE), weight)
        values = x.new_zeros(3, 4)
        for _ in range(4):
            sums = torch.cat([x, values], dim=1) @ matrix.T + bias
            values = sums.tanh() * gate
        found = autograd.run_plan(plan, *leaves, None)[0]
        assert_same_function(found, sums[:, [3, 1]], leaves, **CLOSE)

    @pytest.mark.parametrize(
        "act", [nn.Identity(), nn.Tanh(), nn.Sigmoid(), nn.ELU(0.7), nn.ReLU(), nn.LeakyReLU(0.2)]
    )
    def test_activations_over_the_whole_range(self, act):
        stack = kp.HopStack(kp.parse_layered(prior("a>Y")), act, bias=False).to(DEVICE)
        stack.hops[0].weight.data.fill_(1)
        sizes = torch.cat([torch.logspace(-30, 30, 13), torch.logspace(-2, 1.5, 45)])
        x = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
        x = x.to(DEVICE).requires_grad_()
        found, expected = stack(x[:, None], return_activations=["Y"])[1][:, 0], act(x.double())
        torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-37, equal_nan=True)
        slopes = [torch.autograd.grad(values.sum(), x)[0][:-1] for values in (found, expected)]
        torch.testing.assert_close(*slopes)

    @pytest.mark.parametrize("act", [nn.SiLU(), nn.Mish(), nn.GELU()])
    def test_self_gated_activations(self, act, plans):
        stack = kp.HopStack(small_spec(), act).to(DEVICE)
        sizes = torch.logspace(-3, 3, 60, device=DEVICE)[:, None]
        x = (inputs(small_spec(), 60).detach() * sizes).requires_grad_()
        found, leaves = stack(x, return_activations=True), [x, *stack.parameters()]
        assert_same_function(found, dense_reference(stack, x, act), leaves, rtol=1e-3, atol=1e-3)
        assert len(plans) == 1

    @pytest.mark.parametrize("act", ["tanh", "michaelis_menten"])
    @pytest.mark.parametrize("steps", [None, 3])
    def test_steady_state(self, act, steps, monkeypatch):
        # Blocks so small that rows cross their bounds.
        monkeypatch.setattr(cuda, "_SETTLING", (4, 1))
        monkeypatch.setattr(cuda, "settle", kernel := Mock(wraps=cuda.settle))
        monkeypatch.setattr(settling, "settle", kernel)
        model = kp.SteadyState(cyclic_spec(), act, tol=1e-4, steps=steps).to(DEVICE)
        x, results = inputs(model.spec, 2), []
        for fuse in (False, True):
            model.layer.fuse = fuse
            values = model(x, knockout=["Z"], return_activations=True)[1]
            results.append((values, torch.autograd.grad(values.sum(), [x, *model.parameters()])))
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
        assert kernel.call_count == (0 if steps else 2)

    def test_a_fixed_point_with_a_hub_a_nan_and_too_few_sweeps(self, monkeypatch):
        self.is_direct, (rows, block) = True, (9, 4) if INTERPRETED else (3000, cuda._SETTLING[0])
        monkeypatch.setattr(cuda, "_SETTLING", (block, cuda._SETTLING[1]))
        mask = torch.rand(rows, rows) < 2 / rows
        mask[2], mask[4] = True, False
        matrix = (torch.randn(rows, rows) * mask / (3 * mask.sum(1, True) + 1)).to(DEVICE)
        targets, sources = mask.numpy().nonzero()
        plan = Plan.build(sources, targets, rows, rows, output_rows=[])._replace(activation=1)
        bias, offset, scale = torch.randn(rows), torch.randn(2, rows), torch.rand(2, rows)
        bias, offset, scale = (t.to(DEVICE) for t in (bias, offset, scale))
        settle = partial(cuda.settle, plan, matrix[mask], bias, offset, scale, 1e-6)
        steps = [torch.zeros_like(offset)]
        for _ in range(30):
            steps.append(((offset + scale * steps[-1]) @ matrix.T + bias).tanh())

        values, sweeps, residual = settle(100)
        torch.testing.assert_close(values, steps[-1])
        assert sweeps < 30 and residual <= 1e-6
        values, sweeps, residual = settle(2)
        torch.testing.assert_close(values, steps[2])
        change = (steps[2] - steps[1]).abs().amax(1) / steps[2].abs().amax(1)
        assert sweeps == 2 and residual == pytest.approx(float(change.max()), rel=1e-3)
        offset[1, 0] = torch.nan
        assert np.isnan(settle(3)[2])

    def test_weight_gradients_over_several_shares_of_the_batch(self, monkeypatch):
        monkeypatch.setattr(cuda, "_SHARE", cuda._SAMPLES)
        stack, x = kp.HopStack(small_spec()).to(DEVICE), inputs(small_spec(), 2 * cuda._SHARE + 3)
        assert_same_function(stack(x), dense_reference(stack, x)[0], [*stack.parameters()], **CLOSE)

    @pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 11), (17, 2, 2), (0, 2, 2)])
    def test_attention_with_a_hub_an_empty_row_and_deleted_edges(self, shape, monkeypatch):
        self.is_direct, launch = True, Mock(wraps=attention_cuda._launch)
        monkeypatch.setattr(attention_cuda, "_launch", launch)
        mask = torch.rand(4, 19) < 0.15
        mask[0], mask[1], mask[3, 5] = True, False, True
        csr = Csr.build(*mask.numpy().nonzero()[::-1], (19, 4)).to(DEVICE)
        samples, *rest = shape
        query, key, value = leaves = [
            torch.randn(size, device=DEVICE, requires_grad=True)
            for size in [(4, *shape), (samples, 19, *rest), (*rest[::-1], samples, 19)]
        ]
        key, value = key.transpose(0, 1), value.permute(3, 2, 1, 0)
        deleted = (csr.targets == 3) | (csr.sources == 2)
        scores = attention.edge_dots(query, key, csr).masked_fill(deleted[:, None, None], -np.inf)
        found = attention.edge_mix(attention.edge_softmax(scores, csr), value, csr)

        mask[3] = mask[:, 2] = False
        terms = torch.einsum("tbhc,sbhc->bhts", query, key).exp() * mask.to(DEVICE)
        weight = terms / (terms.sum(3, True) + ~mask.any(1, True).to(DEVICE))
        assert_same_function(found, torch.einsum("bhts,sbhc->tbhc", weight, value), leaves, **CLOSE)
        assert launch.call_count == 8

    def test_strided_input_and_gradient(self):
        stack = kp.HopStack(small_spec()).to(DEVICE)
        big = torch.randn(9, 9, device=DEVICE, requires_grad=True)
        for x in (big[1:, 3:5], big[:2].T, big[0, :2].expand(3, -1), big[::2, :1].expand(-1, 2)):
            sums = stack(x).sum(), dense_reference(stack, x)[0].sum()
            assert_same_function(*sums, [big, *stack.parameters()])

    def test_nan_stays_in_its_sample_and_descendants(self):
        stack = kp.HopStack(kp.parse_layered(prior("z>Q Q>Y a>P Q>P"))).to(DEVICE)
        x = torch.tensor([[torch.nan, 1.0], [1.0, 1.0]], device=DEVICE, requires_grad=True)
        out = stack(x)
        assert out.isnan().tolist() == [[True, False], [False, False]]
        out[:, 1].sum().backward()
        assert x.grad.isfinite().all()
        assert stack(x, knockout=["a"]).isfinite().all()

    def test_the_same_bits_every_time_and_without_gradients(self):
        stack, x = kp.HopStack(small_spec()).to(DEVICE), inputs(small_spec(), 130)
        with torch.inference_mode():
            inferred = stack(x)
        first = step(stack, x)
        assert torch.equal(first[0], inferred) and all(map(torch.equal, first, step(stack, x)))

    def test_second_derivatives(self):
        stack, x = kp.HopStack(small_spec()).to(DEVICE), inputs(small_spec(), 2)
        slopes = [
            torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]
            for out in (stack(x), dense_reference(stack, x)[0])
        ]
        assert_same_function(*slopes, [x, *stack.parameters()])

    def test_bfloat16_sums_in_float32(self):
        spec = kp.parse_layered(prior(" ".join(f"g{i}>Y" for i in range(1024))))
        stack = kp.HopStack(spec, bias=False).to(DEVICE)
        stack.hops[0].weight.data.fill_(1)
        x = torch.ones(2, 1024, dtype=torch.bfloat16, device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = stack(x)
            out.sum().backward()
        assert out.dtype == torch.float32 and out.tolist() == [[1024], [1024]]
        assert (stack.hops[0].weight.grad == 2).all()
        out = stack.bfloat16()(x)
        assert out.dtype == torch.bfloat16 and out.tolist() == [[1024], [1024]]

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_compile(self):
        torch.compiler.reset()
        stack = kp.HopStack(small_spec()).to(DEVICE)
        backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
        compiled = torch.compile(stack, fullgraph=True, backend=backend, dynamic=True)
        for batch in (3, 66):
            x = inputs(small_spec(), batch)
            found = compiled(x, return_activations=True)
            assert_same_function(
                found, dense_reference(stack, x), [x, *stack.parameters()], **CLOSE
            )

    def test_the_trial_passes_also_while_compiling(self):
        triton_trial._passes.cache_clear()
        choose = torch.compile(
            lambda x: x + triton_trial.triton_works(x.device), fullgraph=True, backend="eager"
        )
        assert choose(torch.zeros(1, device=DEVICE)) == 1

    def test_offsets_past_32_bits(self):
        """Single programs, on a matrix of 8 GiB of which the interpreter touches a few pages."""
        self.is_direct, stride, units = True, 2**20, 2**11 + 2
        if DEVICE.type == "cpu":
            matrix = torch.frombuffer(mmap.mmap(-1, 4 * units * stride), dtype=torch.float32)
        elif torch.cuda.mem_get_info()[0] > 5 * units * stride:
            matrix = torch.empty(units * stride, device=DEVICE)
        else:
            pytest.skip("needs 10 GiB on the GPU")
        matrix, last, kernels = matrix.view(units, stride), units - 1, cuda.triton_kernels("sweeps")
        spans = torch.zeros(units, 4, dtype=torch.int32, device=DEVICE)
        spans[last, 1] = 1
        reads, weight = spans.new_tensor([last - 1]), matrix.new_tensor([3.0])
        block, side = (cuda._EDGES, n := cuda._SAMPLES), cuda._SIDE
        matrix[last - 1, :n] = x = torch.randn(n, device=DEVICE)
        shared = spans, reads, weight, matrix, matrix, stride, last, 1

        options = None, 0.0, 0, *block
        kernels.forward_rows[(1,)](*shared, None, matrix, None, *options, **cuda.WARP)
        torch.testing.assert_close(matrix[last, :n], 3 * x)
        kernels.backward_rows[(1,)](*shared, 0, matrix, None, None, *options, **cuda.WARP)
        torch.testing.assert_close(matrix[last, :n], 6 * x)
        out = x.new_empty(1)
        arguments = reads, reads + 1, matrix, matrix, stride, out, 1, units, n, n, *block
        kernels.edge_dots[(1,)](*arguments, **cuda.WARP)
        torch.testing.assert_close(out[0], 6 * x @ x)
        out = x.new_empty(side, 1)
        kernels.transpose[(1,)](
            out, 1, side, 1, matrix, stride, reads + 1, False, side, **cuda.WARP
        )
        torch.testing.assert_close(out[:, 0], 6 * x[:side])
