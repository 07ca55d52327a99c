"""The function that a network is to compute, fitted without a single gradient step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.prediction.lesson import Lesson
from kpnn2_pyg.analysis.prediction.refinement import refined_weights
from kpnn2_pyg.analysis.prediction.regression import Posterior
from kpnn2_pyg.analysis.prediction.relevance import learn_relevance, ridge
from kpnn2_pyg.analysis.prediction.shaping import Bend, bends, calibration

_TRUST_POWER = 8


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


class _Trial(NamedTuple):
    """A fit's ``weights``, and its ``estimates`` of the labels ``y`` of samples it has not seen.

    ``part`` gives what some shares of the weights add to the estimates.
    """

    weights: Floats
    estimates: Floats
    y: np.ndarray
    part: Callable[[Floats], Floats]


def fit_teacher(lesson: Lesson, members: csr_array) -> Teacher:
    """``members`` ``[nodes, inputs]`` holds the nodes to choose among, if any."""
    spectrum, y = lesson.spectrum, lesson.labels(lesson.first)
    if not (len(spectrum.values) and spectrum.y.any()):
        return _constant(lesson)
    fit, chosen = learn_relevance(spectrum, members)
    relevance = {node: variance / fit.base for node, variance in chosen.items()}
    weights, estimates, labels, part = trial = _trial(lesson, fit, members)
    if lesson.classes is None:
        teacher = Teacher(weights, np.zeros(1), relevance)
        if relevance:
            errors = (labels - estimates)[:, 0]
            teacher.bends = bends(weights[:, 0], errors, part, members, relevance)
        teacher.bias += float((y - teacher(lesson.scaled(lesson.first))).mean())
        return teacher
    teacher = _for_classes(lesson, trial, relevance)[0]
    if len(lesson.aside) == 0:
        # Where ridge regression leaves little to explain, choosing inputs mostly adds variance.
        plain, explained = _for_classes(lesson, _trial(lesson, ridge(spectrum), members), {})
        trust = max(explained, 0) ** _TRUST_POWER
        teacher.weights += trust * (plain.weights - teacher.weights)
        teacher.bias += trust * (plain.bias - teacher.bias)
    return teacher


def _constant(lesson: Lesson) -> Teacher:
    """Where the inputs or the labels of a fold do not vary."""
    bias = np.zeros(len(lesson.outcome.targets))
    if lesson.classes is not None:
        counts = np.bincount(lesson.outcome.values[lesson.rows], minlength=len(lesson.classes))
        logits = np.log(counts + 0.5)
        bias = logits[1:] - logits[0] if len(bias) == 1 else logits - logits.mean()
    return Teacher(np.zeros((lesson.inputs.width, len(bias))), bias, {})


def _trial(lesson: Lesson, fit: Posterior, members: csr_array) -> _Trial:
    y = lesson.labels(lesson.aside if len(lesson.aside) else lesson.first).numpy()
    if len(lesson.aside) == 0:
        # A sample that is left out also moves the mean away from itself.
        estimates = fit.left_out() + fit.spectrum.y / (len(y) - 1)
        return _Trial(fit.weights(), estimates, y, fit.left_out_part)
    weights = refined_weights(fit, lesson.blocks, len(lesson.taught), members)
    x = lesson.scaled(lesson.aside).numpy() - fit.spectrum.centre
    return _Trial(weights, x @ weights, y, lambda shares: x @ (shares[:, None] * weights))


def _for_classes(
    lesson: Lesson, trial: _Trial, relevance: dict[int, float]
) -> tuple[Teacher, float]:
    """Also the share of the labels' entropy that the estimates explain."""
    mixing, bias, explained = calibration(trial.estimates, trial.y, len(lesson.classes or ()))
    weights = trial.weights @ mixing
    return Teacher(weights, bias - lesson.spectrum.centre @ weights, relevance), explained
