"""Measure how much a column knows of the future.

A column that was computed from later rows is a function of later prices, so they explain most of its variance. A real
signal is mostly something else: one that is right 70% of the time shares a sixth to a third of its variance with them.
What earlier prices explain is set aside first, since a centred average or an unfinished hour is partly the past.
"""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from litpolicy.runtime.types import Array

from .states import OUTCOME, Layout, stationary
from .timeline import Timeline

MIN_SAMPLES = 50
MAX_SAMPLES = 20_000  # more are thinned out evenly
MANY_SAMPLES = 2000  # enough to try each horizon of the history, and directions as well as sizes
SAMPLES_PER_HORIZON = 30  # a longer horizon would fit a slow column by chance
HORIZONS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 144, 192, 288, 384, 512)  # in events
BLOCKS = 5  # each is predicted from the others
FEW_LEVELS = 8
LASTING_MARGIN = 0.05  # for a signal that does not fade evenly
CERTAIN_SHARE = 0.8  # no real signal has it, however slow
MIN_PAIRS = 100  # of a column's step and a later move
LEAD_CORRELATION = 0.55  # of their ranks; a return or an average over later bars has about 0.69


def foresight(
    timeline: Timeline, layout: Layout, stop: int, names: Collection[str], *, signals_last: bool = False
) -> dict[str, float]:
    """Return the share of each column that later prices explain, of what earlier prices leave unexplained.

    Only the rows before `stop` are looked at. A column is taken as the policy sees it at each event's first row.
    With `signals_last`, a share counts as 0 if a real signal that earlier prices show as clearly would have it too.
    """
    decisions = _Decisions(timeline, layout, stop)
    if decisions.distinct_times < MIN_SAMPLES or not names:
        return {}
    everywhere = _Regression(decisions, np.arange(len(decisions.rows)))
    shares = {}
    for name in names:
        regressions = [everywhere, *(_Regression(decisions, places) for places in decisions.period_starts(name))]
        shares[name] = 0.0
        for values in decisions.readings(name):
            for earlier, later in (fit.shares(values) for fit in regressions):
                if not signals_last or later > _lasting_share(earlier, values, decisions.distinct_times):
                    shares[name] = max(shares[name], later)
    return shares


def _lasting_share(earlier: float, values: Array, times: int) -> float:
    """Bound the share that later prices explain of a real signal, of which earlier prices explain `earlier`.

    They tell as much of it as earlier ones do. A slow column has few independent values, so chance may add much more.
    """
    values = values.astype(np.float64)
    independent = times * np.square(np.diff(values)).mean() / max(4 * values.var(), 1e-300)
    return float(min(earlier / (1 + earlier) + LASTING_MARGIN + 1 / np.sqrt(max(independent, 1)), CERTAIN_SHARE))


def lead(values: Array, moves: Array) -> int:
    """Find how many bars later, from 2 on, the move comes that a series' steps follow. It is 0 if there is none.

    A window over later bars takes in one new move at each step. This shows a window that is too long for `foresight`.
    """
    moves = moves[-MAX_SAMPLES:]
    for order in (1, 2):  # a return shows the new move in its steps, and an average of prices in the steps of those
        steps, later = np.diff(values[-MAX_SAMPLES:], order), moves[order:]
        count = len(steps)
        if count <= MIN_PAIRS + 2:
            break
        first, second = (pd.Series(part).rank().to_numpy() - (count + 1) / 2 for part in (steps, later))
        products = np.fft.irfft(np.fft.rfft(first, 2 * count).conj() * np.fft.rfft(second, 2 * count))
        lags = np.arange(2, count - MIN_PAIRS)
        lag = int(lags[np.argmax(abs(products[lags]) / np.sqrt(count - lags))])
        first, second = first[:-lag], second[lag:]
        is_clear = abs(first @ second) > LEAD_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second)
        if is_clear and np.count_nonzero(steps[:-lag] * later[lag:]) >= MIN_PAIRS / 2:
            return lag
    return 0


class _Decisions:
    """The first row of each event, with what is seen there and the moves of the price before and after it."""

    def __init__(self, timeline: Timeline, layout: Layout, stop: int) -> None:
        self._timeline = timeline
        self.layout = layout
        rows = np.sort(timeline.first_row[timeline.last_row < stop])
        self.rows = rows[timeline.resolved[rows] > 0]
        self._latest = timeline.resolved[self.rows] - 1
        self.lean = timeline.lean[self.rows]
        self.tick = timeline.tick[self.rows]
        self.distinct_times = len(np.unique(self.tick))

    def seen(self, name: str, form: str) -> Array:
        """Return the latest value of a column that each decision sees."""
        if name in self.layout.known:
            return np.asarray(stationary(self._timeline, name, form, slice(None), self.layout.open_column)[self.rows])
        return np.asarray(self._by_event(name, form)[self._latest])

    def _by_event(self, name: str, form: str) -> Array:
        return stationary(self._timeline, name, form, self._timeline.last_row, self.layout.open_column)

    def readings(self, name: str) -> Iterator[Array]:
        """Yield the forms in which a column may give the future away."""
        form = (self.layout.known | self.layout.past)[name]
        values = self.seen(name, form)
        yield values
        if form == "value":
            yield self.seen(name, "change")
            levels, codes = np.unique(values, return_inverse=True)
            if 2 < len(levels) <= FEW_LEVELS:  # labels such as hold, buy and sell are numbered in any order
                yield (np.bincount(codes, self._timeline.surprise[self.rows]) / np.bincount(codes))[codes]
        elif form == "return" and self.layout.past[self._price] in ("return", "vs_open"):
            with np.errstate(all="ignore"):
                distance = np.log(self.seen(name, "value") / self.seen(self._price, "value"))
            if np.isfinite(distance).all() and np.abs(np.median(distance)) < 0.2:  # a price of the same asset
                yield distance

    def period_starts(self, name: str) -> list[Array]:
        """Find where a column that is repeated or interpolated over longer periods begins one. It knows most there."""
        values = self.seen(name, "value").astype(np.float64)
        time = self._timeline.time[self.rows]
        for order in (1, 2):
            steps = np.abs(np.diff(values, order))
            changes = np.flatnonzero(steps > 0.01 * steps.mean()) + order
            if 2 <= len(changes) <= 0.6 * len(values):
                period = max(1, np.gcd.reduce(np.diff(time[changes])))  # a flag need not change at every start
                by_clock = np.flatnonzero((time - time[changes[0]]) % period == 0)
                starts = by_clock if len(by_clock) <= 0.6 * len(values) else changes
                return [starts] if len(starts) >= MIN_SAMPLES else []
        return []

    @cached_property
    def _price(self) -> str:
        """The column that tells how far each event moved, or else the outcome, which tells only which way."""
        events = self._timeline.event[self.rows]
        outcome = self._timeline.outcome[self.rows]
        for name, form in self.layout.past.items():
            move = self._by_event(name, form)[events]
            has_sizes = len(np.unique(move[:MANY_SAMPLES])) > FEW_LEVELS
            if has_sizes and np.sum(move * outcome > 0) >= 0.9 * np.count_nonzero(move):
                return name
        return OUTCOME

    @cached_property
    def totals(self) -> tuple[Array, Array]:
        """The running sums of the moves and of the outcomes (events + 1, 2), as events resolve and as they open.

        The second is without what the quotes foresaw, which a column may know as well.
        """
        timeline = self._timeline
        moves = np.column_stack(
            [self._by_event(self._price, self.layout.past[self._price]), timeline.outcome[timeline.last_row]]
        )
        later = moves[timeline.event[self.rows]].astype(np.float64)
        quotes = np.column_stack([np.ones(len(later)), self.lean])
        later -= quotes @ np.linalg.lstsq(quotes, later, rcond=None)[0]
        earlier_totals, later_totals = (np.pad(part.cumsum(0, np.float64), ((1, 0), (0, 0))) for part in (moves, later))
        return earlier_totals, later_totals

    def moves(self, places: Array, horizons: Array) -> tuple[Array, Array]:
        """Sum the moves and the outcomes over each horizon before and after some decisions (places, horizons, 2)."""
        earlier, later = self.totals
        resolved = self._latest[places, None] + 1
        before = earlier[resolved] - earlier[np.maximum(resolved - horizons, 0)]
        after = later[np.minimum(places[:, None] + horizons, len(later) - 1)] - later[places[:, None]]
        return before, after


class _Regression:
    """Predicts a series at some decisions by least squares: from earlier prices, and from later ones as well."""

    def __init__(self, decisions: _Decisions, places: Array) -> None:
        places = places[np.argsort(decisions.tick[places], kind="stable")]  # so that each block is a period
        self._places = places = places[:: -(-len(places) // MAX_SAMPLES)]
        samples = len(np.unique(decisions.tick[places]))
        has_many = samples >= MANY_SAMPLES
        horizons = np.array(HORIZONS if samples >= 4 * MIN_SAMPLES else HORIZONS[::3])
        if has_many:
            horizons = np.union1d(horizons, np.arange(1, min(decisions.layout.history_length, 32) + 1))
        horizons = horizons[horizons <= max(1, decisions.distinct_times // SAMPLES_PER_HORIZON)]

        def terms(sums: Array) -> list[Array]:
            sizes, directions = sums[..., 0], sums[..., 1]
            return [sizes, directions, np.sign(sizes)] if has_many else [sizes, directions[:, :1]]

        before, after = map(terms, decisions.moves(places, horizons))
        design = np.column_stack([np.ones(len(places)), decisions.lean[places], *before, *after])
        design /= np.maximum(np.sqrt(np.square(design).mean(0)), 1e-30)
        self._blocks = np.array_split(design, BLOCKS)
        grams = np.stack([block.T @ block for block in self._blocks])
        others = grams.sum(0) - grams + 1e-6 * np.eye(design.shape[1])
        earlier_width = 2 + sum(term.shape[1] for term in before)
        self._inverses = [np.linalg.inv(others[:, :width, :width]) for width in (earlier_width, design.shape[1])]

    def shares(self, series: Array) -> tuple[float, float]:
        """Return the share that earlier prices explain, and the share of the rest that later ones do, out of sample."""
        values = series[self._places].astype(np.float64)
        values = values.clip(*np.quantile(values, [0.002, 0.998]))  # a filler such as -999 would be all the variance
        values -= values.mean()
        parts = np.array_split(values, BLOCKS)
        moments = np.stack([part @ block for part, block in zip(parts, self._blocks, strict=True)])
        errors = []
        for inverses in self._inverses:
            width = inverses.shape[1]
            weights = np.einsum("bij,bj->bi", inverses, (moments.sum(0) - moments)[:, :width])
            fitted = np.concatenate([block[:, :width] @ own for block, own in zip(self._blocks, weights, strict=True)])
            errors.append(float(np.square(values - fitted).sum()))
        total = float(np.square(values).sum())
        unexplained = min(errors[0], total)
        if unexplained <= 1e-4 * total:
            return 1.0, 0.0
        return 1 - unexplained / total, max(0.0, 1 - errors[1] / unexplained)
