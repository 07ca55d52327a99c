"""The one decision on how a `HopStack` computes a call.

fused
    One kernel call for all hops, with their activation and any batch norm.
staged
    A kernel call per layer on one shared state, with the user's norms and activations in between.
modules
    Every hop, norm and activation is called as a module. This is the definition.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.kernels.activations import MODULES, Formula, formula_of
from kpnn2_pyg.kernels.cpu import stages
from kpnn2_pyg.kernels.dense import is_dense_faster
from kpnn2_pyg.kernels.support import has_kernel
from kpnn2_pyg.nn.stack.fusing import JoinedHops
from kpnn2_pyg.nn.stack.norms import FusedNorms, fused_norms
from kpnn2_pyg.pyg_private import children, is_hooked


class Path(NamedTuple):
    """Which way a `HopStack` takes, and why it takes no faster one."""

    name: Literal["fused", "staged", "modules"]
    reason: str


class Call(NamedTuple):
    """What bears on the choice, apart from the stack itself."""

    # ``[samples, inputs]``, in float32 if the weights are narrower.
    x: Tensor
    is_half: bool
    has_edge_weight: bool
    # An attribution method reads each layer's values.
    is_probed: bool
    # Activations are returned, or a gradient at them is wanted.
    needs_values: bool


_FUSED = Path("fused", "The kernels have every step.")


def choose_path(
    stack: nn.Module, joined: JoinedHops, call: Call
) -> tuple[Path, Formula | None, FusedNorms | None]:
    """The fastest path that skips none of the user's code, and what the fused one needs."""
    x, norms = call.x, children(stack, "norms")
    if call.has_edge_weight:
        return Path("modules", "`edge_weight` gives each sample its own weights."), None, None
    if not has_kernel(x):
        reason = "No kernel takes this device or dtype, or runs under this transform."
        return Path("modules", reason), None, None
    if (change := joined.change_in(children(stack, "hops"))) is not None:
        return Path("modules", change), None, None
    if joined.dense_hop is not None and is_dense_faster(*joined.dense_hop, x):
        return Path("modules", "Most edges are in one hop, best done as a matrix."), None, None

    formula, fused = shared_formula(children(stack, "acts")), None
    can_stage = x.is_cpu and not call.is_half and not is_compiling()
    if formula is None:
        reason = "The kernels lack the activation, or it is hooked or differs between hops."
    elif call.is_probed:
        reason = "An attribution method reads each layer."
    elif not norms:
        return _FUSED, formula, None
    elif call.needs_values:
        reason = "Activations are wanted from a stack with norms."
    elif can_stage and (fused := fused_norms(norms, joined.widths, x)) is not None:
        return _FUSED, formula, fused
    else:
        reason = "The kernels have no norm but a plain, unhooked BatchNorm1d on CPU."
    if can_stage and stages.KERNELS.work(x.dtype):
        return Path("staged", reason), None, None
    reason += " Stages need uncompiled code, and float32 or float64 on CPU."
    return Path("modules", reason), None, None


def shared_formula(acts: Sequence[nn.Module]) -> Formula | None:
    """What the kernels may compute for all of these activations, without calling any."""
    formula, kind = formula_of(acts[0]), type(acts[0])
    has_settings = formula is not None and (MODULES[kind][1] is not None or kind is nn.GELU)
    for act in acts if formula else ():
        if type(act) is not kind or is_hooked(act) or (has_settings and formula_of(act) != formula):
            return None
    return formula
