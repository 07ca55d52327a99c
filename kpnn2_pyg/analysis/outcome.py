"""What is to be predicted: classes or a quantity, and the comparisons that they make."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.analysis.survival import FollowUp
from kpnn2_pyg.arguments import repeated
from kpnn2_pyg.errors import Kpnn2Error, advice, brief, preview
from kpnn2_pyg.registry import Indices

TASKS = ("classification", "regression")
MAX_CLASSES = 200


class Contrast(NamedTuple):
    """One target of a ranking: its column of the model's output, and ``y`` in the samples used."""

    name: str
    column: int
    used: NDArray[np.bool_]
    y: Floats
    within: str = ""


@dataclass(frozen=True)
class Outcome:
    """Codes into ``classes``, or numbers if there are no classes.

    With ``has_reference``, each class is compared with the first, not with all the others.
    With a ``follow_up``, the numbers are its excess events.
    """

    values: NDArray[Any]
    classes: tuple[str, ...] | None
    name: str
    has_reference: bool = False
    follow_up: FollowUp | None = None

    @classmethod
    def of_survival(cls, follow_up: FollowUp) -> "Outcome":
        everyone = np.arange(len(follow_up.times))
        return cls(follow_up.excess_events(everyone), None, "risk", False, follow_up)

    @property
    def task(self) -> str:
        if self.classes is None:
            return "continuous" if self.follow_up is None else "survival"
        return "binary" if len(self.classes) == 2 else "multiclass"

    def known_from(self, rows: Indices) -> "Outcome":
        """As a model sees it that is trained on these rows."""
        if self.follow_up is None:
            return self
        return replace(self, values=self.follow_up.excess_events(rows))

    @property
    def targets(self) -> tuple[str, ...]:
        """What each column of the model's output stands for. Two classes need one column."""
        if self.classes is None:
            return (self.name,)
        return self.classes[1:] if len(self.classes) == 2 else self.classes

    def columns(self) -> Floats:
        """``[samples, targets]``: 1 for members of a class, or the number itself."""
        if self.classes is None:
            return self.values[:, None].astype(np.float64)
        return np.eye(len(self.classes))[:, -len(self.targets) :][self.values]

    def contrasts(self) -> list[Contrast]:
        """Numbers enter by their normal scores, so that no outlier decides."""
        from scipy.special import ndtri

        everyone = np.ones(len(self.values), dtype=bool)
        if self.follow_up is not None:
            return [Contrast(self.name, 0, everyone, self.values)]
        if self.classes is None:
            _, levels, counts = np.unique(self.values, return_inverse=True, return_counts=True)
            scores = ndtri((counts.cumsum() - counts / 2) / len(levels))[levels]
            return [Contrast(self.name, 0, everyone, scores)]
        controls = self.values == 0 if self.has_reference else everyone
        return [
            Contrast(name, self.targets.index(name), members | controls, members.astype(float))
            for code, name in enumerate(self.classes)
            if code > 0 or not self.has_reference
            for members in [self.values == code]
        ]


def as_outcome(y: pd.Series, task: str | None, reference: Any) -> Outcome:
    """``y`` holds a number or a category for each sample."""
    if task is not None and task not in TASKS:
        raise Kpnn2Error(f"`task` must be one of {preview(TASKS)}, not {brief(task)}.")
    name = "y" if y.name is None else str(y.name)
    codes, levels = pd.factorize(y, sort=True)
    is_categorical = isinstance(y.dtype, pd.CategoricalDtype)
    is_whole = not is_categorical and not (levels.to_numpy(np.float64) % 1).any()
    shown = levels[: MAX_CLASSES + 1].tolist()
    classes = [str(int(v) if is_whole and isinstance(v, float) else v) for v in shown]
    if alike := repeated(name.strip().casefold() for name in classes):
        fault = (
            "`y` spells the class {} in several ways, which differ only in spaces or letter case. "
            "Spell each class in one way."
        )
        raise Kpnn2Error(advice(fault, preview(alike)), alike)
    if len(levels) < 2:
        raise Kpnn2Error(advice("`y` is {} for every sample. It has to vary.", brief(classes[0])))
    if is_categorical and task == "regression":
        fault = (
            "`y` holds categories ({}), but <task='regression'> needs numbers. Convert it with "
            "pd.to_numeric, or leave out `task`."
        )
        raise Kpnn2Error(advice(fault, preview(classes)))
    if task is None and not is_categorical and len(levels) > 2:
        if is_whole and reference is None:
            fault = (
                "`y` holds {:,} different whole numbers, which could be classes or quantities. Say"
                " which: <task='classification'> or <task='regression'>."
            )
            raise Kpnn2Error(advice(fault, len(levels)))
        task = None if is_whole else "regression"
    if task == "regression":
        if reference is not None:
            fault = (
                "`reference` names the control class, but `y` is a quantity. Leave it out, or pass"
                " <task='classification'>."
            )
            raise Kpnn2Error(advice(fault))
        return Outcome(y.to_numpy(np.float64), None, name)
    if len(levels) > MAX_CLASSES:
        fault = (
            "`y` has {:,} classes; the limit is {}. Merge them or, if they are quantities, convert"
            " them with pd.to_numeric and pass <task='regression'>."
        )
        raise Kpnn2Error(advice(fault, len(levels), MAX_CLASSES))
    first = 0 if reference is None else _position(reference, shown, classes)
    order = np.argsort(np.arange(len(classes)) != first, kind="stable")
    has_reference = reference is not None or len(classes) == 2
    return Outcome(order.argsort()[codes], tuple(classes[i] for i in order), name, has_reference)


def _position(reference: Any, levels: list[Any], classes: list[str]) -> int:
    for position, (level, name) in enumerate(zip(levels, classes, strict=True)):
        is_equal = np.isscalar(reference) and reference == level
        if is_equal or str(reference).strip().casefold() == name.strip().casefold():
            return position
    fault = "`reference` is {}, but the classes are {}. Name the one that is the control."
    raise Kpnn2Error(advice(fault, brief(reference), preview(classes)), [reference])
