"""What a linear fit's estimates for unseen samples show: probabilities, and thresholds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special
from scipy.sparse import csr_array

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.registry import Indices

_BEND_WIDTHS, _BEND_CENTRES = (0.15, 0.3, 0.6, 1.2), (0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9)
_BEND_PRICE = 5
_MIXING_PENALTY = 1.0


class Bend(NamedTuple):
    """A node that adds ``height * tanh((x @ weights - centre) / width)`` to the output."""

    weights: Floats
    centre: float
    width: float
    height: float


def calibration(estimates: Floats, y: Indices, classes: int) -> tuple[Floats, Floats, float]:
    """The matrix and bias that turn ``estimates`` into logits, and the entropy's share explained.

    The matrix is a positive temperature, plus a penalised mixing where there are several columns.
    """
    targets = estimates.shape[1]
    counts = np.bincount(y, minlength=classes)
    # Platt's targets, with which separable classes get finite logits.
    doubt = (1 / (counts[y] + 2))[:, None]
    truth = np.eye(classes)[y] * (1 - doubt * classes / (classes - 1)) + doubt / (classes - 1)
    truth = truth.clip(min=0) / truth.clip(min=0).sum(axis=1, keepdims=True)
    may_mix = float(targets > 1)

    def unpacked(values: Floats) -> tuple[Floats, Floats]:
        mixing = may_mix * values[1 + targets :].reshape(targets, targets)
        return np.exp(values[0]) * np.eye(targets) + mixing, values[1 : 1 + targets]

    def loss(values: Floats) -> tuple[float, Floats]:
        matrix, bias = unpacked(values)
        logits = np.pad(estimates @ matrix + bias, [(0, 0), (classes - targets, 0)])
        logs = special.log_softmax(logits, axis=1)
        errors = (np.exp(logs) - truth)[:, -targets:]
        slopes, mixing, warmth = estimates.T @ errors, values[1 + targets :], values[0] - np.log(2)
        penalty = (warmth**2 + _MIXING_PENALTY * mixing @ mixing) / 2
        return penalty - (truth * logs).sum(), np.concatenate(
            [
                [np.exp(values[0]) * np.trace(slopes) + warmth],
                errors.sum(axis=0),
                may_mix * slopes.ravel() + _MIXING_PENALTY * mixing,
            ]
        )

    start = np.zeros(1 + targets + targets**2)
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 100})
    matrix, bias = unpacked(found.x)
    logits = np.pad(estimates @ matrix + bias, [(0, 0), (classes - targets, 0)])
    left = -special.log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()
    explained = 1 - left / max(special.entr(counts / len(y)).sum(), 1e-9)
    if targets == 1:
        return matrix, bias, explained
    return matrix - matrix.mean(axis=1, keepdims=True), bias - bias.mean(), explained


def bends(
    weights: Floats,
    errors: Floats,
    part: Callable[[Floats], Floats],
    members: csr_array,
    relevance: dict[int, float],
) -> dict[int, Bend]:
    """For each chosen node, a tanh of its sum if that fits better than a line.

    ``errors`` are those for unseen samples. ``part`` gives what some shares of the ``weights``
    add to the estimates for those.
    """
    nodes, ratios = list(relevance), np.array(list(relevance.values()))
    shares = members[nodes].toarray() * ratios[:, None]
    shares /= 1 + shares.sum(axis=0)
    found = {}
    for node, share in zip(nodes, shares, strict=True):
        own = part(share)[:, 0]
        wanted = errors + own
        grid = np.meshgrid(np.quantile(own, _BEND_CENTRES), own.std() * np.array(_BEND_WIDTHS))
        centres, widths = grid[0].ravel(), grid[1].ravel().clip(min=1e-12)
        curves = np.vstack([np.tanh((own - centres[:, None]) / widths[:, None]), own])
        centred = curves - curves.mean(axis=1, keepdims=True)
        heights = centred @ wanted / np.square(centred).sum(axis=1).clip(min=1e-12)
        left = (wanted - heights[:, None] * centred).var(axis=1).clip(min=1e-12)
        best = left.argmin()
        if len(own) / 2 * np.log(left[-1] / left[best]) > _BEND_PRICE:
            found[node] = Bend(share * weights, centres[best], widths[best], heights[best])
            errors = wanted - heights[best] * centred[best]
    return found
