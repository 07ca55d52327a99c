"""The derivatives of a fixed point of ``values = act(linear(send(values)))``."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kpnn2_pyg.kernels.support import is_plain
from kpnn2_pyg.nn.activation import activate, gated
from kpnn2_pyg.nn.base.constraints import uneven_like


class LastStep(NamedTuple):
    """One step at the fixed point, as two small graphs that start at ``state`` and ``sums``.

    Attributes
    ----------
    sent
        The share of each unit's value that is sent on.
    tried
        What `gradient_through` gave, unless the activation is known to treat each unit on its own.
    solve
        ``(step, zeros, offset, scale)`` to the fixed point of ``step`` and the steps taken. The
        last two describe a linear step to a kernel, or are None.
    unroll
        ``(steps, *operands)`` to the values after that many more steps, by ordinary autograd.
    """

    state: Tensor
    summed: Tensor
    sums: Tensor
    activated: Tensor
    sent: Tensor
    tried: Tensor | None
    solve: Callable[..., tuple[Tensor, int]]
    unroll: Callable[..., Tensor]


def gradient_through(act: nn.Module, sums: Tensor) -> Tensor:
    """What an uneven gradient becomes, in a call of its own: Captum's hooks serve one pass."""
    with torch.enable_grad():
        leaf = sums.detach().requires_grad_()
        if not (activated := activate(act, leaf)).requires_grad:
            return torch.zeros_like(sums)
        return torch.autograd.grad(activated, leaf, uneven_like(sums))[0]


def is_elementwise(slope: Tensor, tried: Tensor) -> bool:
    """From what a gradient of ones became, and from `gradient_through`."""
    return torch.allclose(tried, slope * uneven_like(slope), 1e-5, 0, equal_nan=True)


def fixed_point(last: LastStep, sums: Tensor, operands: Sequence[Tensor | None]) -> Tensor:
    """The activation of ``sums``, with gradients that take every way round the loops.

    ``sums`` were computed from ``operands``, with the values of the fixed point held constant.
    """
    of_act = _leaves(last.activated, [last.sums])
    if not (sums.requires_grad or of_act):
        return last.activated.detach()
    of_layer = _leaves(last.summed, [last.state, *of_act])
    counts = len(operands), len(of_act)
    return _FixedPoint.apply(last, counts, sums, *operands, *of_act, *of_layer)


def _leaves(result: Tensor, others: Sequence[Tensor]) -> list[Tensor]:
    """The trained tensors that ``result`` depends on, wherever the user's code keeps them."""
    found, known = [], set(map(id, others))
    waiting, seen = [result.grad_fn], set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable") and id(node.variable) not in known:
                found.append(node.variable)
    return found


class _FixedPoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, last: LastStep, counts: Any, sums: Tensor, *tensors: Any) -> Tensor:
        ctx.last, ctx.counts, ctx.tensors = last, counts, tensors
        return last.activated.detach().clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (given,), last, (first, count) = gradients, ctx.last, ctx.counts
        operands, leaves = ctx.tensors[:first], ctx.tensors[first:]
        if torch.is_grad_enabled() or not is_plain(given):
            return None, None, None, *_unrolled_gradients(last, operands, leaves, given)
        total, for_sums, _ = _solved(last, given)
        for_act = leaves[:count] and torch.autograd.grad(
            last.activated, leaves[:count], total, retain_graph=True, allow_unused=True
        )
        return None, None, for_sums, *[None] * first, *for_act, *[None] * (len(leaves) - count)


def _solved(last: LastStep, given: Tensor) -> tuple[Tensor, Tensor, int]:
    """The whole gradients of the values and of the sums, and the steps that they took."""

    def through_act(gradient: Tensor) -> Tensor:
        return torch.autograd.grad(last.activated, last.sums, gradient, retain_graph=True)[0]

    slope: Any = through_act(torch.ones_like(given))
    if last.tried is not None and not is_elementwise(slope, last.tried):
        slope = None

    def for_sums(returned: Tensor) -> Tensor:
        total = given + gated(returned, last.sent)
        return through_act(total) if slope is None else slope * total

    def step(returned: Tensor) -> Tensor:
        return torch.autograd.grad(last.summed, last.state, for_sums(returned), retain_graph=True)[
            0
        ]

    linear = (None, None) if slope is None else (slope * given, slope * last.sent)
    returned, steps = last.solve(step, torch.zeros_like(given), *linear)
    return given + gated(returned, last.sent), for_sums(returned), steps


def _unrolled_gradients(
    last: LastStep, operands: Sequence[Any], leaves: Sequence[Tensor], given: Tensor
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, through as many steps as a gradient lasts."""
    nested = torch.is_grad_enabled()
    with torch.no_grad():
        steps = 2 * _solved(last, uneven_like(last.activated))[2] + 2
    with torch.enable_grad(), ExitStack() as stack:
        views = list(operands)
        for number, operand in enumerate(operands):
            if operand is not None and operand.requires_grad:
                # An operand may itself come from a leaf, which autograd will count anyway.
                valve = operand.view_as(operand)
                stack.enter_context(valve.register_hook(_zeroed))
                views[number] = valve.view_as(valve)
        flags = [tensor is not None and tensor.requires_grad for tensor in (*views, *leaves)]
        wanted = [tensor for tensor, flag in zip((*views, *leaves), flags, strict=True) if flag]
        values = last.unroll(steps, *views)
        options = {"retain_graph": True, "create_graph": nested, "allow_unused": True}
        found = iter(torch.autograd.grad(values, wanted, given, **options))  # type: ignore[call-overload]
    return [next(found) if flag else None for flag in flags]


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
