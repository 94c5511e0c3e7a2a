"""IQL on one-step logs, from the command line to the export."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from litpolicy.errors import UsageError
from litpolicy.lightning_modules import load_policy
from support.callbacks import terminate_after
from support.running import cli, fit, report, scalars, weights
from support.tables.logs import OFFERS, SMALL_LOGS, offers

ONE_STEP = (*SMALL_LOGS, "--data.path=offers.csv", "--data.one_step=true")
LEARNS = (*ONE_STEP, "--trainer.max_steps=120", "--trainer.val_check_interval=60", "--model.lr=1e-2", "--model.tau=0.1")
ESTIMATE = {"estimated_return", "estimated_return_low", "estimated_return_high"}

pytestmark = pytest.mark.usefixtures("brief_estimates")


def test_it_learns_offers_and_every_form_of_the_export_acts_on_raw_rows(capsys):
    offers(5000)[0].to_csv("offers.csv", index=False)
    run = fit(*LEARNS)
    results, policy = report(run)["results"], load_policy(run / "export")
    new, expected = offers(2000, seed=1)
    value = expected[np.arange(2000), policy.act(new)].mean()
    assert value > expected.max(1).mean() - 0.03
    assert results["test"]["estimated_return_low"] < value < results["test"]["estimated_return_high"]
    assert (results["verdict"], results["propensities"]) == ("better", "logged")
    assert list(results["baselines"]) == ["behaviour", "behaviour_cloning", "best_single_action", "reward_model"]
    assert all(set(scores) >= ESTIMATE for scores in (results["val"], *results["baselines"].values()))
    modelled = scalars(run, "val/modelled_return")
    assert report(run)["best_update"] == max(modelled, key=modelled.get)
    output = capsys.readouterr().out
    assert "The policy beats it" in output
    assert "hidden cause" not in output

    new = new[["plan", "income", "age"]][:200].copy()
    new.loc[:9, "plan"] = "a plan that is new"
    new.loc[5:14, "age"] = np.nan
    names = [policy.action_names[action] for action in policy.act(new)]
    assert set(names) == set(OFFERS)
    assert policy.action_names[policy.act({"Age": 30, "income": None, "plan": "basic"})] == "coupon"
    assert policy.act(new.to_dict("records")).tolist() == [policy.act(row) for _, row in new.iterrows()]
    with pytest.raises(UsageError, match="needs one value for income"):
        policy.act({"age": 30, "plan": "basic"})

    session = onnxruntime.InferenceSession(run / "export/policy.onnx")
    inputs = {f"columns.{name}": new[name].to_numpy(np.float32) for name in ("age", "income")}
    inputs["columns.plan"] = new["plan"].fillna("").to_numpy(object)
    assert session.run(["action_name"], inputs)[0].tolist() == names
    assert json.loads(session.get_modelmeta().custom_metadata_map["actions"]) == policy.action_names

    new.to_csv("new.csv")
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=actions.parquet")
    assert "every cell is empty get no action" in capsys.readouterr().out
    new.assign(id=range(200)).to_csv("new.csv")
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=actions.parquet")
    assert pd.read_parquet("actions.parquet")["action"].tolist() == names
    assert "10 rows: their 'plan' is rare or new" in capsys.readouterr().out

    offers(1000, seed=2)[0].to_csv("later.csv")
    cli(
        "test",
        f"--config={run}/config.yaml",
        "--data.path=later.csv",
        "--data.test_fraction=1",
        "--data.val_fraction=0",
    )
    assert "Verdict: better" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [3, 60])
def test_a_log_that_is_too_small_still_finishes_and_says_what_it_cannot_tell(rows):
    frame = offers(rows)[0].drop(columns="propensity")
    frame.replace({"call": "<b>call</b>", "premium": "<b>gold</b>"}).to_csv("offers.csv")
    run = fit(*ONE_STEP)
    results, warnings = report(run)["results"], " ".join(report(run)["warnings"])
    assert (results["verdict"], results["overlap"], results["propensities"]) == ("cannot tell", "poor", "estimated")
    assert len(results["baselines"]) == 4
    assert all(words in warnings for words in ("too few rows", "fewer than 20 training rows", "hidden cause"))
    assert "<b>call" not in (run / "report.html").read_text()
    assert "<b>gold" not in (run / "report.html").read_text()
    assert load_policy(run / "export").act(frame).shape == (rows,)


def test_a_resumed_run_is_the_unbroken_one():
    offers(400)[0].to_csv("offers.csv")
    line = (*ONE_STEP, "--trainer.max_steps=8")
    whole = fit(*line, name="whole")
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(3))
    resumed = fit(*line, "--ckpt_path=last")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert report(resumed)["results"]["test"] == report(whole)["results"]["test"]


def test_a_forbidden_offer_is_never_chosen():
    frame, _ = offers(1500)
    allowed = (frame["offer"] == "call") | (frame.index % 2 == 0)
    frame.assign(mask_0=1, mask_1=allowed, mask_2=1).drop(columns="propensity").to_csv("offers.csv")
    run = fit(*LEARNS)
    cli("predict", f"--config={run}/config.yaml", "--output=actions.parquet")
    calls = pd.read_parquet("actions.parquet")["action"] == "call"
    assert calls[allowed].any()
    assert not calls[~allowed].any()


def test_an_amount_is_a_continuous_action():
    frame, _ = offers(400)
    frame.assign(offer=np.linspace(0, 1, 400)).to_csv("offers.csv")
    run = fit(*ONE_STEP)
    assert set(report(run)["results"]["test"]) >= ESTIMATE
    assert "propensity" in report(run)["input"]["unread"]
    assert 0 <= load_policy(run / "export").act(frame.iloc[0])[0] <= 1


@pytest.mark.parametrize("name", ["random_men", "bts_men"])
def test_the_open_bandit_logs_run_as_they_are_and_show_nothing(real_data, name):
    run = fit(*ONE_STEP, f"--data.path={real_data / 'open_bandit' / name}.csv.gz")
    results, policy = report(run)["results"], load_policy(run / "export")
    assert (results["verdict"], results["propensities"]) == ("cannot tell", "logged")
    assert results["test"]["estimated_return_high"] > 5 * results["test"]["logged_return"]
    assert policy.action_names == [str(item) for item in range(34)]
    assert not {"timestamp", "click", "propensity_score"} & set(policy.column_names)
    assert Path(run / "export/policy.onnx").is_file()
