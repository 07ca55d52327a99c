"""The exception family. Messages show a few offenders; the exception holds them all.

A message that advises an option holds it as data, so that the command line can show its flag.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, LiteralString, NamedTuple, Self

_SHOWN = 5
_LONGEST_ITEM = 80
_LONGEST_LIST = 170
_MARKUP = re.compile(r"(`[\w{}]+(?:=[^`]*)?`|<[^>]+>|\{[^}]*\})")


class Option(NamedTuple):
    """An argument or a function that a message names. ``text`` is how it reads in Python."""

    name: str
    value: str
    text: str


Spelling = Callable[[Option], str | Option]


class Message(str):
    """Text that keeps its `Option`s apart from its words, through ``+`` and ``join``."""

    parts: tuple[str | Option, ...]

    def __new__(cls, *pieces: str | Option) -> Self:
        parts = tuple(part for piece in pieces for part in getattr(piece, "parts", [piece]))
        self = super().__new__(cls, "".join(getattr(part, "text", part) for part in parts))
        self.parts = parts
        return self

    def __add__(self, other: str) -> "Message":
        return Message(self, other)

    def __radd__(self, other: str) -> "Message":
        return Message(other, self)

    def join(self, pieces: Iterable[str]) -> "Message":
        return Message(*[part for piece in pieces for part in (self, piece)][1:])

    def spelled(self, spell: Spelling) -> "Message":
        return Message(*(spell(p) if isinstance(p, Option) else p for p in self.parts))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A pickled table holds its notes as plain text, and so opens without this package."""
        return str, (str(self),)


def advice(template: LiteralString, *values: object) -> Message:
    """A message in which `name`, `name=value` and, shown bare, <name> are options.

    Each ``{}`` takes the next value. Only the template is searched, so pass users' names as values.

    >>> from kpnn2_pyg.errors import advice
    >>> advice("Pass `missing={}`.", "'NA'").parts[1]
    Option(name='missing', value="'NA'", text="`missing='NA'`")
    """
    remaining = iter(values)

    def part(token: str) -> str | Option:
        if token.startswith("{"):
            value = next(remaining)
            return value if isinstance(value, str | Option) else token.format(value)
        text = token.format(*(next(remaining) for _ in range(token.count("{"))))
        name, _, value = text[1:-1].partition("=")
        if token.startswith("<"):
            return Option(name, value.strip("'"), text[1:-1])
        return Option(name, value, text)

    return Message(*(part(t) if i % 2 else t for i, t in enumerate(_MARKUP.split(template))))


class Kpnn2Error(ValueError):
    """A mistake in what was passed. All errors of the package derive from this one.

    Parameters
    ----------
    message
        The cause and the fix, with the first few offenders.
    offenders
        The full list of names or edges at fault. It is kept as an attribute.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "P"}))
    >>> try:
    ...     kp.align_inputs(["a"], spec)
    ... except kp.Kpnn2Error as error:
    ...     print(error.offenders)
    ['b']
    """

    def __init__(self, message: str, offenders: Iterable[Any] = ()) -> None:
        super().__init__(str(message))
        self.offenders = list(offenders)
        self._parts = Message(message).parts

    @property
    def message(self) -> Message:
        """The text, with the options that it names as data."""
        return Message(*self._parts)


@contextmanager
def options_spelled(spell: Spelling) -> Iterator[None]:
    """Errors from within name their options as the caller knows them."""
    try:
        yield
    except Kpnn2Error as error:
        raise type(error)(error.message.spelled(spell), error.offenders) from None


class PriorError(Kpnn2Error):
    """The prior is malformed, or lacks a name that was asked for.

    Examples
    --------
    >>> kp.parse_layered(pd.DataFrame({"source": ["a"], "target": "a"}))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    kpnn2_pyg.errors.PriorError: ...
    """


class ReadError(Kpnn2Error):
    """A file is unreadable, malformed or ambiguous. The message names the file and the line.

    Examples
    --------
    >>> kp.read_gmt("absent.gmt")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    kpnn2_pyg.errors.ReadError: ...
    """


class AlignmentError(Kpnn2Error):
    """Data or scores do not line up with the prior's names.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": ["a", "b"], "target": "P"}))
    >>> kp.align_inputs(["a"], spec)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    kpnn2_pyg.errors.AlignmentError: ...
    """


class CheckpointError(Kpnn2Error):
    """A checkpoint is unreadable or belongs to another model.

    Examples
    --------
    >>> kp.load_spec("absent.safetensors")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    kpnn2_pyg.errors.CheckpointError: ...
    """


class ConvergenceError(Kpnn2Error):
    """An iteration did not settle. ``offenders`` are the nodes that were still moving.

    Examples
    --------
    >>> edges = pd.DataFrame({"source": ["L", "A", "B"], "target": ["A", "B", "A"]})
    >>> model = kp.SteadyState(kp.parse_adjacency(edges, outputs=["B"]), max_iter=1)
    >>> model(torch.ones(1, 1))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    kpnn2_pyg.errors.ConvergenceError: ...
    """


def brief(item: Any) -> str:
    """A name, a value or a ``(source, target)`` pair, short enough for a message."""
    if isinstance(item, tuple) and len(item) == 2 and all(isinstance(n, str) for n in item):
        return " -> ".join(map(brief, item))
    text = repr(item)
    return text if len(text) <= _LONGEST_ITEM else text[: _LONGEST_ITEM - 3] + "..."


def preview(items: Sequence[Any]) -> str:
    """The first few items, and how many more there are."""
    shown = [brief(item) for item in items[:_SHOWN]]
    while len(shown) > 1 and sum(map(len, shown)) > _LONGEST_LIST:
        shown.pop()
    more = len(items) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
