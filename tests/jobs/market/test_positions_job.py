"""positions.yaml through the command line, and acting from its export."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from litpolicy.datamodules import market_observation, position_observation
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import load_policy
from support.running import cli, fit, report
from support.tables.positions import SMALL_POSITIONS, ragged_panel, slow_bars

BRIEF = (*SMALL_POSITIONS, "--trainer.max_steps=3")


@pytest.fixture(scope="module")
def run():
    ragged_panel(1500).to_csv("panel.csv", index=False)
    return fit(*SMALL_POSITIONS, f"--data.path={Path('panel.csv').resolve()}", "--data.cost_bps=40").resolve()


def predict(run, frame, *flags):
    frame.to_csv("new.csv", index=False)
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=positions.csv", *flags)
    return pd.read_csv("positions.csv")


def test_a_panel_with_a_slow_signal_has_an_edge_and_its_report_says_what_costs_did(run):
    results = report(run)["results"]
    assert results["verdict"] == "edge"
    assert set(results["baselines"]) == set(results["gains"]) == {"holding", "stay_out", "moving_average", "ridge_band"}
    test = results["test"]
    assert test["gross_return"] > test["total_return"] > 0
    assert test["log_return"] > 0.7 * results["baselines"]["ridge_band"]["log_return"]
    page = (run / "report.html").read_text()
    for said in ("before costs", "turnover", "max_drawdown", "gone at a cost of", "start late", "LATE"):
        assert said in page
    assert len(pd.read_csv(run / "trades.csv")) == test["trades"]


def test_the_discount_is_what_earns_more_than_one_bars_gain(run):
    myopic = fit(f"--config={run}/config.yaml", "--model.gamma=0", "--data.evidence_level=null")
    assert report(myopic)["results"]["test"]["log_return"] < 0.9 * report(run)["results"]["test"]["log_return"]


def test_predict_python_and_onnx_take_the_same_positions(run):
    frame = ragged_panel(seed=1)
    spoilt = frame.index[(frame["symbol"] == "WHOLE") & (frame["time"] == "2024-01-06")][0]
    frame.loc[spoilt, "idle"] = np.nan
    table = predict(run, frame)
    assert list(table["row"]) == list(frame.index)
    assert list(table["asset"]) == list(frame["symbol"])
    assert set(table["position"]) == {-1, 0, 1}
    own = table[table["asset"] == "WHOLE"].sort_values("time").assign(held=lambda t: t["position"].shift())
    assert (own.loc[spoilt, "note"], own.loc[spoilt, "position"]) == ("row left out", own.loc[spoilt, "held"])
    assert list(own["note"][:20]) == ["too little history"] * 20

    policy = load_policy(run / "export")
    session = onnxruntime.InferenceSession(run / "export/policy.onnx")
    for _, row in own[40::50].iterrows():
        bars = frame[frame["time"] <= row["time"]]
        observation = position_observation(run / "export", bars, row["held"], asset="WHOLE")
        action = policy.act(observation)
        assert float(policy.action_names[action]) == row["position"]
        assert session.run(["action"], {"observation": observation[None]})[0] == [action]
        units = row[["value_-1", "value_0", "value_1"]].to_numpy(float) / policy.values(observation)
        assert units == pytest.approx(units[0], rel=1e-2)
        assert 0.003 < units[0] < 0.008  # the asset's volatility


def test_an_observation_is_refused_where_it_would_mislead(run):
    export, frame = run / "export", slow_bars()
    forming = frame.assign(close=frame["close"][:-1])
    for table, arguments, expected in [
        (frame, {"position": 0.5}, "knows -1, 0, 1"),
        (frame[:15], {}, "too short"),
        (forming, {}, "has not closed"),
        (frame.drop(columns="signal"), {}, "lacks signal"),
        (ragged_panel(), {}, "asset: name one of"),
    ]:
        with pytest.raises(UsageError, match=expected):
            position_observation(export, table, **arguments)
    with pytest.raises(UsageError, match="not trained on a market"):
        market_observation(export, frame)


def test_a_run_is_tested_at_another_cost_exported_previewed_and_continued(run, refused, capsys):
    config, test = f"--config={run}/config.yaml", report(run)["results"]["test"]
    cli("test", config, "--data.cost_bps=80", "--output=scored.csv")
    assert pd.read_csv("scored.csv")["fee"].sum() == pytest.approx(2 * test["fees"])
    assert "data.positions=[-1, 0, 1]" in refused("test", config, "--data.positions=[0,1]")
    cli("export", config, "--output=again")
    assert Path("again/policy.onnx").read_bytes() == (run / "export/policy.onnx").read_bytes()
    cli("preview", config)
    assert "Actions: -1, 0, 1" in capsys.readouterr().out
    later = fit(config, f"--model.init_from={run}", "--trainer.max_steps=2", "--data.val_fraction=0.4")
    trained_to = report(run)["dataset"]["splits"]["train"]["to"]
    assert report(later)["dataset"]["splits"]["val"]["from"] > trained_to
    cli("compare", run, later)
    assert "total_return" in capsys.readouterr().out


def test_the_demos_cost_ends_with_its_data(refused):
    slow_bars().to_csv("mine.csv", index=False)
    assert "data.cost_bps is not set" in refused("fit", *BRIEF, "--data.path=mine.csv")
    assert not Path("runs").exists()


def test_folds_are_pooled_and_a_random_walk_stays_flat():
    slow_bars(1000, edge=0).to_csv("walk.csv", index=False)
    run = fit(*BRIEF, "--data.path=walk.csv", "--data.cost_bps=5", "--data.folds=2", "--data.positions=[0,1]")
    results = report(run)["results"]
    assert (results["verdict"], len(results["folds"]), results["baselines"]["holding"]["trades"]) == ("no edge", 2, 2)
    assert not predict(run, slow_bars())["position"].any()


def test_real_bars_run_through(real_data):
    facts = report(fit(*BRIEF, f"--data.path={real_data}/btcusdt_5m_2024/BTC_USDT-5m.feather", "--data.cost_bps=5"))
    assert (facts["dataset"]["rows"], facts["dataset"]["gaps"], facts["warnings"]) == (71_769, 0, [])
    assert facts["results"]["baselines"]["holding"]["total_return"] == pytest.approx(-0.126, abs=1e-3)


def test_a_run_on_a_sheet_finds_it_from_another_folder_and_predicts_from_an_archive(monkeypatch):
    panel = ragged_panel(400)
    panel = panel.apply(lambda cells: cells.dt.tz_localize(None) if cells.dtype.kind == "M" else cells)
    with pd.ExcelWriter("book.xlsx") as book:
        panel.to_excel(book, sheet_name="All bars", index=False, startrow=2)
        panel[:5].to_excel(book, sheet_name="First bars", index=False)
    run = fit(*BRIEF, "--data.path=book.xlsx:All bars", "--data.cost_bps=5").resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("test", f"--config={run}/config.yaml", "--output=scored.csv")
    assert len(pd.read_csv("scored.csv")) > 10
    from_csv = predict(run, panel)
    panel.to_csv("new.zip", index=False, compression={"method": "zip", "archive_name": "bars/new.csv"})
    for path in ("new.zip", "../book.xlsx:All bars"):
        cli("predict", f"--config={run}/config.yaml", f"--data.path={path}", "--output=other.csv")
        pd.testing.assert_frame_equal(pd.read_csv("other.csv"), from_csv, atol=1e-6)
