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

_PENALTIES = (1e4, 1e3, 1e2, 1e1, 1.0)
_MOST_VALUES = 2**27


def metrics(outcome: Outcome, estimates: Floats) -> dict[str, float]:
    """Over all samples, each estimated by a model that has not seen it."""
    from sklearn.metrics import r2_score, roc_auc_score

    y = outcome.values
    if outcome.classes is None:
        flat = np.ptp(estimates) == 0
        correlation = 0.0 if flat else np.corrcoef(y, estimates[:, 0])[0, 1]
        return {"r2": r2_score(y, estimates[:, 0]), "pearson": correlation}
    right = estimates.argmax(axis=1) == y
    return {
        "accuracy": right.mean(),
        "balanced_accuracy": (np.bincount(y, right) / np.bincount(y)).mean(),
        "auc": np.mean([roc_auc_score(y == code, p) for code, p in enumerate(estimates.T)]),
    }


def fit_linear(samples: Samples, folds: list[Indices]) -> Fit:
    """Logistic or ridge regression on the same inputs. The last training fold picks the penalty."""
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    outcome = samples.outcome
    with repeatable(0, torch.device("cpu")), threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        trials = _linear_path(samples, np.concatenate(folds[:-2]), folds[-2], _PENALTIES)
        y = outcome.values[folds[-2]]
        truth = y[:, None] if outcome.classes is None else np.eye(len(outcome.classes))[y]
        best = _PENALTIES[np.argmin([np.square(trial - truth).sum() for trial in trials])]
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
