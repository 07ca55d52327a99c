"""What a reader left out or changed. The notes travel with its result."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from kpnn2_pyg.errors import preview

_KEY = "reading_notes"


def _store(result: Any) -> Any:
    return result.attrs if isinstance(result, pd.DataFrame | pd.Series) else result.uns


def notes_of(result: Any) -> list[str]:
    """The notes of a DataFrame, a Series or an AnnData."""
    return list(_store(result).get(_KEY, ()))


def with_notes(result: Any, notes: Sequence[str]) -> Any:
    """``result`` itself, holding these notes and no others."""
    _store(result).pop(_KEY, None)
    if notes:
        _store(result)[_KEY] = list(notes)
    return result


def left_out(names: Sequence[Any], what: str, advice: str = "") -> list[str]:
    """A note on these names, if there are any."""
    return [f"Left out as {what}: {preview(names)}.{advice}"] if len(names) else []
