"""A column of edge signs as +1, -1 and 0."""

from typing import Any

import numpy as np

from kpnn2_pyg.errors import PriorError, brief, preview
from kpnn2_pyg.prior.edges import Edges
from kpnn2_pyg.registry import Indices

_SPELLINGS = {
    **dict.fromkeys(["1", "1.0", "+1", "+", "activation"], 1),
    **dict.fromkeys(["-1", "-1.0", "-", "inhibition"], -1),
    **dict.fromkeys(["0", "0.0", "-0.0", "", "unknown"], 0),
}
_UNREADABLE = 2


def read_signs(edges: Edges, column: Any) -> Indices:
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
    codes, spellings = values.astype(str).where(values.notna(), "").factorize()
    meanings = list(map(_meaning, spellings))
    signs = np.array(meanings, dtype=np.int64)[codes]
    if pairs := edges.pairs(signs == _UNREADABLE):
        found = list(spellings[np.equal(meanings, _UNREADABLE)])
        raise PriorError(
            f"Column {brief(column)} holds {preview(found)}, which is not one sign, for "
            f"{preview(pairs)}. Use 1 or '+', -1 or '-', and 0 or a blank for unknown.",
            pairs,
        )
    return signs


def _meaning(text: str) -> int:
    """`prune` joins the values of repeated rows; those that are known must agree."""
    signs = {_SPELLINGS.get(part.strip().lower(), _UNREADABLE) for part in text.split(";")} - {0}
    return _UNREADABLE if len(signs) > 1 else sum(signs)
