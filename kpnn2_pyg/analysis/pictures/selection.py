"""The part of a ranking that a picture shows."""

import re
from typing import Any

import pandas as pd
import xarray as xr

from kpnn2_pyg.arguments import positive_integer, require
from kpnn2_pyg.errors import Kpnn2Error, brief, preview

SIGNIFICANT = 0.05
MAX_SHOWN = 300
MEASURES = ["score", "p", "q", "reliance", "stability"]
TIES_NOTE = "[+n]: n more nodes have the same measured inputs"

_CROWD = 20
_ABOUT_NODES = ["label", "n_inputs", "indistinguishable", "n_indistinguishable"]


def checked(ranking: Any) -> xr.Dataset:
    """A result of `rank_nodes`, or a selection from one, with an axis of targets."""
    needed = [*MEASURES, *_ABOUT_NODES, "repeat_score", "target"]
    if absent := [name for name in needed if name not in require(ranking, xr.Dataset, "ranking")]:
        raise Kpnn2Error(f"`ranking` lacks {preview(absent)}. Pass the result of rank_nodes.")
    if not ranking.sizes.get("node") or not ranking["target"].size:
        raise Kpnn2Error("`ranking` has no list of nodes or no target. Select more of it.")
    return ranking if "target" in ranking.dims else ranking.expand_dims("target")


def target_names(ranking: xr.Dataset) -> list[str]:
    return list(map(str, ranking["target"].to_numpy()))


def one_target(ranking: xr.Dataset, target: Any) -> str:
    names = target_names(ranking)
    if target is None and len(names) == 1:
        return names[0]
    if target is None or str(target) not in names:
        raise Kpnn2Error(f"`target` must be one of {preview(names)}, not {brief(target)}.", names)
    return str(target)


def target_title(ranking: xr.Dataset, target: str) -> str:
    """Class names such as ``2`` or ``True`` mean little without the outcome's."""
    reference, outcome = ranking.attrs.get("reference"), ranking.attrs.get("outcome", "y")
    title = f"{target} versus {reference}" if reference else target
    code = re.fullmatch(r"[\W\d]*|.|true|false|yes|no", target.lower())
    return f"{outcome}: {title}" if code and outcome not in ("y", target) else title


def ranked(ranking: xr.Dataset, target: str) -> pd.DataFrame:
    """Every node by ID, best first."""
    part = ranking.sel(target=target)
    columns = {name: part[name].to_numpy() for name in [*_ABOUT_NODES, *MEASURES]}
    table = pd.DataFrame(columns, pd.Index(part["node"].to_numpy(), name="node"))
    return table.sort_values("score", ascending=False, kind="stable")


def leaders(ranking: xr.Dataset, target: str, top: Any) -> pd.DataFrame:
    """The ``top`` best. Of nodes that the data cannot tell apart, one stands for its ``ties``."""
    check_shown(top := positive_integer(top, "top"))
    table = ranked(ranking, target).rename(columns={"n_indistinguishable": "ties"})
    return without_ties(table, len(table)).head(top)


def without_ties(nodes: pd.DataFrame, total: int) -> pd.DataFrame:
    """The first of each tie, unless it spans much of the prior, as one feedback loop can."""
    crowded = (nodes["ties"] > max(_CROWD, total / 4)) & ~nodes.index.duplicated()
    return nodes[crowded | ~nodes.duplicated("indistinguishable")]


def check_shown(count: int) -> None:
    if count > MAX_SHOWN:
        raise Kpnn2Error(
            f"A picture holds at most {MAX_SHOWN} nodes, not {count:,}. Lower `top`, or look at "
            "the whole network in Cytoscape with write_graphml."
        )
