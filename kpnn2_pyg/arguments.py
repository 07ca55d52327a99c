"""Checks on arguments that every part of the library shares."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeGuard, TypeVar

import numpy as np

from kpnn2_pyg.errors import Kpnn2Error, advice, brief, preview

T = TypeVar("T")

# By the expected and the given type: the step that was most likely left out.
_ADVICE = {
    ("Spec", "DataFrame"): " Parse the edges first: parse_layered(edges).",
    ("LayeredSpec", "DataFrame"): " Parse the edges first: parse_layered(edges).",
    ("LayeredSpec", "AdjacencySpec"): " Use parse_layered, or SteadyState for a cyclic prior.",
    ("AdjacencySpec", "DataFrame"): " Parse the edges first: parse_adjacency(edges).",
    ("AdjacencySpec", "LayeredSpec"): " Use parse_adjacency, or HopStack for a layered prior.",
    **{("Module", path): " The path comes first." for path in ("str", "PosixPath", "WindowsPath")},
}


def is_from(value: object, module: str, kind: str) -> bool:
    """``isinstance(value, module.kind)``, without importing a module that is not in use."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def positive_integer(value: object, argument: str) -> int:
    if not is_integer(value) or value < 1:
        raise Kpnn2Error(advice("`{}` must be a positive integer, not {}.", argument, brief(value)))
    return int(value)


def check_choice(value: object, argument: str, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = (
            " or ".join(map(repr, choices)) if len(choices) < 3 else f"one of {preview(choices)}"
        )
        raise Kpnn2Error(advice("`{}=` must be {}, not {}.", argument, listed, brief(value)))


def optional_count(value: object, argument: str) -> int | None:
    if value is not None and not (is_integer(value) and value >= 0):
        raise Kpnn2Error(f"`{argument}` must be None or an integer from 0, not {brief(value)}.")
    return None if value is None else int(value)


def probability(value: object, argument: str) -> float:
    if not (is_integer(value) or isinstance(value, float | np.floating)) or not 0 <= value <= 1:
        raise Kpnn2Error(f"`{argument}` must be a number from 0 to 1, not {brief(value)}.")
    return float(value)


def require(value: object, kind: type[T], argument: str) -> T:
    """``value``, which must be a ``kind``."""
    if not isinstance(value, kind):
        found = type(value).__name__
        advice = _ADVICE.get((kind.__name__, found), "")
        raise Kpnn2Error(f"`{argument}` must be of type {kind.__name__}, not {found}.{advice}")
    return value


def optional(value: object, kind: type[T], argument: str) -> T | None:
    return None if value is None else require(value, kind, argument)


def is_ordered(value: object) -> bool:
    """Whether ``value`` is a flat collection with an order, unlike text, a set or a table."""
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | Set | Mapping)
        and getattr(value, "ndim", 1) == 1
    )


def name_list(names: Any, argument: str) -> list[str]:
    """A one-dimensional collection of names as text, in its own order."""
    if type(names) not in (list, tuple) and (
        not is_ordered(names) or is_from(names, "torch", "Tensor")
    ):
        raise Kpnn2Error(
            f"`{argument}` must be an ordered list of names, such as ['A'], table.columns or "
            f"adata.var_names, not {type(names).__name__}."
        )
    if hasattr(names, "__array__"):
        names = np.asarray(names, dtype=object).tolist()
    return list(map(str, names))


def name_collection(names: object, argument: str) -> list[str]:
    """As `name_list`, but a set is taken too, sorted, and a dict's keys, in order."""
    if isinstance(names, set | frozenset):
        return sorted(map(str, names))
    return name_list(list(names) if isinstance(names, Set) else names, argument)


def repeated(items: Iterable[T]) -> list[T]:
    return [item for item, count in Counter(items).items() if count > 1]
