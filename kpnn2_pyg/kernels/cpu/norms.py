"""A `Plan` with batch norm before each activation, as one differentiable operation on CPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numba.core.dispatcher import Dispatcher
from torch import Tensor

from kpnn2_pyg.kernels.autograd import differentiate, direct_apply, split_gradients
from kpnn2_pyg.kernels.cpu import backend as cpu
from kpnn2_pyg.kernels.cpu import norm_sweeps
from kpnn2_pyg.kernels.cpu.backend import address
from kpnn2_pyg.kernels.cpu.launch import Kernels
from kpnn2_pyg.kernels.cpu.stages import Stage
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.support import is_plain
from kpnn2_pyg.kernels.thresholds import EDGES_PER_NORMED_ROW

KERNELS = Kernels(norm_sweeps.JOB, norm_sweeps.forward, norm_sweeps.backward)


class Norm(NamedTuple):
    """One layer's batch norm, apart from its scale and shift. The caller checks the tensors.

    ``momentum`` is negative unless the running statistics move, and then ``counter`` goes up.
    """

    eps: float
    momentum: float
    mean: Tensor | None
    variance: Tensor | None
    counter: Tensor | None
    uses_batch: bool


class Normed(NamedTuple):
    """Second derivatives are those of ``definition(norms, x, weight, bias, gate, *affine)``."""

    plan: Plan
    stages: Sequence[Stage]
    norms: Sequence[Norm]
    definition: Callable[..., Tensor]

    def run(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gate: Tensor | None,
        affine: Sequence[Any],
    ) -> Tensor:
        """The outputs. ``affine`` has the scale and shift of each layer but the top one.

        The gate gets no gradient.
        """
        if torch.is_grad_enabled():
            return _apply_normed(self, x, weight, bias, gate, *affine)
        return _forward(self, x, weight, bias, gate, affine)[0]


def _forward(
    normed: Normed,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    affine: Sequence[Any],
) -> tuple[Tensor, Tensor, Tensor]:
    plan = normed.plan
    tiles = cpu.new_tiles(x, 2 if gate is None else 3, plan.rows)
    statistics = x.new_empty(2 * plan.rows)
    outputs = cpu.forward(plan, x, weight, bias, None, False, tiles.data_ptr())[0]
    _launch(
        norm_sweeps.forward, normed, weight, affine, tiles, statistics, (0, 0, 0), gate, outputs
    )
    return outputs, tiles, statistics


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, normed: Normed, *operands: Any) -> Tensor:
        x, weight, bias, gate, *affine = operands
        outputs, tiles, statistics = _forward(normed, x, weight, bias, gate, affine)
        ctx.save_for_backward(tiles, statistics, *operands)
        ctx.normed = normed
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        normed, (given,), needed = ctx.normed, gradients, ctx.needs_input_grad[1:]
        tiles, statistics, *operands = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_plain(given):
            return None, *differentiate(
                lambda *views: [normed.definition(normed.norms, *views)], operands, needed, [given]
            )
        plan, (x, weight, _, _, *affine) = normed.plan, operands
        for_tiles, for_affine = cpu.new_tiles(x, 2, plan.rows), x.new_empty(2 * plan.rows)
        for_sums, tiles = for_tiles.data_ptr(), tiles.contiguous()
        results = for_sums, for_sums + for_tiles.nbytes // 2, for_affine.data_ptr()
        _launch(
            norm_sweeps.backward, normed, weight, affine, tiles, statistics, results, None, given
        )
        wanted = needed[0], needed[1] or needed[2], False
        found = cpu.backward(plan, x, weight, None, tiles[1], None, None, wanted, for_sums)
        stages = normed.stages
        widths = [stage.high - stage.middle for stage in stages]
        pieces = for_affine.split_with_sizes(2 * widths)
        return (
            None,
            *split_gradients(plan, found, needed),
            *(
                pieces[i // 2 + i % 2 * len(widths)] if need and stages[i // 2].is_read else None
                for i, need in enumerate(needed[4:])
            ),
        )


_apply_normed = direct_apply(_Normed)


def _launch(
    kernel: Dispatcher,
    normed: Normed,
    weight: Tensor,
    affine: Sequence[Any],
    tiles: Tensor,
    statistics: Tensor,
    gradients: tuple[int, int, int],
    gate: Tensor | None,
    outputs: Tensor,
) -> None:
    plan, stages, norms, _ = normed
    batch, planes, sums = outputs.shape[0], tiles.shape[0], tiles.data_ptr()
    plane = tiles.nbytes // planes
    fields = (
        plan.slope, plan.table.data_ptr(), plan.output_rows.data_ptr(), plan.inputs, plan.rows,
        plan.edges, plan.output_rows.numel(), plan.activation, batch, len(stages),
        weight.data_ptr(), sums, sums + plane, sums + 2 * plane if planes > 2 else 0,
        statistics.data_ptr(), *gradients, *cpu.matrix(gate), *cpu.matrix(outputs),
    )  # fmt: skip
    vectors = [*map(address, affine), 0, 0]
    layers = b"".join(
        norm_sweeps.pack_norm(
            eps, momentum, stage.middle, stage.high, vectors[2 * i], vectors[2 * i + 1],
            address(mean), address(variance), address(count), uses_batch,
        )
        for i, (stage, (eps, momentum, mean, variance, count, uses_batch))
        in enumerate(zip(stages, norms, strict=True))
    )  # fmt: skip
    runs = _runs(stages, batch)
    for run in runs if kernel is norm_sweeps.forward else reversed(runs):
        KERNELS.run(kernel, tiles.dtype, run[2], norm_sweeps.pack_job(*fields, *run) + layers)


def _runs(stages: Sequence[Stage], batch: int) -> list[list[int]]:
    """First step, end step and parts of each call. Small steps share a call on one thread."""
    work = [w for s in stages for w in (s.work, (s.high - s.middle) * EDGES_PER_NORMED_ROW)]
    work[-2] += stages[-1].high
    runs: list[list[int]] = []
    for step, size in enumerate(work):
        parts = cpu.share_tiles(size, batch)
        if parts == 1 and runs and runs[-1][2] == 1:
            runs[-1][1] += 1
        else:
            runs.append([step, step + 1, parts])
    return runs
