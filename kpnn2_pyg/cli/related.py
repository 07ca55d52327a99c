"""Noticing that samples share a donor, where the command does not say so."""

import re
import shlex
from argparse import Namespace

import pandas as pd

from kpnn2_pyg.cli.labels import GROUPS, LABELS, is_file, read_beside
from kpnn2_pyg.errors import Kpnn2Error, brief, options_spelled
from kpnn2_pyg.io.labels.formats import possible_titles
from kpnn2_pyg.io.notes import Measurements
from kpnn2_pyg.io.source import Source

# Whole titles such as "Donor ID" or "bcr_patient_barcode", but not "donor_age".
_INDIVIDUAL = re.compile(
    r"(.* )?(donor|patient|subject|individual|ind|indiv|participant|person|volunteer|animal|mouse"
    r"|rat|pig|monkey|litter|cell ?line|sample|orig ident)s?"
    r"( ?(id|ids|identifier|no|nr|num|number|name|code|barcode|uuid))?( ch1)?"
)


def refuse_forgotten_groups(options: Namespace, table: Measurements, labels: pd.Series) -> None:
    """Ask for a decision if a column such as ``donor`` repeats among the labelled samples."""
    for title in _titles(options, table):
        words = re.sub(r"[\W_]+", " ", re.sub("(?<=[a-z])(?=[A-Z])", " ", title)).lower().strip()
        if title == labels.name or not _INDIVIDUAL.fullmatch(words):
            continue
        try:
            values = read_beside(options, table, title, GROUPS)
        except Kpnn2Error:
            continue
        values = values.reindex(labels.index).dropna()
        if 1 < values.nunique() < len(values):
            raise Kpnn2Error(
                f"The column {brief(title)} has {values.nunique():,} different values for "
                f"{len(values):,} samples, so some samples seem to share a source. Counted as "
                f"independent, they give false discoveries. Pass --groups {shlex.quote(title)} to "
                "count each source once, or --no-groups if the samples are independent."
            )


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
