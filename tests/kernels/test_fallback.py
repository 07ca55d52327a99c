"""Where the CPU kernels cannot be had, the layers give the same numbers and say so once."""

import ctypes

import numba
import pytest
import torch
from support import cyclic_spec, random_spec

import kpnn2_pyg as kp
from kpnn2_pyg.kernels.attention import cpu as attention
from kpnn2_pyg.kernels.cpu import backend, launch, norms, settling, stages

SPEC = random_spec(1)
LATER = norms.KERNELS, stages.KERNELS, settling.KERNELS, attention.KERNELS


def results():
    torch.manual_seed(0)
    x, tokens = torch.randn(5, len(SPEC.input_nodes)), torch.randn(2, 3, 4)
    options = [{}, {"norm": "batch"}, {"act": "softsign"}]
    calls = [(kp.HopStack(SPEC, **chosen), [x]) for chosen in options]
    calls += [(kp.SteadyState(cyclic_spec()), [x[:, :2]])]
    calls += [(kp.PackedMultiheadAttention([0, 1], [2, 2], 3, 3, 4, 2), [tokens] * 3)]
    found = []
    for model, given in calls:
        loss = model(*given)[0].sin().sum()
        found += [loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
    return found


def refuse(*_, **__):
    raise OSError("not on this machine")


@pytest.mark.parametrize("broken", ["libtorch", "numba", "numba, after the first kernel"])
def test_the_portable_path_takes_over(broken, monkeypatch):
    expected = results()
    monkeypatch.setattr(launch.Kernels, "has_failed", False)
    for kernels in LATER if "after" in broken else (backend.SWEEPS, *LATER):
        monkeypatch.setattr(kernels, "compiled", {})
    if broken == "libtorch":
        monkeypatch.setattr(ctypes, "CDLL", refuse)
        monkeypatch.setattr(launch, "_parallel_for", launch._parallel_for.__wrapped__)
    else:
        monkeypatch.setattr(numba, "cfunc", refuse)
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*not on this machine") as told:
        found = results()
    assert len(told) == 1
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
