"""What `PackedLinear` and `MaskedLinear` share: parameters, constraint, signs and init."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kpnn2_pyg.arguments import optional, require
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.graph import graphs_in
from kpnn2_pyg.kernels.dense import autocast_off
from kpnn2_pyg.kernels.resident import resident
from kpnn2_pyg.nn.base.constraints import (
    checked,
    could_be,
    evaluating,
    hold_signs,
    note_settings,
    revived,
    solve,
)
from kpnn2_pyg.nn.base.named import NamedLayer
from kpnn2_pyg.nn.base.wrapped import assign, assignable, current


class SparseLinear(NamedLayer):
    """A linear map with one live weight per slot."""

    in_features: int
    out_features: int
    weight: nn.Parameter
    bias: nn.Parameter | None
    constraint: nn.Module | None
    _signs: Tensor | None

    def slot_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """The input and output column of each live weight."""
        raise NotImplementedError

    def slot_values(self, weight: Tensor) -> Tensor:
        """The live entries of a tensor shaped like ``weight``."""
        return weight

    def from_slot_values(self, values: Tensor, others: Tensor | None = None) -> Tensor:
        """The reverse of `slot_values`; dead entries come from ``others``, or are 0."""
        return values

    def _create_parameters(
        self, shape: tuple[int, ...], bias: bool, identity: str | None, constraint: nn.Module | None
    ) -> None:
        self._set_identity(identity)
        self.register_parameter("weight", nn.Parameter(torch.zeros(shape)))
        has_bias = require(bias, bool, "bias")
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(self.out_features)) if has_bias else None
        )
        if constraint is None:
            vars(self)["constraint"] = None
        else:
            self.constraint = require(constraint, nn.Module, "constraint")
            note_settings(constraint, is_new=True)

    def _signs_like(self, weight: Tensor) -> Tensor | None:
        return None if self._signs is None else resident(self._signs, weight.device)

    def is_unconstrained(self) -> bool:
        return self._signs is None and self._modules.get("constraint") is None

    def constrain(self, weight: Tensor) -> Tensor:
        if self.constraint is not None:
            with autocast_off(weight):
                weight = checked(self.constraint, weight, "The constraint")
        signs = self._signs_like(weight)
        return weight if signs is None else hold_signs(weight, signs)

    def effective_weight(self) -> Tensor:
        """The weights that act: ``weight`` after the constraint and the prior's signs.

        Returns
        -------
        Tensor
            Differentiable, in the shape of ``weight``.
        """
        weight = self._parameters.get("weight")
        if weight is not None and self.is_unconstrained():
            return weight
        return self.constrain(current(self, "weight") if weight is None else weight)

    def effective_bias(self) -> Tensor | None:
        """``bias``, without a module's slow attribute lookup where that is possible."""
        parameters = self._parameters
        return parameters["bias"] if "bias" in parameters else current(self, "bias")

    def mask_for(
        self, x: Tensor, edge_index: Tensor | None, edge_weight: Tensor | None = None
    ) -> Tensor | None:
        """`slot_mask` for ``x`` ``[samples, ..., in_features]``: ``[slots]`` if shared."""
        graphs, is_read = 1, edge_weight is not None or not is_compiling()
        if self.slots is not None and edge_index is not None and is_read:
            graphs = graphs_in(edge_index, self.slots.spec.registry)
        mask = self.slot_mask(edge_index, graphs, edge_weight)
        if mask is None or len(mask) == 1:
            return mask if mask is None else mask[0]
        if x.dim() < 2 or len(x) != len(mask):
            raise Kpnn2Error(
                f"The edge mask is for {len(mask)} samples, but the layer's input has shape "
                f"{list(x.shape)}. Put samples on the first axis."
            )
        return mask.view(len(mask), *[1] * (x.dim() - 2), -1)

    def _unit_bounds(self) -> np.ndarray:
        degrees = np.bincount(self.slot_columns()[1], minlength=self.out_features)
        return degrees.astype(bool) * np.maximum(degrees, 1) ** -0.5

    def init_bound(self) -> Tensor:
        """``1 / sqrt(d)`` per weight, where ``d`` counts the live weights into its unit.

        Returns
        -------
        Tensor
            In the shape of ``weight``.
        """
        return self.from_slot_values(self._slot_bounds(self._unit_bounds()))

    def _slot_bounds(self, unit_bounds: np.ndarray) -> Tensor:
        weight = assignable(self, "weight")
        exact = unit_bounds.astype(np.float32) if weight.dtype == torch.float32 else unit_bounds
        return torch.from_numpy(exact[self.slot_columns()[1]]).to(weight)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw effective weights and biases uniformly within `init_bound`.

        Parameters
        ----------
        generator
            Draws the initial values, in place of the global generator.
        """
        unit_bounds = self._unit_bounds()
        self._reset_weight(unit_bounds, optional(generator, torch.Generator, "generator"))
        self._reset_bias(unit_bounds, generator)

    def _reset_bias(self, unit_bounds: np.ndarray, generator: torch.Generator | None) -> None:
        if self.effective_bias() is not None:
            bounds = torch.from_numpy(unit_bounds).to(assignable(self, "bias"))
            assign(self, "bias", _uniform(bounds, generator))

    def _reset_weight(self, unit_bounds: np.ndarray, generator: torch.Generator | None) -> None:
        bounds = self._slot_bounds(unit_bounds)
        if bounds.is_meta:
            return
        draw = self.from_slot_values(self._draw(bounds, generator))
        if (signs := self._signs_like(draw)) is not None:
            draw = hold_signs(draw, signs)
        if (constraint := self.constraint) is not None:
            with torch.no_grad(), evaluating(constraint):
                draw = self._initial_weight(constraint, draw, self.from_slot_values(bounds))
                draw = self.from_slot_values(self.slot_values(revived(constraint, draw)))
        assign(self, "weight", draw)

    def _draw(self, bounds: Tensor, generator: torch.Generator | None) -> Tensor:
        return _uniform(bounds, generator)

    def _initial_weight(self, constraint: Any, draw: Tensor, bounds: Tensor) -> Tensor:
        """Stored weights whose effective weights have the size of ``draw``."""
        effective = checked(constraint, draw.clone(), "The constraint")
        if hasattr(constraint, "right_inverse"):
            live = self.slot_values(checked(constraint.right_inverse, draw, "right_inverse"))
            if not live.isfinite().all():
                raise Kpnn2Error(
                    "The constraint's right_inverse is not finite on initial weights, which take "
                    "either sign. Let it handle both, for instance through weight.abs()."
                )
            return self.from_slot_values(live)
        if not self.slot_values(effective.abs() > bounds).any():
            return draw
        return self.from_slot_values(
            self.slot_values(solve(constraint, draw.copysign(effective), draw))
        )

    def guards(self) -> dict[str, str]:
        return {**super().guards(), "constraint_kind": note_settings(self.constraint)}

    def tolerates(self, key: str, saved: dict[str, str]) -> bool:
        if key == "constraint_kind":
            return could_be(self.constraint, saved[key])
        return super().tolerates(key, saved)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


def unless_dense_float(x: object) -> str | None:
    """What ``x`` is, for a message, unless it is a dense floating-point tensor."""
    if not isinstance(x, Tensor):
        return type(x).__name__
    if x.is_floating_point() and x.layout == torch.strided:
        return None
    return f"a {x.layout} tensor of {x.dtype}"


def check_input(x: Tensor, width: int, layer: str) -> None:
    if found := unless_dense_float(x):
        raise Kpnn2Error(
            f"{layer} takes a dense floating-point tensor, not {found}. Take batches of a "
            "PriorDataset from a DataLoader; or order a table's columns with align_inputs, then "
            "convert it with torch.tensor(..., dtype=torch.float32)."
        )
    shape = x.shape
    if not shape or shape[-1] != width:
        raise Kpnn2Error(
            f"{layer} takes a tensor [..., {width}], not {list(x.shape)}. Select a model's input "
            "columns with align_inputs, and a hop's with gather_hop_inputs. Pass a batch whole, "
            "not its `x`."
        )


def _uniform(bounds: Tensor, generator: torch.Generator | None) -> Tensor:
    device = bounds.device if generator is None else generator.device
    draw = torch.empty_like(bounds, device=device).uniform_(-1, 1, generator=generator)
    return draw.to(bounds.device).mul_(bounds)
