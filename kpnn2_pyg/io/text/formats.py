"""Opening a table by its format: delimited text, a spreadsheet or Parquet."""

import datetime
import io
import unicodedata

import numpy as np
import pyarrow as pa

from kpnn2_pyg.errors import advice, brief, preview
from kpnn2_pyg.io.source import Source
from kpnn2_pyg.io.text.delimited import TOP_ROWS, assemble, columns_of, read_delimited
from kpnn2_pyg.io.text.grid import Grid

MAX_CELLS = 2**30
MAX_SHEET_CELLS = 2**27

Sheet = str | int | None


def is_text(source: Source) -> bool:
    return source.format not in _READERS


def read_grid(
    source: Source,
    sep: str | None = None,
    sheet: Sheet = None,
    *,
    spaces: bool = True,
    matrix: bool = False,
) -> Grid:
    reader = _READERS.get(source.format)
    if sheet is not None and reader is not _read_spreadsheet:
        raise source.error(advice("It is not a spreadsheet. Leave out `sheet=`."))
    return reader(source, sheet) if reader else read_delimited(source, sep, spaces, matrix)


def _read_spreadsheet(source: Source, sheet: Sheet) -> Grid:
    import python_calamine

    try:
        book = python_calamine.load_workbook(io.BytesIO(source.read_bytes()))
        names = book.sheet_names
        wanted = [name for i, name in enumerate(names) if sheet in (None, i, name)]
        chosen = [book.get_sheet_by_name(name, load_merged_cells=False) for name in wanted]
    except python_calamine.CalamineError as cause:
        raise source.damaged(cause, "a spreadsheet") from None
    if sheet is None:
        # A sheet of one column, beside a table, is a note.
        chosen = [page for page in chosen if page.width > 1] or [p for p in chosen if p.height]
    if len(chosen) != 1:
        found = f"no sheet {brief(sheet)}" if sheet is not None else f"{len(chosen)} filled sheets"
        raise source.error(advice("It has {}. Give `sheet=` one of {}.", found, preview(names)))
    (page,) = chosen
    _check_size(source, page.height * page.width, MAX_SHEET_CELLS)
    texts = ([_cell_text(cell) for cell in cells] for cells in page.to_python())
    first_line = (page.start or (0, 0))[0] + 1
    rows = [(line, cells) for line, cells in enumerate(texts, first_line) if any(cells)]
    if not rows:
        raise source.error(advice("The sheet is empty. Choose another with `sheet=`."))
    return assemble(source, rows[:TOP_ROWS], columns_of(rows[TOP_ROWS:], page.width, source), None)


def _cell_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def _read_parquet(source: Source, sheet: Sheet) -> Grid:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pa.py_buffer(source.read_bytes()))
        _check_size(source, file.metadata.num_rows * file.metadata.num_columns, MAX_CELLS)
        table = file.read()
    except (pa.ArrowException, OSError) as cause:
        raise source.damaged(cause, "Parquet") from None
    # pandas stores its index last; a text file would have it first.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    for numbers in (entry for entry in index if isinstance(entry, dict)):
        if numbers["name"] is not None or (numbers["start"], numbers["step"]) != (0, 1):
            values = np.arange(numbers["start"], numbers["stop"], numbers["step"])
            if len(values) == len(table):
                table = table.add_column(0, str(numbers["name"] or ""), pa.array(values))
    names = table.column_names
    order = sorted(range(len(names)), key=lambda column: names[column] not in index)
    header = ["" if names[i].startswith("__index_level_") else names[i].strip() for i in order]
    return Grid(source, [header], [table[i] for i in order], np.arange(len(table) + 1) + 1)


def _check_size(source: Source, cells: int, limit: int) -> None:
    if cells > limit:
        raise source.error(f"It has {cells:,} cells; the limit is {limit:,}. Split it.")


# By extension. Any other file is delimited text.
_READERS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _read_spreadsheet),
    **dict.fromkeys([".parquet", ".pq"], _read_parquet),
}
