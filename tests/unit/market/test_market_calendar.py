"""A market's closures are found from its rows, and told from the gaps in its data."""

import math

import numpy as np
import pandas as pd
import pytest

from support.tables.markets import NEW_YORK, bars_at, load, prepare, sessions, stock

GOLDEN_WEEK = pd.date_range("2023-09-29", "2023-10-06")


def without(times, start, end):
    return times[(times < pd.Timestamp(start, tz=times.tz)) | (times >= pd.Timestamp(end, tz=times.tz))]


def with_lunch():
    hours = [("09:30", "11:30"), ("13:00", "15:00")]
    return sessions(hours, "5min", "Asia/Shanghai", "2023-09-01", "2023-11-01", GOLDEN_WEEK)


def week_long(step, daily_break=False):
    """From Sunday to Friday at five in New York, as currencies trade, and futures with an hour's break."""
    times = pd.date_range("2023-01-02", "2023-12-31", freq=step, tz=NEW_YORK)
    times = times[(times.tz_localize(None) + pd.Timedelta(hours=7)).dayofweek < 5]
    return times[times.hour != 17] if daily_break else times


def thinned(times, share, seed=0):
    return times[np.random.default_rng(seed).random(len(times)) > share]


def round_the_clock(step, count):
    return pd.date_range("2023-01-01", periods=count, freq=step, tz="UTC")


UNBROKEN = {
    "daily": (lambda: sessions([("00:00", "01:00")], "1h", start="2021-01-04"), 250),
    "hourly, over both changes of the clocks": (stock, 7 * 250),
    "hourly, Sydney": (lambda: sessions([("10:00", "16:00")], "1h", "Australia/Sydney"), 6 * 250),
    "half days": (lambda: without(stock("30min"), "2023-11-24 13:00", "2023-11-25"), 13 * 250),
    "a lunch break and Golden Week": (with_lunch, 48 * 222),
    "two bars a day": (lambda: sessions([("09:30", "17:30")], "4h"), 2 * 250),
    "one week of minutes": (lambda: stock("1min", start="2023-03-15", end="2023-03-23"), 390 * 260),
    "currencies": (lambda: without(week_long("1h"), "2023-12-24", "2023-12-25 17:00"), 120 * 52),
    "currencies, a day missing": (
        lambda: without(week_long("1h").tz_convert("UTC"), "2023-07-04", "2023-07-05"),
        120 * 52,
    ),
    "futures": (lambda: without(week_long("15min", True), "2023-07-04 13:00", "2023-07-04 18:00"), 4 * 115 * 52),
    "hours that changed": (
        lambda: stock("30min", end="2023-06-30").append(sessions([("07:00", "16:00")], "30min", start="2023-07-01")),
        15.5 * 250,
    ),
    "weekly": (lambda: round_the_clock("W-MON", 300), 52),
    "monthly": (lambda: round_the_clock("MS", 300), 12),
    "round the clock": (lambda: round_the_clock("5min", 900), 105_120),
}


@pytest.mark.parametrize("name", UNBROKEN)
def test_closures_cost_no_rows_and_a_year_has_the_rows_that_elapse_in_it(name):
    times, per_year = UNBROKEN[name]
    rows = times()
    prepared = prepare(bars_at(rows), embargo=0)
    assert prepared.account.used == len(rows) - 3
    assert prepared.market.periods_per_year == pytest.approx(per_year, rel=0.02)


@pytest.mark.parametrize(
    ("times", "start", "end"),
    [
        (lambda: round_the_clock("1h", 2000), "2023-01-21", "2023-01-23"),  # a weekend, but only once
        (lambda: round_the_clock("1D", 400), "2023-03-01", "2023-03-06"),
        (lambda: stock("5min", end="2023-03-31"), "2023-02-07 11:00", "2023-02-07 13:00"),
        (stock, "2023-02-07 11:00", "2023-02-09 13:00"),
        (stock, "2023-05-01", "2023-06-01"),
        (lambda: pd.bdate_range("2021", "2024"), "2022-05-02", "2022-05-16"),
        (with_lunch, "2023-09-12 10:00", "2023-09-12 11:00"),
        (lambda: week_long("1h"), "2023-05-09 03:00", "2023-05-10 09:00"),
    ],
)
def test_an_outage_is_a_gap_whose_cost_is_counted(times, start, end):
    rows = times()
    whole, broken = prepare(bars_at(rows)), prepare(bars_at(without(rows, start, end)))
    (entry,) = [entry for entry in broken.account.dropped if "gap" in entry.reason]
    assert (broken.market.after_gap.sum(), entry.count) == (1, 3)
    assert "data.max_gap" in entry.remedy
    assert broken.market.periods_per_year == pytest.approx(whole.market.periods_per_year, rel=0.03)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("step", "count"), [("5min", 1500), ("1h", 3000), ("1D", 1000)])
def test_rows_that_are_missing_at_random_make_no_calendar(seed, step, count):
    market = prepare(bars_at(thinned(round_the_clock(step, count), 0.3, seed))).market
    assert market.after_gap.any()
    assert not market.closures


def test_the_report_states_the_calendar():
    facts = load(bars_at(without(stock(), "2023-05-01", "2023-06-01"))).describe()
    assert (facts["has_closures"], facts["gaps"]) == (True, 1)
    assert facts["markets_per_year"] == pytest.approx(7 * 250, rel=0.03)


def test_the_nights_of_a_thinly_traded_stock_are_closures():
    market = prepare(bars_at(thinned(stock("1min", end="2023-02-15"), 0.4))).market
    is_morning = np.diff(market.time, prepend=market.time[0]) > 10 * 3600e9
    assert is_morning.sum() == 30
    assert not market.after_gap[is_morning].any()


def test_a_return_spans_a_closure():
    frame = bars_at(stock())
    prepared = prepare(frame)
    state = dict(zip(prepared.schema.layout.names, prepared.states.at(8, (0, 0, 0, 0)), strict=True))
    assert state["open:return[-1]"] == pytest.approx(math.log(frame["open"][7] / frame["open"][6]))
