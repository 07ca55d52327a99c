"""A fit to some of the samples, carried on with all of them by conjugate gradients."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import chdtri, expit

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.prediction.regression import Posterior

Blocks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]

_STEPS = 10
_MAIN_DIRECTIONS = 200


def refined_weights(fit: Posterior, blocks: Blocks, samples: int, members: csr_array) -> Floats:
    """The posterior mean for the centred ``(x, y)`` that each call of ``blocks`` goes through.

    More samples show more of what matters, so in between the variances are raised for the inputs
    and the rows of ``members`` that stand out.
    """
    variances = fit.variances()
    weights = _solved(fit, blocks, samples, variances, fit.weights())
    # An input's quality is its weight over its variance, and most show only the base variance.
    targets, sparsity = weights.shape[1], _sparsity(fit, samples, variances)
    ratio = np.square(weights / variances[:, None]).mean(axis=1) / sparsity
    usual = max(np.median(ratio[ratio > 0]) * targets / chdtri(targets, 0.5), 1e-9)
    variances = variances + max((usual - 1) / np.median(sparsity), -0.9 * fit.base)
    variances += _further(ratio / usual, 1, targets) * usual / sparsity
    if members.shape[0]:
        sizes = np.diff(members.indptr).clip(min=1)
        nodes = _further(members @ ratio / usual / sizes, sizes, targets) * usual
        variances += members.multiply(nodes[:, None]).max(axis=0).toarray().ravel() / sparsity
    return _solved(fit, blocks, samples, variances, weights)


def _sparsity(fit: Posterior, samples: int, variances: Floats) -> Floats:
    """As in `Posterior`, if inputs were independent apart from their main directions."""
    squares = fit.spectrum.squares
    lesser = min(_MAIN_DIRECTIONS, squares.shape[1] // 10)
    energy = squares[:, : squares.shape[1] - lesser].sum(axis=1) * samples / len(fit.spectrum.x)
    free = 1.0
    for _ in range(_STEPS):
        sparsity = 1 / (fit.noise / (free * energy + 1e-9) + variances)
        free = (free + max(1 - variances @ sparsity / samples, 0)) / 2
    return sparsity


def _further(ratio: Floats, sizes: Any, targets: int) -> Floats:
    """The excess of ``ratio`` over 1, times the probability that it is no chance."""
    ratio = np.maximum(ratio, 1)
    gain = sizes * targets / max(targets - 1, 1) / 2 * (ratio - 1 - np.log(ratio))
    price = np.log(len(ratio) / (1 + np.count_nonzero(gain > np.log(len(ratio)))))
    return expit(gain - price) * (ratio - 1)


def _solved(
    fit: Posterior, blocks: Blocks, samples: int, variances: Floats, start: Floats
) -> Floats:
    """Ridge regression with a penalty per input. The first fit's spectrum is the preconditioner."""
    spectrum, penalty = fit.spectrum, (fit.noise / variances)[:, None]
    growth = samples / len(spectrum.x)
    main = spectrum.inputs[:, -_MAIN_DIRECTIONS:] * np.sqrt(growth)
    diagonal = penalty + growth * spectrum.squares[:, :-_MAIN_DIRECTIONS].sum(axis=1, keepdims=True)
    inner = np.linalg.inv(np.eye(main.shape[1]) + main.T @ (main / diagonal))

    def preconditioned(values: Floats) -> Floats:
        return (values - main @ (inner @ (main.T @ (values / diagonal)))) / diagonal

    def pull(weights: Floats, has_outcome: bool) -> Floats:
        narrow = weights.astype(np.float32)
        total = sum(x.T @ (y * has_outcome - x @ narrow) for x, y in blocks())
        return total - penalty * weights

    weights, residual = start, pull(start, True)
    direction = preconditioned(residual)
    size = (residual * direction).sum(axis=0)
    for _ in range(_STEPS):
        change = pull(direction, False)
        length = size / (-(direction * change).sum(axis=0)).clip(min=1e-300)
        weights, residual = weights + length * direction, residual + length * change
        towards = preconditioned(residual)
        previous, size = size, (residual * towards).sum(axis=0)
        direction = towards + size / previous.clip(min=1e-300) * direction
    return weights
