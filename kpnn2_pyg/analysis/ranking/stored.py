"""A ranking as a user hands it back: whole or a selection, of this format or an earlier one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from kpnn2_pyg.arguments import require
from kpnn2_pyg.errors import Kpnn2Error, brief, preview

FORMAT = 2
MEASURES = ["score", "p", "q", "reliance", "stability"]
ABOUT_NODES = ["label", "n_inputs", "indistinguishable", "n_indistinguishable"]


def checked(ranking: Any, needed: Sequence[str] = (*MEASURES, *ABOUT_NODES)) -> xr.Dataset:
    """With an axis of targets, a ``theme`` and a ``direction``.

    Format 1 has neither. There, nodes with the same inputs are a theme, and directions are blank.
    """
    needed = [*needed, "target"]
    if absent := [name for name in needed if name not in require(ranking, xr.Dataset, "ranking")]:
        raise Kpnn2Error(f"`ranking` lacks {preview(absent)}. Pass the result of rank_nodes.")
    if (found := ranking.attrs.get("format", FORMAT)) not in range(1, FORMAT + 1):
        raise Kpnn2Error(f"The ranking has format {brief(found)}, not {FORMAT}. Upgrade kpnn2_pyg.")
    if not ranking.sizes.get("node") or not ranking["target"].size:
        raise Kpnn2Error("`ranking` has no list of nodes or no target. Select more of it.")
    ranking = ranking if "target" in ranking.dims else ranking.expand_dims("target")
    if "score" not in needed:
        return ranking
    score = ranking["score"]
    if extra := [str(dim) for dim in score.dims if dim not in ("target", "node")]:
        raise Kpnn2Error(
            f"`ranking` has the further axis {preview(extra)}. Select one entry of it."
        )
    if "theme" not in ranking:
        alike = ranking["indistinguishable"].broadcast_like(score).transpose(*score.dims)
        ranking = ranking.assign(theme=alike.variable)
    if "direction" not in ranking:
        ranking = ranking.assign(direction=(score.dims, np.full(score.shape, "", dtype=object)))
    return ranking


def target_names(ranking: xr.Dataset) -> list[str]:
    return list(map(str, ranking["target"].to_numpy()))


def one_target(ranking: xr.Dataset, target: Any) -> str:
    names = target_names(ranking)
    if target is None and len(names) == 1:
        return names[0]
    if target is None or str(target) not in names:
        raise Kpnn2Error(f"`target` must be one of {preview(names)}, not {brief(target)}.", names)
    return str(target)


def node_of(ranking: xr.Dataset, node: Any) -> str:
    """The ID, given that or a display name."""
    name = str(node.item() if isinstance(node, xr.DataArray) and node.size == 1 else node)
    nodes = ranking["node"].to_numpy()
    found = [name] if name in nodes else nodes[ranking["label"].to_numpy() == name].tolist()
    if len(found) > 1:
        raise Kpnn2Error(
            f"Several nodes are called {brief(name)}. Give an ID: {preview(found)}.", found
        )
    if not found:
        raise Kpnn2Error(
            f"The ranking has no node {brief(name)}. Give the ID or display name of a node that is "
            f"no input, such as {preview(nodes[:3].tolist())}.",
            [name],
        )
    return found[0]
