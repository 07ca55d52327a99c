"""Which row of a file of labels belongs to which sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kpnn2_pyg.data.readers.layout import numbered
from kpnn2_pyg.data.readers.sample_spelling import respelled_samples
from kpnn2_pyg.data.tables import join_samples
from kpnn2_pyg.errors import AlignmentError
from kpnn2_pyg.files.notes import left_out
from kpnn2_pyg.files.source import Source
from kpnn2_pyg.prior.edgelist.mismatch import near_misses

BY_POSITION = "If its rows are in the order of the samples, pass `by_position=True`."


@dataclass(frozen=True)
class Matching:
    """The options are those of `read_labels`."""

    file: Source
    by_position: bool
    skip_absent: bool
    restore_names: bool

    def match(
        self, own: list[str], samples: list[str] | None
    ) -> tuple[list[str] | None, Any, list[str]]:
        """The samples that get a value, the row in ``own`` of each, and notes."""
        notes = []
        if samples is not None and not self.by_position:
            pairs, finding = respelled_samples(samples, own)
            if pairs and not _looks_positional(own, samples):
                if not self.restore_names:
                    raise AlignmentError(
                        f"{self.file.name} names the samples otherwise than the data do. "
                        f"{finding}: spell them alike, or pass `restore_names=True`.",
                        pairs.values(),
                    )
                own = [pairs.get(name, name) for name in own]
                notes.append(f"Samples were matched to {self.file.name} although {finding}.")
            samples = _present(samples, own) if self.skip_absent else samples
        rows = _rows(self.file, own, samples, self.by_position)
        unused = np.delete(np.array(own, dtype=object), rows).tolist()
        return samples, rows, notes + left_out(unused, f"samples that only {self.file.name} has")


def _present(samples: list[str] | None, own: list[str]) -> list[str] | None:
    shared = set(own).intersection(samples or ())
    if not samples or not shared or _looks_positional(own, samples):
        return samples
    if near_misses(set(samples) - shared, set(own) - shared):
        return samples
    return [name for name in samples if name in shared]


def _rows(file: Source, own: list[str], samples: list[str] | None, by_position: bool) -> Any:
    """The file's row for each sample."""
    if samples is not None and not by_position:
        positional = _looks_positional(own, samples)
        fix = BY_POSITION if positional else "Add them, or drop them from the data."
        return join_samples(samples, own, file.name, fix)
    if samples is not None and len(own) != len(samples):
        raise AlignmentError(
            f"{file.name} has {len(own):,} rows for {len(samples):,} samples, so they cannot be "
            "matched by position. Name the samples in it, or say with `header=` whether its "
            "first row is a header."
        )
    if samples is not None and not _are_row_numbers(own) and _misplaced(own, samples):
        raise AlignmentError(
            f"{file.name} names samples, in another order. Leave out `by_position=True`."
        )
    return np.arange(len(own))


def _looks_positional(own: list[str], samples: list[str]) -> bool:
    return len(own) == len(samples) and _are_row_numbers(own)


def _are_row_numbers(names: list[str]) -> bool:
    counted = numbered(len(names) + 1)
    return names in (counted[:-1], counted[1:])


def _misplaced(names: list[str], samples: list[str]) -> bool:
    known = set(samples)
    return any(name != sample for name, sample in zip(names, samples, strict=True) if name in known)
