"""A column of edge signs as +1, -1 and 0."""

import numpy as np

from kpnn2_pyg.errors import PriorError, brief, preview
from kpnn2_pyg.prior.edgelist.edges import Edges
from kpnn2_pyg.registry import Indices

# The column in which readers put signs.
SIGN = "sign"
UNREADABLE = 2

_UP = "1 1.0 +1 + -> activation activates activate stimulation stimulates positive"
_DOWN = "-1 -1.0 - -| inhibition inhibits inhibit repression represses negative"
_SPELLINGS = {
    **dict.fromkeys(_UP.split(), 1),
    **dict.fromkeys(_DOWN.split(), -1),
    **dict.fromkeys(["0", "0.0", "-0.0", "", "unknown", "?", "na", "n/a", "nan"], 0),
}


def edge_signs(edges: Edges, column: str | None) -> Indices:
    """The sign of each row; 0, for a free weight, where it is missing or no column is named."""
    if column is None:
        return np.zeros(len(edges.sources), dtype=np.int64)
    columns = list(edges.attributes.columns)
    if not isinstance(column, str) or column not in columns:
        raise PriorError(
            f"`sign` must name a column of the prior, but is {brief(column)}. Besides 'source' and "
            f"'target', the prior has {preview(columns) or 'no columns'}."
        )
    values = edges.attributes[column]
    if values.dtype.kind in "if":
        codes, spellings = values.fillna(0).factorize()
    else:
        codes, spellings = values.astype(str).where(values.notna(), "").factorize()
    meanings = [sign_of(str(text)) for text in spellings]
    signs = np.array(meanings, dtype=np.int64)[codes]
    if pairs := edges.pairs(signs == UNREADABLE):
        found = list(map(str, spellings[np.equal(meanings, UNREADABLE)]))
        raise PriorError(
            f"Column {brief(column)} holds {preview(found)}, which is not one sign, for "
            f"{preview(pairs)}. Use 1 or '+', -1 or '-', and 0 or a blank for unknown.",
            pairs,
        )
    return signs


def sign_of(text: str) -> int:
    """Merging joins the values of repeated rows; those that are known must agree."""
    parts = text.lower().replace("\N{MINUS SIGN}", "-").split(";")
    signs = {_SPELLINGS.get(part.strip(), UNREADABLE) for part in parts} - {0}
    return UNREADABLE if len(signs) > 1 else sum(signs)


def count_signs(signs: Indices) -> str:
    down, free, up = np.bincount(signs + 1, minlength=3)
    return f"{up:,} positive, {down:,} negative, {free:,} unknown"
