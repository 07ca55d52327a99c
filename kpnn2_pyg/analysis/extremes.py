"""Values and samples so far from the rest that they would set the scale for all."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.inputs import Floats, Inputs
from kpnn2_pyg.errors import preview
from kpnn2_pyg.registry import Indices

# In an input's usual deviations. For normal data the fence is at 11.5 standard deviations.
_FENCE, _FARTHEST = 10, 100
_EXTREME_RATIO = 4
_OUTCOME_GAP, _OUTCOME_SHARE = 30, 0.1
_SAMPLES_FOR_SCALE = 400


def tame_inputs(inputs: Inputs, order: Indices, classes: Indices | None) -> list[str]:
    """Clip wild values at a fence, and wild samples at the range of the others. Name the latter.

    A sample is wild if it deviates four times as much as most samples do, in its class too.
    """
    centre, usual = _centre_and_deviation(_some(inputs, order))
    everyone = np.arange(len(inputs))
    deviations = np.concatenate(
        [_mean_deviation(inputs[rows].numpy(), centre, usual) for rows in inputs.parts(everyone)]
    )
    typical = np.maximum(np.quantile(deviations, 0.75, method="lower"), 1)
    if classes is not None:
        in_class = pd.Series(deviations).groupby(classes).quantile(0.5, "lower").to_numpy()
        typical = np.maximum(typical, in_class[classes])
    is_wild = deviations > _EXTREME_RATIO * typical
    # A small class may lie far from the rest, so the fence goes round the centres of all.
    sound = order[~is_wild[order]]
    each = [] if classes is None else [sound[classes[sound] == code] for code in np.unique(classes)]
    centres = [centre, *(_quantile(_some(inputs, rows), 0.5) for rows in each if len(rows) > 1)]
    with np.errstate(over="ignore"):
        reach = _FENCE * usual
        inputs.clip(np.fmin.reduce(centres) - reach, np.fmax.reduce(centres) + reach)
    if not is_wild.any():
        return []
    low, high = np.full((2, inputs.width), np.nan, np.float32)
    for rows in inputs.parts(everyone[~is_wild]):
        block = inputs[rows].numpy()
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
    inputs.clip(low, high, everyone[is_wild])
    names = sorted(inputs.samples[row] for row in everyone[is_wild])
    warnings.warn(
        f"Sample {preview(names)} lies far outside the others, so its values were clipped to "
        "their range. Check that it was normalised and log-transformed like them, or leave it out.",
        stacklevel=4,
    )
    return names


def tamed_outcome(y: Floats, samples: Sequence[str]) -> tuple[Floats, list[str]]:
    """``y``, with the few values that a wide gap parts from the rest moved to the rest's range."""
    deviations = np.abs(y - np.median(y))
    sizes = np.sort(deviations[deviations > 0])[::-1]
    sizes = sizes[: min(int(_OUTCOME_SHARE * len(sizes)) + 2, len(sizes) - 1)]
    gaps = np.flatnonzero(sizes[:-1] > _OUTCOME_GAP * sizes[1:])
    if len(gaps) == 0:
        return y, []
    is_wild = deviations >= sizes[gaps[-1]]
    names = sorted(samples[row] for row in np.flatnonzero(is_wild).tolist())
    low, high = y[~is_wild].min(), y[~is_wild].max()
    warnings.warn(
        f"The outcome of sample {preview(names)} lies far outside the others' range, {low:.4g} to "
        f"{high:.4g}, so it was clipped to that. If it is a code for a missing value, leave the "
        "sample out.",
        stacklevel=4,
    )
    return y.clip(low, high), names


def _some(inputs: Inputs, rows: Indices) -> np.ndarray:
    return inputs[rows[:: -(-len(rows) // _SAMPLES_FOR_SCALE)]].numpy()


def _centre_and_deviation(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each input's median, and the upper quartile of the deviations from it that are not 0."""
    centre = np.nan_to_num(_quantile(x, 0.5))
    deviations = np.abs(x - centre)
    deviations[deviations == 0] = np.nan
    return centre, np.nan_to_num(_quantile(deviations, 0.75), nan=np.inf)


def _quantile(x: np.ndarray, share: float) -> np.ndarray:
    """Per column, without its NaN. `np.nanquantile` takes 50 times as long."""
    known = np.count_nonzero(~np.isnan(x), axis=0)
    ordered = np.sort(np.ascontiguousarray(x.T), axis=1)
    return ordered[np.arange(len(known)), (share * (known - 1)).astype(int)]


def _mean_deviation(x: np.ndarray, centre: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Per sample, over the inputs in which it deviates at all."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = np.minimum(np.abs(x - centre) / usual, _FARTHEST)
    deviates = ratios > 0
    return ratios.sum(axis=1, where=deviates) / np.maximum(deviates.sum(axis=1), 1)
