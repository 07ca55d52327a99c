"""The exception family. Messages show a few offenders; the exception holds them all."""

from collections.abc import Iterable, Sequence
from typing import Any

_SHOWN = 5
_LONGEST_ITEM = 80
_LONGEST_LIST = 170


class Kpnn2Error(ValueError):
    """A mistake in what was passed. ``offenders`` is the full list of names or edges at fault."""

    def __init__(self, message: str, offenders: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.offenders = list(offenders)


class PriorError(Kpnn2Error):
    """The prior is malformed, or lacks a name that was asked for."""


class ReadError(Kpnn2Error):
    """A file is unreadable, malformed or ambiguous. The message names the file and the line."""


class AlignmentError(Kpnn2Error):
    """Data or scores do not line up with the prior's names."""


class CheckpointError(Kpnn2Error):
    """A checkpoint is unreadable or belongs to another model."""


class ConvergenceError(Kpnn2Error):
    """An iteration did not settle. ``offenders`` are the nodes that were still moving."""


def brief(item: Any) -> str:
    """A name, a value or a ``(source, target)`` pair, short enough for a message."""
    if isinstance(item, tuple) and len(item) == 2 and all(isinstance(n, str) for n in item):
        return " -> ".join(map(brief, item))
    text = repr(item)
    return text if len(text) <= _LONGEST_ITEM else text[: _LONGEST_ITEM - 3] + "..."


def preview(items: Sequence[Any]) -> str:
    """The first few items, and how many more there are."""
    shown = [brief(item) for item in items[:_SHOWN]]
    while len(shown) > 1 and sum(map(len, shown)) > _LONGEST_LIST:
        shown.pop()
    more = len(items) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
