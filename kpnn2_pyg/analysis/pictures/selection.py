"""The part of a ranking that a picture shows."""

import re
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kpnn2_pyg.analysis.ranking.stored import ABOUT_NODES, MEASURES
from kpnn2_pyg.arguments import positive_integer
from kpnn2_pyg.errors import Kpnn2Error

SIGNIFICANT = 0.05
MAX_SHOWN = 300
THEME_NOTE = "[+n]: n more nodes owe their score to the same inputs"

_CROWD = 20


def target_title(ranking: xr.Dataset, target: str) -> str:
    """Class names such as ``2`` or ``True`` mean little without the outcome's."""
    reference, outcome = ranking.attrs.get("reference"), ranking.attrs.get("outcome", "y")
    title = f"{target} versus {reference}" if reference else target
    code = re.fullmatch(r"[\W\d]*|.|true|false|yes|no", target.lower())
    return f"{outcome}: {title}" if code and outcome not in ("y", target) else title


def ranked(ranking: xr.Dataset, target: str) -> pd.DataFrame:
    """Every node by ID, best first. Among equals, a theme's own node leads, then ``reliance``."""
    part = ranking.sel(target=target)
    names = [*ABOUT_NODES, *MEASURES, "direction", "theme"]
    columns = {name: part[name].to_numpy() for name in names}
    table = pd.DataFrame(columns, pd.Index(part["node"].to_numpy(), name="node"))
    table = table.dropna(subset="score")
    return table.iloc[
        np.lexsort([-table["reliance"], table["theme"] != table.index, -table["score"]])
    ]


def leaders(ranking: xr.Dataset, target: str, top: Any) -> pd.DataFrame:
    """The best node of each of the ``top`` themes, and the number of ``others`` in that theme."""
    check_shown(top := positive_integer(top, "top"))
    table = ranked(ranking, target)
    table["others"] = table.groupby("theme", dropna=False)["score"].transform("size") - 1
    return first_of_each(table, "theme", len(table)).head(top)


def first_of_each(nodes: pd.DataFrame, column: str, total: int) -> pd.DataFrame:
    """But all nodes of a tie that spans much of the prior, as one feedback loop can."""
    crowded = (nodes["n_indistinguishable"] > max(_CROWD, total / 4)) & ~nodes.index.duplicated()
    return nodes[crowded | ~nodes.duplicated(column)]


def check_shown(count: int) -> None:
    if count > MAX_SHOWN:
        raise Kpnn2Error(
            f"A picture holds at most {MAX_SHOWN} nodes, not {count:,}. Lower `top`, or look at "
            "the whole network in Cytoscape with write_graphml."
        )
