"""From samples, groups and covariates to the units of one comparison."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
from scipy import optimize, sparse, special

from kpnn2_pyg.analysis.inputs import Floats, Inputs
from kpnn2_pyg.analysis.outcome import Contrast
from kpnn2_pyg.analysis.ranking.statistics.units import NEGLIGIBLE, Units
from kpnn2_pyg.analysis.samples import Samples
from kpnn2_pyg.errors import Kpnn2Error, advice, brief, preview
from kpnn2_pyg.registry import Indices

MAX_COMPARISONS = 1000

_REWEIGHTINGS = 2


def comparisons(samples: Samples) -> list[tuple[Contrast, Units]]:
    """One for each target or, with strata, for each target in each stratum that allows it."""
    contrasts = samples.outcome.contrasts()
    if samples.strata is None:
        return [(contrast, as_units(samples, contrast)) for contrast in contrasts]
    codes, levels = samples.strata.factorize(sort=True)
    if len(levels) * len(contrasts) > MAX_COMPARISONS:
        fault = "`within` has {:,} values, which make over {:,} comparisons. Merge some."
        raise Kpnn2Error(advice(fault, len(levels), MAX_COMPARISONS))
    found, skipped = [], {}
    for (code, level), contrast in itertools.product(enumerate(levels), contrasts):
        used, name = contrast.used & (codes == code), f"{level}: {contrast.name}"
        part = contrast._replace(name=name, used=used, within=str(level))
        try:
            found.append((part, as_units(samples, part)))
        except Kpnn2Error as error:
            skipped[name] = error
    if not found:
        raise next(iter(skipped.values()))
    if skipped:
        reason = next(iter(skipped.values()))
        warnings.warn(f"Left out {preview(list(skipped))}. {reason}", stacklevel=3)
    return found


def as_units(samples: Samples, contrast: Contrast) -> Units:
    """Compare within groups if most of the outcome's variance is there, or that is more exact."""
    rows = samples.order[contrast.used[samples.order]]
    pairs = np.unique([samples.groups[rows], contrast.y[rows]], axis=1)
    counts = np.unique(pairs[1], return_counts=True)[1]
    if len(counts) < 2 or (samples.outcome.classes is not None and counts.min() < 2):
        raise Kpnn2Error(f"{brief(contrast.name)} needs 2 samples or groups on each side.")
    groups = np.unique(samples.groups[rows], return_inverse=True)[1]
    y, covariates = contrast.y[rows], _standardised_covariates(samples, rows)
    within = y - (np.bincount(groups, y) / np.bincount(groups))[groups]
    within[np.bincount(groups, within**2)[groups] <= NEGLIGIBLE * y.var()] = 0
    may_pair = len(np.unique(groups[within != 0])) > 1
    options = [_reduced(rows, groups, y, covariates, within)] if may_pair else []
    if not may_pair or 2 * within.var() < y.var():
        options.append(_reduced(rows, groups, y, covariates, None))
    faults = [_fault(units, contrast, list(samples.covariates)) for units in options]
    if all(faults):
        raise Kpnn2Error(faults[-1], list(samples.covariates))
    usable = [
        _weighted(u, samples.inputs) for u, fault in zip(options, faults, strict=True) if not fault
    ]
    return min(usable, key=lambda u: _margin(u, samples.inputs)) if len(usable) > 1 else usable[0]


def _reduced(
    rows: Indices, groups: Indices, y: Floats, covariates: Floats, within: Floats | None
) -> Units:
    """With ``within``, which is ``y`` less its groups' means, the units are slopes on that."""

    def by_group(values: Floats, power: float) -> sparse.csr_array:
        """A row per group in which ``values`` are not all 0, over a power of their squares."""
        squares = np.bincount(groups, values**2)
        scaled = values / np.where(squares > 0, squares, 1)[groups] ** power
        return sparse.csr_array((scaled, (groups, np.arange(len(rows)))))[np.flatnonzero(squares)]

    ones = np.ones(len(rows))
    summary = by_group(ones if within is None else within, 1)
    local = [by_group(values, 0.5) for values in (ones, within) if values is not None]
    rest = covariates - sum(part.T @ (part @ covariates) for part in local)
    directions, sizes, _ = np.linalg.svd(rest, full_matrices=False)
    inner = sparse.csr_array(directions[:, sizes**2 > NEGLIGIBLE * len(rows)].T)
    # These rows get the sampling variance of a usual unit.
    usual = np.sqrt(np.median(summary.power(2).sum(axis=1)))
    summary = sparse.vstack([summary, usual * inner], format="csr")
    nuisance = summary @ np.column_stack([covariates] if within is not None else [ones, covariates])
    outcome = summary @ (y - y.mean())
    local_rows = sparse.vstack([*local, inner], format="csr")
    weights = np.ones(len(outcome))
    return Units(rows, summary, local_rows, outcome, nuisance, weights, within is not None)


def _standardised_covariates(samples: Samples, rows: Indices) -> Floats:
    columns = np.hstack([np.zeros((len(samples.order), 0)), *samples.covariates.values()])
    used = columns[rows][:, np.ptp(columns[rows], axis=0) > 0]
    return (used - used.mean(axis=0)) / used.std(axis=0)


def _fault(units: Units, contrast: Contrast, covariates: list[str]) -> str:
    """Why these units cannot be tested, if so."""
    target = brief(contrast.name)
    if np.square(units.effect).mean() < NEGLIGIBLE * (1 if units.is_paired else contrast.y.var()):
        cause = f"the covariates ({preview(covariates)})" if covariates else "the groups"
        return (
            f"The effect of {target} cannot be told from that of {cause}, which determine it "
            "fully. Leave out the one that does; the result may then be due to either."
        )
    if units.dimensions < 2:
        return (
            f"{target} is compared in so few samples or groups that nothing is left to estimate "
            "the noise from. Use fewer covariates, or more samples."
        )
    return ""


def _margin(units: Units, inputs: Inputs) -> float:
    """The 95% margin of error of a usual input's effect."""
    squares = np.concatenate([np.square(b.residuals).sum(axis=0) for b in units.blocks(inputs)])
    freedom, usual = units.dimensions - 1, np.median(squares[squares > 0] if squares.any() else 0)
    return special.stdtrit(freedom, 0.975) * np.sqrt(
        usual / freedom / np.square(units.effect).sum()
    )


def _weighted(units: Units, inputs: Inputs) -> Units:
    """A group's variance is its own plus that of its samples' mean, so small groups count less."""
    sampling = units.summary.power(2).sum(axis=1)
    if np.ptp(sampling) < NEGLIGIBLE * sampling.max():
        return units
    terms = np.column_stack([np.ones(len(sampling)), sampling / sampling.mean()])
    for _ in range(_REWEIGHTINGS):
        observed = np.zeros(len(sampling))
        for block in units.blocks(inputs):
            squares = np.square(block.residuals)
            observed += squares @ (1 / (squares.sum(axis=0) + np.finfo(float).tiny))
        expected = terms * (units.freedoms * units.weights)[:, None]
        variances = terms @ optimize.nnls(expected, observed)[0]
        if variances.all():
            units = replace(units, weights=variances.mean() / variances)
    return units
