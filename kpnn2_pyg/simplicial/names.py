"""A simplex's name: its vertices in order, joined by ``|``. A vertex keeps its own name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from kpnn2_pyg.arguments import is_ordered
from kpnn2_pyg.registry import Indices, NameRegistry

LAYOUT = "simplicial"

_INTEGER = re.compile(r"-?[0-9]{1,30}")
_VERTEX = re.compile(r"((?:[^\\|]|\\.)*)\|", re.DOTALL)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


def vertex_name(node: object) -> str:
    """A node as text, the same for equal nodes and in every process."""
    return str(node if type(node) in (str, int) else _plain(node))


def _plain(node: object) -> object:
    if isinstance(node, np.integer | np.str_ | np.float64 | Tensor):
        return node.tolist()
    if isinstance(node, frozenset):
        return "{" + ", ".join(in_vertex_order(repr(_plain(item)) for item in node)) + "}"
    return tuple(map(_plain, node)) if type(node) is tuple else node


def in_vertex_order(names: Iterable[str]) -> list[str]:
    """Integers by value, then other names as text. Nothing but the names decides it."""
    return sorted(names, key=lambda n: (0, int(n), n) if _INTEGER.fullmatch(n) else (1, 0, n))


def simplex_names(vertices: Sequence[str], table: Indices) -> list[str]:
    if table.shape[1] == 1:
        return [vertices[vertex] for vertex in table[:, 0].tolist()]
    escaped = [name.replace("\\", "\\\\").replace("|", "\\|") for name in vertices]
    return list(map("|".join, np.array(escaped, dtype=object)[table].tolist()))


def vertices_of(key: Any, rank: int, vertices: NameRegistry) -> list[str]:
    """The vertices that a user's key lists, in its own order."""
    if rank == 0:
        # A tuple of one lists a vertex, unless it is one.
        name = vertex_name(key)
        listed = isinstance(key, tuple) and len(key) == 1 and vertices.find([name])[0] < 0
        return [vertex_name(key[0]) if listed else name]
    if isinstance(key, str):
        return [_ESCAPED.sub(r"\1", name) for name in _VERTEX.findall(key + "|")]
    if isinstance(key, frozenset | set):
        return in_vertex_order(map(vertex_name, key))
    return list(map(vertex_name, key)) if isinstance(key, tuple) or is_ordered(key) else []


def simplex_registry(names: Sequence[str]) -> NameRegistry:
    """The registry of one rank: every simplex is an input, and there are no edges."""
    rows = np.arange(len(names))
    ones, zeros = np.ones_like(rows), np.zeros_like(rows)
    return NameRegistry.build(LAYOUT, names, widths=ones, layers=zeros, inputs=rows)
