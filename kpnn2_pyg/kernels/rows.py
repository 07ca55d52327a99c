"""Replace some node rows by a function of others, copying all rows only once each way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.autograd import direct_apply
from kpnn2_pyg.kernels.columns import join_columns
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.kernels.support import is_cpu_float


def update_rows(
    rows: Tensor, sources: Tensor, targets: slice, function: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """``rows`` ``[samples, nodes, channels]`` with ``function(source rows, target rows)`` put in.

    ``sources`` ascends. The function gets those rows as ``[samples, channels, sources]``.
    """
    if is_compiling() or not is_cpu_float(rows):
        chosen = rows.index_select(1, resident(sources, rows.device)).transpose(1, 2)
        values = function(chosen, rows[:, targets])
        return rows.to(values.dtype).slice_scatter(values, 1, targets.start, targets.stop)
    chosen, passed = _take(rows, sources)
    values = function(chosen, rows[:, targets])
    return _put(passed.to(values.dtype), values, targets)


class _Take(torch.autograd.Function):
    """Only `_Put` reads the second result, so its gradient is a fresh tensor to add into."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        ctx.sources = sources
        if rows.shape[2] == 1:
            chosen = join_columns([rows.squeeze(2)], [sources]).unsqueeze(1)
        else:
            # Node by node in memory, which the kernels read without transposing.
            chosen = rows.transpose(0, 1).index_select(0, sources).permute(1, 2, 0)
        return chosen.detach(), rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, chosen: Tensor, passed: Tensor) -> tuple[Tensor | None, ...]:
        sources, chosen = ctx.sources, chosen.transpose(1, 2)
        first, count = int(sources[0]), len(sources)
        if not is_cpu_float(chosen) or not is_cpu_float(passed):
            return passed.index_add(1, sources, chosen), None
        if int(sources[-1]) == first + count - 1:
            passed.narrow(1, first, count).add_(chosen)
            return passed, None
        return passed.scatter_add_(1, sources[:, None].expand_as(chosen), chosen), None


class _Put(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, values: Tensor, targets: slice) -> Tensor:
        ctx.targets = targets
        out = rows.clone()
        out[:, targets] = values
        return out

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        passed = given[0].clone()
        passed[:, ctx.targets] = 0
        return passed, given[0][:, ctx.targets], None


_take, _put = direct_apply(_Take), direct_apply(_Put)
