"""Flags that stand for a function's keyword arguments, also in its error messages."""

import inspect
import re
from argparse import Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kpnn2_pyg.errors import Kpnn2Error

# Functions and arguments that messages name, and the flags that stand for them.
_FUNCTIONS = {
    "restore_names with `ignore_case=True`": "--ignore-case",
    "`restore_names=True`": "--restore-names",
    "restore_names": "--restore-names",
    "separate_nodes": "--separate-nodes",
    "map_ids": "--map-ids",
    "`cyclic=True`": "--cyclic",
    "To train without a test, use fit_predictor.": "",
    "`y`": "--labels",
    "`groups`": "--groups",
    "`covariates`": "--covariates",
}
# Only as words of their own, and not within a name such as 'map_ids.csv'.
_FUNCTION = re.compile(rf"(?<!\S)({'|'.join(map(re.escape, _FUNCTIONS))})(?=[.,:;]?(\s|$))")
# `name=value` or `name`; without backticks, name='value' or name=3.
_KEYWORD = re.compile(r"`(\w+)(?:=([^`]*))?`|(?<= )(\w+)=('\w+'|\d+)")


class Parser(ArgumentParser):
    """Refuses a second value for a flag, where argparse would drop the first."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Once)


class _Once(Action):
    def __call__(self, parser: Any, namespace: Namespace, value: Any, flag: Any = None) -> None:
        seen = vars(namespace).setdefault("flags_seen", set())
        if self.dest in seen:
            raise ArgumentError(self, "it is given twice, but takes one value. Give it once.")
        seen.add(self.dest)
        setattr(namespace, self.dest, value)


class Flags:
    """``flags`` maps a keyword to its flag and the flag's argparse settings."""

    def __init__(self, **flags: tuple[str, dict[str, Any]]) -> None:
        self.flags = flags

    def add_to(self, parser: Any) -> None:
        for flag, settings in self.flags.values():
            parser.add_argument(flag, default=None, **settings)

    def given(self, options: Namespace) -> dict[str, Any]:
        values = {key: vars(options)[f[2:].replace("-", "_")] for key, (f, _) in self.flags.items()}
        return {key: value for key, value in values.items() if value is not None}

    def call(self, function: Callable[..., Any], options: Namespace, *args: Any) -> Any:
        """Call with the flags that were given."""
        given, accepted = self.given(options), inspect.signature(function).parameters
        if others := [self.flags[key][0] for key in given if key not in accepted]:
            raise Kpnn2Error(f"{others[0]} does not apply to this kind of file. Leave it out.")
        with self.in_errors():
            return function(*args, **given)

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        try:
            yield
        except Kpnn2Error as error:
            raise type(error)(self.translate(str(error)), error.offenders) from None

    def translate(self, message: str) -> str:
        """A message for the command line."""

        def as_flag(match: re.Match[str]) -> str:
            keyword, value = match[1] or match[3], match[2] or (match[4] or "").strip("'")
            if keyword not in self.flags:
                return match[0]
            flag, settings = self.flags[keyword]
            value = {"True": "yes", "False": "no"}.get(value, value)
            return flag if settings.get("action") == "store_true" else f"{flag} {value}".strip()

        message = _FUNCTION.sub(lambda match: _FUNCTIONS[match[1]], message).rstrip()
        return _KEYWORD.sub(as_flag, message)


def column(text: str) -> str | int:
    """Digits are a position from 0."""
    return int(text) if text.isascii() and text.isdigit() else text


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise ValueError(text)
    return text.lower() == "yes"


def separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


def valued(flag: str, text: str, kind: Any = str, **settings: Any) -> tuple[str, dict[str, Any]]:
    names = {column: "COLUMN", yes_or_no: "yes|no", int: "N", separator: "CHAR", Path: "FILE"}
    shown = None if "choices" in settings else names.get(kind, "NAME")
    return flag, {"help": text, "type": kind, "metavar": shown, **settings}


def switch(flag: str, text: str) -> tuple[str, dict[str, Any]]:
    return flag, {"help": text, "action": "store_true"}
