"""Finding the signs among an edge list's columns."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from kpnn2_pyg.errors import Kpnn2Error, advice
from kpnn2_pyg.io.text.cells import coded
from kpnn2_pyg.io.text.grid import Column, Grid, header_key
from kpnn2_pyg.prior.edgelist.signs import SIGN, UNREADABLE, sign_of
from kpnn2_pyg.registry import Indices

_PAIRS = [("stimulation", "inhibition"), ("is_stimulation", "is_inhibition")]
# These hold signs only if every value is one and some are negative: weights of 1 are not signs.
_SOMETIMES_SIGNS = ("weight", "mor", "effect", "interaction", "mode", "regulation", "type")
_FLAGS = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0, "": 0, "na": 0}


def find_signs(
    grid: Grid, columns: dict[int, pa.DictionaryArray], sign: Column | Sequence[Column] | None
) -> Indices | None:
    """A sign per row, or None. With ``sign=False``, a column ``sign`` leaves ``columns``."""

    def read(column: Column, meaning: Callable[[str], int], expected: str) -> Indices:
        cells = coded(grid.cells(grid.position(column, "sign")))
        values = _meanings(cells, meaning)
        fault = (
            "{} is not {}. Correct it, choose another column with `sign=`, or read no signs with "
            "`sign=False`."
        )
        grid.refuse(cells, values == UNREADABLE, fault, expected)
        return values

    keys = {header_key(grid.titles[column]): column for column in columns} if grid.titles else {}
    if sign is False:
        columns.pop(keys.get(SIGN, -1), None)
        return None
    if sign is None or sign is True:
        pairs = [(keys[up], keys[down]) for up, down in _PAIRS if up in keys and down in keys]
        sign = keys.get(SIGN, pairs[0] if pairs else None)
    if isinstance(sign, Sequence) and not isinstance(sign, str):
        if len(sign) != 2:
            raise Kpnn2Error(advice("`sign=` takes one column, or two: activating and inhibiting."))
        up, down = (read(column, _flag, "0 or 1") for column in sign)
        return up - down
    if sign is not None:
        return read(sign, _sign_or_number, "a sign, such as 1, -1, '+', '-' or a blank")
    for key in _SOMETIMES_SIGNS:
        if key in keys and len(columns[keys[key]].dictionary) < 20:
            signs = _meanings(columns[keys[key]], _unit_sign)
            if signs.min() == -1 and signs.max() < UNREADABLE:
                return signs
    return None


def _meanings(cells: pa.DictionaryArray, meaning: Callable[[str], int]) -> Indices:
    meanings = np.array([meaning(text) for text in cells.dictionary.to_pylist()], dtype=np.int64)
    return meanings[cells.indices.to_numpy()]


def _flag(text: str) -> int:
    return _FLAGS.get(text.lower(), UNREADABLE)


def _unit_sign(text: str) -> int:
    number = _number(text)
    return sign_of(text) if number is None else int(number) if number in (-1, 0, 1) else UNREADABLE


def _sign_or_number(text: str) -> int:
    number = _number(text)
    return sign_of(text) if number is None else int(np.sign(number))


def _number(text: str) -> float | None:
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return number if np.isfinite(number) else None
