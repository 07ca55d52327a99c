"""From a reader's columns to its edge table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.files.source import Source
from kpnn2_pyg.prior.edges import MAX_EDGES, Edges, encode_names
from kpnn2_pyg.prior.merging import merge_repeats


def _encoded(*ends: Any) -> tuple[Any, Any, Any]:
    """As `encode_names`. Of an end that is encoded already, only the dictionary is looked up."""
    ends = tuple(pa.array(end, pa.string()) if isinstance(end, list) else end for end in ends)
    names, *codes = encode_names(*(getattr(end, "dictionary", end) for end in ends))
    sources, targets = (
        found[end.indices.to_numpy()] if isinstance(end, pa.DictionaryArray) else found
        for found, end in zip(codes, ends, strict=True)
    )
    return names, sources, targets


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
    edges = Edges(
        *_encoded(sources, targets),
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
