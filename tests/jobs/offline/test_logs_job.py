import numpy as np
import onnxruntime
import pandas as pd
import pytest

from litpolicy.datamodules import TransitionData
from litpolicy.lightning_modules import load_policy
from litpolicy.tasks.transitions.estimation import fqe
from support.running import cli, fit, report, scalars
from support.tables.logs import SMALL_LOGS, Doors, episodes, offers, table

LEARNS = (*SMALL_LOGS, "--trainer.max_steps=600", "--trainer.val_check_interval=300", "--data.test_episodes=50")
BRIEFLY = ("--trainer.max_steps=200", "--trainer.val_check_interval=100")


@pytest.fixture
def quick_estimates(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", 200)


def onnx_actions(run, **inputs):
    return onnxruntime.InferenceSession(run / "export/policy.onnx").run(["action"], inputs)[0]


def test_it_learns_cartpole_from_its_own_random_play(monkeypatch):
    monkeypatch.setattr(TransitionData, "cloning_epochs", 2)  # random play has nothing to copy
    run = fit(*LEARNS, "--data.generated_steps=20000", "--trainer.max_steps=900", "--data.test_episodes=10")
    results, x = report(run)["results"], np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    assert results["test"]["return"] > 6 * results["baselines"]["behaviour"]["return"] > 100
    assert results["test"]["return"] > 2 * results["baselines"]["behaviour_cloning"]["return"]
    assert "generated" in report(run)["warnings"][0]
    assert onnx_actions(run, observation=x).tolist() == load_policy(run / "export").act(x).tolist()


def test_it_learns_continuous_actions_within_their_bounds():
    run = fit(
        *LEARNS, "--data.env_id=Aim-v0", "--data.generated_steps=5000", "--model.gamma=0", "--trainer.max_steps=300"
    )
    results, policy = report(run)["results"], load_policy(run / "export")
    assert results["test"]["return"] > 0.6 * results["baselines"]["behaviour_cloning"]["return"]
    x = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32) * 50  # far enough out to be clipped
    actions = policy.act(x)
    assert ((actions >= [10, -1]) & (actions <= [20, 0])).all()
    np.testing.assert_allclose(onnx_actions(run, observation=x), actions, atol=1e-4)


def test_a_masked_action_is_never_chosen_and_the_test_has_its_own_seeds(monkeypatch):
    seeds, reset = [], Doors.reset
    monkeypatch.setattr(Doors, "reset", lambda self, seed, options: seeds.append(seed) or reset(self, seed=seed))
    run = fit(*LEARNS, "--data.env_id=Doors-v0", "--data.generated_steps=2000", "--data.val_fraction=0", *BRIEFLY)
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
    run = fit(*LEARNS, "--data.path=log.csv", "--data.estimate_gamma=0.5", "--model.gamma=0.5", *BRIEFLY)
    results, estimates = report(run)["results"], scalars(run, "val/supported_gain")
    assert report(run)["best_update"] == max(estimates, key=estimates.get)
    assert results["test"]["estimated_return"] > 2 * results["baselines"]["behaviour"]["estimated_return"]
    assert "an estimate" in results["evaluation"]
    assert "an estimate" in capsys.readouterr().out
    assert "is an estimate" in (run / "export/README.md").read_text()
    pd.DataFrame({"obs_2": 0, "obs_1": 0, "obs_0": [1.5, -1.5]}).to_csv("new.csv")
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=actions.csv")
    assert pd.read_csv("actions.csv")["action"].tolist() == ["sell", "buy"]


@pytest.mark.usefixtures("brief_estimates")
def test_the_door_demonstrations_train(real_data):
    run = fit(*LEARNS, f"--data.path={real_data / 'minari_door_human'}", "--trainer.max_steps=300", "--model.lr=1e-2")
    assert any("AdroitHandDoor-v1, which is not registered" in warning for warning in report(run)["warnings"])
    agreement = list(scalars(run, "train/action_agreement").values())
    assert agreement[-1] > max(0.7, agreement[0])
    cli("predict", f"--config={run}/config.yaml", "--output=actions.parquet")
    assert pd.read_parquet("actions.parquet").shape == (6729, 29)


@pytest.mark.usefixtures("brief_estimates")
def test_a_run_resumes_with_the_columns_that_it_observed_and_accounts_for_the_others(capsys):
    offers(200)[0].assign(date=45292 + np.arange(200) % 30).to_csv("log.csv", index=False)
    line = (*SMALL_LOGS, "--data.path=log.csv", "--data.one_step=true")
    first = fit(*line, "--data.columns.observation=[age, date]")
    assert report(first)["input"]["unread"] == ["customer_id", "income", "plan"]
    assert capsys.readouterr().out.count("Read by nothing: customer_id") == 1
    run = fit(*line, "--ckpt_path=last", "--trainer.max_steps=6")
    assert load_policy(run / "export").column_names == ["age", "date"]


def test_bad_input_gets_the_short_error(refused):
    table(episodes()).assign(reward="none").to_csv("log.csv", index=False)
    assert "line 2: 'reward' is 'none'" in refused("fit", *SMALL_LOGS, "--data.path=log.csv")
