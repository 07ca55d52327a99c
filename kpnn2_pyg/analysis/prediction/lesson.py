"""The training samples, in the forms that all models of one fold share."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kpnn2_pyg.analysis.prediction.predictor import standardised
from kpnn2_pyg.analysis.prediction.regression import Spectrum
from kpnn2_pyg.analysis.samples import Samples
from kpnn2_pyg.registry import Indices

# The spectrum costs the cube of the samples or of the inputs, whichever are fewer.
_LARGEST_SPECTRUM, _MOST_VALUES = 2500, 2**24
_ASIDE_SHARE, _MOST_ASIDE = 0.1, 2000
_MOST_KEPT_VALUES = 2**27
_NORMAL_SIZE = (2 / np.pi) ** 0.5


class Lesson:
    """Nodes are chosen on the ``first`` rows: all, or of very many a share of each class.

    In that case, the weights are fitted to the ``taught`` rows: all but some set ``aside``.
    """

    def __init__(self, samples: Samples, rows: Indices) -> None:
        self.inputs, self.rows = samples.inputs, rows
        self.outcome = samples.outcome.known_from(rows)
        self.classes, values, width = self.outcome.classes, self.outcome.values, self.inputs.width
        self.offset, self.spread = 0.0, 1.0
        if self.classes is None:
            self.offset, self.spread = float(values[rows].mean()), float(values[rows].std()) or 1.0
        most = max(_LARGEST_SPECTRUM, _MOST_VALUES // width * (width <= _LARGEST_SPECTRUM))
        count = min(int(_ASIDE_SHARE * len(rows)), _MOST_ASIDE)
        self.aside = self._share(rows, count if len(rows) - count > most else 0)
        self.taught = rows[~np.isin(rows, self.aside)]
        self.first = self._share(self.taught, most) if len(self.aside) else rows

        self.mean, gain = self.inputs.scaling(rows)
        # Standardising blows up inputs that are 0 in most samples. This takes half of that back.
        sizes = (self.inputs[self.first] - self.mean).mul_(gain).abs_().nanmean(dim=0)
        self.gain = gain * (sizes / _NORMAL_SIZE).nan_to_num(1).sqrt()
        self._kept: dict[int, np.ndarray] = {}

    def _share(self, rows: Indices, count: int) -> Indices:
        """Spread evenly over the outcome."""
        places = np.linspace(0, len(rows) - 1, count).round().astype(int)
        return rows[np.sort(np.argsort(self.outcome.values[rows], kind="stable")[places])]

    def scaled(self, rows: Indices) -> Tensor:
        return standardised(self.inputs[rows], self.mean, self.gain)

    def labels(self, rows: Indices) -> Tensor:
        """Class codes, or ``[samples, 1]`` of the standardised outcome."""
        values = torch.from_numpy(self.outcome.values[rows])
        if self.classes is not None:
            return values
        return ((values - self.offset) / self.spread).float()[:, None]

    @cached_property
    def _columns(self) -> np.ndarray:
        y = self.outcome.columns()
        seen = y[self.rows]
        return (y - seen.mean(axis=0)) / np.where(np.ptp(seen, axis=0) > 0, seen.std(axis=0), 1)

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.scaled(self.first).numpy(), self._columns[self.first])

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The scaled inputs and outcomes of the ``taught`` rows. Up to 512 MB stay in memory."""
        size = 0
        for number, rows in enumerate(self.inputs.parts(self.taught)):
            x = self._kept[number] if number in self._kept else self.scaled(rows).numpy()
            if (size := size + x.size) <= _MOST_KEPT_VALUES:
                self._kept[number] = x
            yield x, self._columns[rows].astype(np.float32)
