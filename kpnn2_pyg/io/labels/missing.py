"""Words that stand for no value among labels."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kpnn2_pyg.arguments import name_collection
from kpnn2_pyg.errors import ReadError, brief, preview
from kpnn2_pyg.io.text.grid import flags
from kpnn2_pyg.io.text.numbers import as_text_array, is_missing, like_numbers, matches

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


class MissingWords:
    """What ``missing=`` said. An empty word among them says that all other words are values."""

    def __init__(self, missing: Any) -> None:
        given = [missing] if isinstance(missing, str) else missing
        self.words = [] if given is None else name_collection(given, "missing")
        self.is_final = "" in self.words

    def named(self, values: Any) -> NDArray[np.bool_]:
        """Per value, whether it is one of the words. A code such as -999 is also -999.0."""
        if not self.words:
            return np.zeros(len(values), dtype=bool)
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
        signs = {"-", "--"} if counts.keys() & {"+", "++", "+++"} else set()
        distinct = as_text_array(list(counts))
        doubtful = [
            text
            for text in distinct.filter(matches(distinct, _NO_VALUE)).to_pylist()
            if text not in signs and (are_classes or counts[text] > 1 or not text.isalpha())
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
    distinct = np.array(list(filter(None, dict.fromkeys(texts))), dtype=object)
    cells = as_text_array(distinct.tolist())
    numbers = like_numbers(cells)
    gaps = ~numbers & (flags(is_missing(cells)) | flags(matches(cells, f"{_NO_VALUE}|{_INFINITE}")))
    return distinct[numbers].tolist(), distinct[gaps].tolist(), distinct[~(numbers | gaps)].tolist()
