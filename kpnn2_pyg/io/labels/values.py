"""A column of labels as numbers or as classes."""

import re
import unicodedata
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kpnn2_pyg.arguments import optional
from kpnn2_pyg.errors import ReadError, brief, preview
from kpnn2_pyg.io.labels.missing import MissingWords, split_words
from kpnn2_pyg.io.notes import with_notes
from kpnn2_pyg.io.text.codes import CODE, merging_names
from kpnn2_pyg.io.text.grid import Grid
from kpnn2_pyg.io.text.numbers import as_text_array, like_numbers, read_numbers

# With more distinct values than this, words among numbers are mistakes and not classes.
_FEW_CLASSES = 10


def label_values(
    grid: Grid,
    column: int,
    start: int,
    rows: Any,
    *,
    are_classes: bool,
    missing: Any,
    as_text: bool | None,
    decimal: str | None,
) -> tuple[Any, list[str]]:
    """The values in these ``rows``, which count from ``start``, and notes."""
    words = MissingWords(missing)
    cells = grid.text(column, start).to_numpy()
    cells = np.where(words.named(cells), "", cells)
    texts = cells[rows]

    def error(message: str, position: Any) -> ReadError:
        return grid.error(message, start + rows[position])

    numbers, gaps, others = split_words(texts)
    are_codes = any(map(re.compile(CODE).match, numbers))
    if numbers and not (are_codes if optional(as_text, bool, "as_text") is None else as_text):
        are_measures = len(numbers) > _FEW_CLASSES or any("." in n or "," in n for n in numbers)
        # 2b beside 1 and 2 is a class. A word without a digit may be a gap in a list of ages.
        is_stray = len(numbers) > 2 * len(others) and not re.search(r"\d", "".join(others))
        if not others:
            # Other samples' numbers help to show the decimal mark.
            cells[~like_numbers(as_text_array(cells.tolist()))] = ""
            values = _numbers(grid, column, start, cells, decimal)[rows]
            return _checked_numbers(values, texts, numbers, as_text, error), _read_as_missing(gaps)
        if (are_measures and len(others) <= len(numbers)) or (is_stray and not words.is_final):
            word = brief(others[0])
            raise error(
                f"{word} is not a number, unlike most labels. Correct it, or pass `missing={word}` "
                "if it stands for no value, or `as_text=True` if the labels are classes.",
                (texts == others[0]).argmax(),
            )
    words.refuse_doubtful(texts, are_classes, error)
    if are_classes or 2 * len(set(texts)) <= len(texts):
        _refuse_two_spellings(texts, error)
    return np.where(texts == "", None, texts), []


def _read_as_missing(words: list[str]) -> list[str]:
    return [f"Among numbers, {preview(words)} was read as no value."] if words else []


def _numbers(grid: Grid, column: int, start: int, cells: Any, decimal: str | None) -> Any:
    body = [pa.chunked_array([as_text_array(cells)])] * grid.width
    alone = replace(grid, top=[], body=body, lines=grid.lines[start:])
    return read_numbers(alone, [column], 0, decimal, np.float64)[0]


def _checked_numbers(
    values: Any, texts: Any, numbers: list[str], as_text: bool | None, error: Any
) -> Any:
    if as_text is None and (pair := merging_names(numbers)):
        raise error(
            f"{brief(pair[1])} and {brief(pair[0])} could be two names or one number. Pass "
            "`as_text=True` if they are names, and `as_text=False` if they are numbers.",
            (texts == pair[1]).argmax(),
        )
    are_whole = all(number.lstrip("+-").isalnum() for number in numbers)
    return values.astype(np.int64) if are_whole and np.isfinite(values).all() else values


def _refuse_two_spellings(texts: Any, error: Any) -> None:
    seen: dict[str, str] = {}
    for text in filter(None, dict.fromkeys(texts)):
        key = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if (first := seen.setdefault(key, text)) != text:
            raise error(
                f"{brief(text)} is nearly {brief(first)}, and would be a class of its own. Spell "
                "them alike, or tell them apart by more than letter case.",
                (texts == text).argmax(),
            )


def stored_labels(labels: pd.Series, missing: Any = None, as_text: bool | None = None) -> pd.Series:
    """A column that has a type already, as in h5ad, without its words for no value.

    Numbers that such a word forced into text become numbers again.
    """
    words = MissingWords(missing)
    if labels.dtype.kind in "iuf":
        named = words.named(labels)
        labels = labels.mask(named) if named.any() else labels
        return labels.map("{:.15g}".format, na_action="ignore") if as_text else labels
    texts = np.where(labels.isna(), "", labels.astype(object).map(str).str.strip())
    named = words.named(texts) & labels.notna().to_numpy()
    texts[named] = ""
    numbers, gaps, others = split_words(texts)
    has_gaps = bool(gaps or named.any())
    if numbers and not others and (has_gaps if as_text is None else not as_text):
        cells = pd.Series(texts, labels.index, name=labels.name).mask(np.isin(texts, gaps))
        values = pd.to_numeric(cells, errors="coerce")
        is_lossless = values.nunique() == len(numbers) or as_text is False
        if is_lossless and not values[np.isin(texts, numbers)].isna().any():
            return with_notes(values, _read_as_missing(gaps))
    words.refuse_doubtful(
        texts, True, lambda message, _: ReadError(f"Column {brief(labels.name)}: {message}")
    )
    if not named.any():
        return labels
    labels = labels.mask(named)
    is_category = isinstance(labels.dtype, pd.CategoricalDtype)
    return labels.cat.remove_unused_categories() if is_category else labels
