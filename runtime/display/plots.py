"""The colours and axes that the plots of the report and of the comparison share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from litpolicy.runtime.messages import abridged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# All are legible on a light page and on a dark one.
GREY = "#8a96a3"
INK = "#75818e"
COLOURS = ("#2f86e0", "#e07b1a", "#1fa37a", "#d6548e", "#9570dd", "#a39316", "#e0524a", GREY)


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


def titled_axes(title: str, height: float = 4) -> tuple["Figure", "Axes"]:
    """Make a figure with one pair of empty axes, which is legible at the size of a TensorBoard card."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.8, height), dpi=130, layout="constrained")
    figure.suptitle(title, color=INK, fontsize=9.5, fontweight="bold")
    axes = figure.add_subplot(facecolor="none")
    axes.tick_params(colors=INK, labelsize=9, length=0)
    axes.spines[:].set(color=GREY, alpha=0.4)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=INK, fontsize=9.5)
    return figure, axes


def as_label(text: str, width: int) -> str:
    """Make a user's text a label: one line without its middle if it is long, whose dollar signs start no formula."""
    return abridged(text, width).replace("$", r"\$")


@contextmanager
def without_glyph_warnings() -> Iterator[None]:
    """Draw names in any script without a warning. An SVG's text is shown in the browser's fonts, not in ours."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def as_svg(axes: "Axes") -> bytes:
    """Draw the axes' figure on a transparent background."""
    from matplotlib import rc_context

    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):
        axes.figure.canvas.print_figure(buffer, format="svg", facecolor="none", edgecolor="none")
    return buffer.getvalue()
