"""The report's plots of each metric against the updates."""

import math
from functools import lru_cache

from litpolicy.runtime.display.plots import GREY, as_svg, curve_axes, label_values
from litpolicy.runtime.types import Metrics

History = dict[str, list[tuple[int, Metrics]]]  # each split's metrics, by update
Points = tuple[tuple[int, float], ...]
Curve = tuple[tuple[str, Points], ...]  # a metric's points in each split
COLOURS = {"train": GREY, "val": "#2f86e0"}  # legible on a light page and on a dark one
LAST = ("lr", "grad_norm", "seconds/")


def curve_pictures(
    history: History, monitor: str, kept_update: int | None, percent_metrics: tuple[str, ...] = ()
) -> dict[str, bytes]:
    """Draw an SVG for the monitor and for each other metric that moved, with training and validation together."""
    series: dict[str, dict[str, list[tuple[int, float]]]] = {monitor: {}}
    for split in ("val", "train"):
        for update, metrics in history.get(split, ()):
            for name, value in metrics.items():
                if math.isfinite(value):
                    series.setdefault(name, {}).setdefault(split, []).append((update, value))
    curves = {}
    for name in sorted(series, key=lambda name: name.startswith(LAST)):
        distinct = {value for points in series[name].values() for _, value in points}
        if len(distinct) > 1 or (distinct and name == monitor):
            curves[name] = tuple((split, tuple(points)) for split, points in series[name].items())
    last_update = max((points[-1][0] for points in history.values() if points), default=0)
    return _draw(tuple(curves.items()), last_update, kept_update, percent_metrics)


@lru_cache(1)  # the page is written again after the test, with the same curves
def _draw(
    curves: tuple[tuple[str, Curve], ...], last_update: int, kept_update: int | None, percent_metrics: tuple[str, ...]
) -> dict[str, bytes]:
    """Draw every curve on the same axes in turn, since making axes takes longer than drawing them."""
    axes = curve_axes(last_update)
    if kept_update:
        axes.axvline(kept_update, color=COLOURS["train"], linestyle="--", linewidth=1)
    lines = {split: axes.plot([], [], color=colour, markersize=3)[0] for split, colour in COLOURS.items()}
    pictures = {}
    for name, curve in curves:
        for split, line in lines.items():
            points = dict(curve).get(split, ())
            line.set_data([update for update, _ in points], [value for _, value in points])
            line.set_marker("o" if len(points) <= 30 else "")
        axes.relim()
        axes.autoscale(axis="y")
        label_values(axes, as_percentages=name in percent_metrics)
        pictures[name] = as_svg(axes)
    return pictures
