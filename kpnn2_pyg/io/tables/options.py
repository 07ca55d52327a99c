"""What a reader of measurements is told: the prior's names, and the caller's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

from kpnn2_pyg.errors import Kpnn2Error, advice, preview
from kpnn2_pyg.io.genes.translation import translate
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.text.grid import Column
from kpnn2_pyg.prior.edgelist.mismatch import CASE, Mismatch
from kpnn2_pyg.prior.spec import Spec, input_names, node_names

if TYPE_CHECKING:
    import networkx as nx

Prior: TypeAlias = "pd.DataFrame | nx.DiGraph | Spec"

# One axis must have this many times the other's matches.
_CLEAR_LEAD = 5


class PriorNames:
    """The names of a prior, if one was given."""

    def __init__(self, prior: "Prior | None") -> None:
        names = [] if prior is None else node_names(prior)
        if names is None:
            raise Kpnn2Error(
                f"`prior` must be an edge table, a graph or a spec, not {type(prior).__name__}."
            )
        self.prior, self.names = prior, set(names)
        self._genes: dict[tuple[str, ...], int] = {}

    def count(self, axes: Sequence[Sequence[str]]) -> list[int]:
        """Per list, how many names are the prior's; if none has any, how many stand for one."""
        counts = [len(self.names.intersection(names)) for names in axes]
        if self.names and not any(counts):
            keys = set(map(CASE.key, self.names))
            counts = [len(keys.intersection(map(CASE.key, names))) for names in axes]
        if self.names and not any(counts):
            counts = [self._count_genes(tuple(names)) for names in axes]
        return counts

    def _count_genes(self, names: tuple[str, ...]) -> int:
        if names not in self._genes:
            translated = translate(list(names), input_names(self.prior), None).names
            self._genes[names] = len(self.names.intersection(translated))
        return self._genes[names]

    def best(self, choices: Sequence[list[str]]) -> list[str]:
        """The first of the lists with the highest `count`."""
        counts = self.count(choices)
        return choices[counts.index(max(counts))]

    def features_in_rows(self, file: Source, rows: list[str], columns: list[str]) -> bool:
        if not self.names:
            return False
        in_rows, in_columns = self.count([rows, columns])
        if in_rows == in_columns == 0:
            longer = max(rows, columns, key=len)
            hints = Mismatch(input_names(self.prior), longer, 0).hints
            raise file.error(
                f"Neither its rows ({preview(rows[:3])}) nor its columns ({preview(columns[:3])}) "
                f"are named like the prior's inputs ({preview(input_names(self.prior)[:3])}). "
                + (hints[0] if hints else "Check that the prior is for these data.")
            )
        if max(in_rows, in_columns) < _CLEAR_LEAD * min(in_rows, in_columns):
            raise file.error(
                f"The prior has the names of {in_rows:,} of its rows and {in_columns:,} of its "
                "columns. Say where the features are: "
                + advice("`features_in='rows'` or `features_in='columns'`.")
            )
        return in_rows > in_columns


@dataclass(frozen=True)
class TableOptions:
    """The arguments of `read_table`, checked."""

    known: PriorNames
    features_in: str | None
    index: Column | None
    drop: list[Column]
    keep: set[str]
    annotations: list[str]
    repeats: str | None
    features: list[str] | None
    samples: list[str] | None
    layer: str | None
    decimal: str | None
    sep: str | None
    sheet: str | int | None
