"""The flags for labels, groups and covariates, and reading them from a file or from a column."""

import copy
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import kpnn2_pyg as kp
from kpnn2_pyg.cli.flags import Flag, Flags, column, switch, valued, yes_or_no
from kpnn2_pyg.cli.inputs import decimal_flag, table_flags
from kpnn2_pyg.errors import brief, options_spelled, preview
from kpnn2_pyg.io.labels.formats import possible_samples
from kpnn2_pyg.io.labels.values import stored_labels
from kpnn2_pyg.io.notes import Measurements, with_notes
from kpnn2_pyg.io.source import Source


class ValueFlags(Flags):
    """Those of `read_labels`, for the values that the flag ``--what`` gives."""

    def __init__(self, what: str) -> None:
        self.name = f"--{what}"
        short = "--" if what == "labels" else f"--{what}-"
        super().__init__(
            column=valued(f"{short}column", f"the column that holds the {what}", column),
            index=valued(f"--{what}-index", "the column that names the samples", column),
            by_position=switch(f"{short}by-position", "the rows are in the order of the samples"),
            missing=valued(
                f"--{what}-missing",
                "a word for no value, such as NA; repeatable",
                metavar="WORD",
                action="append",
            ),
            as_text=valued(f"--{what}-as-text", "whether 1.1 and 1.10 are two names", yes_or_no),
            header=valued(f"--{what}-header", "whether the first row names the columns", yes_or_no),
            decimal=decimal_flag(f"--{what}-decimal"),
            **table_flags(what),
        )


LABELS, GROUPS, COVARIATES = map(ValueFlags, ("labels", "groups", "covariates"))


def add_flags(parser: ArgumentParser) -> None:
    LABELS.add_to(parser.add_argument_group("reading the labels, where the file leaves a doubt"))
    GROUPS.add_to(parser.add_argument_group("reading the groups, where the file leaves a doubt"))
    COVARIATES.add_to(parser.add_argument_group("reading the covariates, likewise"))


def columns_in_data(options: Namespace) -> list[str]:
    """The names under which the data may hold labels, groups and covariates."""
    given = [(options.labels, options.column), (options.groups, options.groups_column)]
    given += [(name, options.covariates_column) for name, _ in _further_sources(options)]
    names = [
        name if not is_file(name) else title if _same(name, options.data) else None
        for name, title in given
        if name is not None
    ]
    return [name for name in names if isinstance(name, str)]


def sample_names(options: Namespace) -> list[str]:
    """The cells of the labels' file. A column of numbers with such a name holds a sample."""
    if not is_file(options.labels) or _same(options.labels, options.data):
        return []
    with options_spelled(LABELS.spell):
        return possible_samples(Source(options.labels), options.labels_sep, options.labels_sheet)


class SampleValues(NamedTuple):
    labels: pd.Series
    groups: pd.Series | None
    covariates: list[pd.Series]
    events: pd.Series | None
    within: pd.Series | None


def read(options: Namespace, table: Measurements) -> tuple[Measurements, SampleValues]:
    """The measurements without any column that was read here, and what is known per sample."""
    labels = _read(options, table, options.labels, LABELS)
    groups = None if options.groups is None else read_beside(options, table, options.groups, GROUPS)
    found = [(options.labels, labels), (options.groups, groups)]
    further: dict[str, list[pd.Series]] = {"--covariates": [], "--event": [], "--within": []}
    for source, flag in _further_sources(options):
        flags = copy.copy(COVARIATES)
        flags.name = flag
        found.append((source, values := read_beside(options, table, source, flags)))
        title = f"{source}: {values.name}" if is_file(source) and values.name else source
        further[flag].append(values.rename(title))
    if isinstance(table, pd.DataFrame):
        for source, read_values in found:
            if read_values is not None and (not is_file(source) or _same(source, options.data)):
                table = table.drop(columns=[read_values.name], errors="ignore")
    events, within = (next(iter(further[flag]), None) for flag in ("--event", "--within"))
    return table, SampleValues(labels, groups, further["--covariates"], events, within)


def use_times_as_labels(options: Namespace) -> None:
    """``--time`` is a column of the labels' file or, without one, of the data."""
    if (options.time is None) != (options.event is None):
        raise kp.Kpnn2Error("--time and --event go together. Give both, or neither.")
    if options.time is None:
        if options.labels is None:
            raise kp.Kpnn2Error("Give --labels, or --time and --event.")
    elif options.labels is None:
        options.labels = options.time
    elif is_file(options.labels) and options.column is None:
        options.column = options.time
    else:
        raise kp.Kpnn2Error(
            "With --time, --labels is the file of that column, and has no --column."
        )


def read_beside(options: Namespace, table: Measurements, name: str, flags: ValueFlags) -> pd.Series:
    """From the file of this name, or from this column of the data or of the labels' file."""
    try:
        return _read(options, table, name, flags)
    except kp.ReadError as error:
        if is_file(name) or not is_file(options.labels):
            raise
        # Labels that are kept as text must not turn an age into categories.
        shared = {k: v for k, v in LABELS.given(options).items() if k != "as_text"}
        try:
            return _from_file(options, options.labels, table, flags, name, shared)
        except kp.ReadError as second:
            raise kp.ReadError(f"{str(error)[:450]} In the labels: {second}") from None


def _further_sources(options: Namespace) -> list[tuple[str, str]]:
    """Each with its flag. Commas separate columns too, as in ``--covariates sex,age``."""
    parts = ([name] if is_file(name) else name.split(",") for name in options.covariates)
    names = dict.fromkeys(name.strip() for names in parts for name in names)
    given = [*((name, "--covariates") for name in names), (options.event, "--event")]
    return [(name, flag) for name, flag in [*given, (options.within, "--within")] if name]


def _read(options: Namespace, table: Measurements, name: str, flags: ValueFlags) -> pd.Series:
    """From the file of this name, or else from this column of the data."""
    if is_file(name):
        return _from_file(options, name, table, flags, None, {})
    no_file = f"{flags.name} {brief(name)} is no file"
    if "column" in flags.given(options):
        raise kp.ReadError(f"{no_file}, so it has no {flags.flags['column'].name}. Check its name.")
    if not isinstance(table, pd.DataFrame):
        if name not in table.obs:
            columns = preview(list(table.obs)) or "none"
            raise kp.ReadError(f"{no_file}, nor a column of the data's obs, which has {columns}.")
        return flags.call(stored_labels, options, table.obs[name])
    layout = {"sep": options.data_sep, "sheet": options.data_sheet, "decimal": options.decimal}
    try:
        return _from_file(options, options.data, table, flags, name, layout | {"by_position": True})
    except kp.Kpnn2Error as error:
        if name in table.columns:  # a row, where features are in rows
            return flags.call(stored_labels, options, with_notes(table[name], []))
        raise kp.ReadError(f"{no_file}, so it was sought in the data. {error}") from None


def _from_file(
    options: Namespace,
    path: str,
    table: Measurements,
    flags: ValueFlags,
    title: str | None,
    defaults: dict[str, Any],
) -> pd.Series:
    """The values of those samples that the file has. ``title`` is a column given by the flag."""
    settings, shown = defaults | flags.given(options), dict(flags.flags)
    if title is not None:
        settings["column"], shown["column"] = title, Flag(flags.name, {})
    with options_spelled(Flags(**shown).spell):
        return kp.read_labels(path, table, skip_absent=True, **settings)


def is_file(name: str) -> bool:
    path = os.path.expanduser(name)
    return os.path.exists(path) and not os.path.isdir(path)


def _same(first: str, second: str) -> bool:
    return is_file(second) and Path(first).expanduser().samefile(Path(second).expanduser())
