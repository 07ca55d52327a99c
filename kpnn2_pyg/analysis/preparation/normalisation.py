"""Normalising counts in a way that can be repeated on a single new sample."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.preparation.counts import (
    LIKE_COUNTS,
    could_be_counts,
    log_normalised,
    looks_like_counts,
    refuse_negative,
)
from kpnn2_pyg.arguments import check_choice
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import Kpnn2Error, advice, preview

METHODS = ("bulk", "log", "keep")

# The count from which edgeR's and DESeq2's guides take a gene as expressed.
_EXPRESSED = 10
_SMALLEST_CLASS = 2
# A table with fewer genes is a panel, or no sequencing at all, and its owner has to decide.
_GENOME_WIDE = 1000
_NEARLY_ALL = 0.9
_SAMPLES_JUDGED = 200
_OTHER_TOTAL = 0.2


@dataclass(frozen=True)
class Normalisation:
    """``reference`` is the typical count of each well-measured gene, for the method ``"bulk"``.

    ``features`` is how many the training data had.
    """

    method: str = "keep"
    features: int = 0
    reference: dict[str, float] = field(default_factory=dict, repr=False)

    @classmethod
    def fitted(cls, table: Table, counts: str) -> Self:
        check_choice(counts, "counts", "auto", *METHODS)
        method = chosen_method(table) if counts == "auto" else counts
        if method is None:
            raise Kpnn2Error(LIKE_COUNTS)
        reference = _reference(table) if method == "bulk" else {}
        return cls(method, len(table.features), reference)

    @property
    def description(self) -> str:
        if self.method == "log":
            return "log(1 + counts per 10,000)"
        return "log2(1 + counts / size factor), by DESeq2's median of ratios"

    def note(self, was_chosen: bool) -> str:
        if not was_chosen:
            return f"Counts were normalised to {self.description}."
        kind = "bulk samples" if self.method == "bulk" else "single cells"
        text = (
            "The data look like counts of {}, and were normalised to {}. `counts` overrules this."
        )
        return advice(text, kind, self.description)

    def apply(self, table: Table) -> Table:
        if self.method != "bulk":
            return log_normalised(table) if self.method == "log" else table
        refuse_negative(table)
        values = _dense(table)
        values /= self.size_factors(table)[:, None].astype(np.float32)
        return replace(table, matrix=np.log2(values + 1))

    def size_factors(self, table: Table) -> np.ndarray:
        """Per sample, the median ratio of its counts to the reference."""
        shared = table.take(names=self.reference)
        if 2 * len(shared.features) < len(self.reference):
            warnings.warn(
                f"The data have {len(shared.features):,} of the {len(self.reference):,} genes that "
                "measured the depth in training. Give all genes, under the same names.",
                stacklevel=4,
            )
        ratios = _dense(shared) / np.array([self.reference[name] for name in shared.features])
        factors = pd.DataFrame(ratios.T).median().to_numpy(np.float64)
        if shallow := np.array(table.samples, object)[~(factors > 0)].tolist():
            fault = (
                "Sample {} has no count for most of the expressed genes, so its depth is unknown. "
                "Leave it out. For single cells, train with `counts='log'`."
            )
            raise Kpnn2Error(advice(fault, preview(shallow)), shallow)
        return factors

    def unexpressed(self, normalised: Table) -> np.ndarray:
        """Per feature of what `apply` gave, whether bulk counts are too low to say anything."""
        if self.method != "bulk":
            return np.zeros(len(normalised.features), dtype=bool)
        return (normalised.matrix >= np.log2(1 + _EXPRESSED)).sum(axis=0) < _SMALLEST_CLASS

    def repeat(self, table: Table, counts: str | None) -> Table:
        """New samples, treated as those of training unless ``counts`` says otherwise."""
        if counts is None and self.method != "keep" and not could_be_counts(table):
            fault = (
                "The model was trained from raw counts, but these data do not look like counts. "
                "Pass `counts={}` if they are, or `counts='keep'` if they are {}."
            )
            raise Kpnn2Error(advice(fault, repr(self.method), self.description))
        if counts not in (None, self.method):
            check_choice(
                counts, "counts", *dict.fromkeys([self.method.replace("keep", "log"), "keep"])
            )
            return Normalisation(str(counts)).apply(table)
        if self.method == "log" and abs(len(table.features) / self.features - 1) > _OTHER_TOTAL:
            warnings.warn(
                f"Counts are totalled over {len(table.features):,} features, but in training over "
                f"{self.features:,}. Give the same features for the same scale.",
                stacklevel=4,
            )
        return self.apply(table)

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


def chosen_method(table: Table) -> str | None:
    """The method that these values call for, or None if they are counts of an unclear kind."""
    if not looks_like_counts(table):
        return "keep"
    values = _dense(table.take(slice(None, None, len(table) // _SAMPLES_JUDGED + 1)))
    if ((values >= _EXPRESSED).mean(axis=0) >= _NEARLY_ALL).sum() >= _GENOME_WIDE:
        return "bulk"
    # Among the genes that it has at all, a cell has mostly zeros, and low counts for the rest.
    seen = values[:, (values > 0).any(axis=0)]
    is_sparse = (seen == 0).mean() > 0.5 and np.median(seen[seen > 0]) < _EXPRESSED
    return "log" if is_sparse and values.shape[1] >= _GENOME_WIDE else None


def _reference(table: Table) -> dict[str, float]:
    """The geometric mean of each gene that is expressed in at least half of the samples."""
    values = _dense(table)
    chosen = (values >= _EXPRESSED).mean(axis=0) >= 0.5
    if not chosen.any():
        fault = (
            "No gene has {} counts in half of the samples, so these are no bulk counts. Pass "
            "`counts='log'` for single cells, or `counts='keep'` for normalised values."
        )
        raise Kpnn2Error(advice(fault, _EXPRESSED))
    logs = np.log(np.where(values > 0, values, np.nan)[:, chosen], dtype=np.float64)
    names = np.array(table.features, object)[chosen]
    return dict(zip(names, np.exp(np.nanmean(logs, axis=0)).tolist(), strict=True))


def _dense(table: Table) -> np.ndarray:
    """A copy, with NaN for what is not finite."""
    values = np.array(table.frame(), np.float32)
    values[~np.isfinite(values)] = np.nan
    return values
