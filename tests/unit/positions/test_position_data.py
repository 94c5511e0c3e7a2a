"""How a table of bars becomes splits, states and transitions."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.data.offline_splits import OfflineRequest
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.datamodules import MarketData, PositionData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules.iql import above_their_mean
from support.tables import markets
from support.tables.positions import load, ragged_panel, slow_bars


def everything(data, split="train"):
    return data.splits.fetch_all_actions(split, torch.arange(data.size(split)))


def test_a_transition_earns_the_next_move_less_its_cost_in_past_volatilities():
    frame = slow_bars()
    data = load(frame, positions=(1, 0, -0.5), level_columns=[])
    batch, names = everything(data), data.spaces().observations
    assert data.spaces().actions == ["-0.5", "0", "1"]
    moves = np.log(frame["close"]).diff().to_numpy()
    for index in (0, 100, 302):
        row, held = 20 + index // 3, [-0.5, 0, 1][index % 3]
        weights = 0.5 ** (np.arange(row)[::-1] / 64)
        volatility = np.sqrt(np.average(moves[1 : row + 1] ** 2, weights=weights))
        earned = frame["close"][row + 1] / frame["close"][row] - 1
        expected = [(position * earned - 0.002 * abs(position - held)) / volatility for position in (-0.5, 0, 1)]
        assert batch.reward[index].tolist() == pytest.approx(expected, abs=1e-5)
        state = dict(zip(names, batch.observation[index].tolist(), strict=True))
        assert state[f"held={held:g}"] == 1
        assert state["signal:value[0]"] == pytest.approx(frame["signal"][row])
        assert state["close:return[0]"] == pytest.approx(moves[row] / volatility, rel=1e-4)
        first = index - index % 3
        assert torch.equal(batch.next_observation[index], batch.observation[first + 3 : first + 6])
    logged = data.fetch("train", torch.arange(len(batch.action)))
    assert torch.equal(logged.reward, batch.reward.gather(1, logged.action[:, None])[:, 0])
    assert logged.action.bincount().tolist() == [len(batch.action) // 3] * 3


@pytest.mark.parametrize("seed", range(3))
def test_later_bars_and_other_assets_change_no_state(seed):
    frame = ragged_panel(seed=seed)
    data = load(frame, history_length=3)
    prepared = data.splits.prepared
    rows = np.flatnonzero(prepared.ready)
    whole = pd.DataFrame(prepared.states.features(rows), index=prepared.reading.rows[rows])
    part = frame[(frame["symbol"] == "HOLES") & (frame["time"] < "2024-01-11")]
    alone = load(part, history_length=3)
    alone.load_state_dict(data.state_dict())
    other = alone.splits.prepared
    rows = np.flatnonzero(other.ready)
    assert len(rows) > 150
    assert other.states.features(rows) == pytest.approx(whole.loc[part.index[other.reading.rows[rows]]].to_numpy())


@pytest.mark.parametrize("seed", range(6))
def test_a_ragged_panel_is_cut_at_the_same_times_and_every_row_is_accounted_for(seed):
    frame = ragged_panel(seed=seed)
    frame.loc[7, "signal"], frame.loc[8, "close"], frame.loc[9, "symbol"] = np.nan, 0, None
    frame = pd.concat([frame, frame[20:22]], ignore_index=True)
    data = load(frame, history_length=1 + seed % 3, folds=1 + seed % 2, fold=1)
    prepared, account = data.splits.prepared, data.account()
    panel = prepared.panel
    decided = [prepared.traded_rows(split) for split in ("train", "val", "test")]
    for earlier, later in pairwise(decided):
        assert panel.time[earlier + 1].max() < panel.time[later].min()
    learned = prepared.learned_rows("train")
    assert (panel.asset[learned] == panel.asset[learned + 1]).all()
    assert (panel.time[learned + 1] - panel.time[learned]).max() <= 3 * 3600e9
    assert account.used + sum(entry.count for entry in account.dropped) == account.read == len(frame)
    text = "\n".join(account.lines())
    for said in ("start late", "end early", "lack bars", "follow a gap", "2 rows: they are exact copies", "no asset"):
        assert said in text
    assets = {asset["name"]: asset for asset in data.describe()["assets"]}
    assert assets["LATE"]["from"] > assets["WHOLE"]["from"]
    assert assets["EARLY"]["to"] < assets["WHOLE"]["to"]
    assert assets["HOLES"]["gaps"] > 0 == assets["WHOLE"]["gaps"]


def test_blank_rows_outside_an_assets_listing_read_as_if_they_were_not_there():
    assets = [slow_bars(seed=seed).assign(ticker=f"T{seed}") for seed in range(4)]
    padded = pd.concat([assets[0], *(asset.assign(close=asset["close"][250:]) for asset in assets[1:])])
    data = load(padded)
    assert data.account().dropped[0].count == 750
    assert data.describe()["fingerprint"] == load(padded.dropna()).describe()["fingerprint"]


@pytest.mark.parametrize("symbols", [["NA", "TRUE"], ["0700", "700"]])
def test_symbols_stay_text_in_a_csv(symbols):
    pd.concat(slow_bars(seed=seed).assign(Symbol=name) for seed, name in enumerate(symbols)).to_csv(
        "b.csv", index=False
    )
    assert [asset["name"] for asset in PositionData("b.csv", cost_bps=1).describe()["assets"]] == sorted(symbols)


def test_a_symbol_is_the_same_in_any_unicode_form_and_another_case_is_pointed_out():
    frame = slow_bars().assign(symbol=["Caf\u00e9", " Cafe\u0301"] * 149 + ["Ｃａｆé", "café"])
    data = load(frame)
    assert [(asset["name"], asset["rows"]) for asset in data.describe()["assets"]] == [("Café", 299), ("café", 1)]
    assert any("differs only in case" in line and "café" in line for line in data.account().lines())


def test_nights_and_weekends_are_no_gaps_even_for_an_asset_with_a_few_bars():
    times = markets.stock(end="2023-03-31")
    frame = pd.concat([markets.bars_at(times).assign(symbol="OLD"), markets.bars_at(times[-10:]).assign(symbol="NEW")])
    facts = load(frame).describe()
    assert (facts["has_closures"], facts["gaps"]) == (True, 0)
    assert facts["bars_per_year"] == pytest.approx(7 * 252, rel=0.05)


@pytest.mark.parametrize(
    ("close", "adjusted"),
    [("Close", "Adj Close"), ("close", "adjusted"), ("AAPL.Close", "AAPL.Adjusted"), ("4. close", "5. adjusted close")],
)
def test_the_adjusted_close_is_the_price_and_a_split_without_it_is_pointed_out(close, adjusted):
    frame = slow_bars().assign(**{adjusted: lambda f: f["close"]}).rename(columns={"close": close})
    frame.loc[:100, close] *= 2  # before a split
    data = load(frame)
    assert data.splits.prepared.panel.price == pytest.approx(frame[adjusted].to_numpy())
    assert data.warnings == []
    data = load(frame.drop(columns=adjusted))
    data.describe()
    assert "1 jump far beyond its volatility" in data.warnings[0]
    assert "row 102" in data.warnings[0]


def test_another_assets_adjusted_close_is_only_a_feature():
    assert load(slow_bars().assign(spy_adj_close=slow_bars(seed=1)["close"])).describe()["price"] == "close"


def save(files):
    for name, frame in files.items():
        Path("bars", name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(Path("bars", name), index=False)
    return PositionData("bars", cost_bps=20)


@pytest.mark.parametrize("offset", ["0s", "30min"])
@pytest.mark.parametrize("pattern", ["{}.csv", "{}-2024-0{}.csv.gz", "symbol={}/part-{}.csv"])
def test_files_for_each_asset_read_as_a_panel(pattern, offset):
    other = slow_bars(seed=1).assign(time=lambda f: f["time"] + pd.Timedelta(offset), close=lambda f: 2 * f["close"])
    assets = {"0700": slow_bars(), "BRK.B": other}
    parts = [slice(None)] if pattern == "{}.csv" else [slice(150), slice(150, None)]
    data = save(
        {pattern.format(name, n): bars[part] for name, bars in assets.items() for n, part in enumerate(parts, 1)}
    )
    panel = load(pd.concat(bars.assign(symbol=name) for name, bars in assets.items()))
    assert data.describe()["assets"] == panel.describe()["assets"]
    assert data.splits.prepared.panel.price == pytest.approx(panel.splits.prepared.panel.price)
    again = PositionData("bars", cost_bps=20)
    again.load_state_dict(data.state_dict())
    assert again.describe()["fingerprint"] == data.describe()["fingerprint"]


def test_overlapping_downloads_and_named_sessions_are_one_asset():
    frame = slow_bars().assign(session=lambda f: np.where(f["time"].dt.hour % 4 < 2, "day", "night"))
    assert [asset["rows"] for asset in save({"old.csv": frame[:200], "new.csv": frame[100:]}).describe()["assets"]] == [
        300
    ]


def test_files_of_two_assets_are_named_as_the_cause_for_up_and_down_markets():
    save({"BTC.csv": markets.bars(), "ETH.csv": markets.bars().assign(close=lambda f: 2 * f["close"])})
    with pytest.raises(UsageError, match=r"2 symbols in the names of its files \(BTC, ETH\).*positions\.yaml"):
        MarketData("bars").describe()


def test_a_trained_policy_ignores_symbols_as_its_training_did_and_notices_other_bars():
    frame = slow_bars().assign(symbol=["ESH4"] * 150 + ["ESM4"] * 150)
    trained = load(frame, columns={"asset": None}).state_dict()
    for table, warnings in [(frame, []), (frame.assign(time=pd.date_range("2024", periods=300)), [True])]:
        data = load(table)
        data.load_state_dict(trained)
        assert len(data.describe()["assets"]) == 1
        assert ["trained on bars of 1:00:00" in warning for warning in data.warnings] == warnings


@pytest.mark.parametrize(
    ("leak", "bars"),
    [(lambda close: close.shift(-250) / close - 1, 250), (lambda close: close.rolling(401, center=True).mean(), 200)],
)
def test_a_column_that_looks_far_ahead_is_refused(leak, bars):
    frame = slow_bars(1500, edge=0).assign(x=lambda f: leak(f["close"])).dropna()
    with pytest.raises(UsageError, match=f"'x' seems .* {bars} bars later"):
        load(frame).describe()
    assert "x" in load(frame, trusted_columns=["x"]).describe()["features"]


@pytest.mark.parametrize("seed", range(3))
def test_columns_that_look_far_back_are_not_refused(seed):
    frame = slow_bars(450 + 500 * seed, seed)
    close = frame["close"]
    frame = frame.assign(momentum=close.pct_change(250), average=close.rolling(200).mean(), rare=frame.index % 97 == 0)
    assert "momentum" in load(frame.dropna()).describe()["features"]


def test_a_price_becomes_a_return_but_a_very_slow_signal_stays_as_it_is():
    frame = slow_bars(20_000, edge=0.02, persistence=0.997).assign(other=slow_bars(20_000, 1, edge=0)["close"])
    features = load(frame).describe()["features"]
    assert (features["signal"], features["idle"], features["other"]) == ("value", "value", "return")


@pytest.mark.parametrize(
    "leak",
    [lambda close: close.shift(-1) / close - 1, lambda close: close.rolling(21, center=True).mean()],
    ids=["next return", "centred average"],
)
def test_a_column_from_later_bars_is_refused_in_a_panel(leak):
    frame = ragged_panel(600).sort_values("time")
    frame = frame.assign(x=frame.groupby("symbol")["close"].transform(leak)).dropna()
    with pytest.raises(UsageError, match="'x' seems to be computed from later rows"):
        load(frame).describe()
    assert "x" in load(frame, trusted_columns=["x"]).describe()["features"]


def test_a_strong_signal_that_lasts_is_no_suspect_but_a_blurred_look_ahead_is():
    frame = slow_bars(10_000, edge=0.45, persistence=0.995)
    data = load(frame, features=["signal"])
    data.describe()
    assert data.warnings == []
    close = slow_bars(10_000, edge=0)["close"]
    ahead = np.log(close.shift(-16) / close) + np.random.default_rng(0).normal(0, 0.043, len(close))
    data = load(frame.assign(close=close, signal=ahead).dropna(), features=["signal"])
    data.describe()
    assert "'signal' seems to be computed from later rows" in data.warnings[0]


def test_trained_bars_are_not_held_out_again_unless_they_are_other_assets():
    frame = ragged_panel()
    first = load(frame, val_fraction=0.05, test_fraction=0.05)
    trained_to = first.describe()["splits"]["train"]["to"]
    request = OfflineRequest(trained_rows=TrainedRows(earlier={"first": first.splits.record_training_rows()}))

    def validated_from(table):
        return load(table).prepare(request).describe()["splits"]["val"]["from"]

    assert validated_from(frame) > trained_to
    assert validated_from(frame[frame["symbol"] == "WHOLE"].drop(columns="symbol")) > trained_to
    assert validated_from(ragged_panel(seed=1)) < trained_to


TWO = pd.concat([slow_bars().assign(coin="BTC"), slow_bars(seed=1).assign(coin="ETH")], ignore_index=True)


@pytest.mark.parametrize(
    ("frame", "settings", "expected"),
    [
        (slow_bars(), {"cost_bps": None}, "data.cost_bps is not set"),
        (slow_bars(), {"cost_bps": -1}, "data.cost_bps is in basis points"),
        (slow_bars(), {"cost_bps": float("nan")}, "data.cost_bps is in basis points"),
        (slow_bars(), {"cost_bps": 0.0005}, "For that share of a trade, give 5"),
        (TWO.assign(time=TWO["time"] + pd.to_timedelta(TWO.index // 300, "min")), {}, "If 'coin' tells the assets"),
        (slow_bars(), {"positions": (-1, 1)}, "must include 0"),
        (slow_bars(), {"positions": (0, 1, 1)}, "different numbers"),
        (slow_bars().drop(columns="close"), {}, "no close column"),
        (slow_bars().assign(close=-1.0), {}, "'close' is not a price above 0"),
        (slow_bars().assign(close=5.0), {}, "never moves"),
        (slow_bars(40), {}, "too few rows"),
        (slow_bars(1), {}, "too few rows"),
        (TWO, {}, "If 'coin' tells the assets apart, set data.columns.asset"),
        (TWO.assign(symbol="X").drop(columns="coin"), {}, "duplicate time .* of 'X'"),
        (TWO.assign(split=["train"] * 300 + ["test"] * 300), {"columns": {"asset": "coin"}}, "in different splits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(frame, settings, expected):
    with pytest.raises(UsageError, match=expected):
        load(frame, **settings).describe()


@pytest.mark.parametrize(("column", "offset"), [("symbol", "0s"), ("ticker", "1min"), ("coin", "0s")])
def test_two_symbols_are_named_as_the_cause_for_up_and_down_markets(column, offset):
    other = markets.bars(seed=1).assign(date=lambda f: f["date"] + pd.Timedelta(offset))
    pd.concat([markets.bars().assign(**{column: "BTC"}), other.assign(**{column: "ETH"})]).to_parquet("two.parquet")
    with pytest.raises(UsageError, match=rf"2 symbols in column '{column}' \(BTC, ETH\).*positions\.yaml"):
        MarketData("two.parquet").describe()


def test_contracts_that_follow_each_other_are_one_up_and_down_market():
    assert len(markets.prepare(markets.bars().assign(symbol=["ESH4"] * 200 + ["ESM4"] * 200)).market) == 400


def test_relative_values_keep_the_differences_of_the_whole_returns():
    rng = np.random.default_rng(0)
    chances, positions = torch.tensor(rng.dirichlet(np.ones(6) / 3, 6)), torch.tensor([-1.0, 0, 1])
    move = torch.tensor(rng.normal(0, 0.2, 6))[:, None, None]
    reward = move * positions - 0.3 * (positions - positions[:, None]).abs()  # (signal, held, taken)

    def solved(transform):
        q = reward
        for _ in range(300):
            q = reward + 0.9 * (chances @ transform(q.amax(2).view(1, -1)).view(6, 3))[:, None]
        return q

    whole, relative = solved(lambda value: value), solved(lambda value: above_their_mean(value, 3))
    torch.testing.assert_close(relative.diff(dim=2), whole.diff(dim=2))
    assert (whole - relative).min() > 0.1
