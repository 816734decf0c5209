"""matplotlib, set up to draw pictures that read on a light or a dark page."""

from __future__ import annotations

import io
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .document import Chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, RED, GREY = "#3578e5", "#e08a1e", "#dc4b42", "#7d8798"
PAGE_INCHES = 11.2

_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), GREY),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GREY,
    "grid.alpha": 0.18,
    "font.size": 9,
    "svg.hashsalt": "fleettune",
}
# matplotlib's settings and font cache belong to the process.
_drawing = threading.Lock()


def chart(title: str, draw: Callable[[Axes], None], *, per_row: int = 1, inches_high: float = 2.9) -> Chart:
    def draw_svg() -> bytes:
        from matplotlib import style
        from matplotlib.figure import Figure

        with _drawing, style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure((PAGE_INCHES / per_row, inches_high), layout="constrained")
            axes = figure.add_subplot()
            draw(axes)
            if labels := axes.get_legend_handles_labels()[1]:
                figure.legend(loc="outside upper left", ncols=len(labels), columnspacing=1, handletextpad=0.4)
            picture = io.BytesIO()
            figure.savefig(picture, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
        return picture.getvalue()

    return Chart(title, draw_svg)
