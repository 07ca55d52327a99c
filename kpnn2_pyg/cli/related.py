"""Noticing that samples share a donor, where the command does not say so."""

import re
import shlex
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

import pandas as pd

from kpnn2_pyg.cli.labels import GROUPS, LABELS, is_file, read_beside
from kpnn2_pyg.errors import Kpnn2Error, brief, options_spelled, preview
from kpnn2_pyg.io.labels.formats import possible_titles
from kpnn2_pyg.io.notes import Measurements
from kpnn2_pyg.io.source import Source

if TYPE_CHECKING:
    from kpnn2_pyg.analysis.workflow.study import Study

# Whole titles such as "Donor ID" or "bcr_patient_barcode", but not "donor_age".
_INDIVIDUAL = re.compile(
    r"(.* )?(donor|patient|subject|individual|ind|indiv|participant|person|volunteer|animal|mouse"
    r"|rat|pig|monkey|litter|cell ?line|sample|orig ident)s?"
    r"( ?(id|ids|identifier|no|nr|num|number|name|code|barcode|uuid))?( ch1)?"
)


def check_groups(options: Namespace, table: Measurements, study: "Study") -> list[str]:
    """Ask for a decision if a column such as ``donor`` repeats. Note one that joins the groups."""
    found = {} if options.no_groups else _sources(options, table, study.labels)
    if study.groups is not None:
        return [
            f"Several groups share one value of {brief(title)}. If that is their donor or the "
            "like, they are not independent and q is too small: pass --groups "
            f"{shlex.quote(title)}."
            for title, values in found.items()
            if study.groups.groupby(values).nunique().mean() > 1
            and values.groupby(study.groups).nunique().max() == 1
        ]
    if not found:
        return []
    title, *others = sorted(found, key=lambda title: found[title].nunique())
    raise Kpnn2Error(
        f"The column {brief(title)} has {found[title].nunique():,} different values for "
        f"{len(found[title]):,} samples{f' ({preview(others)} repeats too)' if others else ''}, so "
        "some samples seem to share a source. Counted as independent, they give false discoveries. "
        f"Pass --groups {shlex.quote(title)} to count each source once, or --no-groups if the "
        "samples are independent."
    )


def _sources(options: Namespace, table: Measurements, labels: pd.Series) -> dict[str, pd.Series]:
    """The columns that name an individual, and repeat among the labelled samples."""
    found = {}
    for title in _titles(options, table):
        words = re.sub(r"[\W_]+", " ", re.sub("(?<=[a-z])(?=[A-Z])", " ", title)).lower().strip()
        if title not in (labels.name, options.groups) and _INDIVIDUAL.fullmatch(words):
            with suppress(Kpnn2Error):
                values = read_beside(options, table, title, GROUPS)
                found[title] = values.reindex(labels.index).dropna().astype(str)
    return {title: values for title, values in found.items() if 1 < values.nunique() < len(values)}


def _titles(options: Namespace, table: Measurements) -> list[str]:
    """What may be a column's title, in the data's ``obs`` and in the file that has the labels."""
    titles = [] if isinstance(table, pd.DataFrame) else list(table.obs)
    if is_file(options.labels):
        file, layout = Source(options.labels), (options.labels_sep, options.labels_sheet)
    else:
        file, layout = Source(options.data), (options.data_sep, options.data_sheet)
    with options_spelled(LABELS.spell):
        titles += possible_titles(file, *layout)
    return list(dict.fromkeys(map(str, titles)))
