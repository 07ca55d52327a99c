"""A predictor that remembers how its data were prepared, and its use on new data."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from kpnn2_pyg.analysis.prediction.predictor import Predictor
from kpnn2_pyg.analysis.preparation.counts import looks_like_counts
from kpnn2_pyg.analysis.preparation.genes import matched
from kpnn2_pyg.analysis.preparation.normalisation import Normalisation
from kpnn2_pyg.analysis.workflow import CHECKPOINT
from kpnn2_pyg.analysis.workflow.gaps import gap_notes, lacking_inputs
from kpnn2_pyg.analysis.workflow.study import Origin, blocks, negative_share
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import AlignmentError, CheckpointError, Kpnn2Error, advice, preview
from kpnn2_pyg.io.notes import Measurements
from kpnn2_pyg.io.writing import leftovers

# In standard deviations of the training data.
_FAR = 2.0
_ENOUGH = 20


class StoredPredictor(Predictor):
    """A predictor with the `Origin` of its training data. One from `fit_predictor` loads too."""

    origin = Origin()

    @classmethod
    def of(cls, predictor: Predictor, origin: Origin) -> Self:
        with torch.random.fork_rng(devices=[]):
            stored = cls(predictor.spec, len(predictor.targets))
        stored.load_state_dict(predictor.state_dict())
        stored.origin = origin
        return stored.eval()

    @classmethod
    def find(cls, path: Path) -> Self:
        """From a checkpoint, or from the folder of results that holds it."""
        if path.is_dir() and not (path / CHECKPOINT).exists() and leftovers(path):
            raise CheckpointError(
                f"The results in '{path}' are incomplete: fit was stopped while it wrote them, or "
                "is still writing. Let it finish, or run it again."
            )
        return cls.load(path / CHECKPOINT if path.is_dir() else path)

    def get_extra_state(self) -> dict[str, Any]:
        return {**super().get_extra_state(), "origin": self.origin._asdict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.origin = Origin(**state.get("origin", {}))


def predict(
    model: StoredPredictor,
    data: Measurements,
    show: Callable[[str], object] = print,
    *,
    counts: str | None = None,
    fill_missing: bool = False,
) -> pd.DataFrame:
    """A row per sample. With ``fill_missing``, absent inputs are read as their training mean.

    ``show`` is called with each note on how the genes were matched.
    """
    table, inputs, origin = Table.in_memory(data), model.spec.input_nodes, model.origin
    if origin.merging is not None:
        table, matches = matched(table, inputs, origin.ids, origin.merging)
        for match in matches:
            show(match)
    features = set(table.features)
    if len(table) == 0:
        raise Kpnn2Error("The data have no samples. Give at least one.")
    if absent := [name for name in inputs if name not in features]:
        lack = f"The data lack {len(absent):,} of the model's {len(inputs):,} inputs"
        if not fill_missing or len(absent) == len(inputs):
            fix = advice(
                "If they are spelled differently, use <restore_names>. If just a few were not "
                "measured, `fill_missing=True` reads them as their training mean."
            )
            raise AlignmentError(f"{lack}: {preview(absent)}. " + fix, absent)
        warnings.warn(f"{lack}, which are read as their training mean.", stacklevel=2)
    table = _normalised(model, table, counts)
    if difference := _other_scale(model, next(blocks(table, inputs))):
        warnings.warn(
            f"{difference} Check that the data are normalised and scaled as in training.",
            stacklevel=2,
        )
    found = pd.concat(
        [model.predict(block, counts="keep") for block in blocks(table, inputs)]
    ).reset_index()
    for note in gap_notes(lacking_inputs(table, inputs), len(inputs)):
        warnings.warn(note, stacklevel=2)
    return found


def _normalised(model: StoredPredictor, table: Table, counts: str | None) -> Table:
    origin, normalisation = model.origin, model.normalisation
    if origin.counts == "log":  # format 1 has it here only
        normalisation = Normalisation("log", origin.features)
    if (counts, origin.counts, normalisation.method) == (None, None, "keep") and looks_like_counts(
        table
    ):
        fault = advice(
            "The data look like raw counts, but the model was trained on other values. Normalise "
            "them as the training data were; `counts=log` gives log(1 + counts per 10,000). To use "
            "them as they are, pass `counts=keep`."
        )
        raise Kpnn2Error(fault)
    return normalisation.repeat(table, counts)


def _other_scale(model: StoredPredictor, block: pd.DataFrame) -> str | None:
    """What suggests that these samples are not on the scale of the training data."""
    x = torch.from_numpy(np.array(block, np.float32, order="C"))
    distances = model.scaled(x).abs()[x.isfinite() & (model.gain > 0)]
    if len(distances) < _ENOUGH:
        return None
    if distances.median() > _FAR:
        return f"Most values lie over {_FAR:g} standard deviations from their training mean."
    now, then = negative_share(block), model.origin.negative_share
    if then is not None and min(now, then) == 0 and max(now, then) > 0.25:
        return f"{now:.0%} of the values are negative, but {then:.0%} were in training."
    return None
