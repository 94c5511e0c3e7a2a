from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from litpolicy.lightning_modules import load_policy
from litpolicy.tasks.transitions.estimation import fqe
from support.callbacks import terminate_after
from support.jobs import on_two_processes
from support.logs import SMALL_LOGS, Doors, episodes, table
from support.running import SMALL_IQL, cli, fit, report, scalars, weights

LEARNS = (*SMALL_LOGS, "--trainer.max_steps=600", "--trainer.val_check_interval=300", "--data.test_episodes=50")


@pytest.fixture
def quick_estimates(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", 200)


def onnx_actions(run, **inputs):
    return onnxruntime.InferenceSession(run / "export/policy.onnx").run(["action"], inputs)[0]


def test_it_learns_cartpole_from_its_own_random_play():
    run = fit(*LEARNS, "--data.generated_steps=20000", "--trainer.max_steps=2500", "--data.test_episodes=10")
    results, x = report(run)["results"], np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    assert results["test"]["return"] > 6 * results["baselines"]["behaviour"]["return"] > 100
    assert results["test"]["return"] > 2 * results["baselines"]["behaviour_cloning"]["return"]
    assert "generated" in report(run)["warnings"][0]
    assert onnx_actions(run, observation=x).tolist() == load_policy(run / "export").act(x).tolist()


def test_it_learns_continuous_actions_within_their_bounds():
    run = fit(*LEARNS, "--data.env_id=Aim-v0", "--data.generated_steps=5000", "--model.gamma=0")
    results, policy = report(run)["results"], load_policy(run / "export")
    assert results["test"]["return"] > 0.6 * results["baselines"]["behaviour_cloning"]["return"]
    x = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32) * 50  # far enough out to be clipped
    actions = policy.act(x)
    assert ((actions >= [10, -1]) & (actions <= [20, 0])).all()
    np.testing.assert_allclose(onnx_actions(run, observation=x), actions, atol=1e-4)


def test_a_masked_action_is_never_chosen_and_the_test_has_its_own_seeds(monkeypatch):
    seeds, reset = [], Doors.reset
    monkeypatch.setattr(Doors, "reset", lambda self, seed, options: seeds.append(seed) or reset(self, seed=seed))
    run = fit(*LEARNS, "--data.env_id=Doors-v0", "--data.generated_steps=2000", "--data.val_fraction=0")
    played = [seed for seed in seeds if seed and seed >= 1_000_000]
    assert played[:2] == played[2:4]
    assert len(set(played[4:]) - set(played[:4])) == 50
    masks = np.array([[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]], bool)
    x, policy = np.zeros((4, 1), np.float32), load_policy(run / "export")
    assert policy.act(x, masks).tolist() == onnx_actions(run, observation=x, mask=masks).tolist() == [3, 2, 1, 0]
    with pytest.raises(ValueError, match="trained with action masks"):
        policy.act(x)


@pytest.mark.usefixtures("quick_estimates")
def test_without_an_environment_the_estimate_selects_and_says_what_it_is(capsys):
    frame = table(episodes(count=600))
    right = np.where(frame["obs_0"] > 0, 2, 0)
    frame.assign(reward=frame["action"] == right, action=np.array(["buy", "hold", "sell"])[frame["action"]]).to_csv(
        "log.csv"
    )
    run = fit(*LEARNS, "--data.path=log.csv", "--data.estimate_gamma=0.5", "--model.gamma=0.5")
    results, estimates = report(run)["results"], scalars(run, "val/estimated_return")
    assert report(run)["best_update"] == max(estimates, key=estimates.get)
    assert results["test"]["estimated_return"] > 2 * results["baselines"]["behaviour"]["estimated_return"]
    assert "an estimate" in results["evaluation"]
    assert "an estimate" in capsys.readouterr().out
    assert "is an estimate" in (run / "export/README.md").read_text()
    pd.DataFrame({"obs_2": 0, "obs_1": 0, "obs_0": [1.5, -1.5]}).to_csv("new.csv")
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=actions.csv")
    assert pd.read_csv("actions.csv")["action"].tolist() == ["sell", "buy"]


@pytest.mark.usefixtures("quick_estimates")
def test_the_door_demonstrations_train(real_data):
    run = fit(*LEARNS, f"--data.path={real_data / 'minari_door_human'}")
    assert any("AdroitHandDoor-v1, which is not registered" in warning for warning in report(run)["warnings"])
    agreement = list(scalars(run, "train/action_agreement").values())
    assert agreement[-1] > max(0.7, agreement[0])
    cli("predict", f"--config={run}/config.yaml", "--output=actions.parquet")
    assert pd.read_parquet("actions.parquet").shape == (6729, 29)


def test_a_continuous_run_is_the_same_when_split_or_resumed():
    line = (*SMALL_LOGS, "--data.env_id=Pendulum-v1", "--data.generated_steps=1000", "--trainer.max_steps=8")
    whole = fit(*line, name="whole")
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(3))
    torch.testing.assert_close(weights(fit(*line, "--ckpt_path=last")), weights(whole), rtol=0, atol=0)
    on_two_processes("fit", *line, "--data.batch_size=128", "--name=ddp")
    torch.testing.assert_close(weights(Path("runs/ddp/version_0")), weights(whole), rtol=0, atol=1e-4)


WALK = (*SMALL_IQL, "--data.folds=3", "--data.test_fraction=0.45", "--model.lr=3e-3", "--model.dropout=0")


@pytest.mark.filterwarnings("error:AutoDateLocator")
def test_walk_forward_pools_folds_that_never_saw_their_test_rows():
    run = fit(*WALK)
    last = fit(*WALK, "--data.fold=3", name="alone")
    folds, pooled = [report(folder) for folder in (run / "fold_1", run / "fold_2", last)], report(run)["results"]
    periods = [fold["dataset"]["splits"] for fold in folds]
    assert all(p["train"]["to"] < p["val"]["from"] < p["val"]["to"] < p["test"]["from"] for p in periods)
    assert periods[0]["test"]["to"] < periods[1]["test"]["from"] < periods[1]["test"]["to"] < periods[2]["test"]["from"]
    assert periods[0]["train"]["rows"] < periods[1]["train"]["rows"] < periods[2]["train"]["rows"]
    tests = [fold["results"]["test"] for fold in folds]
    assert all(test["trades"] for test in tests)
    for name in ("log_return", "trades", "fees"):
        assert pooled["test"][name] == pytest.approx(sum(test[name] for test in tests))
        assert [fold[name] for fold in pooled["folds"]] == [test[name] for test in tests]
    always_up = [fold["results"]["baselines"]["always_up"]["log_return"] for fold in folds]
    assert pooled["baselines"]["always_up"]["log_return"] == pytest.approx(sum(always_up))

    with pytest.raises(SystemExit, match="143"):
        fit(*WALK, *terminate_after(7), name="stopped")
    assert report(fit(*WALK, "--ckpt_path=last", name="stopped"))["results"]["test"] == pooled["test"]
    on_two_processes("fit", *WALK, "--data.batch_size=64", "--name=ddp")
    assert report(Path("runs/ddp/version_0"))["results"]["test"] == pytest.approx(pooled["test"], rel=1e-3)
