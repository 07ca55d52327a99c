"""Finding the nodes' values in a user's own loop over hops, from one trial call.

After a bare linear layer the activation is the user's code. Some of it may be out of sight, as in a
scripted function, so a value is known by where it is first seen, and traced back through
autograd's graph.
"""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kpnn2_pyg.kernels.columns import join_columns
from kpnn2_pyg.nn.base.constraints import uneven_like
from kpnn2_pyg.nn.base.named import NamedLayer
from kpnn2_pyg.nn.linear.sparse import SparseLinear
from kpnn2_pyg.nn.stack.model import HopStack
from kpnn2_pyg.nn.steady.model import SteadyState
from kpnn2_pyg.pyg_private import map_tensors
from kpnn2_pyg.registry import Indices

# A function or module, the number of its call, and the place among its tensors: -1 for its result.
TensorUse = tuple[Hashable, int, int]
# A node of autograd's graph, and the number of its output.
Edge = tuple[Node | None, int]

# Derivatives cannot tell these apart: norms that mix columns, yet leave each to its node, and
# heads on a layer of one unit.
_NORMS = {functional.layer_norm, functional.group_norm, functional.rms_norm, functional.normalize}
_HEADS = {
    functional.linear,
    *(getattr(torch, name) for name in ("matmul", "mm", "addmm", "einsum", "tensordot")),
    *(getattr(Tensor, name) for name in ("matmul", "mm", "__matmul__")),
}


class TensorWatcher(TorchFunctionMode):
    """Sees each tensor that the user's code hands to PyTorch or to one of our modules."""

    def __init__(self, model: nn.Module, layers: list[SparseLinear]) -> None:
        super().__init__()
        self.model, self.layers = model, layers
        self.counts: Counter[Hashable] = Counter()
        # The units of each call of one of ``layers``.
        self.units: list[Indices] = []
        self.depth = 0

    def used(self, tensor: Tensor, use: TensorUse) -> Tensor:
        """The tensor to use instead."""
        raise NotImplementedError

    def made(self, result: Any, use: TensorUse) -> Any:
        """The result to go on with. It came from the tensors that were used since the last one."""
        raise NotImplementedError

    @contextmanager
    def watching(self) -> Iterator[None]:
        ours = NamedLayer, HopStack, SteadyState
        with ExitStack() as stack:
            for module in (m for m in self.model.modules() if isinstance(m, ours)):
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                # The user's own hooks are the user's code, and may be the activation.
                stack.enter_context(module.register_forward_hook(self._leave, prepend=True))
            stack.enter_context(self.model.register_forward_hook(self._finish))
            with self:
                yield

    def _take(self, step: Hashable, given: Any) -> Any:
        self.counts[step] += 1
        places = iter(range(2**31))
        return map_tensors(
            Tensor, lambda t: self.used(t, (step, self.counts[step], next(places))), given
        )

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.depth += 1
        return self._take(module, (args, kwargs)) if self.depth == 1 else None

    def _leave(self, module: Any, args: Any, out: Any) -> Any:
        if self.depth == 1:
            if module in self.layers:
                self.units.append(module.slots.target_axis)
            out = self.made(out, (module, self.counts[module], -1))
        self.depth -= 1
        return out

    def _finish(self, model: nn.Module, args: Any, out: Any) -> Any:
        self.depth += 1
        out = self.made(self._take("return", out), ("return", 1, -1))
        self.depth -= 1
        return out

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.depth:
            return function(*args, **(kwargs or {}))
        args, kwargs = self._take(function, (args, kwargs or {}))
        return self.made(function(*args, **kwargs), (function, self.counts[function], -1))


@dataclass(eq=False)
class TracedTensor:
    """A tensor as it was between two changes in place.

    ``call`` is the latest call of a layer that it comes from, with no other layer in between.
    """

    tensor: Tensor
    edge: GradientEdge | None
    parents: list["TracedTensor"]
    call: int
    first_seen: TensorUse
    is_read: bool = False


def may_go_on_unseen(value: TracedTensor, out: Tensor) -> bool:
    """Whether only unseen code, which may hold the activation, reads a value that is no clone."""
    if value.is_read or value.edge is None or value.first_seen[0] in (torch.clone, Tensor.clone):
        return False
    return value.edge[:2] in edges_behind([(out.grad_fn, out.output_nr)])


class TrialCall(TensorWatcher):
    """Learns, for each call of a layer, which tensor holds its nodes' values."""

    def __init__(self, model: nn.Module, layers: list[SparseLinear]) -> None:
        super().__init__(model, layers)
        self.values: list[TracedTensor] = []
        self.by_tensor: dict[int, TracedTensor] = {}
        self.by_edge: dict[Edge, TracedTensor] = {}
        self.pending: list[TracedTensor] = []
        self.sums: list[TracedTensor] = []
        self.passed_on: dict[int, TracedTensor] = {}

    def used(self, tensor: Tensor, use: TensorUse) -> Tensor:
        if torch.is_grad_enabled():
            self.pending.append(self._value_of(tensor, use))
        return tensor

    def made(self, result: Any, use: TensorUse) -> Any:
        step: Any = use[0]
        given, self.pending = self.pending, []
        for value in given if type(result) in (tuple, list) or isinstance(result, Tensor) else ():
            value.is_read = True
        if any(step is layer for layer in self.layers):
            self._pass_on(given[:1], step.slots.source_axis)
            self.sums.append(self._add(result, [], use, len(self.sums)))
        elif step is join_columns:
            self._pass_on(given, None)
        elif isinstance(result, Tensor) and torch.is_grad_enabled() and not self._known(result):
            self._add(result, given, use)
        return result

    def _pass_on(self, values: list[TracedTensor], units: Indices | None) -> None:
        for value in filter(self._is_like_sums, values):
            if units is None or np.array_equal(units, self.units[value.call]):
                self.passed_on.setdefault(value.call, value)

    def _is_like_sums(self, value: TracedTensor) -> bool:
        return value.call >= 0 and value.tensor.shape == self.sums[value.call].tensor.shape

    def _known(self, tensor: Tensor) -> TracedTensor | None:
        value = self.by_tensor.get(id(tensor))
        is_same = value is not None and (value.edge and value.edge.node) is tensor.grad_fn
        return value if is_same else None

    def _value_of(self, tensor: Tensor, use: TensorUse) -> TracedTensor:
        if (known := self._known(tensor)) is not None:
            return known
        earlier = () if tensor.grad_fn is None else tensor.grad_fn.next_functions
        behind = edges_behind(earlier, self.by_edge)
        parents = [self.by_edge[edge] for edge in behind if edge in self.by_edge]
        return self._add(tensor, parents, use)

    def _add(
        self, tensor: Tensor, parents: list[TracedTensor], use: TensorUse, call: int = -1
    ) -> TracedTensor:
        call = max([call, *(parent.call for parent in parents)])
        edge = None if tensor.grad_fn is None else GradientEdge(tensor.grad_fn, tensor.output_nr)
        value = self.by_tensor[id(tensor)] = TracedTensor(tensor, edge, parents, call, use)
        if edge is not None:
            self.by_edge[edge.node, edge.output_nr] = value
        self.values.append(value)
        return value

    def node_values(self, out: Tensor) -> list[TracedTensor]:
        """Per call: what the next hop is given or, if there is none, what a head reads."""
        return [
            self.passed_on.get(call) or _bottleneck(self._chain(call), out)
            for call in range(len(self.sums))
        ]

    def _chain(self, call: int) -> list[TracedTensor]:
        """The sums of a call, and the tensors after them in which each column is still its node."""
        chain = [self.sums[call]]
        for value in self.values:
            if value.call == call and self._is_like_sums(value):
                links = [parent for parent in value.parents if parent in chain]
                if links and all(_keeps_columns(value, parent) for parent in links):
                    chain.append(value)
        return chain


def edges_behind(starts: Iterable[Edge], stops: Container[Edge] = ()) -> list[Edge]:
    """The ``(node, output)`` pairs of autograd's graph from ``starts`` back to ``stops``.

    A pair is listed once for each node that reads it.
    """
    found, seen = list(starts), set()
    for edge in found:
        if edge[0] is not None and edge not in stops and edge[0] not in seen:
            seen.add(edge[0])
            found += edge[0].next_functions
    return found


def _gradient(result: Any, start: Any, given: Tensor) -> Tensor | None:
    return torch.autograd.grad([result], [start], [given], retain_graph=True, allow_unused=True)[0]


def _keeps_columns(value: TracedTensor, parent: TracedTensor) -> bool:
    """Whether the step from ``parent`` treats each column on its own, its other operands given."""
    step, _, place = value.first_seen
    if place < 0 and (step in _NORMS or step in _HEADS):
        return step in _NORMS
    if value.edge is None or parent.edge is None:
        return False
    given = uneven_like(value.tensor)
    columns = torch.arange(given.shape[-1], device=given.device)
    scale = (2.0 ** (columns % 5) * (1 - 2 * (columns % 2))).to(given.dtype)  # It rounds nothing.
    with ExitStack() as stack:
        for other in value.parents:
            if other.edge is not None and other.edge.node is not parent.edge.node:
                stack.enter_context(other.edge.node.register_prehook(_stopped))
        plain, scaled = (_gradient(value.edge, parent.edge, g) for g in (given, given * scale))
    if plain is None or scaled is None:
        return False
    return torch.allclose(scaled, plain * scale, 1e-3, 0, equal_nan=True)


def _stopped(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)


def _bottleneck(chain: list[TracedTensor], out: Tensor) -> TracedTensor:
    """The last value of a chain through which all of the first one's effect on ``out`` passes."""
    first = chain[0]
    if not out.requires_grad or first.edge is None:
        return first
    from_out = partial(_gradient, out, given=uneven_like(out))
    total = from_out(first.edge)
    if total is None:
        return first
    for value in chain[:0:-1]:
        there = from_out(value.edge)
        through = None if there is None else _gradient(value.edge, first.edge, there)
        if through is not None and torch.allclose(through, total, 1e-4, 0, equal_nan=True):
            return value
    return first
