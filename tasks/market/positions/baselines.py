"""The rules that a policy's test is compared with. They are fitted and tuned on the bars before the test alone."""

from collections.abc import Callable, Iterable

import numpy as np

from litpolicy.data.decisions import OBSERVATION_CLIP
from litpolicy.runtime.types import Array

from .panel import latest
from .prepared import PreparedPanel, reward_unit
from .trading import Ledger

WINDOWS = (5, 10, 20, 50, 100, 200, 400)  # of the moving average, in bars
BANDS = (0.0, *2 ** np.arange(-9, 1.1, 0.5))  # how far a forecast must be from 0 for a trade, in multiples of the cost
PENALTIES = np.logspace(-4, 2, 13)  # of the ridge, for each training row
BLOCKS = 5  # of the training period; the forecasts in each come from the others
MAX_CELLS = 1 << 24  # of the states that the ridge is fitted to; more are thinned out evenly

Rule = Callable[[Ledger], Array]  # gives a position for each of a ledger's bars


def baseline_rules(prepared: PreparedPanel) -> dict[str, Rule]:
    """Make the baselines, by their names in the report. Those that need tuning need a training split."""
    positions = prepared.settings.positions
    unit = min((position for position in positions if position), key=lambda position: abs(position - 1))
    rules: dict[str, Rule] = {
        "holding": lambda ledger: np.full(len(ledger.rows), unit),
        "stay_out": lambda ledger: np.zeros(len(ledger.rows)),
    }
    if "train" not in prepared.splits:
        return rules
    periods = [prepared.traded_rows(split) for split in ("train", "val") if split in prepared.splits]
    ledgers = [Ledger(prepared.reading, rows, prepared.settings.cost) for rows in periods]
    forecast = ridge_forecast(prepared)
    rules["moving_average"] = _best((moving_average(prepared, window) for window in WINDOWS), ledgers)
    rules["ridge_band"] = _best((band(prepared, forecast, width) for width in BANDS), ledgers)
    return rules


def _best(rules: Iterable[Rule], ledgers: list[Ledger]) -> Rule:
    return max(rules, key=lambda rule: sum(ledger.net(rule(ledger)).sum() for ledger in ledgers))


def moving_average(prepared: PreparedPanel, window: int) -> Rule:
    """Make the rule that takes the highest position above the average of the latest closes, and the lowest below."""
    panel = prepared.panel
    rows = np.arange(len(panel))
    first = np.maximum(rows + 1 - window, panel.stretch_start)
    relative = panel.price / panel.price[panel.stretch_start]  # so that no asset's prices swamp another's in the sums
    totals = np.append(0, np.cumsum(relative))
    average = (totals[rows + 1] - totals[first]) / (rows + 1 - first)
    return _trading_on(prepared, relative / average - 1, 1e-9)


def band(prepared: PreparedPanel, forecast: Array, width: float) -> Rule:
    """Make the rule that changes sides only when the forecast of the next return passes `width` times the cost."""
    return _trading_on(prepared, forecast, width * prepared.settings.cost)


def _trading_on(prepared: PreparedPanel, signal: Array, threshold: float) -> Rule:
    """Take the highest position above a threshold and the lowest below its negative, and keep the position between."""
    positions = prepared.settings.positions

    def rule(ledger: Ledger) -> Array:
        ready = prepared.ready[ledger.rows]
        now = signal[ledger.rows]
        is_clear = ready & (abs(now) > threshold)
        wanted = np.where(is_clear, np.where(now > 0, positions[-1], positions[0]), 0.0)
        position: Array = wanted[latest(is_clear | ~ready | ledger.is_start)]
        return position

    return rule


def ridge_forecast(prepared: PreparedPanel) -> Array:
    """Forecast each bar's next return from the policy's own inputs, by a ridge regression on the training bars.

    A training bar's forecast comes from a fit to other training periods, so that the band is tuned on honest errors.
    """
    from sklearn.linear_model import Ridge, RidgeCV

    panel, states = prepared.panel, prepared.states
    unit = reward_unit(panel, prepared.settings)
    rows = prepared.learned_rows("train")
    rows = rows[:: -(-len(rows) * len(prepared.schema.names) // MAX_CELLS)]
    raw = states.features(rows).astype(np.float64)
    mean, deviation = raw.mean(0), np.where(raw.std(0) > 0, raw.std(0), 1)

    def inputs(features: Array) -> Array:
        standardised: Array = ((features - mean) / deviation).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        return standardised

    x = inputs(raw)
    y = (panel.next_return[rows] / unit[rows]).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
    edges = np.quantile(panel.tick[rows], np.arange(1, BLOCKS) / BLOCKS)
    block = np.where(panel.tick < prepared.splits["train"].stop, np.searchsorted(edges, panel.tick), BLOCKS)
    penalty = RidgeCV(alphas=PENALTIES * len(rows)).fit(x, y).alpha_
    forecast = np.zeros(len(panel))
    for left_out in range(BLOCKS + 1):  # the last stands for the bars after training, and leaves nothing out
        fitted = block[rows] != left_out
        targets = np.flatnonzero(prepared.ready & (block == left_out))
        if fitted.any() and len(targets):
            model = Ridge(penalty).fit(x[fitted], y[fitted])
            for part in np.array_split(targets, -(-len(targets) * x.shape[1] // MAX_CELLS)):
                forecast[part] = model.predict(inputs(states.features(part)))
    scaled: Array = forecast * unit
    return scaled
