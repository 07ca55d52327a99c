"""What a series matrix from GEO says about its samples, above the measurements."""

import numpy as np
import pyarrow as pa

from kpnn2_pyg.io.text.grid import Grid

_PREFIX = "!Sample_"
_ACCESSION = "geo_accession"


def sample_descriptions(grid: Grid) -> Grid | None:
    """A table with a row per sample, and a column for each characteristic and other field."""
    rows = [
        (line, cells[0].removeprefix(_PREFIX), cells[1:])
        for line, cells in zip(grid.lines, grid.top, strict=False)
        if cells[0].startswith(_PREFIX)
    ]
    line, _, names = next((row for row in rows if row[1] == _ACCESSION), (0, "", []))
    if not names:
        return None
    columns = {_ACCESSION: names}
    # Characteristics come first, so that an error offers them. One row may mix several.
    for _, field, cells in sorted(rows, key=lambda row: not row[1].startswith("characteristics")):
        for sample, cell in enumerate(cells[: len(names)]):
            is_keyed = field.startswith("characteristics") and ":" in cell
            title, value = map(str.strip, cell.split(":", 1)) if is_keyed else (field, cell)
            values = columns.setdefault(title, [""] * len(names))
            values[sample] = "; ".join(dict.fromkeys(filter(None, [values[sample], value])))
    filled = {title: values for title, values in columns.items() if any(values)}
    body = [pa.chunked_array([values], pa.string()) for values in filled.values()]
    return Grid(grid.source, [list(filled)], body, np.full(len(names) + 1, line))
