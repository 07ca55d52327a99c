"""One comparison, reduced to a linear model on independent units: the samples, or their groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from kpnn2_pyg.analysis.inputs import Floats, Inputs
from kpnn2_pyg.analysis.ranking.statistics.tails import normal_score
from kpnn2_pyg.registry import Indices

NEGLIGIBLE = 1e-8

_FILLING_STEPS = 25
_VALUES_AT_ONCE = 2**22


class Block(NamedTuple):
    """Some inputs: their ``effect``, the same as a length ``along`` the outcome's axis, and the
    weighted ``residuals`` ``[units, inputs]``. All are 0 for an input that shows nothing."""

    columns: slice
    effect: Floats
    along: Floats
    residuals: Floats


@dataclass(frozen=True)
class Units:
    """A unit is a group's mean or, if ``is_paired``, the effect of the outcome within the group.

    ``summary`` ``[units, rows]`` gives the units' values, which have the model ``outcome`` plus
    ``nuisance``, and count with their ``weights``. A covariate that varies within groups adds a
    unit that measures its effect there. ``local`` holds orthonormal rows that span all that is
    fitted within groups.
    """

    rows: Indices
    summary: sparse.csr_array
    local: sparse.csr_array
    outcome: Floats
    nuisance: Floats
    weights: Floats
    is_paired: bool

    @cached_property
    def basis(self) -> Floats:
        """Orthonormal columns that span the nuisance."""
        weighted = self.nuisance * np.sqrt(self.weights)[:, None]
        vectors, sizes, _ = np.linalg.svd(weighted, full_matrices=False)
        return vectors[:, sizes**2 > NEGLIGIBLE * len(weighted)]

    @cached_property
    def effect(self) -> Floats:
        """The part of the outcome that the nuisance leaves."""
        weighted = self.outcome * np.sqrt(self.weights)
        return weighted - self.basis @ (self.basis.T @ weighted)

    @property
    def axis(self) -> Floats:
        return self.effect / np.linalg.norm(self.effect)

    @property
    def dimensions(self) -> int:
        """Of the space in which ``axis`` lies: the residual degrees of freedom and one."""
        return len(self.outcome) - self.basis.shape[1]

    @property
    def freedoms(self) -> Floats:
        """The share of each unit's variance that is left in its residual."""
        return 1 - self.axis**2 - np.square(self.basis).sum(axis=1)

    def blocks(self, inputs: Inputs) -> Iterator[Block]:
        axis, basis, length = self.axis, self.basis, np.linalg.norm(self.effect)
        for columns, block in inputs.column_blocks(self.rows):
            x = block.astype(np.float64)
            gappy = np.flatnonzero(np.isnan(x).any(axis=0))
            x[:, gappy], is_known = self._filled(x[:, gappy])
            values = self.summary @ x * np.sqrt(self.weights)[:, None]
            along = axis @ values
            residuals = values - basis @ (basis.T @ values) - np.outer(axis, along)
            effect = along / length
            step = max(1, _VALUES_AT_ONCE // (basis.size + 1))
            for first in range(0, len(gappy), step):
                some, known = gappy[first : first + step], is_known[:, first : first + step]
                effect[some], along[some], residuals[:, some] = self._among(known, values[:, some])
            # The table is float32, so less than this is its rounding.
            rounding = 1e-13 * self.weights.sum() * np.einsum("ij,ij->j", x, x) / len(x)
            is_flat = along**2 + np.einsum("ij,ij->j", residuals, residuals) <= rounding
            along[is_flat], residuals[:, is_flat] = 0, 0
            yield Block(columns, effect, along, residuals)

    def _filled(self, x: Floats) -> tuple[Floats, np.ndarray]:
        """Gaps filled by the fit within their group, and the units that the rest determines."""
        is_missing, local = np.isnan(x), self.local
        sides = self.summary.maximum(0), (-self.summary).maximum(0)
        is_known = np.all(
            [(side @ ~is_missing > 0) | (side.sum(axis=1) == 0)[:, None] for side in sides], axis=0
        )
        x[is_missing] = 0
        if local.shape[0] < len(x) and x.size:
            ones = local.T @ (local @ ~is_missing)
            fit = local.T @ (local @ x) / np.where(ones > 1e-3, ones, np.inf)
            for _ in range(_FILLING_STEPS):
                x = np.where(is_missing, fit, x)
                fit = local.T @ (local @ x)
        return x, is_known

    def _among(self, is_known: np.ndarray, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Least squares on each input's known units, restated as if all units were known."""
        basis = is_known.T[:, :, None] * self.basis
        sizes, turns = np.linalg.eigh(basis.swapaxes(1, 2) @ basis)
        basis = basis @ (turns / np.sqrt(np.where(sizes > NEGLIGIBLE, sizes, np.inf))[:, None])
        both = np.stack([is_known * values, is_known * self.effect[:, None]]).T
        x, y = (both - basis @ (basis.swapaxes(1, 2) @ both)).T
        freedom = is_known.sum(axis=0) - np.count_nonzero(sizes > NEGLIGIBLE, axis=1) - 1
        squares = np.square(y).sum(axis=0)
        is_testable = (freedom > 0) & (squares > NEGLIGIBLE * self.effect @ self.effect)
        effect = (x * y).sum(axis=0) / np.where(is_testable, squares, np.inf)
        residuals, freedom, full = (
            (x - effect * y) * is_testable,
            freedom.clip(min=1),
            self.dimensions - 1,
        )
        deviation = np.sqrt(np.square(residuals).sum(axis=0) / freedom)
        along = effect * np.sqrt(squares)
        # The t that is as surprising with all degrees of freedom.
        z = normal_score(along / np.maximum(deviation, 1e-3 * np.abs(along) + 1e-300), freedom)
        t = np.sqrt(full * np.expm1((z * (8 * full + 3) / (8 * full + 1)) ** 2 / full))
        along = np.sign(along) * t * np.maximum(deviation, 1e-3 * np.abs(along))
        return effect, along, residuals * np.sqrt(full / freedom)
