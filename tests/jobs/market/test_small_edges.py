"""`iql.yaml`: sparse IQL on every action of a market, which stays out unless validation shows a gain."""

import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from litpolicy.datamodules import market_observation
from litpolicy.lightning_modules import load_policy
from support.callbacks import terminate_after
from support.running import SMALL_EDGE, cli, fit, report, weights
from support.tables.markets import table

BRIEFLY = "--trainer.max_steps=50"  # enough for a linear rule


def market(rule, rows=4000, seed=0, name="market.csv", scale=1):
    """Write a table whose probability of Up is a rule of `signal` and `other`, and return the flags that read it."""
    rng = np.random.default_rng(seed)
    frame = table(rows, seed=seed).assign(other=rng.normal(size=rows), up_ask=0.51, down_ask=0.51)
    frame["outcome"] = np.where(rng.random(rows) < rule(frame["signal"], frame["other"]), "up", "down")
    frame.assign(signal=scale * frame["signal"])[::-1].to_csv(name, index=False)
    return f"--data.path={name}", "--data.known_at_decision=[signal,other]"


def linear(signal, other):
    return 0.5 + 0.25 * np.tanh(signal)


def test_it_finds_a_product_that_the_logistic_baseline_cannot_and_names_its_inputs(capsys):
    run = fit(*SMALL_EDGE, *market(lambda a, b: 0.5 + 0.3 * np.tanh(a * b)), "--trainer.max_steps=300")
    results = report(run)["results"]
    assert (results["verdict"], results["takes_default_action"]) == ("edge", False)
    assert results["test"]["log_return"] > 3 * abs(results["baselines"]["logistic"]["log_return"])
    assert results["inputs"]["signal:value[0]"] + results["inputs"]["other:value[0]"] > 0.9
    assert len(results["inputs"]) < report(run)["dataset"]["state_size"] / 2
    losses = {name: loss for name, loss in results["val"].items() if name.startswith("q_loss/")}
    assert min(losses, key=losses.get) == f"q_loss/{results['candidate']}"
    assert "logistic baseline did better" not in capsys.readouterr().out
    assert "signal:value[0]" in (run / "report.html").read_text()


def test_the_trades_add_up_to_the_result_and_point_at_the_tables_rows():
    run = fit(*SMALL_EDGE, *market(linear), "--trainer.max_steps=80", "--data.folds=2")
    trades, rows, test = pd.read_csv(run / "trades.csv"), pd.read_csv("market.csv"), report(run)["results"]["test"]
    assert len(trades) == test["trades"] > 400
    assert np.log1p(trades["profit"]).sum() == pytest.approx(test["log_return"], rel=1e-4)
    results = report(run)["results"]
    gaps = {name: test["log_return"] - scores["log_return"] for name, scores in results["baselines"].items()}
    assert {name: found["gain"] for name, found in results["gains"].items()} == pytest.approx(gaps)  # over both folds
    traded = rows.loc[trades["row"]]
    assert (pd.to_datetime(trades["time"]) == pd.to_datetime(traded["time"].to_numpy(), unit="s", utc=True)).all()
    assert (trades["won"] == (trades["side"] == traded["outcome"].to_numpy())).all()
    assert trades["profit"].tolist() == pytest.approx((trades["stake"] * (trades["won"] / 0.527493 - 1)).tolist(), 1e-4)


def test_without_evidence_the_export_stays_out_and_the_gap_to_a_winning_baseline_is_tested(capsys):
    untrained = (*SMALL_EDGE, *market(linear, rows=1500), "--model.lr=0", "--trainer.max_steps=2")
    run = fit(*untrained)
    results = report(run)["results"]
    assert (results["test"]["trades"], results["verdict"], results["takes_default_action"]) == (0, "no edge", True)
    logistic, gap = results["baselines"]["logistic"], results["gains"]["logistic"]
    assert gap["gain_low"] < gap["gain"] == pytest.approx(-logistic["log_return"])
    assert (
        "On the test split, the policy stayed out, since validation showed no gain. No edge is shown, so do not trade "
        f"on it. The logistic baseline did better, with {logistic['total_return']:+.1%} after fees in "
        f"{logistic['trades']:.0f} trades. That gap is more than luck explains."
    ) in capsys.readouterr().out
    assert "stayed out" in (run / "report.html").read_text()
    assert pd.read_csv(run / "trades.csv").empty
    policy = load_policy(run / "export")
    states = np.random.default_rng(0).normal(0, 9, (50, len(policy.observation_names))).astype(np.float32)
    assert not policy.act(states).any()
    assert not onnxruntime.InferenceSession(run / "export/policy.onnx").run(None, {"observation": states})[0].any()
    cli("predict", f"--config={run}/config.yaml")
    assert set(pd.read_json(run / "predictions.jsonl", lines=True)["side"]) == {"stay_out"}
    ungated = fit(*untrained, "--data.evidence_level=null", name="ungated")
    assert report(ungated)["results"]["test"]["trades"] > 0


def test_predict_values_each_action_as_a_share_of_equity():
    run = fit(*SMALL_EDGE, *market(linear))
    cli("predict", f"--config={run}/config.yaml")
    predicted, rows = pd.read_json(run / "predictions.jsonl", lines=True).dropna(), pd.read_csv("market.csv")
    expected = 0.002 * (linear(rows["signal"][predicted["row"]], 0) / 0.527493 - 1)
    assert np.polyfit(expected, predicted["value_up_0.002"], 1)[0] == pytest.approx(1, abs=0.35)
    assert predicted["value_stay_out"].abs().mean() < expected.std() / 4


def test_a_drifting_price_is_traded_but_is_no_edge(capsys):
    results = report(fit(*SMALL_EDGE, *market(lambda a, b: 0.65 + 0 * a), BRIEFLY))["results"]
    assert results["test"]["log_return_low"] > 0
    assert (results["verdict"], results["doubt"]) == ("no edge", "one side")
    assert "when the price drifts" in capsys.readouterr().out


def test_the_state_shows_what_each_side_costs():
    table(900).to_csv("market.csv", index=False)
    export = fit(*SMALL_EDGE, "--data.path=market.csv", "--trainer.max_steps=2", "--data.fee_rate=0.1") / "export"
    state = dict(zip(load_policy(export).observation_names, market_observation(export, table(900)), strict=True))
    for side in ("up", "down"):
        ask = table(900)[f"{side}_ask"].iloc[-1]
        assert (state[f"{side}_ask:value[0]"], state[f"{side}_cost"]) == pytest.approx(
            (ask, ask + 0.1 * ask * (1 - ask))
        )


@pytest.mark.parametrize("gamma", [0, 0.9])
def test_a_stopped_run_ends_as_the_plain_one_does(gamma):
    line = (*SMALL_EDGE, f"--model.gamma={gamma}", "--trainer.max_steps=6", "--trainer.check_val_every_n_epoch=1")
    line += ("--data.generated_rows=2000",)  # three updates an epoch
    whole = fit(*line, name="whole")
    with pytest.raises(SystemExit):
        fit(*line, *terminate_after(4))
    resumed = fit(*line, "--ckpt_path=last")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert report(resumed)["results"]["test"] == report(whole)["results"]["test"]


def test_init_from_goes_on_with_the_earlier_weights_scaler_and_columns(refused):
    first = fit(*SMALL_EDGE, *market(linear), BRIEFLY, name="first")
    later = market(linear, seed=1, name="later.csv", scale=1.5)[:1]  # its columns come from the earlier run
    line = (*SMALL_EDGE, *later, "--model.lr=1e-4", "--trainer.max_steps=2")
    assert report(fit(*line, name="fresh"))["results"]["verdict"] == "no edge"
    run = fit(*line, f"--model.init_from={first}/export")
    assert (report(run)["updates"], report(run)["results"]["verdict"]) == (2, "edge")
    assert torch.equal(weights(run)["scaler.std"], weights(first)["scaler.std"])

    assert "hidden_dim=32" in refused("fit", *line, f"--model.init_from={first}", "--model.hidden_dim=8")
    assert "model.sparsity" in refused("fit", *line, f"--model.init_from={first}", "--model.sparsity=2")
    logs = ("--config=iql_logs.yaml", "--data.generated_steps=300")
    assert "was not trained on TransitionData" in refused("fit", *logs, f"--model.init_from={first}")
    shutil.rmtree(first)
    resume = ("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=4")
    assert "set model.init_from to null" in refused(*resume)
    cli(*resume, "--model.init_from=null")
    assert (report(run)["updates"], report(run)["results"]["verdict"]) == (4, "edge")


def test_no_discount_on_a_log_of_episodes_warns_that_it_ignores_the_future():
    run = fit("--config=iql_logs.yaml", "--model.gamma=0", "--data.generated_steps=400", "--trainer.max_steps=2")
    assert any("model.gamma=0" in warning for warning in report(run)["warnings"])
