"""Cytoscape's simple interaction format: per line a source, an interaction and its targets."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kpnn2_pyg.arguments import name_collection
from kpnn2_pyg.errors import preview
from kpnn2_pyg.files.grid import flags
from kpnn2_pyg.files.ragged import Fields
from kpnn2_pyg.files.source import FilePath, Source
from kpnn2_pyg.prior.readers.result import edge_table
from kpnn2_pyg.prior.signs import SIGN, UNREADABLE, sign_of

_FIRST = r"(source|from|participant_a|node_?[1a])"
_HEADER = re.compile(
    rf"{_FIRST}\w*\t(?!target|to\t)[^\t]+\t(target|to|participant_b|node_?[2b])\w*"
)
_TABLE_HEADER = re.compile(rf"(.*\t)?({_FIRST}\t.*|(source|target)\w*\t(.*\t)?(source|target).*)")


def read_sif(path: FilePath, *, undirected: Iterable[str] = ()) -> pd.DataFrame:
    """Read a SIF file as ``source``, ``target`` and ``interaction``, each edge as it is written.

    Interactions such as ``1``, ``-1`` and ``inhibits`` also give a column ``sign``. Nodes without
    an edge are left out.

    Parameters
    ----------
    undirected
        Interactions that go both ways, such as ``["pp"]``. They give an edge in each direction.
    """
    both_ways = [undirected] if isinstance(undirected, str) else undirected
    both_ways = name_collection(both_ways, "undirected")
    file = Source(path)
    text = file.read_text()
    rows = Fields.split(text, tabs="\t" in text).below_title()
    first = "\t".join(rows[:1].rest(0)[0].to_pylist()).lower()
    if _HEADER.fullmatch(first):
        rows = rows[1:]
    elif _TABLE_HEADER.fullmatch(first):
        raise file.error("This is a table with a header. Use read_edgelist.", rows.lines[0])
    incomplete = (rows.counts == 2) | flags(pc.equal(rows.column(0), ""))
    unsplit = (rows.counts == 1) & flags(pc.match_substring_regex(rows.column(0), r"\S+ +\S+ +\S"))
    if len(rows) == 0 or (incomplete | unsplit).any():
        raise file.error(
            "A SIF line holds a source, an interaction and targets, separated by tabs or, if the "
            "file has no tab, by spaces. Correct the line, or use read_edgelist for a table.",
            next(iter(rows.lines[incomplete | unsplit]), 1),
        )
    rows = rows[rows.counts > 2]
    targets, owners = rows.rest(2)
    sources = rows.column(0).take(owners)
    codes, kinds = pd.factorize(rows.column(1).to_numpy(zero_copy_only=False))
    if unknown := sorted(set(both_ways).difference(kinds)):
        raise file.error(
            f"It has no interaction {preview(unknown)}. Give `undirected=` some of "
            f"{preview(kinds.tolist())}."
        )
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
