"""Cytoscape's simple interaction format: per line a source, an interaction and its targets."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kpnn2_pyg.arguments import name_collection
from kpnn2_pyg.errors import advice, preview
from kpnn2_pyg.io.priors.recognition import EXTENDED_SIF, first_rows
from kpnn2_pyg.io.priors.result import edge_table
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.text.cells import are_empty, are_in, as_mask, holds
from kpnn2_pyg.io.text.grid import header_key
from kpnn2_pyg.io.text.ragged import Fields
from kpnn2_pyg.prior.edgelist.signs import SIGN, UNREADABLE, sign_of

_FIRST = r"(source|from|participant_a|node_?[1a])"
_HEADER = re.compile(
    rf"{_FIRST}\w*\t(?!target|to\t)[^\t]+\t(target|to|participant_b|node_?[2b])\w*"
)
_TABLE_HEADER = re.compile(
    rf"(.*\t)?({_FIRST}\t.*|participant_a|(source|target)\w*\t(.*\t)?(source|target).*)"
)
_INNER_TAB = re.compile(r"\S *\t[ \t]*\S")
_USUAL_KIND = re.compile(r"pp|pd|pr|rc|cr|gl|pm|mp|binds|[a-z]+(-[a-z]+)*-(of|with|by|to)")
_SYMBOL = re.compile(r"[A-Z][A-Z0-9-]+")


def read_sif(path: FilePath, *, undirected: Iterable[str] = ()) -> pd.DataFrame:
    r"""Read a SIF file as ``source``, ``target`` and ``interaction``, each edge as it is written.

    Interactions such as ``1``, ``-1`` and ``inhibits`` also give a column ``sign``. Nodes without
    an edge are left out. Of Pathway Commons' extended SIF, the first three columns are read.

    Parameters
    ----------
    path
        The file, which may be compressed.
    undirected
        Interactions that go both ways, such as ``["pp"]``. They give an edge in each direction.

    Returns
    -------
    DataFrame
        A row per edge.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("network.sif").write_text("MDM2 inhibits TP53\n")
    >>> kp.read_sif("network.sif").to_numpy().tolist()
    [['MDM2', 'TP53', 'inhibits', -1]]
    """
    both_ways = [undirected] if isinstance(undirected, str) else undirected
    both_ways = name_collection(both_ways, "undirected")
    file = Source(path)
    rows = _edge_rows(file)
    targets, owners = rows.rest(2)
    sources = rows.column(0).take(owners)
    codes, kinds = pd.factorize(rows.column(1).to_numpy(zero_copy_only=False))
    if unknown := sorted(set(both_ways).difference(kinds)):
        fix = advice("Give `undirected=` some of {}.", preview(kinds.tolist()))
        raise file.error(f"It has no interaction {preview(unknown)}. " + fix)
    back = np.flatnonzero(np.isin(kinds, both_ways)[codes[owners]])
    ends = [
        pa.concat_arrays([a, b.take(back)]) for a, b in [(sources, targets), (targets, sources)]
    ]
    owners = np.concatenate([owners, owners[back]])
    attributes = {"interaction": kinds[codes[owners]]}
    signs = np.array([sign_of(kind) for kind in kinds])
    if (signs := np.where(signs == UNREADABLE, 0, signs)).any():
        attributes[SIGN] = signs[codes[owners]]
    return edge_table(file, ends[0], ends[1], attributes, lines=rows.lines[owners])


def is_interaction(word: str) -> bool:
    """Whether this is a usual kind of interaction, such as ``pp`` or ``inhibits``."""
    return bool(_USUAL_KIND.fullmatch(word)) or (word.isalpha() and sign_of(word) in (-1, 1))


def is_table(text: str) -> bool:
    """Whether the first row is a header that does not fit SIF's columns."""
    first = next(iter(first_rows(text)), [])
    line = "\t".join(first).lower()
    is_extended = list(map(header_key, first[:3])) == EXTENDED_SIF
    return bool(_TABLE_HEADER.fullmatch(line) and not (_HEADER.fullmatch(line) or is_extended))


def _edge_rows(file: Source) -> Fields:
    """The lines that hold a source, an interaction and targets."""
    text = file.read_text()
    tabs = bool(_INNER_TAB.search(re.sub(r"(?m)^(# |!).*", "", text)))
    lines = Fields.split(text, tabs)
    rows = lines.below_title()
    first = rows[:1].rest(0)[0].to_pylist()
    if list(map(header_key, first[:3])) == EXTENDED_SIF:
        # A table of the nodes may follow.
        is_below = as_mask(pc.equal(pc.utf8_lower(rows.column(0)), "participant")).cumsum() > 0
        lines = rows = replace(rows, counts=rows.counts.clip(max=3))[~is_below][1:]
    elif _HEADER.fullmatch("\t".join(first).lower()):
        rows = rows[1:]
    elif _TABLE_HEADER.fullmatch("\t".join(first).lower()):
        raise file.error("This is a table with a header. Use read_edgelist.", rows.lines[0])
    if tabs and " " in text:
        _refuse_mixed_separators(file, lines)
    incomplete = (rows.counts == 2) | are_empty(rows.column(0))
    if len(rows) == 0 or incomplete.any():
        raise file.error(
            "A SIF line holds a source, an interaction and targets, separated by tabs or, if the "
            "file has no tab, by spaces. Correct the line, or use read_edgelist for a table.",
            next(iter(rows.lines[incomplete]), 1),
        )
    return rows[rows.counts > 2]


def _refuse_mixed_separators(file: Source, rows: Fields) -> None:
    """Between tabs a name may hold spaces, unless its words are the parts of an edge."""
    values, owners = rows.rest(0)
    names = values.unique().to_pylist()
    written = rows[rows.counts > 2].column(1)
    # In a line whose source swallowed the interaction, the second field is a target.
    is_sure = ~holds(rows[rows.counts > 2].column(0), " ")
    kinds = set(written.filter(is_sure).unique().to_pylist())
    nodes = set(names) - kinds

    @cache
    def is_kind(word: str) -> bool:
        return word in kinds or is_interaction(word)

    @cache
    def is_node(word: str) -> bool:
        return word in nodes or bool(_SYMBOL.fullmatch(word))

    def is_mixed(source: list[str], *rest: list[str]) -> bool:
        if not rest:
            return len(source) > 2 and (is_kind(source[1]) or all(map(is_node, source[:3:2])))
        kind, *targets = rest
        return (
            (any(map(is_kind, source[1:])) and not is_kind(" ".join(kind)))
            or (len(kind) > 1 and is_kind(kind[0]) and all(map(is_node, kind[1:])))
            or any(t[1:] and all(map(is_node, t)) and not nodes.isdisjoint(t) for t in targets)
        )

    doubtful = [
        name for name in names if any(is_kind(word) or is_node(word) for word in name.split()[1:])
    ]
    for row in np.unique(owners[are_in(values, pa.array(doubtful, values.type))]):
        cells = rows.values.slice(rows.starts[row], rows.counts[row]).to_pylist()
        if is_mixed(*(cell.split() for cell in cells)):
            raise file.error(
                "This line mixes its separators: it has a space where the other lines have a tab. "
                "Put tabs between the source, the interaction and each target. If the words are "
                "one name, join them with an underscore.",
                rows.lines[row],
            )
