"""A column of text in Arrow, and questions about each of its cells."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Cells: TypeAlias = pa.Array | pa.ChunkedArray
Mask: TypeAlias = NDArray[np.bool_]

_PANDAS_TEXT = pd.Series([""]).dtype


def as_cells(texts: Collection[str]) -> pa.Array:
    return pa.array(texts, pa.string())


def as_mask(condition: Cells) -> Mask:
    """Null is false."""
    filled = condition.fill_null(False) if condition.null_count else condition
    return filled.to_numpy(zero_copy_only=False)


def matches(cells: Cells, pattern: str) -> Mask:
    return as_mask(pc.match_substring_regex(cells, pattern))


def holds(cells: Cells, text: str) -> Mask:
    return as_mask(pc.match_substring(cells, text))


def are_in(cells: Cells, choices: Cells) -> Mask:
    return as_mask(pc.is_in(cells, choices))


def are_empty(cells: Cells) -> Mask:
    return pc.binary_length(cells).to_numpy() == 0


def start_with(cells: Cells, *prefixes: str) -> Mask:
    return np.logical_or.reduce([as_mask(pc.starts_with(cells, prefix)) for prefix in prefixes])


def coded(cells: Cells | Sequence[str]) -> pa.DictionaryArray:
    """Text as one Arrow array of ``indices`` into the ``dictionary`` of its distinct cells."""
    codes = pc.dictionary_encode(as_cells(cells) if isinstance(cells, list) else cells)
    return codes.combine_chunks() if isinstance(codes, pa.ChunkedArray) else codes


def decoded(cells: pa.DictionaryArray) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """A `coded` array as the values of a pandas column."""
    if isinstance(_PANDAS_TEXT, pd.StringDtype):
        return pd.array(cells.dictionary.cast(pa.large_string()).take(cells.indices), _PANDAS_TEXT)
    return cells.dictionary.to_numpy(zero_copy_only=False).take(cells.indices.to_numpy())


def raw_bytes(cells: pa.Array) -> NDArray[np.int8]:
    """The bytes behind the cells. Those outside ASCII are negative."""
    return np.frombuffer(cells.buffers()[2] or b"", np.int8)


def trimmed(cells: pa.Array) -> pa.Array:
    """Without spaces around the cells. Most hold no space at all."""
    return cells if raw_bytes(cells).min(initial=127) > ord(" ") else pc.utf8_trim_whitespace(cells)
