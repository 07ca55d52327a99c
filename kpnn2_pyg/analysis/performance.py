"""Held-out performance, and the linear model to compare it with."""

import warnings
from typing import Any

import numpy as np
import torch

from kpnn2_pyg.analysis.crossfit import Fit
from kpnn2_pyg.analysis.evidence import Floats
from kpnn2_pyg.analysis.predictor import standardised
from kpnn2_pyg.analysis.samples import Outcome, Samples
from kpnn2_pyg.analysis.training import repeatable
from kpnn2_pyg.registry import Indices

_PENALTIES = (1e4, 1e3, 1e2, 1e1, 1.0, 0.1)
_TRIAL_SAMPLES = 250
_MOST_VALUES = 2**27


def metrics(outcome: Outcome, folds: list[Indices], by_fold: list[Floats]) -> dict[str, float]:
    """Over all samples, each estimated by a model that has not seen it."""
    y, estimates = outcome.values[np.concatenate(folds)], np.concatenate(by_fold)
    if outcome.classes is None:
        guess = estimates[:, 0]
        correlation = np.corrcoef(y, guess)[0, 1] if np.ptp(guess) else 0.0
        return {"r2": 1 - np.square(y - guess).mean() / y.var(), "pearson": correlation}
    right = estimates.argmax(axis=1) == y
    # Two models' probabilities need not share a scale, so pairs are compared within folds.
    wins, pairs = np.sum(list(map(_pairs_won, (outcome.values[f] for f in folds), by_fold)), axis=0)
    return {
        "accuracy": right.mean(),
        "balanced_accuracy": (np.bincount(y, right) / np.bincount(y)).mean(),
        "auc": (wins[pairs > 0] / pairs[pairs > 0]).mean(),
    }


def _pairs_won(y: Indices, probabilities: Floats) -> tuple[Floats, Floats]:
    """Per class: the pairs of a member and another sample that are in order, and all pairs."""
    from scipy.stats import rankdata

    members = np.eye(probabilities.shape[1])[y]
    count, ranks = members.sum(axis=0), rankdata(probabilities, axis=0)
    return (ranks * members).sum(axis=0) - count * (count + 1) / 2, count * (len(y) - count)


def fit_linear(samples: Samples, folds: list[Indices]) -> Fit:
    """Logistic or ridge regression on the same inputs, its penalty chosen on training folds."""
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    outcome = samples.outcome
    with repeatable(0, torch.device("cpu")), threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        errors = np.zeros(len(_PENALTIES))
        for number, trial in enumerate(folds[:-1][: -(-_TRIAL_SAMPLES // len(folds[0]))]):
            train = np.concatenate(folds[:number] + folds[number + 1 : -1])
            y = outcome.values[trial]
            truth = y[:, None] if outcome.classes is None else np.eye(len(outcome.classes))[y]
            found = _linear_path(samples, train, trial, _PENALTIES)
            errors += np.square(np.array(found) - truth).sum(axis=(1, 2))
        best = _PENALTIES[errors.argmin()]
        return Fit(_linear_path(samples, np.concatenate(folds[:-1]), folds[-1], (best,))[0])


def _linear_path(
    samples: Samples, train: Indices, test: Indices, penalties: tuple[float, ...]
) -> list[Floats]:
    from sklearn.linear_model import LogisticRegression, Ridge

    inputs, classes = samples.inputs, samples.outcome.classes
    mean, gain = inputs.scaling(train)
    train = train[:: -(-len(train) * len(mean) // _MOST_VALUES)]
    x, y = standardised(inputs[train], mean, gain).numpy(), samples.outcome.values[train]
    model: Any = LogisticRegression(warm_start=True, tol=1e-3)
    found = []
    for penalty in penalties:
        parts = (standardised(inputs[part], mean, gain).numpy() for part in inputs.parts(test))
        if classes is None:
            model = Ridge(penalty, solver="lsqr").fit(x, y)
            found.append(np.concatenate([model.predict(part) for part in parts])[:, None])
            continue
        estimates, present = np.zeros((len(test), len(classes))), np.unique(y)
        estimates[:, present] = 1
        if len(present) > 1:
            model.set_params(C=1 / penalty).fit(x, y)
            estimates[:, present] = np.concatenate([model.predict_proba(part) for part in parts])
        found.append(estimates)
    return found
