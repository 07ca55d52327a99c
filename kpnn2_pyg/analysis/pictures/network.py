"""The part of the network around the top nodes."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd
import xarray as xr
from torch import nn

from kpnn2_pyg.analysis.pictures.layout import arrange
from kpnn2_pyg.analysis.pictures.selection import (
    SIGNIFICANT,
    THEME_NOTE,
    check_shown,
    leaders,
    target_title,
)
from kpnn2_pyg.analysis.pictures.text import BLUE, GREY, INK, LITERAL, RED, captions, wrapped
from kpnn2_pyg.analysis.pictures.weights import can_turn, edge_weights, spec_of
from kpnn2_pyg.analysis.ranking.stored import checked, one_target
from kpnn2_pyg.arguments import positive_integer, require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FONT = 8.5
# In inches.
_LINE, _PADDING, _GAP, _MARGIN, _ABOVE, _BELOW = 0.145, 0.07, 0.55, 0.15, 0.6, 0.75
_TOP_FACE = "#fdf0c8"


def plot_subnetwork(
    ranking: xr.Dataset,
    model: nn.Module,
    target: Any = None,
    *,
    data: Any = None,
    top: int = 6,
    inputs: int = 4,
) -> "Figure":
    """Draw the best themes' nodes, the nodes that link them, and their strongest inputs.

    Parameters
    ----------
    ranking
        The result of `rank_nodes`, or a selection from it.
    model
        What has the weights: the result of `fit_predictor`, or any module on the ranking's prior.
    target
        The class or outcome. It may be left out if the ranking has only one.
    data
        The table on which a predictor's nodes are turned to rise with its output for ``target``,
        since a free node's sign is arbitrary. Without it, the inputs vary independently.
    top
        The number of themes.
    inputs
        How many of its direct inputs each of those nodes brings, by the size of their weights.

    Returns
    -------
    A matplotlib ``Figure``.

    Examples
    --------
    >>> spec = kp.parse_layered(pd.DataFrame({"source": [*"abcd"], "target": [*"PPQQ"]}))
    >>> table, y, _ = kp.simulate(spec, "Q", samples=60)
    >>> ranking = kp.rank_nodes(spec, table, y, repeats=1, progress=False)
    >>> kp.plot_subnetwork(ranking, kp.fit_predictor(spec, table, y)).savefig("network.png")
    """
    from kpnn2_pyg.analysis.pictures.figure import Picture, text_width

    target = one_target(ranking := checked(ranking), target)
    spec = spec_of(require(model, nn.Module, "model"), ranking)
    best = leaders(ranking, target, top)
    count = positive_integer(inputs, "inputs")
    graph = _around(
        edge_weights(model, target, data), list(best.index), set(spec.input_nodes), count
    )
    check_shown(len(graph))

    nodes = spec.labels.loc[list(graph)].to_frame()
    nodes["others"] = best["others"].reindex(nodes.index, fill_value=0)
    texts = dict(zip(graph, captions(nodes, 22, 4), strict=True))
    for node, score, q, direction in best[["score", "q", "direction"]].itertuples():
        texts[node] += f"\nscore {score:.2f}{'*' * (q < SIGNIFICANT)} {direction}".rstrip()
    heights = {node: _LINE * (text.count("\n") + 1) + _PADDING for node, text in texts.items()}
    places, routes = arrange(graph, {node: height + 0.06 for node, height in heights.items()})
    widths = np.zeros(max(column for column, _ in places.values()) + 1)
    for node, (column, _) in places.items():
        widths[column] = max(widths[column], text_width(texts[node], _FONT) + 3 * _PADDING)
    lefts = _MARGIN + np.cumsum(widths + _GAP) - widths - _GAP
    spans = [(y - heights[node] / 2, y + heights[node] / 2) for node, (_, y) in places.items()]
    reach = [y for route in routes.values() for _, y in route] + np.ravel(spans).tolist()

    width = max(lefts[-1] + widths[-1] + _MARGIN, 6.5)
    first, last = min(reach) - _ABOVE, max(reach) + _BELOW
    figure = Picture((width, last - first))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(last, first))
    axes.set_axis_off()
    _draw_edges(axes, graph, routes, lefts, widths)
    for node, (column, y) in places.items():
        face = _TOP_FACE if node in best.index else "#eef0f2" if column == 0 else "white"
        _draw_box(axes, texts[node], lefts[column], y, widths[column], heights[node], face)
    title = wrapped(target_title(ranking, target), 70, 2)
    axes.text(_MARGIN, first + 0.12, title, fontsize=11, va="top", **LITERAL)
    notes = [
        "Red: positive weight. Blue, dashed: negative. Thicker: larger."
        + " Arrowhead: right to left." * any(r[0][0] > r[-1][0] for r in routes.values()),
        f"Yellow: top nodes; * q < {SIGNIFICANT}. " + f"{THEME_NOTE}." * bool(best["others"].any()),
        "Nodes are turned to rise with the model's output for this target."
        if can_turn(model, target)
        else "Weights are as trained: a node may rise or fall with the target.",
    ]
    axes.text(_MARGIN, last - 0.1, "\n".join(notes), fontsize=8, color="#5f6368", va="bottom")
    return figure


def _around(weights: pd.Series, best: list[str], inputs: set[str], count: int) -> nx.DiGraph:
    """The graph among the nodes to draw. ``weights`` has the strongest edges first."""
    whole = nx.DiGraph()
    whole.add_nodes_from(best)
    whole.add_weighted_edges_from(
        (source, target, weight)
        for (source, target), weight in weights.items()
        if source != target and target not in inputs
    )
    chosen = dict.fromkeys(best)
    for node in best:
        paths = nx.single_source_shortest_path(whole, node)
        chosen.update(dict.fromkeys(link for end in best for link in paths.get(end, ())))
        chosen.update(dict.fromkeys([n for n in whole.pred[node] if n in inputs][:count]))
    # A node that nothing drawn feeds gets its strongest parent, and so on down to an input.
    for node in (queue := list(chosen)):
        if whole.pred[node] and chosen.keys().isdisjoint(whole.pred[node]):
            queue.append(parent := next(iter(whole.pred[node])))
            chosen[parent] = None
    graph = nx.DiGraph()
    graph.add_nodes_from(chosen)
    graph.add_edges_from(edge for edge in whole.edges(chosen, data=True) if edge[1] in chosen)
    return graph


def _draw_edges(axes: Any, graph: nx.DiGraph, routes: Any, lefts: Any, widths: Any) -> None:
    """Curves between columns, and straight lanes across them."""
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    largest = max((abs(weight) for *_, weight in graph.edges(data="weight")), default=0) or 1
    for edge, route in routes.items():
        forward = route[-1][0] > route[0][0]
        points: list[tuple[float, float]] = []
        codes: list[Any] = []
        for (start, y), (end, next_y) in pairwise(route):
            x = lefts[start] + widths[start] * forward
            next_x = lefts[end] + widths[end] * (not forward)
            middle = (x + next_x) / 2
            points += [(x, y), (middle, y), (middle, next_y), (next_x, next_y)]
            codes += [Path.LINETO if codes else Path.MOVETO, *[Path.CURVE4] * 3]
        weight = graph.edges[edge]["weight"]
        colour, dashes = (BLUE, (0, (3, 1))) if weight < 0 else (RED, "-")
        style = {"lw": 0.4 + 2.6 * abs(weight) / largest, "ls": dashes, "alpha": 0.75}
        axes.add_artist(PathPatch(Path(points, codes), fill=False, ec=colour, **style))
        if not forward:
            axes.plot(points[-1][0] + 0.04, points[-1][1], "<", color=colour, markersize=6)


def _draw_box(
    axes: Any, text: str, left: float, y: float, width: float, height: float, face: str
) -> None:
    from matplotlib.patches import FancyBboxPatch

    style: Any = {"fc": face, "ec": INK if face == _TOP_FACE else GREY, "lw": 0.7, "zorder": 3}
    shape = "round,pad=0,rounding_size=0.05"
    axes.add_artist(FancyBboxPatch((left, y - height / 2), width, height, shape, **style))
    font = {"fontsize": _FONT, "color": INK, **LITERAL}
    axes.text(left + width / 2, y, text, ha="center", va="center", zorder=4, **font)
