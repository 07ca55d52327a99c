"""Tables that translate a prior's names, such as BioMart's exports and GSEA's chip files."""

import pandas as pd

from kpnn2_pyg.errors import preview
from kpnn2_pyg.io.source import FilePath, Source
from kpnn2_pyg.io.tables.options import Prior
from kpnn2_pyg.io.text.formats import read_grid
from kpnn2_pyg.prior.edgelist.mismatch import near_misses
from kpnn2_pyg.prior.spec import node_names

_NO_NAME = r"|NA|N/A|#N/A|-+"
# Affymetrix writes this between the genes of one probe.
_SEVERAL = r"\s*///\s*"


def read_id_table(path: FilePath, prior: Prior) -> pd.DataFrame:
    """Pairs for `map_ids`: from the column with most of the prior's names, to the first of IDs."""
    grid = read_grid(file := Source(path))
    if grid.width < 2:
        raise file.error("A table of IDs needs two columns: the prior's names and the data's.")
    start = grid.first_row(2)
    start += len(grid.top[start]) < grid.width  # R's header is one name short
    grid = grid.from_row(start)
    cells = [pd.Series(grid.cells(column).to_numpy()) for column in range(grid.width)]
    columns = [names.str.split(_SEVERAL, regex=True).explode() for names in cells]
    known = set(node_names(prior) or ())
    counts = [len(known.intersection(names)) for names in columns]
    own = counts.index(max(counts))
    if not counts[own]:
        misses = [found for names in columns for found in near_misses(known, names.unique())]
        raise file.error(
            f"None of its columns ({preview(grid.top[0])}) has the prior's names "
            f"({preview(sorted(known))}). "
            + (f"{misses[0].finding}." if misses else "Check that it is for this prior.")
        )
    named = [names[~names.str.fullmatch(_NO_NAME)] for names in columns]
    old = named.pop(own)
    # Descriptions have spaces.
    new = min(named, key=lambda names: names.empty or names.str.contains(" ").mean() > 0.5)
    return old.to_frame("old").join(new.to_frame("new"), how="inner")
