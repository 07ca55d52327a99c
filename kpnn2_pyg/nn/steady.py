"""A cyclic prior, iterated until it settles."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch_geometric.data import Data

from kpnn2_pyg.arguments import positive_integer, probability, require
from kpnn2_pyg.errors import ConvergenceError, Kpnn2Error, preview
from kpnn2_pyg.nn.activation import Activation, activate, gated, make_activation
from kpnn2_pyg.nn.linear import check_input
from kpnn2_pyg.nn.named import Probe
from kpnn2_pyg.nn.packed import PackedLinear
from kpnn2_pyg.nn.rows import NodeRows, input_matrix
from kpnn2_pyg.nn.selection import Selections
from kpnn2_pyg.prior.adjacency import AdjacencySpec
from kpnn2_pyg.pyg_private import is_hooked

Step = Callable[[Tensor], Tensor]

_CONTRACTION = 0.9
_ROUNDING_STEPS = 8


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
        self._inputs = torch.tensor(spec.input_index, device="cpu")
        self._outputs = torch.tensor(spec.output_index, device="cpu")

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.layer.reset_parameters(generator)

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
        state = self._settle(x, edge_index, self._selections.closed(knockout)).to(dtype)
        if edge_index is not None and is_hooked(self.rows):
            self.rows.show(state)
        state = state.view(*leading, state.shape[1])
        out = state.index_select(-1, self._outputs.to(x.device))
        if return_activations is False:
            return out
        return out, state.index_select(-1, self._selections.taps(return_activations).to(x.device))

    def _settle(self, x: Tensor, edge_index: Tensor | None, closed: Tensor | None) -> Tensor:
        layer, inputs, units = self.layer, self._inputs.to(x.device), np.arange(self.spec.state_dim)
        weight = layer.effective_weight().to(x.dtype)
        bias = None if layer.bias is None else layer.bias.to(x.dtype)
        if layer.is_masked() and (mask := layer.mask_for(x, edge_index)) is not None:
            weight = weight * mask.to(x.dtype)
        probe = self.probe
        gate = None if probe is None else probe.gate(units)
        if gate is not None:
            probe = None
        if closed is not None:
            gate = (~closed).to(x) * (1 if gate is None else gate)

        def send(values: Tensor) -> Tensor:
            """The state that follows from the activations."""
            state = values.index_copy(1, inputs, x)
            return state if gate is None else gated(state, gate.to(x))

        def watched(state: Tensor) -> Tensor:
            return state if probe is None else probe(state, units)

        values = x.new_zeros(len(x), len(units))
        if self.steps is not None:
            for act in self.acts:
                values = watched(activate(act, layer.linear(send(values), weight, bias)))
            return send(values)

        act = self.acts[0]
        with torch.no_grad():
            # `forward` directly: hooks should see one call, the last.
            values, self.convergence = self._iterate(
                lambda values: act.forward(layer.linear(send(values), weight, bias)),
                values,
                "state",
            )
        sums = layer.linear(send(watched(values)), weight, bias)
        if not (sums.requires_grad or (torch.is_grad_enabled() and list(act.parameters()))):
            return send(watched(activate(act, sums)))
        with torch.enable_grad():
            leaves = [sums.detach().requires_grad_(), values.detach().requires_grad_()]
            local = [activate(act, leaves[0]), layer.linear(send(leaves[1]), weight.detach(), None)]
        trained = [parameter for parameter in act.parameters() if parameter.requires_grad]
        return send(watched(_FixedPoint.apply(self, (leaves, local), sums, *trained)))

    def _iterate(self, step: Step, values: Tensor, what: str) -> tuple[Tensor, Convergence]:
        tol = max(self.tol, _ROUNDING_STEPS * torch.finfo(values.dtype).eps)
        if len(values) == 0:
            return values, Convergence(True, 0, 0.0)
        values = step(values)
        # NaN that was given is passed on. Any that appears later means divergence.
        exempt = ~values.isfinite().all(dim=1)
        for iteration in range(1, self.max_iter + 1):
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
            "`max_iter`, or weaken the loops with weight decay or a smaller learning rate."
        )
        if self.strict:
            raise ConvergenceError(f"{message} With strict=False this is a warning.", names)
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def extra_repr(self) -> str:
        return f"{self.spec}, tol={self.tol}, max_iter={self.max_iter}, steps={self.steps}"


class _FixedPoint(torch.autograd.Function):
    """The last activation, whose gradient takes every way round the loops.

    ``leaves`` and ``local`` are the inputs and outputs of one activation and one linear step.
    """

    @staticmethod
    def forward(ctx: Any, model: SteadyState, graph: Any, sums: Tensor, *trained: Tensor) -> Tensor:
        ctx.model, ctx.graph, ctx.trained = model, graph, trained
        return graph[1][0].detach().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> Any:
        (sums, values), (activated, summed) = ctx.graph
        (slope,) = torch.autograd.grad(activated, sums, torch.ones_like(given), retain_graph=True)

        def step(total: Tensor) -> Tensor:
            return given + torch.autograd.grad(summed, values, slope * total, retain_graph=True)[0]

        total, _ = ctx.model._iterate(step, given, "gradient")
        for_act = ctx.trained and torch.autograd.grad(
            activated, ctx.trained, total, retain_graph=True
        )
        return None, None, slope * total, *for_act
