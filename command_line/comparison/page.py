"""The comparison as one page that needs no other file and runs no script."""

import base64
import re
import statistics
from pathlib import Path

import jinja2

from litpolicy.errors import UsageError, require
from litpolicy.runtime.display.plots import COLOURS, as_svg, curve_axes, label_values
from litpolicy.runtime.storage.formats import replacing

from .history import Curves, curves_of
from .tables import Comparison

LINES = ("solid", "dashed", "dotted")  # further groups take the colours again, with another kind of line
SECTIONS = {"val": "Validation curves", "train": "Training curves"}
LAST = ("lr", "grad_norm", "seconds/")
MARK = '<meta name="generator" content="litpolicy compare">'
REPORT_TEMPLATE = Path(__file__).parents[2] / "callbacks" / "reporting" / "page.html.jinja"


def write_page(file: Path, comparison: Comparison) -> None:
    """Write the page. It replaces an earlier comparison and no other file. The template escapes every value."""
    require(file.suffix.lower() in (".html", ".htm"), f"output: {file} must end in .html.")
    try:
        is_free = not file.exists() or MARK in file.read_text("utf-8", errors="replace")
        require(is_free, f"output: {file} exists, and is not a comparison. Name another file.")
        page = _render(comparison)
        with replacing(file) as scratch:
            scratch.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"output: cannot write {file} ({error.strerror}).") from error


def _render(comparison: Comparison) -> str:
    curves = {run.folder: curves_of(run) for run in comparison.runs}
    groups = [[curves[run.folder] for run in group.runs] for group in comparison.groups]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["pieces"] = re.compile(r"(?<=[/_])|(?<=[a-z]\.)").split  # where a long name may wrap
    environment.filters["value_and_spread"] = re.compile(r" (?=± [\d.,e+-]+%?$|\((?:sd [^ ]+, )?n \d+\)$)").split
    template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8"))
    return template.render(
        mark=MARK,
        report_style=REPORT_TEMPLATE.read_text("utf-8").partition("<style>")[2].partition("</style>")[0],
        comparison=comparison,
        styles=[_style(index) for index in range(len(groups))],
        sections={
            title: _pictures(groups, f"{split}/", comparison.percent_metrics) for split, title in SECTIONS.items()
        },
        without_curves=[folder for folder, found in curves.items() if not found],
    )


def _style(index: int) -> dict[str, str]:
    lap, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": LINES[lap % len(LINES)]}


def _pictures(groups: list[list[Curves]], prefix: str, percent_metrics: set[str]) -> dict[str, str]:
    """Draw each metric of a split that is not one constant, as an SVG in base64."""
    values: dict[str, set[float]] = {}
    for run in (run for runs in groups for run in runs):
        for name, points in run.items():
            if name.startswith(prefix):
                values.setdefault(name.removeprefix(prefix), set()).update(points.values())
    names = sorted((name for name in values if len(values[name]) > 1), key=lambda name: name.startswith(LAST))
    drawn = {name: _draw(groups, prefix + name, as_percentages=name in percent_metrics) for name in names}
    return {name: base64.b64encode(picture).decode() for name, picture in drawn.items()}


def _draw(groups: list[list[Curves]], name: str, *, as_percentages: bool) -> bytes:
    """Draw each group's mean, in a band from its lowest to its highest run."""
    axes = curve_axes(max(update for runs in groups for run in runs for update in run.get(name, ())), height=2)
    label_values(axes, as_percentages=as_percentages)
    for index, runs in enumerate(groups):
        curves = [run[name] for run in runs if name in run]
        updates = sorted({update for curve in curves for update in curve})
        samples = [[curve[update] for curve in curves if update in curve] for update in updates]
        style = _style(index)
        axes.plot(
            updates,
            list(map(statistics.fmean, samples)),
            color=style["color"],
            linestyle=style["linestyle"],
            marker="o" if len(updates) <= 30 else "",
            markersize=3,
        )
        if len(curves) > 1:
            lowest = [min(sample) for sample in samples]
            highest = [max(sample) for sample in samples]
            axes.fill_between(updates, lowest, highest, color=style["color"], alpha=0.2, linewidth=0)
    return as_svg(axes)
