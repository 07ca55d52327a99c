"""Pictures of the scores alone."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from kpnn2_pyg.analysis.pictures.selection import (
    SIGNIFICANT,
    THEME_NOTE,
    check_shown,
    first_of_each,
    leaders,
    target_title,
)
from kpnn2_pyg.analysis.pictures.text import BLUE, GREY, INK, LITERAL, RED, captions, wrapped
from kpnn2_pyg.analysis.ranking.stored import checked, one_target, target_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SCORE = "Score"
# A ranking of format 1 has blank directions.
_DIRECTIONS = {"up": ("^", RED), "down": ("v", BLUE), "mixed": ("o", INK), "": ("o", INK)}
_ROW = 0.32
_FONT = 8.5
_HEATMAP_ROWS = 30


def plot_ranking(
    ranking: xr.Dataset, target: Any = None, *, top: int = 15, ax: "Axes | None" = None
) -> "Figure":
    """Draw the best node of each theme, with its score and its direction.

    Parameters
    ----------
    ranking
        The result of `rank_nodes`, or a selection from it.
    target
        The class or outcome. It may be left out if the ranking has only one.
    top
        The number of themes.
    ax
        Axes to draw into, such as a panel of your own figure.

    Returns
    -------
    A matplotlib ``Figure``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": [*"abcd"], "target": [*"PPQQ"]}))
    >>> table, y, _ = kp.simulate(spec, "Q", samples=60)
    >>> ranking = kp.rank_nodes(spec, table, y, repeats=1, progress=False)
    >>> kp.plot_ranking(ranking).savefig("themes.png")
    """
    from kpnn2_pyg.analysis.pictures.figure import axes_for

    target = one_target(ranking := checked(ranking), target)
    nodes = leaders(ranking, target, top)
    rows, passed = np.arange(len(nodes)), (nodes["q"] < SIGNIFICANT).to_numpy()

    names = captions(nodes, 54, 2)
    axes = axes_for(ax, _widest(names) + 5.2, 1.4 + _ROW * max(len(nodes), 2))
    scores = nodes["score"].to_numpy()
    axes.hlines(rows, 0, scores, color=GREY, linewidth=0.8, zorder=1)
    for direction, (marker, colour) in _DIRECTIONS.items():
        if (chosen := (nodes["direction"] == direction).to_numpy()).any():
            faces = np.where(passed[chosen], colour, "white").tolist()
            axes.scatter(scores[chosen], rows[chosen], 60, faces, marker=marker, edgecolors=colour)
            axes.plot([], [], marker, color=colour, label=direction or "node")
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set_yticks(rows, names, fontsize=_FONT, **LITERAL)
    axes.set_ylim(len(nodes) - 0.4, -0.6)
    axes.grid(axis="y", color="#eceef0")
    axes.set_axisbelow(True)
    sizes = axes.secondary_yaxis("right")
    sizes.set_yticks(rows, [f"{count:,}" for count in nodes["n_inputs"]], fontsize=_FONT)
    sizes.set_ylabel("Measured inputs", fontsize=_FONT)
    for part in (axes, sizes):
        part.tick_params(axis="y", length=0)
    about = f"{_SCORE}. Filled: q < {SIGNIFICANT}."
    _finish(axes, target_title(ranking, target), about, nodes["others"].any())
    _legend(axes)
    return axes.figure


def plot_heatmap(
    ranking: xr.Dataset, *, top: int | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Draw each target's best themes, with their scores for all targets.

    A mark shows q < 0.05, and its shape the direction.

    Parameters
    ----------
    ranking
        The result of `rank_nodes`, or a selection from it.
    top
        The number of themes for each target. By default there are up to 30 rows in all.
    ax
        Axes to draw into, such as a panel of your own figure.

    Returns
    -------
    A matplotlib ``Figure``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": [*"abcd"], "target": [*"PPQQ"]}))
    >>> table, y, _ = kp.simulate(spec, "Q", samples=60)
    >>> ranking = kp.rank_nodes(spec, table, y, repeats=1, progress=False)
    >>> kp.plot_heatmap(ranking).savefig("heatmap.png")
    """
    from kpnn2_pyg.analysis.pictures.figure import axes_for

    targets = target_names(ranking := checked(ranking))
    top = max(1, min(15, _HEATMAP_ROWS // len(targets))) if top is None else top
    nodes = pd.concat([leaders(ranking, target, top) for target in targets])
    nodes = first_of_each(nodes, "indistinguishable", ranking.sizes["node"])
    check_shown(len(nodes))
    part = ranking[["score", "q", "direction"]].sel(node=nodes.index.to_numpy())
    part = part.transpose("node", "target")
    scores, names = part["score"].to_numpy(), [wrapped(name, 32, 2) for name in targets]
    labels, below = captions(nodes, 54, 2), _widest(names)
    turn = 90 if below > 0.35 else 0

    width = max(_widest(labels), 1) + 1.4 + max(0.42 * len(targets), 2.4)
    axes = axes_for(ax, width, 1.1 + below + _ROW * max(len(nodes), 4))
    limit = np.nanmax(scores, initial=0.3)
    cells = axes.pcolormesh(scores, cmap="Purples", vmin=0, vmax=limit, ec="white", lw=0.5)
    for direction, (marker, _) in _DIRECTIONS.items():
        is_marked = (part["q"] < SIGNIFICANT) & (part["direction"] == direction)
        rows, columns = np.nonzero(is_marked.to_numpy())
        colours = np.where(scores[rows, columns] > 0.6 * limit, "white", INK).tolist()
        axes.scatter(columns + 0.5, rows + 0.5, 22, colours or INK, marker=marker, linewidth=0)
    axes.set_yticks(np.arange(len(nodes)) + 0.5, labels, fontsize=_FONT, **LITERAL)
    axes.set_xticks(np.arange(len(names)) + 0.5, names, fontsize=_FONT, rotation=turn, **LITERAL)
    axes.set_ylim(len(nodes), 0)
    axes.tick_params(length=0)
    height = min(1, 7 / len(nodes))
    bar = axes.figure.colorbar(cells, ax=axes, shrink=height, aspect=14, anchor=(0, 1))
    bar.set_label("Score", fontsize=_FONT)
    bar.ax.tick_params(labelsize=_FONT)
    about = f"Marked: q < {SIGNIFICANT}. Triangles point up or down; a dot is mixed."
    _finish(axes, "Top themes by target", about, nodes["others"].any())
    axes.spines[:].set_visible(False)
    return axes.figure


def plot_size(
    ranking: xr.Dataset, target: Any = None, *, top: int = 5, ax: "Axes | None" = None
) -> "Figure":
    """Draw every node's score against its number of measured inputs.

    Without a signal, the scores lie around 0 at every size.

    Parameters
    ----------
    ranking
        The result of `rank_nodes`, or a selection from it.
    target
        The class or outcome. Without it, all targets are drawn together.
    top
        The number of themes to name, if one target is drawn.
    ax
        Axes to draw into, such as a panel of your own figure.

    Returns
    -------
    A matplotlib ``Figure``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": [*"abcd"], "target": [*"PPQQ"]}))
    >>> table, y, _ = kp.simulate(spec, "Q", samples=60)
    >>> ranking = kp.rank_nodes(spec, table, y, repeats=1, progress=False)
    >>> kp.plot_size(ranking).savefig("sizes.png")
    """
    from kpnn2_pyg.analysis.pictures.figure import axes_for

    ranking = checked(ranking)
    if target is not None or ranking.sizes["target"] == 1:
        ranking = ranking.sel(target=[target := one_target(ranking, target)])
    points = ranking[["score", "q"]].to_dataframe().dropna().query("n_inputs > 0")
    sizes, scores = points["n_inputs"], points["score"]
    named = None if target is None else leaders(ranking, target, top).query("n_inputs > 0")

    axes = axes_for(ax, 8.6, max(4.4, 1.4 + 0.4 * (0 if named is None else len(named))))
    style = {"linewidth": 0, "alpha": 0.5, "rasterized": len(points) > 1000}
    for chosen, colour, label in _by_significance(points["q"].to_numpy() < SIGNIFICANT):
        area = np.clip(600 / np.sqrt(len(points)), 6, 40)
        axes.scatter(sizes[chosen], scores[chosen], area, colour, label=label, **style)
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.set_xscale("log")
    largest = max(sizes.max(), 2) if len(sizes) else 2
    steps = [step * 10**power for power in range(8) for step in (1, 3)]
    axes.set_xticks(steps, [f"{step:,}" for step in steps])
    axes.minorticks_off()
    axes.set_xlim(0.8, 1.25 * largest)
    axes.set_ylabel(_SCORE, fontsize=9)
    if named is not None:
        _name_points(axes, named)
    about = "Measured inputs upstream of the node"
    if sizes.nunique() > 1 and scores.nunique() > 1:
        about += f" (Spearman with score: {sizes.rank().corr(scores.rank()):.2f})"
    title = "All targets" if target is None else target_title(ranking, target)
    _finish(axes, title, about, named is not None and named["others"].any())
    _legend(axes)
    return axes.figure


def _name_points(axes: Any, nodes: pd.DataFrame) -> None:
    """Names stand in a column to the right, in the order in which no two lines cross."""
    from scipy.optimize import linear_sum_assignment

    points, names = nodes[["n_inputs", "score"]].to_numpy(float), captions(nodes, 38, 2)
    axes.autoscale_view()
    slots = np.array([(1.03, 1 - (row + 0.5) / max(len(names), 8)) for row in range(len(names))])
    inside = (axes.transData - axes.transAxes).transform(points)
    lengths = np.linalg.norm(inside[:, None] - slots.reshape(-1, 2), axis=2)
    line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "relpos": (0, 0.5)}
    for node, slot in zip(*linear_sum_assignment(lengths), strict=True):
        options = {"arrowprops": line, "fontsize": _FONT, "va": "center", **LITERAL}
        name = f"{node + 1}. {names[node]}"
        axes.annotate(name, points[node], slots[slot], textcoords="axes fraction", **options)
    axes.scatter(nodes["n_inputs"], nodes["score"], 40, "none", edgecolors=INK, linewidth=0.8)


def _widest(names: list[str]) -> float:
    from kpnn2_pyg.analysis.pictures.figure import text_width

    return max(text_width(name, _FONT) for name in names)


def _by_significance(passed: np.ndarray) -> list[tuple[np.ndarray, str, str]]:
    """The members, colour and name of each kind of dot that occurs."""
    kinds = [
        (~passed, GREY, f"q \N{GREATER-THAN OR EQUAL TO} {SIGNIFICANT}"),
        (passed, RED, f"q < {SIGNIFICANT}"),
    ]
    return [kind for kind in kinds if kind[0].any()]


def _finish(axes: Any, title: str, below: str, has_others: bool) -> None:
    axes.set_title(wrapped(title, 44, 2), loc="left", fontsize=11, pad=22, **LITERAL)
    axes.set_xlabel(below + f"\n{THEME_NOTE}" * bool(has_others), fontsize=_FONT)
    axes.tick_params(labelsize=_FONT)
    axes.spines[["top", "right"]].set_visible(False)


def _legend(axes: Any) -> None:
    spacing = {"borderaxespad": 0, "handletextpad": 0.1, "columnspacing": 1}
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1)}
    axes.legend(ncols=3, frameon=False, fontsize=_FONT, **place, **spacing)
