from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.datamodules import MarketData
from litpolicy.errors import UsageError
from litpolicy.tasks.market.series.walk_forward import episodes
from support.tables.markets import bars, load, table


def states_seen(data):
    """Every observation that a policy is given along the whole table."""
    seen = []
    data.decide(SimpleNamespace(act=lambda state: seen.append(state) or len(seen) % 7, value_columns=lambda states: {}))
    return np.array(seen)


@pytest.mark.parametrize("rows_each", [1, 4])
@pytest.mark.parametrize("seed", range(3))
def test_changing_the_future_changes_no_state_up_to_now(rows_each, seed):
    first, other = table(200, rows_each, seed), table(200, rows_each, seed + 50)
    now = int(np.random.default_rng(seed).integers(40, len(first) - 10))
    changed, opened = first.copy(), now - now % rows_each
    changed.loc[now + 1 :, ["signal", "up_ask", "down_ask"]] = other[["signal", "up_ask", "down_ask"]]
    changed.loc[opened:, "price"] = other["price"]  # not known at the decision, so this market's own is future too
    changed.loc[opened:, "outcome"] = first["outcome"].map({"up": "down", "down": "up"})
    before, after = (states_seen(load(frame, known_at_decision=["signal"])) for frame in (first, changed))
    shown = now + 1 - 3 * rows_each
    assert (before[:shown] == after[:shown]).all()
    assert (before[shown] != after[shown]).any()


def test_a_stated_end_hides_the_outcome_until_then():
    frame = table().assign(end_time=lambda f: f["time"] + 900)
    data = load(frame)
    column = data.spaces().observations.index("(outcome):value[-1]")
    assert (states_seen(data)[:, column] == np.where(frame["outcome"] == "up", 1, -1)[2:-3]).all()


def test_a_state_holds_what_its_names_say():
    frame = table()
    data = load(frame, known_at_decision=["signal"])
    state = dict(zip(data.spaces().observations, states_seen(data)[100 - 3], strict=True))
    assert state["signal:value[0]"] == pytest.approx(frame["signal"][100])
    assert state["up_ask:value[-2]"] == pytest.approx(frame["up_ask"][98])
    assert state["price:return[-1]"] == pytest.approx(np.log(frame["price"][99] / frame["price"][98]))


def test_batches_equal_the_states_that_the_simulator_shows():
    data = load(table(100, 3), known_at_decision=["signal"])
    batch, log = data.fetch("train", torch.arange(data.size("train"))), data.splits.behaviour_log("train")
    for index, row in enumerate(log.row.tolist()):
        assert (
            batch.observation[index].numpy() == data.splits.prepared.states.at(row, log.account[index].tolist())
        ).all()
        following = data.splits.prepared.states.at(row + 1, log.next_account[index].tolist())
        assert (batch.next_observation[index].numpy() == following).all()
    assert not batch.terminal.any()


def test_scalers_and_training_rows_know_nothing_of_held_out_rows():
    frame = table()
    changed = frame.copy()
    changed.loc[260:, ["signal", "price"]] *= 100
    first, second = load(frame), load(changed)
    torch.testing.assert_close(first.splits.statistics(), second.splits.statistics(), rtol=0, atol=0)
    everything = torch.arange(first.size("train"))
    torch.testing.assert_close(first.fetch("train", everything), second.fetch("train", everything), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_splits_share_no_market_and_nothing_spans_a_gap(seed):
    rng = np.random.default_rng(seed)
    frame = table(900, 1 + seed % 3, seed)
    for start in rng.integers(len(frame), size=3):
        frame = frame.drop(range(start, start + 30), errors="ignore")
    length = int(rng.integers(1, 8))
    data = load(
        frame.sample(frac=1, random_state=seed), history_length=length, episode_span_days=0.3, episode_stride_days=0.1
    )
    market, splits = data.splits.prepared.market, data.splits.prepared.splits
    for earlier, later in pairwise(splits.values()):
        assert market.event[later.start] - market.event[earlier.stop - 1] > length
    for split, rows in splits.items():
        used = data.splits.behaviour_log(split).row.numpy()
        assert rows.start <= used.min()
        assert used.max() + 1 < rows.stop
        for row in set(used):
            oldest = market.last_row[market.resolved[row] - length]
            assert np.diff(market.time[oldest : row + 2]).max() <= 900e9
        ready = data.splits.prepared.ready
        assert set(used) == {row for row in rows[:-1] if ready[row] and ready[row + 1]}


def test_episodes_overlap_by_the_stride_and_short_data_is_one_episode():
    data = load(table(1000)).splits.prepared
    assert list(episodes(data.market, range(1000), data.ready, 30, 15)) == [range(3, 1000)]
    assert list(episodes(data.market, range(1000), data.ready, 2, 1)) == [
        range(3, 579),
        range(291, 867),
        range(579, 1000),
    ]


def test_bars_are_markets_with_an_assumed_ask():
    frame = bars()
    frame.loc[50, "close"] = frame["open"][50]
    data = load(frame)
    assert (data.splits.prepared.market.outcome == np.where(frame["close"] >= frame["open"], 1, -1)).all()
    assert data.describe()["assumed_ask"] == 0.51
    assert any("0.51" in warning for warning in data.warnings)
    assert np.abs(states_seen(data)[:, data.spaces().observations.index("close:vs_open[-1]")]).max() < 0.1
    with pytest.raises(UsageError, match="'high' is known only once the bar has ended"):
        load(frame, known_at_decision=["open", "high"])


def test_payouts_are_not_taken_for_asks():
    frame = table().assign(up_ask=lambda f: 1.0 * (f["outcome"] == "up"), down_ask=lambda f: 1 - f["up_ask"])
    data = load(frame)
    assert "payout" in data.warnings[0]
    assert not any("ask" in name for name in data.spaces().observations)
    with pytest.raises(UsageError, match="'up_ask' by itself gives away"):
        load(frame, known_at_decision=["up_ask"])


@pytest.mark.parametrize("as_level", [False, True])
def test_a_column_that_gives_the_outcome_away_is_refused_by_name(as_level):
    frame = table(1000)
    move = np.where(frame["outcome"] == "up", 1, -1) * (0.1 + frame["signal"].abs())
    frame["tell"] = 500 + move.cumsum() if as_level else move
    with pytest.raises(UsageError, match="'tell' by itself gives away"):
        load(frame, known_at_decision=["tell"])
    assert "tell" in load(frame, known_at_decision=["tell"], trusted_columns=["tell"]).describe()["known_at_decision"]


def test_a_column_that_knows_only_what_the_asks_know_is_accepted():
    frame = table(1000)
    favourite = (frame["outcome"] == "up") ^ (np.arange(1000) % 19 == 0)
    frame = frame.assign(
        up_ask=np.where(favourite, 0.95, 0.06), down_ask=np.where(favourite, 0.06, 0.95), lead=favourite
    )
    assert "lead" in load(frame, known_at_decision=["lead"]).describe()["known_at_decision"]


def test_several_rows_a_market_without_its_id_are_refused():
    frame = table(200, 5).rename(columns={"market_id": "contract"})
    with pytest.raises(UsageError, match=r"data\.columns\.market"):
        load(frame)
    assert load(frame, columns={"market": "Contract"}).describe()["markets"] == 200


def test_a_split_column_wins_over_the_fractions():
    frame = table().assign(split=["train"] * 200 + ["dev"] * 150 + ["test"] * 50)
    assert {k: v["rows"] for k, v in load(frame).describe()["splits"].items()} == {"train": 200, "val": 147, "test": 47}
    with pytest.raises(UsageError, match="not in time order"):
        load(frame.assign(split=frame["split"][::-1].to_numpy()))


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("signal", np.nan, "'signal' is empty"),
        ("signal", np.inf, "'signal' is empty, infinite"),
        ("price", "#DIV/0!", "'price'"),
        ("up_ask", 1.0, "between 0 and 1"),
        ("down_ask", -0.2, "between 0 and 1"),
        ("outcome", None, "no outcome"),
        ("time", None, "no time"),
    ],
)
def test_a_few_bad_rows_are_left_out_and_counted(column, value, reason):
    frame = table().astype(object)
    frame.loc[[10, 20], column] = value
    data = load(frame)
    assert data.describe()["rows"] == 398
    entry = data.account().dropped[0]
    assert (entry.count, entry.first) == (2, "market.csv, line 12")
    assert reason in entry.reason
    assert "data." in entry.remedy
    assert not data.warnings


def test_copied_rows_are_counted():
    data = load(pd.concat([table(), table()[:7]]))
    assert data.describe()["rows"] == 400
    assert (data.account().read, data.account().dropped[0].count) == (407, 7)


def test_the_real_tables(real_data):
    markets = MarketData(str(real_data / "polymarket_btc_5m")).splits.prepared
    assert (len(markets.market), markets.schema.layout.known) == (20_928, {})
    honest = ["timestamp", "date", "hour_utc", "minute", "btc_open"]
    known = load(real_data / "polymarket_btc_5m", known_at_decision=honest).describe()["known_at_decision"]
    assert known == ["btc_open", "hour_utc", "minute"]
    for leak in ("btc_close", "btc_change_pct", "up_price"):
        with pytest.raises(UsageError, match=f"'{leak}' by itself"):
            load(real_data / "polymarket_btc_5m", known_at_decision=["btc_open", leak])
    assert load(real_data / "btcusdt_5m_2024").describe()["step_seconds"] == 300


@pytest.mark.parametrize("seed", range(8))
def test_the_account_adds_up_to_the_rows_that_are_really_used(seed):
    rng = np.random.default_rng(seed)
    frame = table(700, 1 + seed % 3, seed).assign(note="text", end_time=lambda f: f["time"] + 300 * (1 + seed % 4))
    for start in rng.integers(len(frame), size=3):
        frame = frame.drop(range(start, start + 20), errors="ignore")
    frame.loc[rng.choice(frame.index, 5), "signal"] = np.nan
    frame = pd.concat([frame, frame[:4]]).sample(frac=1, random_state=seed)
    folds = {"folds": 3, "fold": 2} if seed % 2 else {}
    data = load(frame, episode_span_days=0.2, episode_stride_days=rng.choice([0.1, 0.3]), **folds)

    account = data.account()
    assert account.read == len(frame) == account.used + sum(entry.count for entry in account.dropped)
    trained = data.splits.behaviour_log("train").row.numpy()
    scored = []
    for split in ("val", "test"):
        data.evaluate(split, lambda observation: scored.append(1) or 0, {})
    assert account.used == len({*trained, *(trained + 1)}) + len(scored)
    assert account.unread == ["note"]


def test_the_account_names_each_loss_its_first_place_and_its_key():
    data = load(table().drop(range(100, 120)), history_length=10, embargo=7)
    found = [(entry.count, entry.first, entry.remedy.split()[1]) for entry in data.account().dropped]
    assert found == [
        (10, "market.csv, line 2", "data.history_length"),
        (10, "market.csv, line 102", "data.max_gap"),
        (14, "market.csv, line 249", "data.embargo"),
    ]


def test_rows_that_are_left_out_of_a_table_that_is_only_scored_are_a_warning():
    pd.concat([table(), table()[:7]]).to_csv("market.csv", index=False)
    data = MarketData("market.csv")
    assert data.size("test")
    assert data.warnings[0].startswith("7 of 407 rows are left out")
