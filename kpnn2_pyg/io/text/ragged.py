"""Text whose lines hold any number of fields, as in GMT, SIF and GAF."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kpnn2_pyg.io.text.cells import are_empty, start_with
from kpnn2_pyg.io.text.grid import COMMENTS

# How the lines start that are skipped.
NO_FIELDS = (*COMMENTS, "```")


@dataclass(frozen=True)
class Fields:
    """All fields in one Arrow array. Per row: its first field, its field count and its line."""

    values: pa.Array
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    lines: NDArray[np.int64]

    @classmethod
    def split(cls, text: str, tabs: bool = True) -> "Fields":
        """Split at tabs, or else at spaces. Blank lines, comments and empty last fields go."""
        lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").values
        lines = pc.utf8_rtrim_whitespace(lines) if tabs else pc.utf8_trim_whitespace(lines)
        keep = ~(are_empty(lines) | start_with(lines, *NO_FIELDS))
        lines = lines.filter(keep)
        rows = pc.split_pattern(lines, "\t") if tabs else pc.utf8_split_whitespace(lines)
        values = pc.utf8_trim_whitespace(rows.values)
        if '"' in text:
            values = pc.replace_substring_regex(values, '^"(.*)"$', r"\1")
        offsets = rows.offsets.to_numpy().astype(np.int64)
        return cls(values, offsets[:-1], np.diff(offsets), np.flatnonzero(keep) + 1)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | np.ndarray) -> "Fields":
        return Fields(self.values, self.starts[rows], self.counts[rows], self.lines[rows])

    def column(self, position: int) -> pa.Array:
        """This field of every row, which all must have."""
        return self.values.take(self.starts + position)

    def rest(self, position: int) -> tuple[pa.Array, NDArray[np.int64]]:
        """The filled fields from this position on, and the row of each."""
        counts = np.maximum(self.counts - position, 0)
        rows = np.repeat(np.arange(len(self)), counts)
        within = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        values = self.values.take(self.starts[rows] + position + within)
        filled = ~are_empty(values)
        return (values, rows) if filled.all() else (values.filter(filled), rows[filled])

    def below_title(self) -> "Fields":
        """Without the lines of one field at the top."""
        return self[np.cumsum(self.counts > 1) > 0]
