"""Folds that keep groups whole and classes even."""

from typing import Any

import numpy as np

from kpnn2_pyg.analysis.samples import Samples
from kpnn2_pyg.arguments import positive_integer
from kpnn2_pyg.errors import Kpnn2Error, Message, Option, advice, preview
from kpnn2_pyg.registry import Indices

MAX_FITS = 10_000

_FEWEST_FOLDS, _USUAL_FOLDS = 2, 5
_STRATA = 10


def checked_folds(samples: Samples, folds: Any, repeats: Any, units: str) -> int:
    count, outcome = samples.groups.max() + 1, samples.outcome
    pairs = np.unique(np.stack([samples.groups, outcome.values]), axis=1)
    # A fold needs two labels to compare: of two groups, or within one.
    each = 1 if pairs.shape[1] > count else 2
    most = count // each
    if most < _FEWEST_FOLDS:
        raise Kpnn2Error(
            f"Learning and testing need at least {each * _FEWEST_FOLDS} {units}, but there are "
            f"{count}."
            + Message(Option("fit_predictor", "", " To train without a test, use fit_predictor."))
        )
    folds = min(_USUAL_FOLDS, most) if folds is None else folds
    if not _FEWEST_FOLDS <= positive_integer(folds, "folds") <= most:
        raise Kpnn2Error(
            f"With {count:,} {units}, "
            + advice("`folds` must be from {} to {}, not {}.", _FEWEST_FOLDS, most, folds)
        )
    if folds * positive_integer(repeats, "repeats") > MAX_FITS:
        raise Kpnn2Error(
            advice("`folds` times `repeats` is past the limit of {:,}. Lower them.", MAX_FITS)
        )
    if outcome.classes is not None and (
        rare := [outcome.classes[code] for code in np.flatnonzero(np.bincount(pairs[1]) < 2)]
    ):
        raise Kpnn2Error(
            f"Class {preview(rare)} has just one of the {units}, so it cannot be both learned and "
            "tested. Drop its samples"
            + Message(Option("drop_class", "", ""), ", or merge it with another class."),
            rare,
        )
    return int(folds)


def draw_folds(samples: Samples, folds: int, seed: np.random.SeedSequence) -> list[Indices]:
    """The rows of each fold, sorted by group. Groups are dealt out by class or by quantile."""
    groups, outcome = samples.groups, samples.outcome
    count = groups.max() + 1
    if outcome.classes is None:
        means = np.bincount(groups, outcome.values) / np.bincount(groups)
        strata = (
            np.searchsorted(np.sort(means), means) * min(_STRATA, count // (2 * folds)) // count
        )
    else:
        # A group of several classes goes with its rarest.
        rarity = np.bincount(outcome.values).argsort(kind="stable").argsort()
        strata = np.full(count, len(rarity))
        np.minimum.at(strata, groups, rarity[outcome.values])
    dealt = np.lexsort([np.random.default_rng(seed).permutation(count), strata])
    rows = samples.order[np.argsort(groups[samples.order], kind="stable")]
    places = (np.argsort(dealt) % folds)[groups[rows]]
    return [rows[places == fold] for fold in range(folds)]
