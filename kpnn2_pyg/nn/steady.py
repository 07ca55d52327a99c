"""A cyclic prior, iterated until it settles."""

import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling
from torch_geometric.data import Data

from kpnn2_pyg.arguments import positive_integer, probability, require
from kpnn2_pyg.errors import ConvergenceError, Kpnn2Error, preview
from kpnn2_pyg.kernels import cuda, settling
from kpnn2_pyg.kernels.activations import IDENTITY, MICHAELIS_MENTEN, fused_form
from kpnn2_pyg.kernels.autograd import has_walk_kernel
from kpnn2_pyg.kernels.dense import autocast_off
from kpnn2_pyg.kernels.resident import recent, resident
from kpnn2_pyg.nn.activation import (
    Activation,
    MichaelisMenten,
    activate,
    gated,
    make_activation,
    reset_modules,
)
from kpnn2_pyg.nn.linear import check_input
from kpnn2_pyg.nn.named import Probe
from kpnn2_pyg.nn.packed import PackedLinear
from kpnn2_pyg.nn.rows import NodeRows, input_matrix
from kpnn2_pyg.nn.selection import Selections
from kpnn2_pyg.nn.wiring import Wiring
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.pyg_private import are_messages_hooked, cast_copy, is_hooked

Step = Callable[[Tensor], Tensor]
# (tol, sweeps) -> what `settle` returns.
Kernel = Callable[[float, int], tuple[Tensor, int, float | None]]

_CONTRACTION = 0.9
_ROUNDING_STEPS = 8
_UNSCALED_STEPS = 4


class Convergence(NamedTuple):
    """How an iteration ended. ``residual`` is the last step's largest relative change."""

    converged: bool
    iterations: int
    residual: float


class _Contracting(PackedLinear):
    """Starts with less than unit gain into every unit, so that the first iterations settle."""

    def _unit_bounds(self) -> np.ndarray:
        return _CONTRACTION * super()._unit_bounds() ** 2


class SteadyState(nn.Module):
    """The outputs at the fixed point of ``state = act(linear(state))``, with the inputs clamped.

    ``[..., inputs] -> [..., output units]``. Gradients come from the fixed point itself, so memory
    does not grow with the number of iterations.

    Parameters
    ----------
    act
        As for `HopStack`, and elementwise.
    tol, max_iter
        A sample has settled when no unit changes by more than ``tol`` times the largest one.
    strict
        Raise `ConvergenceError` if that takes over ``max_iter`` iterations; otherwise warn.
        ``convergence`` describes the last forward pass.
    steps
        Take exactly this many steps from zero instead, each with its own activation module and
        ordinary autograd, second derivatives included.
    bias, constraint, generator
        As for `PackedLinear`.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["L", "A", "B"], "target": ["A", "B", "A"]})
    >>> model = kp.SteadyState(kp.parse_adjacency(edges, outputs=["B"]))
    >>> model(torch.ones(4, 1)).shape, model.convergence.converged
    (torch.Size([4, 1]), True)
    """

    probe: Probe | None = None
    convergence: Convergence | None = None

    def __init__(
        self,
        spec: AdjacencySpec,
        act: Activation = "tanh",
        *,
        tol: float = 1e-6,
        max_iter: int = 1000,
        strict: bool = True,
        steps: int | None = None,
        bias: bool = True,
        constraint: nn.Module | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.spec = require(spec, AdjacencySpec, "spec")
        if not spec.input_nodes or not spec.output_nodes:
            raise Kpnn2Error(
                "SteadyState needs inputs and outputs. Name them: "
                "parse_adjacency(edges, inputs=..., outputs=...)."
            )
        self.tol, self.max_iter = probability(tol, "tol"), positive_integer(max_iter, "max_iter")
        self.strict = require(strict, bool, "strict")
        self.steps = None if steps is None else positive_integer(steps, "steps")
        self.layer = _Contracting.from_adjacency(
            spec, bias, constraint=constraint, generator=generator
        )
        self.acts = nn.ModuleList(make_activation(act) for _ in range(self.steps or 1))
        self.rows = NodeRows(spec.registry)
        self._selections = Selections(spec.registry)
        self._reverse = self.layer.wiring.transpose()
        self._inputs = torch.tensor(spec.input_index, device="cpu")
        self._outputs = torch.tensor(spec.output_index, device="cpu")

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.layer.reset_parameters(generator)
        reset_modules(self.acts)

    def forward(
        self,
        x: Tensor | Data,
        edge_index: Tensor | None = None,
        *,
        knockout: Iterable[Any] | None = None,
        return_activations: bool | Iterable[Any] = False,
    ) -> Any:
        """The outputs, or ``(outputs, activations)``. Arguments are as for `HopStack`."""
        if edge_index is not None or isinstance(x, Data):
            x, edge_index = input_matrix(x, edge_index, self.spec.registry)
        check_input(x, len(self._inputs), "SteadyState")
        leading, dtype = x.shape[:-1], self.layer.weight.dtype
        x = x.reshape(-1, x.shape[-1]).to(torch.promote_types(dtype, torch.float32))
        with autocast_off(x):
            state = self._settle(x, edge_index, self._selections.closed(knockout)).to(dtype)
        if edge_index is not None and is_hooked(self.rows):
            self.rows.show(state)
        state = state.view(*leading, state.shape[1])
        out = state.index_select(-1, resident(self._outputs, x.device))
        if return_activations is False:
            return out
        return out, state.index_select(
            -1, recent(self._selections.taps(return_activations), x.device)
        )

    def loop_gain(self, x: Tensor | Data, steps: int = 32) -> Tensor:
        """Per sample, the factor by which one iteration scales a small lasting disturbance.

        This estimates the spectral radius at the fixed point, from ``steps`` power iterations. The
        state settles only while it is below 1, so penalise it in training. It is differentiable
        in the weights, with the state held fixed.
        """
        layer = self.layer
        # The first half of the steps only finds the direction that lasts.
        rounds = math.ceil(positive_integer(steps, "steps") / (2 * _UNSCALED_STEPS))
        with torch.no_grad():
            state = self(x, return_activations=True)[1]
            leading = state.shape[:-1]
            state = state.view(-1, layer.in_features)
            sums = layer(state).to(torch.promote_types(state.dtype, torch.float32))
        with torch.inference_mode(False), torch.enable_grad(), autocast_off(sums):
            sums = sums.clone().requires_grad_()
            act = cast_copy(self.acts[-1], sums.dtype)
            (slope,) = torch.autograd.grad(activate(act, sums).sum(), sums)
        slope = slope.index_fill(1, resident(self._inputs, sums.device), 0)
        weight, tiny = layer.effective_weight().to(sums.dtype), torch.finfo(sums.dtype).tiny
        # Any start that is unrelated to the prior will do, and this one draws no random numbers.
        units = torch.arange(layer.in_features, device=slope.device)
        disturbance = units.square().cos().to(slope).expand_as(slope)
        growth = []
        for _ in range(2 * rounds):
            for _ in range(_UNSCALED_STEPS):
                disturbance = slope * layer.linear(disturbance, weight, None)
            growth.append(disturbance.norm(dim=1, keepdim=True).clamp(min=tiny))
            disturbance = disturbance / growth[-1]
        log_gain = torch.cat(growth[rounds:], dim=1).log().mean(dim=1) / _UNSCALED_STEPS
        return log_gain.exp().view(leading)

    def _settle(self, x: Tensor, edge_index: Tensor | None, closed: Tensor | None) -> Tensor:
        layer, inputs, units = (
            self.layer,
            resident(self._inputs, x.device),
            np.arange(self.spec.state_dim),
        )
        weight = layer.effective_weight().to(x.dtype)
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        if layer.is_masked() and (mask := layer.mask_for(x, edge_index)) is not None:
            weight = weight * mask.to(x.dtype)
        probe = self.probe
        gate = None if probe is None else probe.gate(units)
        if gate is not None:
            probe = None
        if closed is not None:
            gate = recent(~closed, x.device).to(x.dtype) * (1 if gate is None else gate)

        def send(values: Tensor) -> Tensor:
            """The state that follows from the activations."""
            state = values.index_copy(1, inputs, x)
            return state if gate is None else gated(state, gate.to(x))

        def watched(state: Tensor) -> Tensor:
            return state if probe is None else probe(state, units)

        values, acts = x.new_zeros(len(x), len(units)), [cast_copy(a, x.dtype) for a in self.acts]
        if self.steps is not None:
            for act in acts:
                values = watched(activate(act, layer.linear(send(values), weight, bias)))
            return send(values)

        act = acts[0]
        with torch.no_grad():
            # The share of each unit's value that is sent on.
            sent = x.new_ones(len(units)).index_fill_(0, inputs, 0)
            sent = sent if gate is None else sent * gate.to(x)
            # `forward` directly: hooks should see one call, the last.
            values, self.convergence = self._iterate(
                lambda values: act.forward(layer.linear(send(values), weight, bias)),
                values,
                "state",
                self._kernel(layer.wiring, _kernel_form(act), weight, bias, send(values), sent),
            )
        sums = layer.linear(send(watched(values)), weight, bias)
        if not (sums.requires_grad or (torch.is_grad_enabled() and list(act.parameters()))):
            return send(watched(activate(act, sums)))
        with torch.enable_grad():
            leaves = [sums.detach().requires_grad_(), send(values).detach().requires_grad_()]
            local = [activate(act, leaves[0]), layer.linear(leaves[1], weight.detach(), None)]
        trained = [parameter for parameter in act.parameters() if parameter.requires_grad]
        graph = leaves, local, weight.detach(), sent
        return send(watched(_FixedPoint.apply(self, graph, sums, *trained)))

    def _kernel(
        self,
        wiring: Wiring,
        form: tuple[int, float] | None,
        weight: Tensor,
        bias: Tensor | None,
        offset: Tensor,
        scale: Tensor,
    ) -> Kernel | None:
        """The whole iteration of ``act(linear(offset + scale * values))``, if a kernel has it."""
        if form is None or weight.dim() != 1 or is_compiling() or not self.layer.fuse:
            return None
        if not has_walk_kernel(offset) or are_messages_hooked(self.layer):
            return None
        walk = wiring.walk._replace(activation=form[0], slope=form[1])
        if wiring.order is not None:
            weight = weight.index_select(0, resident(wiring.order, weight.device))
        settle = settling.settle if offset.is_cpu else cuda.settle
        return partial(settle, walk, weight, bias, offset, scale)

    def _iterate(
        self, step: Step, values: Tensor, what: str, kernel: Kernel | None
    ) -> tuple[Tensor, Convergence | None]:
        """Repeat ``step`` from ``values``, which are 0, or let ``kernel`` do the same."""
        tol = max(self.tol, _ROUNDING_STEPS * torch.finfo(values.dtype).eps)
        if len(values) == 0:
            return values, Convergence(True, 0, 0.0)
        found, sweeps, residual = kernel(tol, self.max_iter) if kernel else (values, 0, math.nan)
        if residual is None:
            return found, None
        if residual <= tol and sweeps > 1:
            return found, Convergence(True, sweeps - 1, residual)
        # The kernel leaves the last step here, to name what moves, and all steps if it met NaN.
        values, sweeps = (step(values), 1) if math.isnan(residual) else (found, sweeps)
        # NaN that was given is passed on. Any that appears later means divergence.
        exempt = ~values.isfinite().all(dim=1)
        for iteration in range(sweeps, self.max_iter + 1):
            previous, values = values, step(values)
            change = (values - previous).abs_()
            size = values.abs().nan_to_num_(0, 0).amax(dim=1, keepdim=True)
            change.div_(size.clamp_(min=torch.finfo(values.dtype).tiny))
            change = torch.where(exempt[:, None], change.nan_to_num(0, 0), change)
            residual = float(change.max())
            spreading = exempt.any() and not torch.equal(values.isnan(), previous.isnan())
            if residual <= tol and not spreading:
                return values, Convergence(True, iteration, residual)
        self._report(what, change, tol)
        return values, Convergence(False, self.max_iter, residual)

    def _report(self, what: str, change: Tensor, tol: float) -> None:
        registry = self.spec.registry
        moving = ~(change <= tol)
        nodes = registry.owners(np.flatnonzero(moving.any(dim=0).cpu().numpy()))[0]
        names = registry.names_at(np.unique(nodes)).tolist()
        message = (
            f"The {what} of {int(moving.any(dim=1).sum())} of {len(change)} samples has not "
            f"settled after {self.max_iter} iterations; still moving: {preview(names)}. Raise "
            "`max_iter`, or keep the loops weak in training with a penalty on model.loop_gain(x)."
        )
        if self.strict:
            raise ConvergenceError(f"{message} With strict=False this is a warning.", names)
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def extra_repr(self) -> str:
        return f"{self.spec}, tol={self.tol}, max_iter={self.max_iter}, steps={self.steps}"


def _kernel_form(act: nn.Module) -> tuple[int, float] | None:
    return (MICHAELIS_MENTEN, act.leak) if type(act) is MichaelisMenten else fused_form(act)


class _FixedPoint(torch.autograd.Function):
    """The last activation, whose gradient takes every way round the loops.

    ``graph`` holds the inputs and outputs of one activation and one linear step, the weights, and
    the share of each value that is sent on.
    """

    @staticmethod
    def forward(ctx: Any, model: SteadyState, graph: Any, sums: Tensor, *trained: Tensor) -> Tensor:
        ctx.model, ctx.graph, ctx.trained = model, graph, trained
        return graph[1][0].detach().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> Any:
        (sums, state), (activated, summed), weight, sent = ctx.graph
        (slope,) = torch.autograd.grad(activated, sums, torch.ones_like(given), retain_graph=True)

        offset, scale, model = slope * given, slope * sent, ctx.model

        def step(returned: Tensor) -> Tensor:
            return torch.autograd.grad(
                summed, state, offset + gated(returned, scale), retain_graph=True
            )[0]

        kernel = model._kernel(model._reverse, (IDENTITY, 0.0), weight, None, offset, scale)
        returned, _ = model._iterate(step, torch.zeros_like(given), "gradient", kernel)
        total = given + gated(returned, sent)
        for_act = ctx.trained and torch.autograd.grad(
            activated, ctx.trained, total, retain_graph=True, allow_unused=True
        )
        return None, None, slope * total, *for_act
