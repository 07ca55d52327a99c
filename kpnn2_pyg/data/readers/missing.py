"""Words that stand for no value among labels."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kpnn2_pyg.arguments import name_collection
from kpnn2_pyg.errors import ReadError, brief, preview
from kpnn2_pyg.files.numbers import MISSING, as_text_array, like_numbers

_NO_VALUE = re.compile(
    r"[\W_]*(n[./]?a|nan|null|unknown|unk|missing|undetermined|unspecified|unavailable|"
    r"(not|no)[\W_]*(available|applicable|reported|evaluated|evaluable|assessed|determined|done|"
    r"known|specified|collected|provided|recorded|measured|tested|performed|data|value|info\w*)"
    r")[\W_]*|\[[^\W\d][^\d\[\]]+\]|'?[-\N{EN DASH}\N{EM DASH}.?]+",
    re.IGNORECASE,
)


class MissingWords:
    """What ``missing=`` said. An empty word among them says that all other words are values."""

    def __init__(self, missing: Any) -> None:
        given = [missing] if isinstance(missing, str) else missing
        self.words = [] if given is None else name_collection(given, "missing")
        self.is_final = "" in self.words

    def named(self, values: Any) -> NDArray[np.bool_]:
        """Per value, whether it is one of the words. A code such as -999 is also -999.0."""
        cells, words = pd.Series(values, dtype=object), pd.Series(self.words, dtype=object)
        found = cells.isin(words)
        if len(codes := pd.to_numeric(words, errors="coerce").dropna()):
            found |= pd.to_numeric(cells, errors="coerce").isin(codes)
        return found.to_numpy()

    def refuse_doubtful(
        self, texts: Any, are_classes: bool, error: Callable[[str, int], ReadError]
    ) -> None:
        """Among text, ``NA`` or ``unknown`` may be a class. A name may occur only once."""
        counts = Counter(filter(None, texts))
        signs = {"-", "--"} if any(set(text) == {"+"} for text in counts) else set()
        doubtful = [
            text
            for text, count in counts.items()
            if _NO_VALUE.fullmatch(text)
            and text not in signs
            and (are_classes or count > 1 or not text.isalpha())
        ]
        if doubtful and not self.is_final:
            word = brief(doubtful[0])
            more = f" The same goes for {preview(doubtful[1:])}." if doubtful[1:] else ""
            too = " as well" if self.words else ""
            raise error(
                f"{word} could be a value or stand for none. Pass `missing={word}`{too} if it "
                f"stands for none, and `missing=''`{too} if it is a value.{more}",
                list(texts).index(doubtful[0]),
            )


def split_words(texts: Any) -> tuple[list[str], list[str], list[str]]:
    """The distinct texts: those meant as numbers, those that say there is none, and the rest."""
    distinct = [text for text in dict.fromkeys(texts) if text]
    numbers: list[str] = []
    gaps: list[str] = []
    others: list[str] = []
    for text, is_number in zip(distinct, like_numbers(as_text_array(distinct)), strict=True):
        is_gap = not is_number and (text in MISSING or _NO_VALUE.fullmatch(text))
        (gaps if is_gap else numbers if is_number else others).append(text)
    return numbers, gaps, others
