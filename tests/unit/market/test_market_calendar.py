"""A market's closures are found from its rows, and told from the gaps in its data."""

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar

from litpolicy.datamodules import market_observation
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import load_policy
from support.markets import bars_at, load
from support.running import ROOT, SMALL_IQL, cli, fit, report

HOLIDAYS = USFederalHolidayCalendar().holidays("2020", "2026")
GOLDEN_WEEK = pd.date_range("2023-09-29", "2023-10-06")
NEW_YORK = "America/New_York"


def sessions(hours, step, zone=NEW_YORK, start="2023-01-02", end="2023-12-31", holidays=HOLIDAYS):
    """The times of the bars of a market that is open on weekdays, in these ranges of its local time."""
    days = pd.bdate_range(start, end).difference(holidays)
    clock = [pd.timedelta_range(f"{a}:00", f"{b}:00", freq=step, closed="left").to_numpy() for a, b in hours]
    local = days.to_numpy()[:, None] + np.concatenate(clock)
    return pd.DatetimeIndex(local.ravel()).tz_localize(zone)


def without(times, start, end):
    return times[(times < pd.Timestamp(start, tz=times.tz)) | (times >= pd.Timestamp(end, tz=times.tz))]


def stock(step="1h", **period):
    return sessions([("09:30", "16:30" if step == "1h" else "16:00")], step, **period)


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


def facts(times, **settings):
    return load(bars_at(times), **settings).describe()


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
    data = load(bars_at(times()), embargo=0)
    assert data.account().used == len(times()) - 3
    assert data.describe()["markets_per_year"] == pytest.approx(per_year, rel=0.02)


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
    data = load(bars_at(without(times(), start, end)))
    (entry,) = [entry for entry in data.account().dropped if "gap" in entry.reason]
    assert (data.describe()["gaps"], entry.count) == (1, 3)
    assert "data.max_gap" in entry.remedy
    assert data.describe()["markets_per_year"] == pytest.approx(facts(times())["markets_per_year"], rel=0.03)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("step", "count"), [("5min", 1500), ("1h", 3000), ("1D", 1000)])
def test_rows_that_are_missing_at_random_make_no_calendar(seed, step, count):
    found = facts(thinned(round_the_clock(step, count), 0.3, seed))
    assert found["gaps"] > 0
    assert not found["has_closures"]


def test_the_nights_of_a_thinly_traded_stock_are_closures():
    market = load(bars_at(thinned(stock("1min", end="2023-02-15"), 0.4))).splits.prepared.market
    is_morning = np.diff(market.time, prepend=market.time[0]) > 10 * 3600e9
    assert is_morning.sum() == 30
    assert not market.after_gap[is_morning].any()


def test_a_return_spans_a_closure():
    frame = bars_at(stock())
    data = load(frame)
    state = dict(zip(data.spaces().observations, data.splits.prepared.states.at(8, (0, 0, 0, 0)), strict=True))
    assert state["open:return[-1]"] == pytest.approx(math.log(frame["open"][7] / frame["open"][6]))


def test_folds_are_annualised_as_one_backtest_is():
    frame = bars_at(stock(holidays=[]))
    frame.to_csv("stock.csv", index=False)
    done = report(fit(*SMALL_IQL, "--data.path=stock.csv", "--data.folds=2", "--data.embargo=0"))
    tested = frame[round(0.8 * len(frame)) :]
    returns = np.where(tested["close"] >= tested["open"], 1 / (0.51 + 0.07 * 0.51 * 0.49) - 1, -1)
    expected = returns.mean() / returns.std(ddof=1) * math.sqrt(1825)
    assert done["results"]["baselines"]["always_up"]["sharpe"] == pytest.approx(expected, rel=1e-3)


def test_a_policy_knows_its_markets_closures_in_a_few_new_rows():
    bars_at(stock(start="2023-04-03", end="2023-09-29")).to_csv("summer.csv", index=False)
    run = fit(*SMALL_IQL, "--data.path=summer.csv")
    winter = bars_at(stock(start="2023-12-22", end="2023-12-26"), seed=1)[:9]
    winter.to_csv("winter.csv", index=False)
    cli("predict", "--config", run / "config.yaml", "--data.path=winter.csv", "--output=out.csv")
    predicted = pd.read_csv("out.csv")
    assert predicted["note"].isna().tolist() == [False] * 3 + [True] * 6

    names = load_policy(run / "export").observation_names
    state = dict(zip(names, market_observation(run / "export", winter), strict=True))
    assert state["open:return[-1]"] == pytest.approx(math.log(winter["open"][8] / winter["open"][7]))
    winter.loc[7:, "time"] += pd.Timedelta(days=30)
    with pytest.raises(UsageError, match="without a long gap"):
        market_observation(run / "export", winter)


@pytest.fixture
def first_release(tmp_path):
    shutil.copytree(ROOT / "tests/stored/v1-closures", tmp_path, dirs_exist_ok=True)


def test_a_policy_of_the_first_release_sees_the_states_that_it_was_trained_on(first_release, capsys):
    cli("predict", "--config=run/config.yaml", "--output=now.csv")
    assert Path("now.csv").read_text() == Path("predicted.csv").read_text()
    said = capsys.readouterr()
    assert "trained without closures" in said.out + said.err
    assert "ticks is read with the decimal mark '.'" in said.out + said.err
    *closed, newest = Path("sessions.csv").read_text().splitlines()
    Path("open.csv").write_text("\n".join([*closed, newest.partition(";")[0] + ";;;;"]))
    assert market_observation("run/export", "open.csv") == pytest.approx(np.loadtxt("observation.txt"))


def test_such_a_run_resumes_on_the_rows_as_it_read_them(first_release):
    cli("fit", "--config=run/config.yaml", "--ckpt_path=last", "--trainer.max_steps=6")
    done = report(Path("run"))
    assert done["updates"] == 6
    assert any("trained without closures" in warning for warning in done["warnings"])
    cli("predict", "--config=run/config.yaml", "--output=now.csv")
    assert pd.read_csv("now.csv")["note"].equals(pd.read_csv("predicted.csv")["note"])
