"""From a reader's columns to its edge table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.files.source import Source
from kpnn2_pyg.prior.edges import MAX_EDGES, Edges
from kpnn2_pyg.prior.merging import merge_repeats


def edge_table(
    file: Source,
    sources: Any,
    targets: Any,
    attributes: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    lines: Any = None,
) -> pd.DataFrame:
    """``sources`` and ``targets`` are lists or Arrow arrays of text; ``lines`` is for errors."""
    size = len(sources)
    if size == 0:
        raise file.error("It holds no edges. Check the file, and any filter that you passed.")
    if size > MAX_EDGES:
        raise file.error(f"It has {size:,} edges; the limit is {MAX_EDGES:,}. Filter it first.")
    ends = pa.chunked_array([*_chunks(sources), *_chunks(targets)], pa.string()).dictionary_encode()
    names = ends.chunks[-1].dictionary
    order = pc.sort_indices(names).to_numpy()
    codes = np.argsort(order)[np.concatenate([chunk.indices for chunk in ends.chunks])]
    edges = Edges(
        names.take(order).to_numpy(zero_copy_only=False),
        codes[:size],
        codes[size:],
        pd.DataFrame(attributes or {}, index=pd.RangeIndex(size)),
        dict(labels or {}),
    )
    try:
        return merge_repeats(edges).to_table()
    except PriorError as error:
        place = file.name
        if lines is not None:
            source, target = edges.find(list(error.offenders[0]))
            rows = (edges.sources == source) & (edges.targets == target)
            place += f", lines {preview(lines[rows].tolist())}"
        raise PriorError(f"{place}: {error}", error.offenders) from None


def _chunks(values: Any) -> list[Any]:
    column = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    return column.cast(pa.string()).chunks
