"""One comparison, reduced to a linear model on independent units: the samples, or their groups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize, sparse

from kpnn2_pyg.analysis.inputs import Floats, Inputs
from kpnn2_pyg.analysis.outcome import Contrast
from kpnn2_pyg.analysis.samples import Samples
from kpnn2_pyg.errors import Kpnn2Error, brief, preview
from kpnn2_pyg.registry import Indices

_NEGLIGIBLE = 1e-8
# A covariate that has this share of its variance within groups is estimated there.
_INNER_SHARE = 0.25
_REWEIGHTINGS = 2


@dataclass(frozen=True)
class Units:
    """A unit is a group's mean or, if ``is_paired``, the effect of the outcome within the group.

    ``summary`` ``[units, rows]`` gives the units' values. ``inner`` holds the two factors of
    what covariates that vary within groups add to those. The model of the units has the columns
    ``outcome`` and ``nuisance``, and each unit counts with its ``weight``.
    """

    rows: Indices
    summary: Any
    means: Any
    inner: tuple[Floats, Floats]
    outcome: Floats
    nuisance: Floats
    weights: Floats
    is_paired: bool

    @cached_property
    def basis(self) -> Floats:
        """Orthonormal columns that span the nuisance."""
        return orthonormal(self.nuisance * np.sqrt(self.weights)[:, None])

    @cached_property
    def effect(self) -> Floats:
        """The part of the outcome that the nuisance leaves."""
        return self.without_nuisance(self.outcome * np.sqrt(self.weights))

    @property
    def axis(self) -> Floats:
        return self.effect / np.linalg.norm(self.effect)

    @property
    def dimensions(self) -> int:
        """Of the space in which ``axis`` lies: the residual degrees of freedom and one."""
        return len(self.outcome) - self.basis.shape[1]

    def without_nuisance(self, values: Floats) -> Floats:
        return values - self.basis @ (self.basis.T @ values)

    def blocks(self, inputs: Inputs) -> Iterator[tuple[slice, Floats]]:
        """``[units, some inputs]``, weighted and without the nuisance. All 0 if nothing is left."""
        for columns, block in inputs.column_blocks():
            x = self._filled(block[self.rows].astype(np.float64))
            values = self.summary @ x
            if self.inner[1].size:
                values -= self.inner[0] @ (self.inner[1] @ x)
            values = self.without_nuisance(values * np.sqrt(self.weights)[:, None])
            # The table is float32, so less than this is its rounding.
            rounding = 1e-13 * self.weights.sum() * np.einsum("ij,ij->j", x, x) / len(x)
            values[:, np.einsum("ij,ij->j", values, values) <= rounding] = 0
            yield columns, values

    def _filled(self, x: Floats) -> Floats:
        """A missing value becomes the mean of its group, or else of all groups."""
        is_missing = np.isnan(x)
        if not is_missing.any():
            return x
        x[is_missing] = 0
        known = self.means @ ~is_missing
        means = self.means @ x / np.maximum(known, _NEGLIGIBLE)
        overall = means.sum(axis=0) / np.maximum(np.count_nonzero(known, axis=0), 1)
        return np.where(is_missing, self.means.sign().T @ np.where(known > 0, means, overall), x)


def as_units(samples: Samples, contrast: Contrast) -> Units:
    """Compare within groups if most of the outcome's variance is there, else between them."""
    rows = samples.order[contrast.used[samples.order]]
    groups = np.unique(samples.groups[rows], return_inverse=True)[1]
    places = groups, np.arange(len(rows))
    members = sparse.csr_array((np.ones(len(rows)), places))
    means = sparse.csr_array((1 / np.bincount(groups)[groups], places))

    def within(values: Floats) -> Floats:
        return values - (means @ values)[groups]

    y, covariates = contrast.y[rows], _standardised_covariates(samples, rows)
    varying = within(y)
    squares = members @ varying**2
    total = len(rows) * y.var()
    informative = np.flatnonzero(squares > _NEGLIGIBLE * total / len(rows))
    is_paired = len(informative) > 1 and 2 * squares.sum() >= total
    rest = within(covariates)
    if is_paired:
        slopes = varying / np.maximum(squares, _NEGLIGIBLE * total / len(rows))[groups]
        summary = sparse.csr_array((slopes, places))[informative]
        covariates = rest
        rest = rest - varying[:, None] * (members[informative].T @ (summary @ covariates))
    else:
        summary = means

    # Combinations of covariates that are orthonormal, and uncorrelated within groups too.
    sizes, turn = np.linalg.eigh(covariates.T @ covariates)
    turn = turn[:, sizes > _NEGLIGIBLE * len(rows)] / np.sqrt(
        sizes[sizes > _NEGLIGIBLE * len(rows)]
    )
    shares, second_turn = np.linalg.eigh(turn.T @ rest.T @ rest @ turn)
    outer, rest = summary @ covariates @ turn @ second_turn, rest @ turn @ second_turn
    is_inner = shares > _INNER_SHARE
    inner = outer[:, is_inner], (rest[:, is_inner] / shares[is_inner]).T
    ones = np.ones(summary.shape[0])
    nuisance = outer[:, ~is_inner] * np.sqrt(len(rows))
    if not is_paired:
        nuisance = np.column_stack([ones, nuisance])
    units = Units(
        rows, summary, means, inner, ones if is_paired else means @ y, nuisance, ones, is_paired
    )
    _check_testable(units, contrast, list(samples.covariates))
    return _weighted(units, samples.inputs)


def orthonormal(columns: Floats) -> Floats:
    """A basis for columns whose entries are of order 1."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes**2 > _NEGLIGIBLE * len(columns)]


def _standardised_covariates(samples: Samples, rows: Indices) -> Floats:
    columns = np.hstack([np.zeros((len(samples.order), 0)), *samples.covariates.values()])
    used = columns[rows][:, np.ptp(columns[rows], axis=0) > 0]
    return (used - used.mean(axis=0)) / used.std(axis=0)


def _check_testable(units: Units, contrast: Contrast, covariates: list[str]) -> None:
    target, count = brief(contrast.name), len(units.outcome)
    if np.square(units.effect).mean() < _NEGLIGIBLE * contrast.y.var():
        cause = f"the covariates ({preview(covariates)})" if covariates else "the groups"
        raise Kpnn2Error(
            f"The effect of {target} cannot be told from that of {cause}, which determine it "
            "fully. Leave out the one that does; the result may then be due to either.",
            covariates,
        )
    if units.dimensions < 2:
        raise Kpnn2Error(
            f"{target} is compared in {count} samples or groups, which leave nothing to estimate "
            "the noise from. Use fewer covariates, or more samples."
        )


def _weighted(units: Units, inputs: Inputs) -> Units:
    """A group's variance is its own plus that of its samples' mean, so small groups count less."""
    sampling = units.summary.power(2).sum(axis=1)
    if np.ptp(sampling) < _NEGLIGIBLE * sampling.max():
        return units
    terms = np.column_stack([np.ones(len(sampling)), sampling / sampling.mean()])
    for _ in range(_REWEIGHTINGS):
        axis, observed = units.axis, np.zeros(len(sampling))
        for _, block in units.blocks(inputs):
            squares = np.square(block - np.outer(axis, axis @ block))
            observed += squares @ (1 / (squares.sum(axis=0) + np.finfo(float).tiny))
        free = (1 - axis**2 - np.square(units.basis).sum(axis=1)) * units.weights
        variances = terms @ optimize.nnls(terms * free[:, None], observed)[0]
        if variances.all():
            units = replace(units, weights=variances.mean() / variances)
    return units
