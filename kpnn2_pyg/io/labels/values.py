"""A column of labels as numbers or as classes, and the words in it that stand for no value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from kpnn2_pyg.arguments import name_collection
from kpnn2_pyg.errors import ReadError, advice, brief, preview
from kpnn2_pyg.io.labels.options import LabelOptions
from kpnn2_pyg.io.notes import with_notes
from kpnn2_pyg.io.text.cells import Mask, as_cells, matches
from kpnn2_pyg.io.text.grid import Grid
from kpnn2_pyg.io.text.numbers import CODE, are_missing, like_numbers, merging_names, read_numbers

_GAP = "[[:punct:] ]*"
_SAYS_NONE = (
    "n[./]?a|n[./]d|nan|null|unknown|unk|missing|undetermined|undefined|unspecified|unavailable|"
    f"unreported|(not|no){_GAP}(available|applicable|reported|evaluated|evaluable|assessed|"
    "determined|done|known|specified|stated|given|collected|provided|recorded|measured|tested|"
    r"performed|data|value|info\w*)"
)
_NO_VALUE = (
    rf"(?i)^({_GAP}(data{_GAP})?(({_SAYS_NONE}){_GAP})+(data|values?|supplied)?|\(blank\)|"
    r"(?-i:NaT)|#[A-Z/0]+[!?]|\[[^\d[:punct:] ][^\d\[\]]+\]|'?[-\x{2013}\x{2014}.?]+)$"
)
_INFINITE = r"(?i)^[+-]?inf(inity)?$"

# Makes the error for a message about the label at a position.
ErrorAt = Callable[[str, int], ReadError]
# With more distinct values than this, words among numbers are mistakes and not classes.
_FEW_CLASSES = 10


class _MissingWords:
    """What ``missing=`` said. An empty word among them says that all other words are values."""

    def __init__(self, missing: Iterable[str] | None) -> None:
        given = [missing] if isinstance(missing, str) else missing
        self.words = [] if given is None else name_collection(given, "missing")
        self.is_final = "" in self.words

    def named(self, values: Collection[object]) -> Mask:
        """Per value, whether it is one of the words. A code such as -999 is also -999.0."""
        if not self.words:
            return np.zeros(len(values), dtype=bool)
        cells, words = pd.Series(values, dtype=object), pd.Series(self.words, dtype=object)
        found = cells.isin(words)
        if len(codes := pd.to_numeric(words, errors="coerce").dropna()):
            found |= pd.to_numeric(cells, errors="coerce").isin(codes)
        return found.to_numpy()

    def refuse_doubtful(self, texts: np.ndarray, are_classes: bool, error: ErrorAt) -> None:
        """Among text, ``NA`` or ``unknown`` may be a class. A name may occur only once."""
        counts = Counter(filter(None, texts))
        signs = {"-", "--"} if counts.keys() & {"+", "++", "+++"} else set()
        distinct = as_cells(list(counts))
        doubtful = [
            text
            for text in distinct.filter(matches(distinct, _NO_VALUE)).to_pylist()
            if text not in signs and (are_classes or counts[text] > 1 or not text.isalpha())
        ]
        if doubtful and not self.is_final:
            word = brief(doubtful[0])
            more = f" The same goes for {preview(doubtful[1:])}." if doubtful[1:] else ""
            too = " as well" if self.words else ""
            fault = (
                "{} could be a value or stand for none. Pass `missing={}`{} if it stands for none, "
                "and `missing=''`{} if it is a value.{}"
            )
            raise error(advice(fault, word, word, too, too, more), list(texts).index(doubtful[0]))


def _split_words(texts: np.ndarray) -> tuple[list[str], list[str], list[str]]:
    """The distinct texts: those meant as numbers, those that say there is none, and the rest."""
    distinct = np.array(list(filter(None, dict.fromkeys(texts))), dtype=object)
    cells = as_cells(distinct.tolist())
    numbers = like_numbers(cells)
    gaps = ~numbers & (are_missing(cells) | matches(cells, f"{_NO_VALUE}|{_INFINITE}"))
    return distinct[numbers].tolist(), distinct[gaps].tolist(), distinct[~(numbers | gaps)].tolist()


def label_values(
    grid: Grid, column: int, rows: np.ndarray, options: LabelOptions
) -> tuple[np.ndarray, list[str]]:
    """The values in these ``rows``, and notes."""
    words, as_text = _MissingWords(options.missing), options.as_text
    are_classes = options.samples is not None
    cells = grid.cells(column).to_numpy()
    cells = np.where(words.named(cells), "", cells)
    texts = cells[rows]

    def error(message: str, position: int) -> ReadError:
        return grid.error(message, rows[position])

    numbers, gaps, others = _split_words(texts)
    is_text = any(map(re.compile(CODE).match, numbers)) if as_text is None else as_text
    if numbers and not is_text and not others:
        # Other samples' numbers help to show the decimal mark.
        cells[~like_numbers(as_cells(cells))] = ""
        alone = replace(grid, top=[], body=[pa.chunked_array([as_cells(cells)])] * grid.width)
        values = read_numbers(alone, [column], options.decimal, np.float64)[0][rows]
        if as_text is None and (pair := merging_names(numbers)):
            fault = (
                "{} and {} could be two names or one number. Pass `as_text=True` if they are "
                "names, and `as_text=False` if they are numbers."
            )
            raise error(advice(fault, brief(pair[1]), brief(pair[0])), (texts == pair[1]).argmax())
        are_whole = all(n.lstrip("+-").isalnum() for n in numbers) and np.isfinite(values).all()
        return values.astype(np.int64) if are_whole else values, _read_as_missing(gaps)
    if numbers and not is_text:
        are_measures = len(numbers) > _FEW_CLASSES or any("." in n or "," in n for n in numbers)
        # 2b beside 1 and 2 is a class. A word without a digit may be a gap in a list of ages.
        is_stray = len(numbers) > 2 * len(others) and not re.search(r"\d", "".join(others))
        if (are_measures and len(others) <= len(numbers)) or (is_stray and not words.is_final):
            fault = (
                "{} is not a number, unlike most labels. Correct it, or pass `missing={}` if it "
                "stands for no value, or `as_text=True` if the labels are classes."
            )
            word = brief(others[0])
            raise error(advice(fault, word, word), (texts == others[0]).argmax())
    words.refuse_doubtful(texts, are_classes, error)
    if are_classes or 2 * len(set(texts)) <= len(texts):
        _refuse_two_spellings(texts, error)
    return np.where(texts == "", np.array(None), texts), []


def _read_as_missing(words: list[str]) -> list[str]:
    return [f"Among numbers, {preview(words)} was read as no value."] if words else []


def _refuse_two_spellings(texts: np.ndarray, error: ErrorAt) -> None:
    seen: dict[str, str] = {}
    for text in filter(None, dict.fromkeys(texts)):
        key = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        if (first := seen.setdefault(key, text)) != text:
            raise error(
                f"{brief(text)} is nearly {brief(first)}, and would be a class of its own. Spell "
                "them alike, or tell them apart by more than letter case.",
                (texts == text).argmax(),
            )


def stored_labels(
    labels: pd.Series, missing: Iterable[str] | None = None, as_text: bool | None = None
) -> pd.Series:
    """A column that has a type already, as in h5ad, without its words for no value.

    Numbers that such a word forced into text become numbers again.
    """
    words = _MissingWords(missing)
    if labels.dtype.kind in "iuf":
        named = words.named(labels)
        labels = labels.mask(named) if named.any() else labels
        return labels.map("{:.15g}".format, na_action="ignore") if as_text else labels
    texts = np.where(labels.isna(), "", labels.astype(object).map(str).str.strip())
    named = words.named(texts) & labels.notna().to_numpy()
    texts[named] = ""
    numbers, gaps, others = _split_words(texts)
    has_gaps = bool(gaps or named.any())
    if numbers and not others and (has_gaps if as_text is None else not as_text):
        cells = pd.Series(texts, labels.index, name=labels.name).mask(np.isin(texts, gaps))
        values = pd.to_numeric(cells, errors="coerce")
        is_lossless = values.nunique() == len(numbers) or as_text is False
        if is_lossless and not values[np.isin(texts, numbers)].isna().any():
            return with_notes(values, _read_as_missing(gaps))
    words.refuse_doubtful(
        texts, True, lambda message, _: ReadError(f"Column {brief(labels.name)}: " + message)
    )
    if not named.any():
        return labels
    labels = labels.mask(named)
    is_category = isinstance(labels.dtype, pd.CategoricalDtype)
    return labels.cat.remove_unused_categories() if is_category else labels
