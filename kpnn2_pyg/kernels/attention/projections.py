"""Several linear maps of one input, whose gradients add up in one tensor instead of one each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kpnn2_pyg.kernels.autograd import direct_apply, is_plain
from kpnn2_pyg.kernels.dense import autocast_off, is_autocasting
from kpnn2_pyg.kernels.resident import resident


def project_shared(
    x: Tensor, linears: Sequence[nn.Linear], rows: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Each map of its ``rows`` of CPU ``x`` ``[samples, tokens, width]``; the last takes all.

    Autocast must be off.
    """
    parameters = [tensor for linear in linears for tensor in (linear.weight, linear.bias)]
    return _apply_shared(x.contiguous(), rows, *parameters)


def take(x: Tensor, dim: int, index: Tensor | None) -> Tensor:
    """The listed entries along an axis; all of them for None."""
    return x if index is None else x.index_select(dim, resident(index, x.device))


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Any, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *parameters[::2])
        ctx.rows = rows
        maps = zip(rows, parameters[::2], parameters[1::2], strict=True)
        return tuple(nn.functional.linear(take(x, 1, r), weight, bias) for r, weight, bias in maps)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        if is_autocasting(given[0]):
            with autocast_off(given[0]):
                return _Shared.backward(ctx, *given)
        (x, *weights), needed = ctx.saved_tensors, ctx.needs_input_grad
        found: list[Tensor | None] = [None] * len(needed)
        total: Any = None
        for i in reversed(range(len(given))):
            rows, gradient = ctx.rows[i], _flat(given[i])
            if needed[2 + 2 * i]:
                found[2 + 2 * i] = gradient.T @ _flat(take(x, 1, rows))
            if needed[3 + 2 * i]:
                found[3 + 2 * i] = gradient.sum(0)
            if not needed[0]:
                continue
            if total is None:
                total = given[i] @ weights[i]
            elif rows is not None:
                total.index_add_(1, rows, given[i] @ weights[i])
            elif is_plain(gradient):
                total.view(gradient.shape).addmm_(gradient, weights[i])
            else:
                total = total + given[i] @ weights[i]
        return total, *found[1:]


_apply_shared = direct_apply(_Shared)


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[2])
