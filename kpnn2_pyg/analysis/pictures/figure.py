"""What needs matplotlib at import: import this module on use."""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from kpnn2_pyg.arguments import require


class Picture(Figure):
    """A figure that shows itself in a notebook without pyplot, and so without a backend."""

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def axes_for(ax: Any, width: float, height: float) -> Any:
    """The caller's axes, or those of a new figure of this size in inches."""
    if ax is None:
        return Picture((width, height), layout="constrained").add_subplot()
    return require(ax, Axes, "ax")


def text_width(text: str, size: float) -> float:
    """In inches."""
    font = FontProperties(size=size)
    lines = text.split("\n")
    return max(text_to_path.get_text_width_height_descent(s, font, False)[0] for s in lines) / 72
