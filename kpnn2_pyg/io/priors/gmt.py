"""Gene sets in GMT: per line a name, a description and the members, separated by tabs.

GMX has the same in columns.
"""

import re
from collections import Counter
from itertools import compress, dropwhile, zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kpnn2_pyg.arguments import positive_integer
from kpnn2_pyg.errors import advice, brief, preview
from kpnn2_pyg.io.priors.recognition import first_rows, has_sets_in_columns
from kpnn2_pyg.io.priors.result import edge_table
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.text.cells import are_in, as_mask, coded, holds, matches
from kpnn2_pyg.io.text.ragged import NO_FIELDS, Fields

_DATABASE_ID = re.compile(r"R-[A-Z]{3}-\d+|(GO|HP|MP|KEGG|WP|REAC|CORUM):\S+|WP\d+|[a-z]{3}\d{5}")
_WIKIPATHWAYS = re.compile(r"(.+)%WikiPathways_\d+%(WP\d+)%.*")
_WEIGHT = r",-?\d+(\.\d+)?([eE][+-]?\d+)?$"
_SYMBOL = r"^([A-Z][A-Z0-9-]{2,11}|[A-Z][a-z]{1,4}\d+[a-z]\w{0,3})$"
_EMPTY_SET = re.compile(r"^[^\t\n]*\t[\t ]*$", re.MULTILINE)
# In fewer sets than this, one gene may well come first in all.
_MANY_SETS = 10


def read_gmt(path: FilePath, *, first_member: int | None = None) -> pd.DataFrame:
    r"""Read gene sets from GMT or GMX, as edges from each member to its set.

    If one of the first two fields holds database IDs, as in Reactome's file, sets are named by
    those and labelled by the other. A set named like a member becomes ``"NAME (set)"``.

    Parameters
    ----------
    path
        The file, which may be compressed.
    first_member
        The number from 0 of the field where members start, if the file leaves a doubt.

    Returns
    -------
    DataFrame
        ``source`` (the member) and ``target`` (the set).

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("sets.gmt").write_text("Apoptosis\tna\tTP53\tBAX\n")
    >>> kp.read_gmt("sets.gmt").to_numpy().tolist()
    [['TP53', 'Apoptosis'], ['BAX', 'Apoptosis']]
    """
    file = Source(path)
    text = file.read_text()
    if file.format == ".gmx" or has_sets_in_columns(first_rows(text)):
        text, file.unit = _transposed(file, text), "column"
    fields = Fields.split(text)
    if (fields.counts == 1).any() and "\t\n" in text:
        fields = Fields.split(_EMPTY_SET.sub("", text))
    rows = fields.below_title()
    if len(rows) == 0 or (rows.counts == 1).any():
        raise file.error(
            "A GMT line holds a name, a description and genes, separated by tabs, but this one "
            "has no tab. Save the file as tab-separated text.",
            rows.lines[rows.counts == 1][0] if len(rows) else next(iter(fields.lines), 1),
        )
    first = 2 if first_member is None else positive_integer(first_member, "first_member")
    members, owners = _members(rows, first)
    if first_member is None and _has_extra_field(file, rows[rows.counts > 2], members.dictionary):
        members, owners = _members(rows, 3)

    names, shown = rows.column(0).to_pylist(), rows.column(1).to_pylist()
    if all(parts := list(map(_WIKIPATHWAYS.fullmatch, names))):
        names, shown = ([part[i] for part in parts if part] for i in (2, 1))
    elif first_member == 1:
        shown = names
    elif not all(map(_DATABASE_ID.fullmatch, names)):
        are_ids = all(map(_DATABASE_ID.fullmatch, shown)) and len(set(shown)) >= len(set(names))
        names, shown = shown if are_ids else names, names
    _check_names(file, rows, names, members, owners)
    taken = are_in(pa.array(names), members.dictionary)
    names = [f"{name} (set)" if same else name for name, same in zip(names, taken, strict=True)]
    labels = {
        name: label
        for name, label in zip(names, shown, strict=True)
        if label.lower() not in ("", "na") and "://" not in label
    }
    sizes = np.bincount(owners, minlength=len(names))
    sets = coded(list(compress(names, sizes))).take(np.repeat((sizes > 0).cumsum() - 1, sizes))
    return edge_table(file, members, sets, labels=labels)


def _transposed(file: Source, text: str) -> str:
    """GMX as GMT, with a line for each column."""
    lines = [line for line in text.split("\n") if not line.startswith(NO_FIELDS)]
    if "\t" in text:
        lines = list(dropwhile(lambda line: "\t" not in line.strip(), lines)) or lines
    elif re.search("[,;]", "".join(lines[-3:])):
        raise file.error("The columns of GMX are separated by tabs. Save it as tab-separated text.")
    rows = [line.split("\t") for line in dropwhile(lambda line: not line.strip(), lines)]
    return "\n".join(map("\t".join, zip_longest(*rows, fillvalue="")))


def _members(rows: Fields, first: int) -> tuple[pa.DictionaryArray, np.ndarray]:
    """The members without their weights, dictionary-encoded, and the row of each."""
    members, owners = rows.rest(first)
    if len(members) and matches(members[:100], _WEIGHT).all():
        members = pc.replace_substring_regex(members, _WEIGHT, "")
    return members.dictionary_encode(), owners


def _has_extra_field(file: Source, rows: Fields, members: pa.Array) -> bool:
    """Whether members start a field late, as in P-NET's file. Other doubts raise."""
    if len(rows) < 2:
        return False
    third = rows.column(2).unique().to_pylist()
    if len(third) == 1 and third[0] and len(later := rows.rest(3)[0]):
        if " " in third[0] and holds(later[:1000], " ").mean() < 0.5:
            return True
        if len(rows) >= _MANY_SETS:
            fix = advice("If that is no gene, pass `first_member=3`; if it is, `first_member=2`.")
            raise file.error(f"Every set starts with {brief(third[0])}. " + fix, rows.lines[0])
    second = rows.column(1)
    like_genes = are_in(second, members)
    if not _DATABASE_ID.fullmatch(second[0].as_py()):
        like_genes |= matches(second, _SYMBOL)
    like_genes &= as_mask(pc.not_equal(second, rows.column(0)))
    if like_genes.mean() >= 0.5 and len(second.unique()) > 1:
        raise file.error(
            f"The second field should describe a set, but holds genes such as "
            f"{preview(second.filter(like_genes).unique().to_pylist())}. "
            + advice("If they are members, pass `first_member=1`; if not, `first_member=2`."),
            rows.lines[like_genes][0],
        )
    return False


def _check_names(
    file: Source, rows: Fields, names: list[str], members: pa.Array, owners: np.ndarray
) -> None:
    """A name must be there, and may recur only with the same members."""
    if "" in names:
        raise file.error("The set has no name. Fill it in.", rows.lines[names.index("")])
    counts = Counter(names)
    seen: dict[str, tuple[int, set[str]]] = {}
    for row, name in enumerate(names):
        if counts[name] > 1:
            found = set(members[slice(*np.searchsorted(owners, [row, row + 1]))].to_pylist())
            line, known = seen.setdefault(name, (rows.lines[row], found))
            if known != found:
                raise file.error(
                    f"{file.unit.title()} {line} has another set named {brief(name)}. Rename or "
                    "delete one.",
                    rows.lines[row],
                    [name],
                )
