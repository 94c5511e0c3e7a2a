"""Draw a policy's profile: its action against its most important inputs, and how often it takes each action."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litpolicy.runtime.display.plots import COLOURS, GREY, INK, as_label, titled_axes
from litpolicy.runtime.messages import number, percentage
from litpolicy.runtime.types import Array

from .profile import PolicyProfile

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

DOTS = 2000
LEVELS = 12  # the most categories or actions along an axis
NUMBERS = 30  # the most numbers of a continuous action that get a row
SIDES = {"policy": COLOURS[0], "log": GREY}


class _Quantity(NamedTuple):
    """An input or an action in each state. With `labels`, a value is a place in those."""

    name: str
    values: Array
    labels: list[str] | None = None


def profile_figures(profile: PolicyProfile) -> dict[str, "Figure"]:
    """Draw `decisions`, unless no input matters, and `actions`."""
    figures = {"decisions": _decisions(profile)} if profile.effects else {}
    return figures | {"actions": _actions(profile)}


def _is_a_scale(profile: PolicyProfile) -> bool:
    """Whether the discrete actions are numbers, and too many to tell apart by their colours."""
    return profile.spaces.numbered and len(profile.spaces.actions) > LEVELS


def _action(profile: PolicyProfile, actions: Array, place: int = 0) -> _Quantity:
    """Take a discrete action, or the number at one place of a continuous one."""
    names = profile.spaces.actions
    if not profile.spaces.discrete:
        return _Quantity(names[place], actions[:, place])
    if _is_a_scale(profile):
        return _Quantity("action", np.array(names, float)[actions])
    return _Quantity("action", actions, names)


def _commonest(values: Array, labels: list[str], limit: int) -> tuple[Array, list[str]]:
    """Number the labels that occur anew, in their order. Past the limit, the rarest become one, which comes last."""
    counts = np.bincount(values, minlength=len(labels))
    kept = np.flatnonzero(counts)
    others = []
    if len(kept) > limit:
        others = [f"({len(kept) - limit + 1:,} others)"]
        kept = np.sort(np.argsort(-counts, kind="stable")[: limit - 1])
    places = np.full(len(labels), len(kept))
    places[kept] = np.arange(len(kept))
    return places[values], [*(as_label(labels[place], 24) for place in kept), *others]


# The action against the inputs


def _decisions(profile: PolicyProfile) -> "Figure":
    """Draw a dot for each state: coloured by its action over two inputs, or at the height of its action over one."""
    effects = profile.effects[:2]
    moved_most = int(np.sum([effect.changes for effect in effects], axis=0).argmax())
    action = _action(profile, profile.actions, moved_most)
    inputs = [_Quantity(each.source.name, each.source.values, each.source.categories) for each in effects]
    is_pair = len(inputs) == 2
    shown = "its two most important inputs" if is_pair else "the one input that matters"
    figure, axes = titled_axes(f"The policy's action against {shown}")
    rng = np.random.default_rng(0)
    x = _spread_along(axes.xaxis, inputs[0], rng)
    y = _spread_along(axes.yaxis, inputs[1] if is_pair else action, rng)
    if sum(len(label.get_text()) + 2 for label in axes.get_xticklabels()) > 45:
        axes.tick_params("x", labelrotation=35, labelrotation_mode="xtick")
    size = 9 if len(x) > 500 else 22
    dots = axes.scatter(x[:DOTS], y[:DOTS], size, COLOURS[0], linewidths=0, alpha=0.85, rasterized=True)
    if is_pair and action.labels is not None:
        places, labels = _commonest(action.values, action.labels, len(COLOURS))
        colours = _colours(np.bincount(places))
        dots.set_facecolor([colours[place] for place in places[:DOTS]])
        _legend(figure, labels, colours)
    elif is_pair:
        from matplotlib.colors import LinearSegmentedColormap

        dots.set(array=action.values[:DOTS], facecolor=None)
        dots.set_cmap(LinearSegmentedColormap.from_list("action", [COLOURS[0], GREY, COLOURS[1]]))
        bar = figure.colorbar(dots, aspect=30)
        count = len(effects[0].changes)
        note = f"\n(of the action's {count:,} numbers, the one they move most)" if count > 1 else ""
        bar.set_label(as_label(action.name, 34) + note, color=INK, fontsize=8.5)
        bar.ax.tick_params(colors=INK, labelsize=8.5, length=0)
        bar.ax.spines[:].set_visible(False)
    return figure


def _colours(counts: Array) -> list[str]:
    """Give the commonest actions the first colours, which differ most. Grey is kept for the last of a full legend."""
    ranks = np.argsort(np.argsort(-counts[: len(COLOURS) - 1]))
    return [*(COLOURS[rank] for rank in ranks), GREY][: len(counts)]


def _spread_along(axis: "Axis", quantity: _Quantity, rng: np.random.Generator) -> Array:
    """Label an axis, and return each state's position on it. States that share a level are scattered around it."""
    from matplotlib.ticker import MaxNLocator

    name, values, labels = quantity
    axis.set_label_text(as_label(name, 34))
    jitter = rng.uniform(-0.33, 0.33, len(values))
    if labels is None:
        distinct, places = np.unique(values, return_inverse=True)
        if len(distinct) <= LEVELS:
            values, labels = places, ["blank" if np.isnan(value) else number(value) for value in distinct]
    if labels is not None:
        places, labels = _commonest(values, labels, LEVELS)
        axis.set_ticks(range(len(labels)), labels)
        scattered: Array = places + jitter
        return scattered
    low, high = _usual_range(values)
    ticks = {
        tick: f"{tick:,.10g}"
        for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
        if low <= tick <= high
    }
    blank = low - 0.2 * (high - low)
    if np.isnan(values).any():
        ticks[blank] = "blank"
    axis.set_ticks(list(ticks), list(ticks.values()))
    return np.where(np.isnan(values), blank + 0.15 * (high - low) * jitter, values.clip(low, high))


def _usual_range(values: Array) -> tuple[float, float]:
    """Find the range of some values, without those so far out that they would squeeze the rest together."""
    low, high = np.nanquantile(values, [0.01, 0.99])
    margin = (high - low) / 2 or np.inf
    return float(max(np.nanmin(values), low - margin)), float(min(np.nanmax(values), high + margin))


def _legend(figure: "Figure", labels: list[str], colours: list[str]) -> None:
    from matplotlib.lines import Line2D

    marks = [Line2D([], [], color=colour, marker="s", linestyle="") for colour in colours]
    columns = max(2, min(4, 60 // (max(map(len, labels)) + 5)))
    figure.legend(
        marks,
        labels,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        labelcolor=INK,
        fontsize=9,
        columnspacing=1,
        handletextpad=0,
    )


# How often each action is taken


def _actions(profile: PolicyProfile) -> "Figure":
    """Draw the policy's actions beside the log's."""
    names = profile.spaces.actions
    if profile.spaces.discrete and not _is_a_scale(profile):
        figure, axes = titled_axes("How often each action is taken")
        _bars(axes, profile)
    elif profile.spaces.discrete or len(names) == 1:
        figure, axes = titled_axes("How often each action is taken")
        _histograms(axes, profile)
    else:
        figure, axes = titled_axes(
            "Each number of the action: median and middle 90%", max(4, 0.18 * min(len(names), NUMBERS))
        )
        _ranges(axes, profile)
    _legend(figure, list(SIDES), list(SIDES.values()))
    return figure


def _bars(axes: "Axes", profile: PolicyProfile) -> None:
    places, labels = _commonest(
        np.concatenate([profile.actions, profile.logged_actions]), profile.spaces.actions, LEVELS
    )
    rows = np.arange(len(labels))
    for taken, colour, shift in zip(np.split(places, 2), SIDES.values(), (-0.2, 0.2), strict=True):
        shares = np.bincount(taken, minlength=len(labels)) / len(taken)
        bars = axes.barh(rows + shift, shares, 0.38, color=colour)
        axes.bar_label(bars, [percentage(share) for share in shares], padding=3, color=INK, fontsize=8)
    axes.set_yticks(rows, labels)
    axes.set(xticks=[], xlabel="Share of the states")
    axes.margins(x=0.18, y=0.02)
    axes.spines[:].set_visible(False)
    axes.invert_yaxis()


def _histograms(axes: "Axes", profile: PolicyProfile) -> None:
    chosen, logged = (_action(profile, taken) for taken in (profile.actions, profile.logged_actions))
    both = np.concatenate([chosen.values, logged.values]).astype(float)
    edges = np.histogram_bin_edges(both, 30)
    if profile.spaces.discrete:  # each bin must hold as many whole numbers as the next
        width = np.ceil((np.ptp(both) + 1) / 40)
        edges = np.arange(both.min() - 0.5, both.max() + width, width)
    shares = [np.histogram(each.values, edges)[0] / len(each.values) for each in (chosen, logged)]
    axes.stairs(shares[1], edges, color=SIDES["log"], fill=True, alpha=0.6)
    axes.stairs(shares[0], edges, color=SIDES["policy"], linewidth=2)
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.set(xlabel=as_label(chosen.name, 48), ylabel="Share of the states")


def _ranges(axes: "Axes", profile: PolicyProfile) -> None:
    """Give each number of the action a row. Of very many, show those in which the policy is furthest from the log."""
    spaces = profile.spaces
    low, high = np.array([spaces.low, spaces.high])
    sides = [(taken - low) / (high - low).clip(min=1e-12) for taken in (profile.actions, profile.logged_actions)]
    shown = np.sort(np.argsort(-np.abs(sides[0] - sides[1]).mean(0))[:NUMBERS])
    rows = np.arange(len(shown))
    for taken, colour, shift in zip(sides, SIDES.values(), (-0.18, 0.18), strict=True):
        start, median, stop = np.quantile(taken[:, shown], [0.05, 0.5, 0.95], axis=0)
        axes.hlines(rows + shift, start, stop, color=colour, linewidth=2)
        axes.plot(median, rows + shift, "o", color=colour, markersize=4)
    axes.set_yticks(rows, [as_label(spaces.actions[place], 24) for place in shown])
    axes.set_xticks([0, 0.5, 1], ["lower bound", "middle", "upper bound"])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    if len(shown) < len(spaces.actions):
        axes.set_xlabel(f"The {len(shown)} of {len(spaces.actions):,} that differ most from the log")
