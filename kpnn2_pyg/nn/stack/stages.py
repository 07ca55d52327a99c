"""A stack's sums, a layer at a time, from kernels that share one state."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from kpnn2_pyg.kernels.columns import unpermuted
from kpnn2_pyg.kernels.cpu.stages import make_stages, run_stage
from kpnn2_pyg.kernels.plan import Plan
from kpnn2_pyg.kernels.support import is_plain
from kpnn2_pyg.nn.linear.packed import PackedLinear
from kpnn2_pyg.nn.routing import gather
from kpnn2_pyg.prior.layered import LayeredSpec


class Stages:
    """The stages of a spec, and each one's sums without them."""

    def __init__(self, spec: LayeredSpec, plan: Plan) -> None:
        self.stages = make_stages(plan, spec.layer_dims[1:])
        self.routes = [hop.routes for hop in spec.hops]
        self.reads = [
            [i, *(route.layer for route in routes if route.layer != i)]
            for i, routes in enumerate(self.routes)
        ]
        self.slots = [0, *accumulate(len(hop.slots.sources) for hop in spec.hops)]

    def start(
        self, hops: Sequence[PackedLinear], weight: Tensor, bias: Tensor | None
    ) -> Callable[[int, dict[int, Tensor]], Tensor]:
        """One pass: from a hop's number and the values up to its layer, the sums above."""
        carry, is_carried = None, True

        def definition(i: int, weight: Tensor, bias: Tensor | None, *layers: Tensor) -> Tensor:
            stage, own = self.stages[i], weight[self.slots[i] : self.slots[i + 1]]
            return hops[i].linear(
                gather(dict(zip(self.reads[i], layers, strict=True)), self.routes[i]),
                unpermuted(own, hops[i].wiring.sorting),
                None if bias is None else bias[stage.middle : stage.high],
            )

        def next_sums(i: int, values: dict[int, Tensor]) -> Tensor:
            nonlocal carry, is_carried
            stage, layers = self.stages[i], [values[layer] for layer in self.reads[i]]
            if i and is_carried:
                # A module may return anything, and the kernels read raw memory.
                newest, shape = layers[0], (values[0].shape[0], stage.middle - stage.low)
                is_carried = is_plain(newest) and newest.is_cpu and newest.shape == shape
            if not is_carried:
                return definition(i, weight, bias, *layers)
            carry, sums = run_stage(stage, definition, carry, weight, bias, layers)
            return sums

        return next_sums
