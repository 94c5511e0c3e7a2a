"""A trained policy keeps its market's calendar, and its way of reading numbers."""

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from litpolicy.datamodules import market_observation
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import load_policy
from support.running import ROOT, SMALL_IQL, cli, fit, report
from support.tables.markets import bars_at, stock


def test_folds_are_annualised_as_one_backtest_is():
    frame = bars_at(stock(holidays=[]))
    frame.to_csv("stock.csv", index=False)
    done = report(
        fit(*SMALL_IQL, "--data.path=stock.csv", "--data.folds=2", "--data.embargo=0", "--trainer.max_steps=1")
    )
    tested = frame[round(0.8 * len(frame)) :]
    returns = np.where(tested["close"] >= tested["open"], 1 / (0.51 + 0.07 * 0.51 * 0.49) - 1, -1)
    expected = returns.mean() / returns.std(ddof=1) * math.sqrt(1825)
    assert done["results"]["baselines"]["always_up"]["sharpe"] == pytest.approx(expected, rel=1e-3)


def test_a_policy_knows_its_markets_closures_in_a_few_new_rows():
    bars_at(stock(start="2023-04-03", end="2023-09-29")).to_csv("summer.csv", index=False)
    run = fit(*SMALL_IQL, "--data.path=summer.csv", "--trainer.max_steps=1")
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
    then = pd.read_csv("predicted.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[then.columns], then)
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


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_its_decimal_point_leaves_three_decimals_after_a_comma_alone(first_release, delimiter):
    def observation(prices, **options):
        rows = [(f"2024-01-08 1{hour}:00", *prices, "2.098") for hour in range(4)]
        lines = [("time", "open", "close", "ticks"), *rows]
        Path("new.csv").write_text("\n".join(map(delimiter.join, lines)))
        return market_observation("run/export", "new.csv", **options)[:4].tolist()

    move = math.log(100.125 / 100.5)
    assert observation(("100,5", "100,125")) == pytest.approx([-1, move, 0, 2.098])
    assert observation(("100.5", "100.125")) == pytest.approx([-1, move, 0, 2.098])
    assert observation(("100,5", "100,125"), decimal=",") == pytest.approx([-1, move, 0, 2098])
