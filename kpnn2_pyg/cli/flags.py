"""Flags that stand for a function's keyword arguments, also in its error messages."""

import inspect
from argparse import Action, ArgumentError, ArgumentParser, Namespace, _ActionsContainer
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kpnn2_pyg.errors import Kpnn2Error, Message, Option, options_spelled

T = TypeVar("T")

# Options that are the same flag wherever a message names them. No flag trains without a test.
_SHARED = {
    "ignore_case": "--ignore-case",
    "restore_names": "--restore-names",
    "separate_nodes": "--separate-nodes",
    "map_ids": "--map-ids",
    "cyclic": "--cyclic",
    "y": "--labels",
    "groups": "--groups",
    "covariates": "--covariates",
    "fit_predictor": "",
    "drop_class": " with --drop-class NAME",
}


class Flag(NamedTuple):
    """``settings`` are those of ``add_argument``."""

    name: str
    settings: dict[str, Any]


class Parser(ArgumentParser):
    """Refuses a second value for a flag, where argparse would drop the first."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Once)


class _Once(Action):
    def __call__(self, _: object, namespace: Namespace, value: object, flag: object = None) -> None:
        seen = vars(namespace).setdefault("flags_seen", set())
        if self.dest in seen:
            raise ArgumentError(self, "it is given twice, but takes one value. Give it once.")
        seen.add(self.dest)
        setattr(namespace, self.dest, value)


class Flags:
    """The flag for each keyword argument of a function."""

    def __init__(self, **flags: Flag) -> None:
        self.flags = flags

    def add_to(self, parser: _ActionsContainer) -> None:
        for flag in self.flags.values():
            parser.add_argument(flag.name, default=None, **flag.settings)

    def given(self, options: Namespace) -> dict[str, Any]:
        values = {key: vars(options)[f.name[2:].replace("-", "_")] for key, f in self.flags.items()}
        return {key: value for key, value in values.items() if value is not None}

    def call(self, function: Callable[..., T], options: Namespace, *args: object) -> T:
        """Call with the flags that were given."""
        given, accepted = self.given(options), inspect.signature(function).parameters
        if others := [self.flags[key].name for key in given if key not in accepted]:
            raise Kpnn2Error(f"{others[0]} does not apply to this kind of file. Leave it out.")
        with options_spelled(self.spell):
            return function(*args, **given)

    def spell(self, option: Option) -> str | Option:
        """The option as it is typed, if it is one of these."""
        if (flag := self.flags.get(option.name)) is None:
            return _SHARED.get(option.name, option)
        if not option.value or flag.settings.get("action") == "store_true":
            return flag.name
        return flag.name + " " + {"True": "yes", "False": "no"}.get(option.value, option.value)

    def spelled(self, messages: list[str]) -> list[str]:
        return [Message(message).spelled(self.spell) for message in messages]


def column(text: str) -> str | int:
    """Digits are a position from 0."""
    return int(text) if text.isascii() and text.isdigit() else text


def yes_or_no(text: str) -> bool:
    if text.lower() not in ("yes", "no"):
        raise ValueError(text)
    return text.lower() == "yes"


def separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


_PLACEHOLDERS = {column: "COLUMN", yes_or_no: "yes|no", int: "N", separator: "CHAR", Path: "FILE"}


def valued(flag: str, text: str, kind: Callable[[str], object] = str, **settings: object) -> Flag:
    shown = None if "choices" in settings else _PLACEHOLDERS.get(kind, "NAME")
    return Flag(flag, {"help": text, "type": kind, "metavar": shown, **settings})


def switch(flag: str, text: str) -> Flag:
    return Flag(flag, {"help": text, "action": "store_true"})
