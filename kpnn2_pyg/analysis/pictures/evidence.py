"""The samples behind the top themes: each one's activity, and the values of its drivers."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.pictures.text import GREY, INK, LITERAL, wrapped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FONT = 8
_LARGEST_Z = 2.5


def plot_evidence(themes: list[tuple[pd.Series, pd.DataFrame]], labels: pd.Series) -> "Figure":
    """A row for each theme's activity, named by its title, and its table of samples x drivers.

    Categorical ``labels`` are classes, and others are a quantity.
    """
    from kpnn2_pyg.analysis.pictures.figure import Picture

    if is_class := isinstance(labels.dtype, pd.CategoricalDtype):
        labels = labels.cat.remove_unused_categories()
    places = (labels.cat.codes if is_class else labels).to_numpy(float)
    names = [wrapped(str(name), 22, 1) for name in labels.cat.categories] if is_class else []
    order = np.argsort(places, kind="stable")
    jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(places)) * is_class
    turn: Any = {"rotation": 40, "ha": "right"} if len(names) > 3 else {}
    figure = Picture((9, 1.75 * len(themes) + 0.5 + 0.8 * bool(turn)))
    figure.set_layout_engine("constrained")
    # Every class is as wide as the others, however many samples it has.
    widths = 1 / np.bincount(places.astype(int))[places.astype(int)] if is_class else 1 + 0 * places
    edges = np.append(0, widths[order].cumsum()) - 0.5
    grid = figure.subplots(len(themes), 2, squeeze=False, sharex="col", width_ratios=(2, 3))
    for (left, right), (activity, drivers) in zip(grid, themes, strict=True):
        area = np.clip(1500 / len(places), 3, 22)
        left.scatter(places + jitter, activity, area, GREY, linewidth=0, rasterized=area < 10)
        left.set_title(wrapped(str(activity.name), 48, 2), loc="left", fontsize=9, **LITERAL)
        left.set_ylabel("Activity", fontsize=_FONT)
        left.spines[["top", "right"]].set_visible(False)
        drivers = drivers.where(np.isfinite(drivers))
        z = ((drivers - drivers.mean()) / drivers.std().replace(0, np.nan)).iloc[order].T
        style = {"cmap": "RdBu_r", "vmin": -_LARGEST_Z, "vmax": _LARGEST_Z, "rasterized": True}
        cells = right.pcolormesh(edges, np.arange(len(z) + 1) - 0.5, z, **style)
        right.invert_yaxis()
        right.set_yticks(range(len(z)), [wrapped(name, 20, 1) for name in z.index], **LITERAL)
        if is_class:
            medians = activity.groupby(places).median()
            left.hlines(medians, medians.index - 0.3, medians.index + 0.3, color=INK)
            right.vlines(np.arange(1, len(names)) - 0.5, -0.5, len(z) - 0.5, color=INK, lw=0.8)
            for axes in (left, right):
                axes.set_xticks(range(len(names)), names, **turn, **LITERAL)
        else:
            right.set_xticks([0, len(order) - 1], [f"{places[row]:.3g}" for row in order[[0, -1]]])
        for axes in (left, right):
            axes.tick_params(labelsize=_FONT)
    bar = figure.colorbar(cells, ax=grid[:, 1], shrink=min(1, 1.5 / len(themes)), aspect=14)
    bar.set_label("Standard deviations from the mean", fontsize=_FONT)
    bar.ax.tick_params(labelsize=_FONT)
    return figure
