"""Triton's compiler, which refuses some code that its interpreter runs, accepts every launch.

It needs no GPU: a stand-in driver names an H100, and kernels are compiled but not started.
"""

import re
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from support import prior, random_spec, small_spec

import kpnn2_pyg as kp
from kpnn2_pyg.kernels import activations, autograd
from kpnn2_pyg.kernels.attention import cuda as attention_cuda
from kpnn2_pyg.kernels.attention import steps as attention
from kpnn2_pyg.kernels.cuda import backend as cuda
from kpnn2_pyg.kernels.plan import index_tensor

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("the interpreter has replaced the compiler", allow_module_level=True)

CODES = [code for code, _, _ in activations.MODULES.values()]
KERNELS = "sum_lists", "forward_rows", "backward_rows", "edge_dots", "transpose"


@pytest.fixture
def compiled(monkeypatch):
    """A function that lists each kernel's compiled variants so far."""
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    run = triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        run(self, *arguments, warmup=True, **options)

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(autograd, "cpu", cuda)
    kernels = {name: getattr(cuda.triton_kernels("sweeps"), name) for name in KERNELS}
    for kernel in kernels.values():
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    return lambda: {name: list(k.device_caches[0][0].values()) for name, k in kernels.items()}


def has_no_atomics(variant):
    assert variant.asm["cubin"] and ".target sm_90" in variant.asm["ptx"]
    return not re.search(r"\b(atom|red)\.", variant.asm["ptx"])


def train(model, x, **options):
    out = model(x.requires_grad_(), **options)
    sum(part.sum() for part in (out if isinstance(out, tuple) else [out])).backward()


def test_every_branch_compiles_for_sm_90_without_atomics(compiled):
    x = torch.randn(3, 2)
    train(kp.PackedLinear([0, 1], [0, 0], 1, 2, bias=False), x)
    plan = kp.HopStack(small_spec())._joined.plan._replace(reported_units=index_tensor([0, 2]))
    for code in CODES:
        shapes = x.shape, plan.edges, plan.rows, (3, plan.rows)
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        results = autograd.run_plan(plan._replace(activation=code), *leaves, None)
        sum(result.sum() for result in results).backward()

    variants = compiled()
    assert all(variants.values()) and len(variants["backward_rows"]) == len(CODES)
    assert all(map(has_no_atomics, chain(*variants.values())))


def test_the_fixed_point_compiles_once_for_every_size(compiled):
    settle = cuda.triton_kernels("settling").settle
    settle.device_caches.clear()
    for rows, batch in [(1, 1), (16, 3), (17, 64)]:
        plan = kp.PackedLinear(range(rows), range(rows), rows, rows).wiring.plan
        offset = torch.ones(batch, rows)
        with suppress(ValueError, OverflowError):  # Nothing ran, so its outcome is arbitrary.
            cuda.settle(plan, offset[0], None, offset, offset[-1], 0.1, rows)
    (variant,) = settle.device_caches[0][0].values()
    assert has_no_atomics(variant)


def test_attention_compiles_once_for_every_size(compiled, monkeypatch):
    monkeypatch.setattr(attention, "attention_cpu", attention_cuda)
    names = "dots", "mix", "softmax", "softmax_gradient"
    kernels = [getattr(cuda.triton_kernels("attention"), name) for name in names]
    for kernel in kernels:
        kernel.device_caches.clear()
    for batch, embed, heads in [(1, 1, 1), (16, 32, 2), (3, 6, 3)]:
        layer = kp.PackedMultiheadAttention([0, 1], [1, 1], 2, 2, embed, heads)
        x = torch.randn(batch, 2, embed)
        layer(x, x, x)[0].sum().backward()
    variants = [list(kernel.device_caches[0][0].values()) for kernel in kernels]
    assert list(map(len, variants)) == [1, 2, 1, 1]  # `mix` runs in both directions.
    assert all(map(has_no_atomics, chain(*variants)))


def test_one_compilation_serves_every_batch_size_and_prior(compiled):
    hub = kp.parse_layered(prior(" ".join(f"g{i}>H" for i in range(600)) + " H>Y"))
    for spec in (small_spec(), random_spec(0), hub):
        stack, width = kp.HopStack(spec, dropout=0.1), len(spec.input_nodes)
        for batch in (1, 2, 16, 17, 64, 1000):
            train(stack, torch.randn(batch, width))
            train(stack, torch.randn(batch, width + 1)[:, 1:])
    counts = {name: len(found) for name, found in compiled().items()}
    # Inward and outward, with and without a list of units.
    assert counts == {**dict.fromkeys(KERNELS, 1), "transpose": 4}
