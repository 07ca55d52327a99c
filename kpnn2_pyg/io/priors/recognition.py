"""A prior's format by its contents, for files with a general extension such as ``.txt``."""

import re
from itertools import islice

from kpnn2_pyg.io.text.grid import COMMENTS, header_key

# Pairs of headers that tell which way data flows.
DIRECTED_HEADERS = [
    ("source", "target"),
    ("from", "to"),
    ("src", "dst"),
    ("child", "parent"),
    ("gene", "pathway"),
    ("tf", "target"),
    ("regulator", "target"),
]
EXTENDED_SIF = ["participant_a", "interaction_type", "participant_b"]

_LINES = 200
_SIGNATURES = {
    ".gaf": re.compile(r"^!gaf-version", re.MULTILINE),
    ".obo": re.compile(r"^(format-version: |\[Term\]\s*$)", re.MULTILINE),
    ".graphml": re.compile(r"<graphml[\s>]"),
}
_NO_DESCRIPTION = re.compile(r"n/?a|null|none|https?://\S+", re.IGNORECASE)
_DECIMAL = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?")


def first_rows(text: str) -> list[list[str]]:
    """The fields of the first lines that have a tab, without the empty fields at their ends."""
    lines = (found[0] for found in islice(re.finditer(r".+", text), _LINES))
    kept = (line.rstrip() for line in lines if not line.startswith(COMMENTS))
    return [[cell.strip(' "') for cell in line.split("\t")] for line in kept if "\t" in line]


def names_direction(cells: list[str]) -> bool:
    return any(map(set(map(header_key, cells)).issuperset, DIRECTED_HEADERS))


def recognised_format(text: str) -> str | None:
    """The usual extension for this text, unless it may be an edge list."""
    top = text[: 2**16]
    if found := [name for name, signature in _SIGNATURES.items() if signature.search(top)]:
        return found[0]
    rows = first_rows(text)
    if not rows or any(map(names_direction, rows[:10])):
        return None
    if list(map(header_key, rows[0][:3])) == EXTENDED_SIF:
        return ".sif"
    if has_sets_in_columns(rows):
        return ".gmx"
    return ".gmt" if _has_sets_in_rows(rows) else None


def has_sets_in_columns(rows: list[list[str]]) -> bool:
    """Whether the second row is the filler that GMX has in place of descriptions."""
    return len(rows) > 1 and all(map(_NO_DESCRIPTION.fullmatch, rows[1]))


def _has_sets_in_rows(rows: list[list[str]]) -> bool:
    """Each line has its own name, and then no description, or its own and any number of genes."""
    sizes = {len(row) for row in rows}
    if len({row[0] for row in rows}) < len(rows) or max(sizes) < 3:
        return False
    if all(row[1] in ("", row[0]) or _NO_DESCRIPTION.fullmatch(row[1]) for row in rows):
        return True
    # An edge list may lack its last cell in some rows, and SIF repeats its interactions.
    are_ragged = max(sizes) - min(sizes) > 1 or len(sizes) > 2
    are_genes = not any(_DECIMAL.fullmatch(cell) or not cell for row in rows for cell in row[2:])
    return are_ragged and are_genes and len({row[1] for row in rows}) == len(rows)
