"""Finding the signs among an edge list's columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kpnn2_pyg.errors import Kpnn2Error, brief
from kpnn2_pyg.files.grid import Grid, coded, header_key
from kpnn2_pyg.prior.edgelist.signs import SIGN, UNREADABLE, sign_of
from kpnn2_pyg.registry import Indices

_PAIRS = [("stimulation", "inhibition"), ("is_stimulation", "is_inhibition")]
# These hold signs only if every value is one and some are negative: weights of 1 are not signs.
_SOMETIMES_SIGNS = ("weight", "mor", "effect", "interaction", "mode", "regulation", "type")
_FLAGS = {"1": 1, "1.0": 1, "true": 1, "0": 0, "0.0": 0, "false": 0, "": 0, "na": 0}


def find_signs(
    grid: Grid, start: int, header: list[str] | None, columns: dict[int, Any], sign: Any
) -> Indices | None:
    """A sign per row, or None. With ``sign=False``, a column ``sign`` leaves ``columns``."""

    def read(column: Any, meaning: Callable[[str], int], expected: str) -> Indices:
        cells = coded(grid.text(grid.position(column, header, "sign"), start))
        values = _meanings(cells, meaning)
        if len(bad := np.flatnonzero(values == UNREADABLE)):
            raise grid.error(
                f"{brief(cells[int(bad[0])].as_py())} is not {expected}. Correct it, choose "
                "another column with `sign=`, or read no signs with `sign=False`.",
                start + bad[0],
            )
        return values

    keys = {header_key(header[column]): column for column in columns} if header else {}
    if sign is False:
        columns.pop(keys.get(SIGN, -1), None)
        return None
    if sign is None or sign is True:
        pairs = [(keys[up], keys[down]) for up, down in _PAIRS if up in keys and down in keys]
        sign = keys.get(SIGN, pairs[0] if pairs else None)
    if isinstance(sign, list | tuple):
        if len(sign) != 2:
            raise Kpnn2Error("`sign=` takes one column, or two: activating and inhibiting.")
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


def _meanings(cells: Any, meaning: Callable[[str], int]) -> Indices:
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
