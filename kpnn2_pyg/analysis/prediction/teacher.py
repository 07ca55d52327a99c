"""The function that a network is to compute, fitted without a single gradient step."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.prediction.lesson import Lesson
from kpnn2_pyg.analysis.prediction.refinement import refined_weights
from kpnn2_pyg.analysis.prediction.relevance import learn_relevance
from kpnn2_pyg.analysis.prediction.shaping import Bend, bends, calibration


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


def fit_teacher(lesson: Lesson, members: Any) -> Teacher:
    """``members`` ``[nodes, inputs]`` holds the nodes to choose among, if any."""
    spectrum, y = lesson.spectrum, lesson.labels(lesson.first).numpy()
    weights = np.zeros((lesson.inputs.width, spectrum.y.shape[1]))
    estimates, relevance, centre = np.zeros_like(spectrum.y), {}, spectrum.centre
    if len(spectrum.values) and spectrum.y.any():
        fit, chosen = learn_relevance(spectrum, members)
        relevance = {node: variance / fit.base for node, variance in chosen.items()}
        if len(lesson.aside):
            weights = refined_weights(fit, lesson.blocks, len(lesson.taught), members)
            x, y = lesson.scaled(lesson.aside).numpy() - centre, lesson.labels(lesson.aside).numpy()
            estimates = x @ weights

            def part(shares: Floats) -> Floats:
                return x @ (shares[:, None] * weights)
        else:
            # A sample that is left out also moves the mean away from itself.
            weights, estimates = fit.weights(), fit.left_out() + spectrum.y / (len(y) - 1)
            part = fit.left_out_part

    if lesson.classes is not None:
        mixing, bias = calibration(estimates, y, len(lesson.classes))
        return Teacher(weights @ mixing, bias - centre @ weights @ mixing, relevance)
    teacher = Teacher(weights, np.zeros(1), relevance)
    if relevance:
        teacher.bends = bends(weights[:, 0], (y - estimates)[:, 0], part, members, relevance)
    errors = lesson.labels(lesson.first) - teacher(lesson.scaled(lesson.first))
    teacher.bias += float(errors.mean())
    return teacher
