"""The kernels as a differentiable, compilable PyTorch operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from kpnn2_pyg.kernels.cpu import backend as cpu
from kpnn2_pyg.kernels.cpu.reorder import picked
from kpnn2_pyg.kernels.cuda import backend as cuda
from kpnn2_pyg.kernels.cuda.triton_trial import triton_works
from kpnn2_pyg.kernels.plan import Walk
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.pyg_private import has_storage, is_forward_mode, is_tracing, is_transformed

# (x, weight, bias, gate, and any nudge) -> (emitted, tapped), in plain PyTorch.
Definition = Callable[..., Sequence[Tensor]]

_DTYPES = (torch.float32, torch.float64)
PLAIN = frozenset([Tensor, torch.nn.Parameter])


class Nudge:
    """Zeros ``[batch, units]`` that count as added to each unit's value.

    Their gradient is the whole gradient at those values. It is found only if it ``is_wanted``,
    and is then also given to the ``observers``.
    """

    def __init__(self, x: Tensor, units: int) -> None:
        self.zeros = x.new_zeros(()).expand(x.shape[0], units).requires_grad_()
        self.is_wanted = False
        self.observers: list[Callable[[Tensor], None]] = []


def has_kernel(x: Tensor) -> bool:
    """Whether the CPU kernels can take ``x``."""
    return x.is_cpu and x.dtype in _DTYPES and is_ordinary(x)


def has_walk_kernel(x: Tensor) -> bool:
    """Whether `run_walk` can take ``x``, which may also be on a CUDA device."""
    if x.is_cuda:
        return x.dtype == torch.float32 and is_ordinary(x) and triton_works(x.device)
    return has_kernel(x)


def _kernels(x: Tensor) -> Any:
    return cpu if x.is_cpu else cuda


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the trace, where torch 2.11 would always say yes."""
    return is_exporting()


def is_ordinary(x: Tensor) -> bool:
    """Whether ``x`` is in memory, or will be, and outside of other transforms."""
    if is_transformed():
        return False
    if is_compiling():
        return not _is_exporting()
    return is_plain(x) and not is_forward_mode() and not is_tracing()


def run_walk(
    walk: Walk,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    definition: Definition,
    sorting: tuple[Tensor, Tensor] | None = None,
    nudge: Nudge | None = None,
) -> tuple[Tensor, Any]:
    """The emitted sums and tapped values of ``x`` ``[batch, inputs]``, if `has_walk_kernel`.

    ``gate`` is ``[batch, rows]``. Second derivatives are those of ``definition``. ``sorting`` is
    the `Permutation` from the order of ``weight`` to that of the walk.
    """
    kernels = _kernels(x)
    check_operands(walk, x, weight, bias, gate)
    save = torch.is_grad_enabled()
    if is_compiling():
        if sorting is not None:
            weight = weight.index_select(0, resident(sorting[0], weight.device))
        emitted, tapped, _ = _forward_op(x, weight, bias, gate, save, *walk)
        return emitted, tapped
    if save:
        zeros = None if nudge is None else nudge.zeros
        return _apply_walk(x, weight, bias, gate, zeros, (walk, definition, sorting, nudge))
    weight = weight if sorting is None else picked(weight, sorting[0])
    return kernels.forward(walk, x, weight, bias, gate, False)[:2]


def check_operands(walk: Walk, x: Tensor, weight: Tensor, bias: Any, gate: Any) -> None:
    """The kernels read raw memory, so a mismatch must stop here."""
    batch, dtype, on_cpu = x.shape[0], x.dtype, x.is_cpu
    for tensor, shape in (
        (x, (batch, walk.inputs)),
        (weight, (walk.edges,)),
        (bias, (walk.rows,)),
        (gate, (batch, walk.rows)),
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


class _Walk(torch.autograd.Function):
    """Eager mode calls the kernels directly: a custom operator's dispatch costs more than a hop."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, gate: Any, zeros: Any, plan: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.walk, ctx.definition, sorting, ctx.nudge = plan
        in_order = weight if sorting is None else picked(weight, sorting[0])
        emitted, tapped, saved = _kernels(x).forward(ctx.walk, x, in_order, bias, gate, True)
        ctx.save_for_backward(x, weight, bias, gate, saved)
        ctx.reordered = None if sorting is None else (in_order, sorting[1])
        ctx.set_materialize_grads(False)
        return emitted, tapped

    @staticmethod
    def backward(ctx: Any, emitted: Tensor | None, tapped: Tensor | None) -> Any:
        x, weight, bias, gate, saved = ctx.saved_tensors
        needed, nudge = ctx.needs_input_grad, ctx.nudge
        is_nudged = nudge is not None and nudge.is_wanted
        if is_nudged or torch.is_grad_enabled() or not (is_plain(emitted) and is_plain(tapped)):
            operands = (x, weight, bias, gate, *([] if nudge is None else [nudge.zeros]))
            found = differentiate(ctx.definition, operands, needed, (emitted, tapped))
            for observer in nudge.observers if is_nudged and found[4] is not None else ():
                observer(found[4])
            return *found, *[None] * (len(needed) - len(found))
        wanted = needed[0], needed[1] or needed[2], needed[3]
        weight, places = ctx.reordered or (weight, None)
        found = _kernels(x).backward(ctx.walk, x, weight, gate, saved, emitted, tapped, wanted)
        for_x, for_weight, for_bias, for_gate = split_gradients(ctx.walk, found, needed)
        if places is not None and for_weight is not None:
            for_weight = picked(for_weight, places)
        return for_x, for_weight, for_bias, for_gate, None, None


def direct_apply(function: Any) -> Callable[..., Any]:
    """``function.apply`` without its support for ``torch.func``, which `has_kernel` rules out."""
    return super(torch.autograd.Function, function).apply


_apply_walk = direct_apply(_Walk)


def is_plain(tensor: Tensor | None) -> bool:
    """False for tensors whose values are not in their memory, such as those of ``vmap``."""
    return tensor is None or (type(tensor) in PLAIN and has_storage(tensor) and not tensor.is_neg())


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


def split_gradients(walk: Walk, found: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, ...]:
    for_x, parameters, for_gate = found
    for_weight = for_bias = None
    if needed[1] or needed[2]:
        padding = parameters.shape[0] - walk.edges - walk.rows
        for_weight, for_bias, _ = parameters.split_with_sizes((walk.edges, walk.rows, padding))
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
_WALK = (
    "Tensor table, Tensor emit, Tensor taps, SymInt inputs, SymInt rows, SymInt edges, bool deep, "
    "SymInt activation, float slope"
)


@torch.library.custom_op(
    "kpnn2_pyg::walk",
    mutates_args=(),
    tags=_TAGS,
    schema=f"(Tensor x, Tensor weight, Tensor? bias, Tensor? gate, bool save, {_WALK})"
    " -> (Tensor, Tensor, Tensor)",
)
def _forward_op(x: Tensor, weight: Tensor, bias: Any, gate: Any, save: bool, *walk: Any) -> Any:
    return _as_tensors(x, _kernels(x).forward(Walk(*walk), x, weight, bias, gate, save))


@_forward_op.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, gate: Any, save: bool, *walk: Any) -> Any:
    return _as_tensors(x, _kernels(x).allocate(Walk(*walk), x, save))


@torch.library.custom_op(
    "kpnn2_pyg::walk_backward",
    mutates_args=(),
    tags=_TAGS,
    schema="(Tensor x, Tensor weight, Tensor? gate, Tensor saved, Tensor emitted, Tensor tapped, "
    f"bool[] wanted, {_WALK}) -> (Tensor, Tensor, Tensor)",
)
def _backward_op(*arguments: Any) -> Any:
    x, weight, gate, saved, emitted, tapped, wanted, *walk = arguments
    saved = saved if saved.numel() else None
    return _as_tensors(
        x, _kernels(x).backward(Walk(*walk), x, weight, gate, saved, emitted, tapped, wanted)
    )


@_backward_op.register_fake
def _(*arguments: Any) -> Any:
    x, wanted, walk = arguments[0], arguments[6], Walk(*arguments[7:])
    shapes = [(x.shape[0], walk.inputs), (walk.parameters,), (x.shape[0], walk.rows)]
    pairs = zip(shapes, wanted, strict=True)
    return _as_tensors(x, [x.new_empty(shape) if want else None for shape, want in pairs])


def _save_for_op(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, _, gate, _, table, emit, taps, *sizes = inputs
    ctx.save_for_backward(x, weight, gate, output[2], table, emit, taps)
    ctx.sizes = sizes


def _differentiate_op(ctx: Any, emitted: Tensor, tapped: Tensor, _: Tensor) -> Any:
    *tensors, table, emit, taps = ctx.saved_tensors
    walk, needed = Walk(table, emit, taps, *ctx.sizes), ctx.needs_input_grad
    wanted = [needed[0], needed[1] or needed[2], needed[3]]
    found = _backward_op(*tensors, emitted, tapped, wanted, *walk)
    return *split_gradients(walk, found, needed), *[None] * (len(needed) - 4)


_forward_op.register_autograd(_differentiate_op, setup_context=_save_for_op)
