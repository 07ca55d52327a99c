"""A simplex's name: its vertices in order, joined by ``|``. A vertex keeps its own name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kpnn2_pyg.arguments import is_ordered
from kpnn2_pyg.registry import Indices, NameRegistry

LAYOUT = "simplicial"

_INTEGER = re.compile(r"-?[0-9]{1,30}")
_VERTEX = re.compile(r"((?:[^\\|]|\\.)*)\|", re.DOTALL)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


def in_vertex_order(names: Iterable[str]) -> list[str]:
    """Integers by value, then other names as text. Nothing but the names decides it."""
    return sorted(names, key=lambda n: (0, int(n), n) if _INTEGER.fullmatch(n) else (1, 0, n))


def simplex_names(vertices: Sequence[str], table: Indices) -> list[str]:
    if table.shape[1] == 1:
        return [vertices[vertex] for vertex in table[:, 0].tolist()]
    escaped = [name.replace("\\", "\\\\").replace("|", "\\|") for name in vertices]
    return list(map("|".join, np.array(escaped, dtype=object)[table].tolist()))


def vertices_of(key: Any, rank: int) -> list[str]:
    """The vertices that a user's key lists, in its own order."""
    if rank == 0:
        return [str(key[0] if isinstance(key, tuple) and len(key) == 1 else key)]
    if isinstance(key, str):
        return [_ESCAPED.sub(r"\1", name) for name in _VERTEX.findall(key + "|")]
    if isinstance(key, frozenset | set):
        return in_vertex_order(map(str, key))
    return list(map(str, key)) if isinstance(key, tuple) or is_ordered(key) else []


def simplex_registry(names: Sequence[str]) -> NameRegistry:
    """The registry of one rank: every simplex is an input, and there are no edges."""
    rows = np.arange(len(names))
    none: dict[str, Any] = dict.fromkeys(("outputs", "sources", "targets", "signs"), ())
    return NameRegistry.build(
        LAYOUT, names, widths=np.ones_like(rows), layers=np.zeros_like(rows), inputs=rows, **none
    )
