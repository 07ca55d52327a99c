"""The function that a network is to compute, fitted without a single gradient step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.prediction.predictor import standardised
from kpnn2_pyg.analysis.prediction.regression import Posterior, Spectrum
from kpnn2_pyg.analysis.prediction.relevance import learn_relevance
from kpnn2_pyg.analysis.samples import Samples
from kpnn2_pyg.registry import Indices

# The spectrum costs the cube of the samples or of the inputs, whichever are fewer.
_LARGEST_SPECTRUM, _MOST_VALUES = 2500, 2**24
_BEND_WIDTHS, _BEND_CENTRES = (0.15, 0.3, 0.6, 1.2), (0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9)
_NORMAL_SIZE = (2 / np.pi) ** 0.5
_BEND_PRICE = 5
_MIXING_PENALTY = 3.0


class Bend(NamedTuple):
    """A node that adds ``height * tanh((x @ weights - centre) / width)`` to the output."""

    weights: Floats
    centre: float
    width: float
    height: float


@dataclass
class Teacher:
    """``x @ weights + bias`` for scaled inputs, except that ``bends`` replace their own share.

    ``relevance`` is the variance of each chosen node's weights, over that of all other weights.
    """

    weights: Floats
    bias: Floats
    relevance: dict[int, float]
    bends: dict[int, Bend] = field(default_factory=dict)

    def __call__(self, x: Tensor) -> Tensor:
        out = x @ torch.from_numpy(self.weights).to(x) + torch.from_numpy(self.bias).to(x)
        for weights, centre, width, height in self.bends.values():
            own = x @ torch.from_numpy(weights).to(x)
            out += (height * torch.tanh((own - centre) / width) - own)[:, None]
        return out


class Lesson:
    """The training ``rows``, and what every model that learns from them shares.

    The teacher reads ``first``: all rows or, of very many, a share of each class.
    """

    def __init__(self, samples: Samples, rows: Indices) -> None:
        self.inputs, self.outcome, self.rows = samples.inputs, samples.outcome, rows
        self.classes = self.outcome.classes
        self.mean, self.gain = self.inputs.scaling(rows)
        values, width = self.outcome.values[rows], self.inputs.width
        self.offset, self.spread = 0.0, 1.0
        if self.outcome.classes is None:
            self.offset, self.spread = float(values.mean()), float(values.std()) or 1.0
        most = max(_LARGEST_SPECTRUM, _MOST_VALUES // width * (width <= _LARGEST_SPECTRUM))
        places = np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)
        self.first = rows[np.sort(np.argsort(values, kind="stable")[places])]
        # Standardising blows up inputs that are 0 in most samples. This takes half of that back.
        sizes = (self.inputs[self.first] - self.mean).mul_(self.gain).abs_().nanmean(dim=0)
        self.gain = self.gain * (sizes / _NORMAL_SIZE).nan_to_num(1).sqrt()

    def scaled(self, rows: Indices) -> Tensor:
        return standardised(self.inputs[rows], self.mean, self.gain)

    def labels(self, rows: Indices) -> Tensor:
        """Class codes, or ``[samples, 1]`` of the standardised outcome."""
        values = torch.from_numpy(self.outcome.values[rows])
        if self.outcome.classes is not None:
            return values
        return ((values - self.offset) / self.spread).float()[:, None]

    @cached_property
    def spectrum(self) -> Spectrum:
        y = self.outcome.columns()[self.first]
        spread = np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
        return Spectrum(self.scaled(self.first).numpy(), y / spread)

    def teacher(self, members: Any) -> Teacher:
        """``members`` ``[nodes, inputs]`` holds the nodes to choose among, if any."""
        spectrum, classes = self.spectrum, self.outcome.classes
        y = self.labels(self.first).numpy()
        if len(spectrum.values) and spectrum.y.any():
            fit, chosen = learn_relevance(spectrum, members)
            weights, left_out = fit.weights(), fit.left_out()
            relevance = {node: variance / fit.base for node, variance in chosen.items()}
        else:
            weights = np.zeros((self.inputs.width, spectrum.y.shape[1]))
            left_out, relevance = np.zeros_like(spectrum.y), {}
        bends: dict[int, Bend] = {}
        if classes is not None:
            # A sample that is left out also moves the mean away from itself.
            left_out = left_out + spectrum.y / max(len(y) - 1, 1)
            mixing, bias = _calibration(left_out, y, len(classes))
            weights = weights @ mixing
        else:
            bias = y.mean(axis=0, dtype=float)
            if relevance:
                bends, shift = _bends(fit, members, relevance)
                bias += shift
        return Teacher(weights, bias - spectrum.centre @ weights, relevance, bends)


def _calibration(estimates: Floats, y: Indices, classes: int) -> tuple[Floats, Floats]:
    """The matrix and bias that turn left-out ``estimates`` into logits.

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
    if targets == 1:
        return matrix, bias
    return matrix - matrix.mean(axis=1, keepdims=True), bias - bias.mean()


def _bends(
    fit: Posterior, members: Any, relevance: dict[int, float]
) -> tuple[dict[int, Bend], float]:
    """For each chosen node, a tanh of its sum if that fits left-out samples better than a line.

    Also what they add to the bias.
    """
    nodes, ratios = list(relevance), np.array(list(relevance.values()))
    shares = members[nodes].toarray() * ratios[:, None]
    shares /= 1 + shares.sum(axis=0)
    weights = fit.weights()[:, 0]
    errors = (fit.spectrum.y - fit.left_out())[:, 0]
    bends, shift = {}, 0.0
    for node, share in zip(nodes, shares, strict=True):
        own = fit.left_out_part(share)[:, 0]
        wanted = errors + own
        grid = np.meshgrid(np.quantile(own, _BEND_CENTRES), own.std() * np.array(_BEND_WIDTHS))
        centres, widths = grid[0].ravel(), grid[1].ravel().clip(min=1e-12)
        curves = np.vstack([np.tanh((own - centres[:, None]) / widths[:, None]), own])
        centred = curves - curves.mean(axis=1, keepdims=True)
        heights = centred @ wanted / np.square(centred).sum(axis=1).clip(min=1e-12)
        left = (wanted - heights[:, None] * centred).var(axis=1).clip(min=1e-12)
        best = left.argmin()
        if len(own) / 2 * np.log(left[-1] / left[best]) > _BEND_PRICE:
            offset = fit.spectrum.centre @ (share * weights)
            bends[node] = Bend(share * weights, centres[best] + offset, widths[best], heights[best])
            errors = wanted - heights[best] * curves[best]
            shift += offset + errors.mean()
            errors -= errors.mean()
    return bends, shift
