"""Kaplan-Meier curves."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kpnn2_pyg.analysis.pictures.text import BLUE, LITERAL, RED, wrapped
from kpnn2_pyg.analysis.samples import follow_up
from kpnn2_pyg.analysis.survival import Survival
from kpnn2_pyg.arguments import name_list, require
from kpnn2_pyg.data.tables import Table
from kpnn2_pyg.errors import Kpnn2Error

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_survival(values: pd.Series, survival: Survival, *, ax: "Axes | None" = None) -> "Figure":
    """Draw Kaplan-Meier curves for the samples above the median of ``values``, and for the rest.

    No p-value is shown: for a node that was chosen on the same samples, it would be too small.

    Parameters
    ----------
    values
        A number for each sample, such as a column of `node_activities`. Its name is the title.
    survival
        The times and events, as Series by sample name or as arrays.
    ax
        Axes to draw into, such as a panel of your own figure.

    Returns
    -------
    A matplotlib ``Figure``.

    Examples
    --------
    >>> activity = pd.Series([0.1, 0.4, 2.0, 3.0], name="DNA repair")
    >>> kp.plot_survival(activity, kp.Survival([9, 7, 2, 3], [0, 1, 1, 1])).savefig("curves.png")
    """
    from kpnn2_pyg.analysis.pictures.figure import axes_for

    if require(values, pd.Series, "values").isna().any() or values.nunique() < 2:
        raise Kpnn2Error("`values` must be known for every sample, and differ between some.")
    table = Table(None, name_list(values.index, "values.index"), [])
    follow = follow_up(require(survival, Survival, "survival"), [table])
    is_high = (values > values.median()) | (values == values.max())
    axes = axes_for(ax, 5.6, 3.8)
    for name, colour, chosen in (("High", RED, is_high), ("Low", BLUE, ~is_high)):
        rows = np.flatnonzero(chosen)
        times, hazards = follow.steps(rows)
        free, censored = np.append(1, np.cumprod(1 - hazards)), rows[~follow.events[rows]]
        ends = np.concatenate([[0], times, [follow.times[rows].max()]])
        label = f"{name}: {len(rows):,} samples, {follow.events[rows].sum():,} events"
        axes.step(ends, np.append(free, free[-1]), where="post", color=colour, label=label)
        ticks = follow.times[censored]
        axes.plot(ticks, free[np.searchsorted(times, ticks, "right")], "|", color=colour)
    axes.set(xlim=0, ylim=(0, 1.03), xlabel="Time", ylabel="Share without an event")
    axes.set_title(wrapped(str(values.name or ""), 52, 2), loc="left", fontsize=11, **LITERAL)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8.5)
    return axes.figure
