"""The flags for labels, groups and covariates, and reading them from a file or from a column."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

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
    given += [(name, options.covariates_column) for name in _covariate_sources(options)]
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


def read(
    options: Namespace, table: Measurements
) -> tuple[Measurements, pd.Series, pd.Series | None, list[pd.Series]]:
    """The measurements without any column that was read here; labels, groups and covariates."""
    labels, sources = _read(options, table, options.labels, LABELS), _covariate_sources(options)
    groups = None if options.groups is None else read_beside(options, table, options.groups, GROUPS)
    covariates = [read_beside(options, table, name, COVARIATES) for name in sources]
    if isinstance(table, pd.DataFrame):
        found = [(options.labels, labels), (options.groups, groups)]
        for source, values in [*found, *zip(sources, covariates, strict=True)]:
            if values is not None and (not is_file(source) or _same(source, options.data)):
                table = table.drop(columns=[values.name], errors="ignore")
    for source, values in zip(sources, covariates, strict=True):
        values.name = f"{source}: {values.name}" if is_file(source) and values.name else source
    return table, labels, groups, covariates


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


def _covariate_sources(options: Namespace) -> list[str]:
    """Commas separate columns too, as in ``--covariates sex,age``."""
    parts = ([name] if is_file(name) else name.split(",") for name in options.covariates)
    return list(dict.fromkeys(name.strip() for names in parts for name in names if name.strip()))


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
