"""The kernels as a differentiable, compilable PyTorch operation."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.columns import Permutation, permuted, unpermuted
from kpnn2_pyg.kernels.cpu import backend as cpu
from kpnn2_pyg.kernels.cuda import backend as cuda
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.support import is_plain

# (x, weight, bias, gate, and any nudge) -> (outputs, reported), in plain PyTorch.
Definition = Callable[..., Sequence[Tensor]]


class Nudge:
    """Zeros ``[batch, units]`` that count as added to each unit's value.

    Their gradient is the whole gradient at those values. It is found only if it ``is_wanted``,
    and is then also given to the ``observers``.
    """

    def __init__(self, x: Tensor, units: int) -> None:
        self.zeros = x.new_zeros(()).expand(x.shape[0], units).requires_grad_()
        self.is_wanted = False
        self.observers: list[Callable[[Tensor], None]] = []


def _kernels(x: Tensor) -> ModuleType:
    return cpu if x.is_cpu else cuda


def run_plan(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    definition: Definition,
    sorting: Permutation | None = None,
    nudge: Nudge | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The outputs and reported values of ``x`` ``[batch, inputs]``, if `has_kernel`.

    ``gate`` is ``[batch, rows]``. Second derivatives are those of ``definition``. ``sorting`` is
    the `Permutation` from the order of ``weight`` to that of the plan.
    """
    check_operands(plan, x, weight, bias, gate)
    save = torch.is_grad_enabled()
    if is_compiling():
        weight = permuted(weight, sorting)
        outputs, reported, _ = _forward_op(x, weight, bias, gate, save, *plan)
        return outputs, reported
    if save:
        zeros = None if nudge is None else nudge.zeros
        return _apply_sweep(x, weight, bias, gate, zeros, (plan, definition, sorting, nudge))
    return _kernels(x).forward(plan, x, permuted(weight, sorting), bias, gate, False)[:2]


def check_operands(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None
) -> None:
    """The kernels read raw memory, so a mismatch must stop here."""
    batch, dtype, on_cpu = x.shape[0], x.dtype, x.is_cpu
    for tensor, shape in (
        (x, (batch, plan.inputs)),
        (weight, (plan.edges,)),
        (bias, (plan.rows,)),
        (gate, (batch, plan.rows)),
    ):
        if tensor is not None and (
            tensor.shape != shape
            or tensor.dtype != dtype
            or not (tensor.is_cpu if on_cpu else tensor.device == x.device)
        ):
            raise RuntimeError(
                f"Expected a {dtype} tensor of shape {shape} on {x.device}, but got {tensor.dtype} "
                f"of shape {tuple(tensor.shape)} on {tensor.device}."
            )


class _Sweep(torch.autograd.Function):
    """Eager mode calls the kernels directly: a custom operator's dispatch costs more than a hop."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gate: Tensor | None,
        zeros: Tensor | None,
        call: Any,
    ) -> tuple[Tensor, Tensor]:
        ctx.plan, ctx.definition, ctx.sorting, ctx.nudge = call
        in_order = permuted(weight, ctx.sorting)
        ctx.in_order = None if ctx.sorting is None else in_order
        outputs, reported, saved = _kernels(x).forward(ctx.plan, x, in_order, bias, gate, True)
        ctx.save_for_backward(x, weight, bias, gate, saved)
        ctx.set_materialize_grads(False)
        return outputs, reported

    @staticmethod
    def backward(
        ctx: Any, outputs: Tensor | None, reported: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        x, weight, bias, gate, saved = ctx.saved_tensors
        needed, nudge = ctx.needs_input_grad, ctx.nudge
        is_nudged = nudge is not None and nudge.is_wanted
        if is_nudged or torch.is_grad_enabled() or not (is_plain(outputs) and is_plain(reported)):
            operands = (x, weight, bias, gate, *([] if nudge is None else [nudge.zeros]))
            found = differentiate(ctx.definition, operands, needed, (outputs, reported))
            for observer in nudge.observers if is_nudged and found[4] is not None else ():
                observer(found[4])
            return *found, *[None] * (len(needed) - len(found))
        wanted = needed[0], needed[1] or needed[2], needed[3]
        weight = weight if ctx.sorting is None else ctx.in_order
        found = _kernels(x).backward(ctx.plan, x, weight, gate, saved, outputs, reported, wanted)
        for_x, for_weight, for_bias, for_gate = split_gradients(ctx.plan, found, needed)
        if for_weight is not None:
            for_weight = unpermuted(for_weight, ctx.sorting)
        return for_x, for_weight, for_bias, for_gate, None, None


def direct_apply(function: Any) -> Callable[..., Any]:
    """``function.apply`` without its support for ``torch.func``, which `has_kernel` rules out."""
    return super(torch.autograd.Function, function).apply


_apply_sweep = direct_apply(_Sweep)


def differentiate(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Any],
    needed: Sequence[bool],
    gradients: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """The gradients of ``function``'s needed arguments, themselves differentiable."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, or an argument computed from another would be counted twice.
        views: list[Any] = [None if given is None else given.view_as(given) for given in arguments]
        pairs = [
            (result, gradient)
            for result, gradient in zip(function(*views), gradients, strict=False)
            if gradient is not None and result.requires_grad
        ]
    if not pairs:
        return (None,) * len(arguments)
    results, given = zip(*pairs, strict=True)
    wanted = [view for view, need in zip(views, needed, strict=False) if need]
    found = iter(
        torch.autograd.grad(results, wanted, given, create_graph=nested, allow_unused=True)
    )
    return tuple(next(found) if need else None for need in needed[: len(arguments)])


def split_gradients(plan: Plan, found: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, ...]:
    for_x, parameters, for_gate = found
    for_weight = for_bias = None
    if needed[1] or needed[2]:
        padding = parameters.shape[0] - plan.edges - plan.rows
        for_weight, for_bias, _ = parameters.split_with_sizes((plan.edges, plan.rows, padding))
    return (
        for_x if needed[0] else None,
        for_weight if needed[1] else None,
        for_bias if needed[2] else None,
        for_gate if needed[3] else None,
    )


def _as_tensors(x: Tensor, results: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(x.new_empty(x.shape[0], 0) if result is None else result for result in results)


# The compiler's own CUDA graphs cannot hold the tables that these operators keep on the device.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_PLAN = (
    "Tensor table, Tensor output_rows, Tensor reported_units, SymInt inputs, SymInt rows, "
    "SymInt edges, bool deep, SymInt activation, float slope"
)


@torch.library.custom_op(
    "kpnn2_pyg::sweep",
    mutates_args=(),
    tags=_TAGS,
    schema=f"(Tensor x, Tensor weight, Tensor? bias, Tensor? gate, bool save, {_PLAN})"
    " -> (Tensor, Tensor, Tensor)",
)
def _forward_op(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, save: bool, *plan: Any
) -> Any:
    return _as_tensors(x, _kernels(x).forward(Plan(*plan), x, weight, bias, gate, save))


@_forward_op.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, save: bool, *plan: Any
) -> Any:
    return _as_tensors(x, _kernels(x).allocate(Plan(*plan), x, save))


@torch.library.custom_op(
    "kpnn2_pyg::sweep_backward",
    mutates_args=(),
    tags=_TAGS,
    schema="(Tensor x, Tensor weight, Tensor? gate, Tensor saved, Tensor outputs, Tensor reported, "
    f"bool[] wanted, {_PLAN}) -> (Tensor, Tensor, Tensor)",
)
def _backward_op(*arguments: Any) -> Any:
    x, weight, gate, saved, outputs, reported, wanted, *plan = arguments
    saved = saved if saved.numel() else None
    return _as_tensors(
        x, _kernels(x).backward(Plan(*plan), x, weight, gate, saved, outputs, reported, wanted)
    )


@_backward_op.register_fake
def _(*arguments: Any) -> Any:
    x, wanted, plan = arguments[0], arguments[6], Plan(*arguments[7:])
    shapes = [(x.shape[0], plan.inputs), (plan.parameters,), (x.shape[0], plan.rows)]
    pairs = zip(shapes, wanted, strict=True)
    return _as_tensors(x, [x.new_empty(shape) if want else None for shape, want in pairs])


def _save_for_op(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, _, gate, _, table, output_rows, reported_units, *sizes = inputs
    ctx.save_for_backward(x, weight, gate, output[2], table, output_rows, reported_units)
    ctx.sizes = sizes


def _differentiate_op(ctx: Any, outputs: Tensor, reported: Tensor, _: Tensor) -> Any:
    *tensors, table, output_rows, reported_units = ctx.saved_tensors
    plan, needed = Plan(table, output_rows, reported_units, *ctx.sizes), ctx.needs_input_grad
    wanted = [needed[0], needed[1] or needed[2], needed[3]]
    found = _backward_op(*tensors, outputs, reported, wanted, *plan)
    return *split_gradients(plan, found, needed), *[None] * (len(needed) - 4)


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
