"""How well a model predicts held-out samples."""

import numpy as np

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.outcome import Outcome
from kpnn2_pyg.registry import Indices


def metrics(outcome: Outcome, folds: list[Indices], by_fold: list[Floats]) -> dict[str, float]:
    """Over all samples, each estimated by a model that has not seen it."""
    y, estimates = outcome.values[np.concatenate(folds)], np.concatenate(by_fold)
    if outcome.follow_up is not None:
        counts = map(outcome.follow_up.concordant, folds, (risk[:, 0] for risk in by_fold))
        concordant, comparable = np.sum(list(counts), axis=0)
        return {"concordance": concordant / comparable if comparable else 0.5}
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
