"""Which axis of a table holds the features."""

from collections.abc import Sequence
from typing import Any

from kpnn2_pyg.errors import Kpnn2Error, brief, preview
from kpnn2_pyg.files.source import Source
from kpnn2_pyg.prior.edgelist.mismatch import CASE, Mismatch
from kpnn2_pyg.prior.spec import input_names, node_names

# One axis must have this many times the other's matches.
_CLEAR_LEAD = 5


class Known:
    """The names of a prior, if one was given."""

    def __init__(self, prior: Any) -> None:
        names = [] if prior is None else node_names(prior)
        if names is None:
            raise Kpnn2Error(
                f"`prior` must be an edge table, a graph or a spec, not {type(prior).__name__}."
            )
        self.prior, self.names = prior, set(names)

    def count(self, axes: Sequence[Sequence[str]]) -> list[int]:
        """Per list, how many names are the prior's; if none has any, how many resemble them."""
        counts = [len(self.names.intersection(names)) for names in axes]
        if self.names and not any(counts):
            keys = set(map(CASE.key, self.names))
            counts = [len(keys.intersection(map(CASE.key, names))) for names in axes]
        return counts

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
                "columns. Say where the features are: `features_in='rows'` or "
                "`features_in='columns'`."
            )
        return in_rows > in_columns


def check_axis(features_in: Any) -> None:
    if features_in not in (None, "rows", "columns"):
        raise Kpnn2Error(f"`features_in=` must be 'rows' or 'columns', not {brief(features_in)}.")
