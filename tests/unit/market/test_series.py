"""The calendar, states, guards, folds and verdict work on any bars, without an up/down market."""

import numpy as np
import pandas as pd
import pytest

from litpolicy.data.trained_rows import TrainedRows
from litpolicy.errors import UsageError
from litpolicy.runtime.messages import Warnings
from litpolicy.tasks.market.series.backtest import Backtest, timing_terms
from litpolicy.tasks.market.series.guards import LeakGuard
from litpolicy.tasks.market.series.states import States, choose_layout
from litpolicy.tasks.market.series.timeline import Timeline
from litpolicy.tasks.market.series.verdict import verdict
from litpolicy.tasks.market.series.walk_forward import WalkForward, record_rows
from support.tables.markets import bars

ROLES = {"open": "open", "close": "close"}


def timeline_of(frame, columns=("open", "close"), **calendar):
    time = frame["date"].to_numpy("datetime64[ns]").astype(np.int64)
    return Timeline(
        time=time,
        event=np.arange(len(frame)),
        end=time + 1,
        outcome=np.where(frame["close"] >= frame["open"], 1, -1),
        columns={name: frame[name].to_numpy() for name in columns},
        max_gap=3,
        **calendar,
    )


def test_a_history_spans_a_night_unless_the_policy_was_trained_without_any():
    frame = bars(288 * 10)
    frame = frame[frame["date"].dt.hour.between(9, 15)]
    own = timeline_of(frame)
    assert (len(own.closures), (~own.ready(2)).sum()) == (1, 2)
    assert (~timeline_of(frame[:100], trained_closures=own.closures).ready(2)).sum() == 2
    never_closed = timeline_of(frame, trained_closures=())
    assert (~never_closed.ready(2)).sum() == 2 * 10
    assert never_closed.periods_per_year == own.periods_per_year == 84 * 365


def test_a_state_ends_with_whatever_the_task_adds():
    frame = bars()
    timeline = timeline_of(frame)
    layout = choose_layout(timeline, ROLES, 300, history_length=2)
    *history, volume, position = States(timeline, layout, frame[["volume"]].to_numpy()).at(50, (-1.0,))
    state = dict(zip(layout.names, history, strict=True))
    assert state["close:vs_open[-1]"] == pytest.approx(np.log(frame["close"][49] / frame["open"][49]))
    assert (volume, position) == pytest.approx((frame["volume"][50], -1))


def test_the_guard_refuses_a_column_from_the_next_bar():
    frame = bars(1000).assign(target=lambda f: f["close"].shift(-1) / f["close"] - 1)[:-1]
    timeline = timeline_of(frame, ("open", "close", "target"))
    layout = choose_layout(timeline, ROLES, 800, history_length=2)
    with pytest.raises(UsageError, match="'target' seems to be computed from later rows"):
        LeakGuard(timeline, ROLES).refuse_leaks(layout, 800, Warnings())
    LeakGuard(timeline, ROLES, trusted=["target"]).refuse_leaks(layout, 800, Warnings())


def test_folds_walk_forward_and_hold_out_no_trained_row():
    timeline = timeline_of(bars(100))

    def cut(trained=None, **settings):
        plan = WalkForward(0.2, 0.2, embargo=2, **settings)
        cuts = plan.cut(timeline, trained or TrainedRows(), "row {}".format, Warnings())
        return [plan.purge(timeline, rows) for rows in cuts.values()]

    assert cut(folds=2, fold=1) == [range(60), range(62, 80), range(82, 90)]
    assert cut(folds=2) == [range(70), range(72, 90), range(92, 100)]
    trained = TrainedRows(earlier={"first": record_rows(timeline, range(80))})
    assert cut(trained) == [range(80), range(82, 90), range(92, 100)]
    with pytest.raises(UsageError, match=r"row 79: .*data\.folds"):
        cut(trained, folds=2)


def test_a_position_gets_a_verdict_from_its_returns():
    moves = np.random.default_rng(0).normal(0.002, 0.01, 2000)

    def held(position, **doubts):
        returns = position * moves
        trades = pd.DataFrame({"won": returns > 0, "fee": 0.0})
        timing = timing_terms(position, moves, np.ones(2000, bool))
        return verdict(Backtest(np.arange(2000), returns, returns, timing, trades, 252), 0, **doubts)

    assert held(np.ones(2000)).doubt == "one side"
    assert held(np.sign(moves)).word == "edge"
    assert held(np.sign(moves), may_leak=True).word == "check for leaks"
    assert held(-np.sign(moves), may_leak=True).doubt == "luck"
