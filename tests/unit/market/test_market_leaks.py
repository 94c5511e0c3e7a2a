"""A market's table is refused where a policy would see the future, and read where it would not."""

import numpy as np
import pandas as pd
import pytest

from litpolicy.errors import UsageError
from support.tables.markets import bars, load, overlapping, prepare, table, with_signal


def first_shown(data):
    """How many markets lie between a row and the latest outcome that it is shown."""
    return 100 - data.splits.prepared.market.resolved[100]


@pytest.mark.parametrize("length", [2, 3, 12])
@pytest.mark.parametrize("dropped", [[], ["market_id"]])
def test_overlapping_markets_without_an_end_are_refused(length, dropped):
    frame = overlapping(length).drop(columns=dropped)
    with pytest.raises(UsageError, match=r"data\.columns\.end"):
        load(frame)
    assert first_shown(load(frame.assign(end_time=frame["time"] + length * pd.Timedelta("5min")))) == length - 1


def test_the_overlap_of_assets_that_take_turns_is_refused():
    first, second = overlapping(3), overlapping(3, seed=1)
    second = second.assign(time=second["time"] + pd.Timedelta("1min"), market_id=second["market_id"] + "b")
    with pytest.raises(UsageError, match=r"data\.columns\.end"):
        load(pd.concat([first, second]))


def test_overlapping_bars_and_labels_of_several_bars_are_refused():
    frame = bars(2000)
    later = frame["close"].shift(-2)
    for leaking in (frame.assign(close=later), frame.assign(label=1 * (later > frame["open"]))):
        with pytest.raises(UsageError, match=r"data\.columns\.end"):
            load(leaking[:-2])


def test_markets_that_do_not_overlap_need_no_end():
    assert first_shown(load(overlapping(1))) == 0
    twins = pd.concat([overlapping(1), overlapping(1).assign(market_id=lambda f: f["market_id"] + "b")])
    assert load(twins).describe()["markets"] == len(twins)

    rng = np.random.default_rng(0)
    chance = np.tile([0.1, 0.5, 0.9], 600)  # a ladder of strikes, each of which ends as it did the time before
    ladder = table(1800).assign(market_id=range(1800), time=lambda f: f["time"] // 900 * 900)
    ladder = ladder.assign(up_ask=chance + 0.01, down_ask=1.01 - chance, outcome=rng.random(1800) < chance)
    assert load(ladder).describe()["markets"] == 1800

    direction = np.where(rng.random(2001) < 0.85, 1, -1).cumprod()
    prices = 100 + direction.cumsum() * 0.1
    assert load(bars(2000)[["date"]].assign(open=prices[:-1], close=prices[1:])).size("train")


@pytest.mark.parametrize("name", ["close_time", "endDate", "settlement_ts", "Expiration Time"])
@pytest.mark.parametrize("as_number", [False, True])
def test_a_later_time_with_a_telling_name_is_the_end(name, as_number):
    frame = overlapping(3).rename(columns={"time": "open_time"})
    end = frame["open_time"] + pd.Timedelta("15min")
    data = load(frame.assign(**{name: (end - pd.Timestamp(0)) // pd.Timedelta("1ms") if as_number else end}))
    assert first_shown(data) == 2
    assert data.describe()["known_once_resolved"] == ["(outcome)"]


def test_any_other_later_time_is_asked_about_if_it_matters():
    frame = overlapping(1)
    later = frame.assign(until=frame["time"] + pd.Timedelta("15min"))
    with pytest.raises(UsageError, match=r"until.*data\.columns\.end"):
        load(later)
    assert first_shown(load(later, columns={"end": "until"})) == 2
    assert first_shown(load(later, columns={"end": None})) == 0
    harmless = frame.assign(
        seen=frame["time"] + pd.Timedelta("2s"),
        downloaded=pd.Timestamp("2026-01-01"),
        time_local=frame["time"] + pd.Timedelta("8h"),
        market_cap=1.9e12 + 1e8 * np.random.default_rng(0).normal(size=len(frame)).cumsum(),
    )
    assert first_shown(load(harmless)) == 0


@pytest.mark.parametrize(
    ("up", "down"), [("yes_ask_dollars", "no_ask_dollars"), ("bestAskUp", "bestAskDown"), ("Up Ask 1", "Down Ask 1")]
)
def test_asks_are_found_by_their_words_and_win_over_prices(up, down):
    frame = table().drop(columns=["up_ask", "down_ask"]).assign(**{up: 0.55, down: 0.56}, yes_ask_size=0.3)
    for rows in (frame, frame.assign(up_price=0.5, down_price=0.5)):
        market = load(rows).splits.prepared.market
        assert (market.up_ask[0], market.down_ask[0]) == (0.55, 0.56)


@pytest.mark.parametrize(
    "quotes", [{"best_ask": 0.6}, {"yes_bid": 0.6}, {"yes_ask_odds": 1.9, "no_ask_odds": 2}, {"yes_ask_usd": 0.6}]
)
def test_no_ask_is_assumed_beside_a_column_that_looks_like_one(quotes):
    frame = table().drop(columns=["up_ask", "down_ask"]).assign(**quotes)
    with pytest.raises(UsageError, match=r"data\.columns\.up_ask"):
        load(frame)
    assert load(frame, columns={"up_ask": None, "down_ask": None}).describe()["assumed_ask"] == 0.51


def test_the_ask_of_a_currency_is_a_feature():
    assert "ask" in load(bars().assign(ask=0.65)).describe()["known_once_resolved"]


def hourly(frame, column, how):
    return frame.groupby(frame["date"].dt.floor("h"))[column].transform(how)


LEAKS = {
    "target": lambda f: 1 * (f["close"].shift(-1) > f["close"]),
    "next_close": lambda f: f["close"].shift(-1),
    "forward_return": lambda f: f["close"].shift(-12) / f["close"] - 1,
    "hourly_return": lambda f: hourly(f, "close", "last") / hourly(f, "open", "first") - 1,
    "hourly_direction": lambda f: 1 * (hourly(f, "close", "last") > hourly(f, "open", "first")),
    "hourly_high": lambda f: hourly(f, "high", "max"),
    "centred_mean": lambda f: f["close"].rolling(21, center=True).mean(),
    "interpolated": lambda f: f["close"].where(f.index % 12 == 0).interpolate(),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_column_that_was_computed_from_later_rows_is_refused_by_name(name):
    frame = bars(6000)
    frame[name] = LEAKS[name](frame)
    with pytest.raises(UsageError, match=rf"'{name}' seems to be computed from later rows.*data\.trusted_columns"):
        prepare(frame)
    assert name in prepare(frame, trusted_columns=[name]).schema.layout.past


@pytest.mark.parametrize("seed", range(4))
def test_indicators_and_real_signals_are_not_taken_for_leaks(seed):
    frame = with_signal(bars(600 * 2**seed, seed), 0.7, seed=seed)
    close = frame["close"]
    frame = frame.assign(
        listed=frame["signal"].shift(1),
        average=close.rolling(50).mean(),
        drawdown=close / close.cummax() - 1,
        last_hour=hourly(frame, "close", "last").shift(12),
        hour=frame["date"].dt.hour,
    )
    warnings = prepare(frame, known_at_decision=["listed", "open", "hour"]).settings.file_options.warnings
    assert not [warning for warning in warnings if "later rows" in warning]


def test_two_columns_that_leak_only_together_are_named():
    frame = with_signal(bars(3000), 1.0)
    mask = np.random.default_rng(0).choice([-1, 1], len(frame))
    data = load(frame.assign(signal=frame["signal"] * mask, mask=mask))
    first, second = (data.spaces().observations.index(f"{name}:value[-1]") for name in ("signal", "mask"))
    findings = data.evaluate("test", lambda x: np.where(x[..., first] == x[..., second], 1, 4), {}).findings
    assert (findings["verdict"], set(findings["suspects"])) == ("check for leaks", {"signal", "mask"})


def test_the_move_so_far_is_no_edge_over_an_assumed_ask():
    steps = np.random.default_rng(0).normal(size=(1000, 4))
    frame = table(1000, 4)[["time", "market_id"]]
    frame = frame.assign(outcome=np.repeat(steps.sum(1) > 0, 4), lead=(steps.cumsum(1) - steps).ravel())
    data = load(frame, known_at_decision=["lead"])
    place = data.spaces().observations.index("lead:value[0]")
    findings = data.evaluate("test", lambda x: np.where(x[..., place] > 0, 1, 4), {}).findings
    assert (findings["verdict"], list(findings["suspects"])) == ("check for leaks", ["lead"])
