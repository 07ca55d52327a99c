"""Names as they are drawn."""

import re
import textwrap
from typing import Any

import pandas as pd

# A name is never mathtext or TeX.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
RED, BLUE, GREY, INK = "#b2182b", "#2166ac", "#9aa0a6", "#202124"


class _Wrapper(textwrap.TextWrapper):
    wordsep_re = re.compile(r"(\s+|(?<=[_/-]))")


def printable(name: Any) -> str:
    return "".join(char if char.isprintable() else " " for char in str(name))


def wrapped(name: Any, width: int, lines: int, suffix: str = "") -> str:
    """``name`` in at most ``lines`` lines. It is cut short if need be; ``suffix`` never is."""
    wrapper = _Wrapper(width)
    text = printable(str(name)[: width * lines + 1])
    ending = suffix
    while len(found := wrapper.wrap(text + ending)) > lines and text:
        text, ending = text[:-1].rstrip(), "\N{HORIZONTAL ELLIPSIS}" + suffix
    return "\n".join(found)


def captions(nodes: pd.DataFrame, width: int, lines: int) -> list[str]:
    """For a table indexed by ID, with ``label`` and ``others``. Equal captions get their IDs."""
    others = [f" [+{count}]" if count else "" for count in nodes["others"]]
    plain = pd.Series([wrapped(label, width, lines) for label in nodes["label"]])
    ids = [f" ({printable(node)[-width // 2 - 4 :]})" for node in nodes.index]
    return [
        wrapped(label, width, lines, node * twice + more)
        for label, node, twice, more in zip(
            nodes["label"], ids, plain.duplicated(keep=False), others, strict=True
        )
    ]
