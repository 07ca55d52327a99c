"""Labels, joined to samples by name and turned into numbers."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from kpnn2_pyg.arguments import is_from, is_ordered, name_list, repeated
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import AlignmentError, Kpnn2Error, advice, brief, preview
from kpnn2_pyg.io.labels.joining import join_samples
from kpnn2_pyg.registry import Indices

Classes = tuple[Hashable, ...]

# Rounding may move a label by this share of the range of its column.
_BLUR = 1e-4
_MOST_CLASSES = 100


def encode_labels(
    y: Any, tables: Sequence[Table], classes: Iterable[object] | None
) -> tuple[np.ndarray | None, Classes | None]:
    """The labels in the order of the first table's samples, and what their codes stand for."""
    if y is None:
        if classes is not None:
            raise Kpnn2Error("`classes` gives the codes of labels, so it needs `y`.")
        return None, None
    samples = tables[0].samples
    labels, rows = locate_labels(y, tables)
    frame = labels.to_frame() if isinstance(labels, pd.Series) else labels
    if frame.shape[1] == 0:
        raise Kpnn2Error(advice("`y` has no column. Give it at least one."))
    chosen = frame.iloc[rows].infer_objects()
    blank = np.any([is_blank(column) for _, column in chosen.items()], axis=0)
    if names := [samples[i] for i in np.flatnonzero(blank)]:
        raise AlignmentError(
            advice("<The label> is blank or infinite for sample {}. ", preview(names))
            + "Label those samples, or drop them from the table.",
            names,
        )
    kinds = {dtype.kind for dtype in chosen.dtypes}
    if classes is None and kinds <= set("biuf"):
        values = np.array(chosen.to_numpy(np.float64 if "f" in kinds else np.int64), order="C")
        if "f" in kinds and _suit_float32(values):
            values = values.astype(np.float32)
        return values[:, 0] if labels.ndim == 1 else values, None
    if frame.shape[1] > 1:
        fault = (
            "Class labels need a `y` of one column. Choose one, or turn all of them into numbers."
        )
        raise Kpnn2Error(advice(fault))
    known = _own_classes(frame.iloc[:, 0]) if classes is None else _given_classes(classes)
    codes = {name: code for code, name in enumerate(known)}
    found = chosen.iloc[:, 0].tolist()
    if unknown := [name for name in dict.fromkeys(found) if name not in codes]:
        raise AlignmentError(
            f"The labels hold {preview(unknown)}, which `classes` lacks: it has "
            f"{preview(known) or 'none'}. Add them, or drop those samples.",
            unknown,
        )
    return np.array([codes[name] for name in found], dtype=np.int64), known


def locate_labels(y: Any, tables: Sequence[Table]) -> tuple[pd.Series | pd.DataFrame, Indices]:
    """All of ``y``, and its row for each sample."""
    samples = tables[0].samples
    if isinstance(y, str):
        holder = next((table for table in tables if y in table.annotations), None)
        if holder is None:
            columns = [name for table in tables for name in table.annotations]
            fault = (
                "`y` names {}, but the data's obs columns or sample coordinates are {}. Name one "
                "of those, or pass the labels as a Series."
            )
            raise AlignmentError(advice(fault, brief(y), preview(columns) or "none"), [y])
        y = pd.Series(holder.annotations[y]).set_axis(holder.samples)
        if holder.samples is samples:
            return y, np.arange(len(samples))
    elif isinstance(y, Mapping):
        y = pd.Series(dict(y))
    elif is_from(y, "xarray", "DataArray") and y.ndim in (1, 2) and y.indexes:
        y = y.to_pandas()
    if isinstance(y, pd.Series | pd.DataFrame):
        fix = advice("Index `y` by sample name, or pass <y.to_numpy()> to match it by position.")
        return y, join_samples(samples, name_list(y.index, "y.index"), advice("`y`"), fix)

    if isinstance(y, torch.Tensor):
        y = (y.double() if y.is_floating_point() else y).numpy(force=True)
    if not isinstance(y, pd.Index | pd.api.extensions.ExtensionArray):
        # As objects, or NumPy would turn a NaN among text into the class "nan".
        y = np.asarray(y, dtype=None if hasattr(y, "dtype") else object)
    if y.ndim not in (1, 2) or len(y) != len(samples):
        fault = (
            "`y` must have one row for each of the {:,} samples, not shape {}. A Series or "
            "DataFrame is matched by sample name instead."
        )
        raise AlignmentError(advice(fault, len(samples), list(y.shape)))
    return pd.Series(y) if y.ndim == 1 else pd.DataFrame(y), np.arange(len(samples))


def is_blank(column: pd.Series) -> NDArray[np.bool_]:
    if column.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return ~np.isfinite(column.to_numpy(np.float32, na_value=np.nan))
    blank = column.isna().to_numpy(bool)
    if column.dtype.kind in "biu":
        return blank
    return blank | np.array([isinstance(v, str) and not v.strip() for v in column.tolist()], bool)


def _own_classes(column: pd.Series) -> Classes:
    """Taken from all of ``y``, so that tables which share it share their codes."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return tuple(column.cat.categories.tolist())
    found = column[~is_blank(column)].tolist()
    if odd := [value for value in found if not isinstance(value, str)]:
        raise Kpnn2Error(
            f"Labels must be all numbers, all text or categorical, but hold {preview(odd)}. "
            "Convert them with .astype(...), or list the `classes`.",
            odd,
        )
    return tuple(sorted(set(map(str, found))))


def _given_classes(classes: Any) -> Classes:
    if not is_ordered(classes):
        raise Kpnn2Error(
            "`classes` must be an ordered list, such as another dataset's .classes, not "
            f"{type(classes).__name__}."
        )
    listed = tuple(classes.tolist() if hasattr(classes, "tolist") else classes)
    if twice := repeated(listed):
        raise Kpnn2Error(f"`classes` repeats {preview(twice)}. Name each class once.", twice)
    return listed


def _suit_float32(values: NDArray[np.float64]) -> bool:
    """Whether float32 keeps each column's whole numbers, and the differences between its values."""
    if not values.size:
        return True
    errors = np.abs(values - values.astype(np.float32)).max(axis=0)
    spread = np.ptp(values, axis=0)
    is_whole = (values == values.round()).all(axis=0)
    is_blurred = (errors > _BLUR * spread) & (spread > 0)
    # A measured outcome has too many values for a few that meet by chance to matter.
    is_merged = [
        len(np.unique(levels.astype(np.float32))) < len(levels) <= _MOST_CLASSES
        for levels in map(np.unique, values.T)
    ]
    return not (is_blurred | (is_whole & (errors > 0)) | is_merged).any()
