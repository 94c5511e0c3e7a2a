"""The small plots of a metric against the updates, which the report and the comparison share."""

import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GREY = "#8a96a3"  # legible on a light page and on a dark one


def curve_axes(last_update: int, height: float = 1.5) -> "Axes":
    """Make empty axes that reach to an update, in a figure of their own."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    axes = Figure(figsize=(4, height)).add_axes((0.18, 0.16, 0.78, 0.8), frameon=False)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.tick_params(colors=GREY, labelsize=9, length=0)
    axes.grid(axis="y", color=GREY, alpha=0.25)
    span = max(last_update, 1)
    axes.set_xlim(-0.02 * span, 1.02 * span)
    return axes


def label_values(axes: "Axes", *, as_percentages: bool) -> None:
    """Write the vertical axis in plain numbers, or its shares as percentages."""
    axes.yaxis.set_major_formatter((lambda share, _: f"{100 * share:.6g}%") if as_percentages else "{x:.6g}")


def as_svg(axes: "Axes") -> bytes:
    """Draw the axes' figure on a transparent background."""
    from matplotlib import rc_context

    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.canvas.print_figure(buffer, format="svg", facecolor="none", edgecolor="none")
    return buffer.getvalue()
