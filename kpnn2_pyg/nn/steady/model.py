"""A cyclic prior, iterated until it settles."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data

from kpnn2_pyg.arguments import positive_integer, probability, require
from kpnn2_pyg.errors import ConvergenceError, Kpnn2Error, preview
from kpnn2_pyg.graph import edge_weight_of
from kpnn2_pyg.kernels.activations import MICHAELIS_MENTEN, Formula, formula_of
from kpnn2_pyg.kernels.dense import autocast_off
from kpnn2_pyg.kernels.resident import recent, resident
from kpnn2_pyg.nn.activation import (
    Activation,
    MichaelisMenten,
    activate,
    gated,
    is_unobserved,
    make_activation,
    reset_modules,
)
from kpnn2_pyg.nn.base.constraints import evaluating
from kpnn2_pyg.nn.base.named import Probe
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.nn.linear.sparse import check_input
from kpnn2_pyg.nn.returned import is_differentiated, returned
from kpnn2_pyg.nn.rows import NodeRows, input_matrix
from kpnn2_pyg.nn.selection import Selections
from kpnn2_pyg.nn.steady.fixed_point import LastStep, fixed_point, gradient_through
from kpnn2_pyg.nn.steady.linear_step import Kernel, LinearStep, must_be_called
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.pyg_private import in_precision, is_every_module_hooked, is_hooked

Step = Callable[[Tensor], Tensor]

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
    does not grow with the number of iterations, except for second derivatives.

    Parameters
    ----------
    spec
        From `parse_adjacency`, with inputs and outputs.
    act
        As for `HopStack`.
    tol, max_iter
        A sample has settled when no unit changes by more than ``tol`` times the largest one.
    strict
        Raise `ConvergenceError` if that takes over ``max_iter`` iterations; otherwise warn.
        ``convergence`` describes the last forward pass.
    steps
        Take exactly this many steps from zero instead, each with its own activation module and
        ordinary autograd.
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
        self._inputs = torch.tensor(spec.input_index, device="cpu")
        self._outputs = torch.tensor(spec.output_index, device="cpu")

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start the layer and the activations anew.

        Parameters
        ----------
        generator
            Draws the initial values, in place of the global generator.
        """
        self.layer.reset_parameters(generator)
        reset_modules(self.acts)

    def forward(
        self,
        x: Tensor | Data,
        edge_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
        *,
        knockout: Iterable[object] | None = None,
        return_activations: bool | Iterable[object] = False,
    ) -> Any:
        """Iterate the network on some samples until it settles.

        Parameters
        ----------
        x, edge_index, edge_weight, knockout, return_activations
            As for `HopStack.forward`.

        Returns
        -------
        Tensor or tuple of Tensor
            The outputs ``[..., output units]``; with ``return_activations``, also the activations
            ``[..., units]``.
        """
        if edge_index is not None or isinstance(x, Data):
            edge_weight = edge_weight_of(x, edge_weight)
            x, edge_index = input_matrix(x, edge_index, self.spec.registry)
        check_input(x, len(self._inputs), "SteadyState")
        leading, dtype = x.shape[:-1], self.layer.weight.dtype
        x = x.reshape(-1, x.shape[-1]).to(torch.promote_types(dtype, torch.float32))
        closed = self._selections.closed(knockout)
        nudge = None if return_activations is False else self._nudge(x)
        with autocast_off(x), self._parts(x) as (linear, acts):
            state = self._settle(linear(edge_index, edge_weight), acts, x, closed, nudge).to(dtype)
        if edge_index is not None and is_hooked(self.rows):
            self.rows.show(state)
        state = state.view(*leading, state.shape[1])
        out = state.index_select(-1, resident(self._outputs, x.device))
        if return_activations is False:
            return out
        reported_units = self._selections.reported_units(return_activations)
        activations = state.index_select(-1, recent(reported_units, x.device))
        return out, returned(activations, None if nudge is None else [nudge], reported_units)

    def _nudge(self, x: Tensor) -> Tensor | None:
        """Zeros to add to the state, at which each backward pass finds the whole gradient."""
        trained = [tensor for tensor in (x, *self.parameters()) if tensor.requires_grad]
        if not (trained and is_differentiated(x)) or any(map(is_lazy, trained)):
            return None
        zero = torch.cat([tensor.flatten()[:0].to(x.dtype) for tensor in trained]).sum()
        return zero.expand(len(x), self.spec.state_dim)

    @contextmanager
    def _parts(self, x: Tensor) -> Iterator[tuple[Callable[..., LinearStep], list[nn.Module]]]:
        """The linear map for a graph's edges, and the activations, in the precision of ``x``."""
        layer: Any = self.layer
        with ExitStack() as stack:
            acts = [
                stack.enter_context(in_precision(self._built(a, x), x.dtype)) for a in self.acts
            ]
            if is_called := must_be_called(layer):
                layer = stack.enter_context(in_precision(layer, x.dtype))
            yield partial(LinearStep, layer, is_called, x), acts

    def _built(self, act: nn.Module, x: Tensor) -> nn.Module:
        """A lazy module makes its parameters in its first call, which must be on itself."""
        if any(map(is_lazy, (*act.parameters(), *act.buffers()))):
            with torch.no_grad(), evaluating(act):
                act(x.new_zeros(2, self.spec.state_dim, dtype=self.layer.weight.dtype))
        return act

    def loop_gain(self, x: Tensor | Data, steps: int = 32) -> Tensor:
        """Per sample, the factor by which one iteration scales a small lasting disturbance.

        This estimates the spectral radius at the fixed point, from ``steps`` power iterations. The
        state settles only while it is below 1, so penalise it in training. It is differentiable
        in the weights, with the state held fixed.

        Parameters
        ----------
        x
            The samples, as for `forward`.
        steps
            The number of power iterations.

        Returns
        -------
        Tensor
            One gain per sample.

        Examples
        --------
        >>> edges = pd.DataFrame({"source": ["L", "A"], "target": "A"})
        >>> model = kp.SteadyState(kp.parse_adjacency(edges, outputs=["A"]))
        >>> bool(model.loop_gain(torch.ones(1)) < 1)
        True
        """
        # The first half of the steps only finds the direction that lasts.
        rounds = math.ceil(positive_integer(steps, "steps") / (2 * _UNSCALED_STEPS))
        with torch.no_grad():
            state = self(x, return_activations=True)[1]
        leading, size = state.shape[:-1], self.spec.state_dim
        state = state.view(-1, size).to(torch.promote_types(state.dtype, torch.float32))
        inputs, tiny = resident(self._inputs, state.device), torch.finfo(state.dtype).tiny
        edges = (x.edge_index, x.edge_weight) if isinstance(x, Data) else (None, None)
        with autocast_off(state), self._parts(state) as (make_linear, acts):
            step = make_linear(*edges).tangent(acts[-1], state, inputs)
        # Any start that is unrelated to the prior will do, and this one draws no random numbers.
        units = torch.arange(size, device=state.device)
        disturbance = units.square().cos().to(state).expand_as(state)
        growth = []
        for _ in range(2 * rounds):
            for _ in range(_UNSCALED_STEPS):
                disturbance = step(disturbance)
            growth.append(disturbance.norm(dim=1, keepdim=True).clamp(min=tiny))
            disturbance = disturbance / growth[-1]
        log_gain = torch.cat(growth[rounds:], dim=1).log().mean(dim=1) / _UNSCALED_STEPS
        return log_gain.exp().view(leading)

    def _settle(
        self,
        linear: LinearStep,
        acts: list[nn.Module],
        x: Tensor,
        closed: Tensor | None,
        nudge: Tensor | None,
    ) -> Tensor:
        inputs, units = resident(self._inputs, x.device), np.arange(self.spec.state_dim)
        probe = self.probe
        gate = None if probe is None else probe.gate(units)
        if gate is not None:
            probe = None
        if closed is not None:
            gate = recent(~closed, x.device).to(x.dtype) * (1 if gate is None else gate)
        gate = None if gate is None else gate.to(x)
        sending, mapping = (x, gate, nudge), (linear.weight, linear.bias)

        def send(
            values: Tensor, x: Tensor, gate: Tensor | None, nudge: Tensor | None = None
        ) -> Tensor:
            """The state that follows from the activations."""
            state = values.index_copy(1, inputs, x)
            state = state if gate is None else gated(state, gate)
            return state if nudge is None else state + nudge

        def watched(state: Tensor) -> Tensor:
            return state if probe is None else probe(state, units)

        values = x.new_zeros(len(x), len(units))
        if self.steps is not None:
            for act in acts:
                values = watched(activate(act, linear(send(values, *sending), *mapping)))
            return send(values, *sending)

        act, formula = acts[0], _formula(acts[0])
        is_watched = torch.is_grad_enabled() and not is_unobserved(act)
        respond = partial(_as_if_trained, act) if is_watched else act
        with torch.no_grad():
            # The share of each unit's value that is sent on.
            sent = x.new_ones(len(units)).index_fill_(0, inputs, 0)
            sent = sent if gate is None else sent * gate
            settled, self.convergence = self._iterate(
                lambda values: respond(linear(send(values, x, gate), *mapping)),
                values,
                "state",
                linear.kernel(formula, send(values, x, gate), sent),
            )
        sums = linear(send(watched(settled), *sending), *mapping)
        if not (sums.requires_grad or (torch.is_grad_enabled() and formula is None)):
            return send(watched(activate(act, sums)), *sending)

        def solve(step: Step, zeros: Tensor, offset: Any, scale: Any) -> tuple[Tensor, int]:
            kernel = None if offset is None else linear.gradient_kernel(offset, scale)
            found, convergence = self._iterate(step, zeros, "gradient", kernel)
            return found, self.max_iter if convergence is None else convergence.iterations

        def unroll(steps: int, *operands: Any) -> Tensor:
            values = settled
            with autocast_off(values):
                for _ in range(steps):
                    values = activate(act, linear(send(values, *operands[:3]), *operands[3:]))
            return values

        state = send(settled, x, gate).detach().requires_grad_()
        held = sums.detach().requires_grad_()
        summed = linear(state, *(None if t is None else t.detach() for t in mapping))
        tried = None if formula is not None else gradient_through(act, held)
        last = LastStep(state, summed, held, activate(act, held), sent, tried, solve, unroll)
        return send(watched(fixed_point(last, sums, (*sending, *mapping))), *sending)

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


@torch.enable_grad()
def _as_if_trained(act: nn.Module, sums: Tensor) -> Tensor:
    """A call whose gradient is never taken, for hooks that expect to be able to."""
    return activate(act, sums.detach().requires_grad_()).detach()


def _formula(act: nn.Module) -> Formula | None:
    if is_hooked(act) or is_every_module_hooked():
        return None
    return (MICHAELIS_MENTEN, act.leak) if type(act) is MichaelisMenten else formula_of(act)
