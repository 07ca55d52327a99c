"""Gradient descent: towards a teacher's outputs, or towards the labels themselves."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kpnn2_pyg.analysis.prediction.lesson import Lesson
from kpnn2_pyg.analysis.prediction.predictor import class_logits
from kpnn2_pyg.analysis.prediction.teacher import Teacher
from kpnn2_pyg.errors import Kpnn2Error
from kpnn2_pyg.registry import Indices

Forward = Callable[[Tensor], Tensor]

_BATCH_SIZE = 96
_NOISE = 0.7
# As shares of the variance of the teacher's output.
_CLOSE_ENOUGH = 0.005
_CHECKS, _VALIDATION_SHARE, _MOST_VALIDATION = 5, 0.15, 2000


class Descent:
    """Trains ``model``, whose ``forward`` takes scaled inputs, on the rows of a lesson."""

    def __init__(
        self, model: nn.Module, forward: Forward, lesson: Lesson, random: np.random.Generator
    ) -> None:
        self.model, self.forward, self.lesson, self.random = model, forward, lesson, random
        self.device = next(model.parameters()).device

    def imitate(self, teacher: Teacher, steps: int, rate: float) -> None:
        """Match ``teacher`` on the samples with noise added, and so on new samples too."""
        rows, width = self.lesson.first, self.lesson.inputs.width
        size = _BATCH_SIZE * width
        pool = _NOISE * torch.from_numpy(self.random.standard_normal(size + 4096, np.float32))

        def error(batch: Indices) -> tuple[Tensor, Tensor]:
            noise = pool[self.random.integers(4096) :][:size].view(-1, width)
            x = (self.lesson.scaled(np.resize(batch, _BATCH_SIZE)) + noise).to(self.device)
            wanted = teacher(x)
            return nn.functional.mse_loss(self.forward(x), wanted), wanted.var(dim=0).mean()

        with torch.no_grad():
            self.model.eval()
            missed, variance = error(next(self._batches(rows, 1)))
        if not missed <= _CLOSE_ENOUGH * variance + 1e-8:
            for _ in self._steps(
                rows, steps, rate, lambda batch: error(batch)[0] / (variance + 1e-8)
            ):
                pass

    def learn(self, steps: int, rate: float, afresh: Callable[[], None] | None) -> None:
        """Fit the labels, and keep the weights that do best on some rows which are set aside.

        Training goes on from the present weights and, with ``afresh``, once more from those that
        this function sets.
        """
        aside, rows = self.lesson.aside, self.lesson.taught
        if len(aside) == 0:
            count = min(math.ceil(_VALIDATION_SHARE * len(rows)), _MOST_VALIDATION)
            aside, rows = np.split(self.random.permutation(rows), [count])
        best, weights = self._losses(aside), copy.deepcopy(self.model.state_dict())
        for start in (None, afresh) if afresh else (None,):
            if start:
                start()
            for step in self._steps(rows, steps, rate, lambda batch: self._loss(batch).mean()):
                if (step + 1) % math.ceil(steps / _CHECKS) and step + 1 < steps:
                    continue
                gains = best - (losses := self._losses(aside))
                if gains.mean() > gains.std() / len(gains) ** 0.5:
                    best, weights = losses, copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(weights)

    def _loss(self, rows: Indices) -> Tensor:
        out = self.forward(self.lesson.scaled(rows).to(self.device))
        y = self.lesson.labels(rows).to(self.device)
        if y.is_floating_point():
            return (out - y).square()[:, 0]
        return nn.functional.cross_entropy(class_logits(out), y, reduction="none")

    @torch.no_grad()
    def _losses(self, rows: Indices) -> Tensor:
        self.model.eval()
        return torch.cat([self._loss(part) for part in self.lesson.inputs.parts(rows)])

    def _steps(
        self, rows: Indices, steps: int, rate: float, loss: Callable[[Indices], Tensor]
    ) -> Iterator[int]:
        """Adam, with a falling rate that is relative to each weight's size at the start."""
        parameters: Any = [p for p in self.model.parameters() if p.requires_grad]
        sizes = [p.detach().abs() + p.detach().square().mean().sqrt() for p in parameters]
        sizes = [size if size.any() else size + 0.1 for size in sizes]
        moves = [torch.zeros_like(p) for p in parameters]
        optimizer = torch.optim.Adam(moves, betas=(0.8, 0.95), eps=1e-12, fused=True)
        for step, batch in enumerate(self._batches(rows, steps)):
            self.model.train()
            optimizer.param_groups[0]["lr"] = rate * min(1 - step / steps, (step + 1) / 10)
            gradients = torch.autograd.grad(loss(batch), parameters, materialize_grads=True)
            for move, gradient in zip(moves, gradients, strict=True):
                move.zero_().grad = gradient.contiguous()
            optimizer.step()
            for parameter, move, size in zip(parameters, moves, sizes, strict=True):
                parameter.detach().addcmul_(move, size)
            yield step
        self.model.eval()
        if not all(parameter.isfinite().all() for parameter in parameters):
            raise Kpnn2Error("Training diverged. Give `model` a bounded activation such as tanh.")

    def _batches(self, rows: Indices, steps: int) -> Iterator[Indices]:
        parts: list[Indices] = []
        for _ in range(steps):
            order = parts or np.array_split(
                self.random.permutation(rows), math.ceil(len(rows) / _BATCH_SIZE)
            )
            *parts, batch = order
            yield batch
