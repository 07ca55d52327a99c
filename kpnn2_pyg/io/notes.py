"""What a reader left out or changed. The notes travel with its result."""

from collections.abc import MutableMapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import pandas as pd

from kpnn2_pyg.errors import preview

if TYPE_CHECKING:
    from anndata import AnnData

Measurements: TypeAlias = "pd.DataFrame | AnnData"
Result = TypeVar("Result", bound="Measurements | pd.Series")

_KEY = "reading_notes"


def _store(result: Result) -> MutableMapping[str, list[str]]:
    return result.attrs if isinstance(result, pd.DataFrame | pd.Series) else result.uns


def notes_of(result: Result) -> list[str]:
    return list(_store(result).get(_KEY, ()))


def with_notes(result: Result, notes: Sequence[str]) -> Result:
    """``result`` itself, holding these notes and no others."""
    _store(result).pop(_KEY, None)
    if notes:
        _store(result)[_KEY] = list(notes)
    return result


def left_out(names: Sequence[object], what: str, fix: str = "") -> list[str]:
    """A note on these names, if there are any."""
    return [f"Left out as {what}: {preview(names)}." + fix] if len(names) else []
