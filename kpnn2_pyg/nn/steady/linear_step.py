"""The linear half of a steady state's step, by the fastest way that its layer allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.activations import IDENTITY, Formula
from kpnn2_pyg.kernels.columns import permuted
from kpnn2_pyg.kernels.cpu import settling
from kpnn2_pyg.kernels.cuda import backend as cuda
from kpnn2_pyg.kernels.support import has_kernel
from kpnn2_pyg.nn.activation import activate
from kpnn2_pyg.nn.base.overrides import has_own_steps, overrides
from kpnn2_pyg.nn.base.wiring import Wiring
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.nn.steady.fixed_point import gradient_through, is_elementwise
from kpnn2_pyg.pyg_private import RECOMPUTING, has_edge_mask, is_every_module_hooked, is_hooked

# (tol, sweeps) -> what `settle` returns.
Kernel = Callable[[float, int], tuple[Tensor, int, float | None]]


def must_be_called(layer: nn.Module) -> bool:
    """Whether the user's code takes part in a call of ``layer``, outside of its ``linear``."""
    if not isinstance(layer, PackedLinear):
        return True
    return overrides(layer, "forward") or is_hooked(layer, RECOMPUTING) or is_every_module_hooked()


class LinearStep:
    """Maps states like ``x``. Unless the layer is called, its weight and bias are read once."""

    weight: Tensor | None = None
    bias: Tensor | None = None

    def __init__(
        self,
        layer: PackedLinear,
        is_called: bool,
        x: Tensor,
        edge_index: Tensor | None,
        edge_weight: Tensor | None,
    ) -> None:
        self.layer, self.is_stock = layer, False
        self.edges = {}
        if is_called:
            if edge_weight is not None:
                self.edges = {"edge_index": edge_index, "edge_weight": edge_weight}
            elif edge_index is not None and has_edge_mask(layer):
                self.edges = {"edge_index": edge_index}
            return
        layer.check_wiring()
        self.is_stock = not (has_own_steps(layer) or overrides(layer, "linear"))
        weight, bias = layer.effective_weight().to(x.dtype), layer.effective_bias()
        is_scaled = edge_weight is not None or layer.is_masked()
        if is_scaled and (mask := layer.mask_for(x, edge_index, edge_weight)) is not None:
            weight = weight * mask.to(x.dtype)
        self.weight, self.bias = weight, None if bias is None else bias.to(x.dtype)

    def __call__(self, state: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if weight is None:
            return self.layer(state, **self.edges)
        return self.layer.linear(state, weight, bias)

    def kernel(self, formula: Formula | None, offset: Tensor, scale: Tensor) -> Kernel | None:
        """The whole iteration of ``act(linear(offset + scale * values))``, if a kernel has it."""
        if formula is None or not self._has_kernel(offset):
            return None
        return self._bound(self.layer.wiring, formula, self.bias, offset, scale)

    def gradient_kernel(self, offset: Tensor, scale: Tensor) -> Kernel | None:
        """The same against the edges, without bias and activation."""
        if not self._has_kernel(offset):
            return None
        return self._bound(self.layer.wiring.reverse, (IDENTITY, 0.0), None, offset, scale)

    def _has_kernel(self, x: Tensor) -> bool:
        weight: Any = self.weight
        is_plain = self.is_stock and self.layer.fuse and weight.dim() == 1
        if not is_plain or is_compiling() or not has_kernel(x):
            return False
        return not x.is_cpu or settling.KERNELS.work(x.dtype)

    def _bound(
        self, wiring: Wiring, formula: Formula, bias: Tensor | None, offset: Tensor, scale: Tensor
    ) -> Kernel:
        assert self.weight is not None
        plan = wiring.plan._replace(activation=formula[0], slope=formula[1])
        settle = settling.settle if offset.is_cpu else cuda.settle
        weight = permuted(self.weight.detach(), wiring.sorting)
        return partial(settle, plan, weight, bias, offset, scale)

    def tangent(self, act: nn.Module, state: Tensor, inputs: Tensor) -> Callable[[Tensor], Tensor]:
        """What a step with ``act`` makes of a small disturbance of ``state``; 0 at ``inputs``.

        The slope of an elementwise activation is held fixed.
        """
        is_trained = torch.is_grad_enabled()
        through_layer: Callable[[Tensor], Tensor]
        with torch.inference_mode(False), torch.enable_grad():
            state = state.clone().requires_grad_()
            if self.is_stock:
                with torch.no_grad():
                    sums = self(state, self.weight, self.bias)
                through_layer = partial(self, weight=self.weight, bias=None)
            else:
                sums = self(state, self.weight, self.bias)
                through_layer = _forward_derivative(sums, state, is_trained)
            held = sums.detach().clone().requires_grad_()
            tried, activated = gradient_through(act, held), activate(act, held)
            (slope,) = torch.autograd.grad(
                activated, held, torch.ones_like(held), retain_graph=True
            )
            if is_elementwise(slope, tried):
                slope = slope.index_fill(1, inputs, 0)
                return lambda disturbance: slope * through_layer(disturbance)
            through_act = _forward_derivative(activated, held, is_trained)
        return lambda disturbance: through_act(through_layer(disturbance)).index_fill(1, inputs, 0)


def _forward_derivative(result: Tensor, start: Tensor, is_trained: bool) -> Callable[..., Tensor]:
    """The Jacobian times a vector, as the gradient of the gradient."""
    dummy = torch.zeros_like(result, requires_grad=True)
    (back,) = torch.autograd.grad(result, start, dummy, create_graph=True)
    return lambda vector: torch.autograd.grad(
        back, dummy, vector, retain_graph=True, create_graph=is_trained
    )[0]
