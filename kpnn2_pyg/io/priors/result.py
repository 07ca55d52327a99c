"""From a reader's columns to its edge table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from kpnn2_pyg.errors import PriorError, preview
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.text.cells import Cells, coded, decoded
from kpnn2_pyg.prior.edgelist.display_labels import with_labels
from kpnn2_pyg.prior.edgelist.edges import ENDS, MAX_EDGES, Edges, encode_names
from kpnn2_pyg.prior.edgelist.merging import merge_repeats


def edge_table(
    file: Source,
    sources: Cells | list[str],
    targets: Cells | list[str],
    attributes: Mapping[str, ArrayLike] | None = None,
    labels: Mapping[str, str] | None = None,
    lines: np.ndarray | None = None,
) -> pd.DataFrame:
    """``sources`` and ``targets`` are text, which may be `coded`; ``lines`` is for errors."""
    size = len(sources)
    if size == 0:
        raise file.error("It holds no edges. Check the file, and any filter that you passed.")
    if size > MAX_EDGES:
        raise file.error(f"It has {size:,} edges; the limit is {MAX_EDGES:,}. Filter it first.")
    ends = coded(sources), coded(targets)
    if not _has_repeats(*ends):
        columns = {**dict(zip(ENDS, map(decoded, ends), strict=True)), **(attributes or {})}
        nodes = {name for end in ends for name in end.dictionary.to_pylist()} if labels else None
        return with_labels(pd.DataFrame(columns, copy=False), labels or {}, nodes)
    names, *places = encode_names(*(end.dictionary for end in ends))
    starts, stops = (p[end.indices.to_numpy()] for p, end in zip(places, ends, strict=True))
    table = pd.DataFrame(attributes or {}, index=pd.RangeIndex(size), copy=False)
    edges = Edges(names, starts, stops, table, dict(labels or {}))
    try:
        return merge_repeats(edges).to_table()
    except PriorError as error:
        place = file.name
        if lines is not None:
            source, target = edges.find(list(error.offenders[0]))
            place += f", lines {preview(lines[(starts == source) & (stops == target)].tolist())}"
        raise PriorError(f"{place}: " + error.message, error.offenders) from None


def _has_repeats(sources: pa.DictionaryArray, targets: pa.DictionaryArray) -> bool:
    keys = sources.indices.to_numpy().astype(np.int64)
    keys *= len(targets.dictionary)
    keys += targets.indices.to_numpy()
    keys.sort()
    return bool((keys[1:] == keys[:-1]).any())
