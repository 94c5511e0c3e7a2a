"""IQL's settings choose themselves on a log without an environment, through the command line."""

import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.lightning_modules import IQL, load_policy
from litpolicy.tasks.transitions.estimation import fqe
from support.callbacks import terminate_after
from support.running import cli, fit, report, weights
from support.tables.logs import SMALL_LOGS

LOG = (*SMALL_LOGS, "--data.path=log.csv", "--data.estimate_gamma=0.5", "--model.gamma=0.5")
LEARNS = (*LOG, "--trainer.max_steps=400", "--trainer.val_check_interval=400", "--model.lr=1e-2")


def write_savings(rows=6000):
    """The log seldom saves. That costs 1 now and pays 4 a step later, which is little beside the rewards' level."""
    random = np.random.default_rng(0)
    saves, step, luck = random.random(rows) < 0.15, np.arange(rows) % 20, random.normal(size=rows)
    saved = np.roll(saves, 1) & (step > 0)
    frame = pd.DataFrame({"episode": np.arange(rows) // 20, "obs_saved": saved * 1, "obs_luck": luck})
    reward = 4 * saved - saves + 10 * (np.arange(rows) // 20 % 2)
    frame = frame.assign(obs_rich=frame["episode"] % 2, action=np.where(saves, "save", "spend"), reward=reward)
    frame.assign(timeout=step == 19).to_csv("log.csv", index=False)
    return frame.filter(like="obs_").to_numpy()


def test_validation_leaves_the_log_where_looking_ahead_pays_and_the_plain_algorithm_clones_it(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", 450)
    states = write_savings()
    run = fit(*LEARNS, "--model.temperature=[0, 10]", "--data.test_fraction=0.3")
    results, policy = report(run)["results"], load_policy(run / "export")
    assert results["candidate"].startswith("temperature_10, expectile_")
    assert (policy.act(states) == policy.action_names.index("save")).mean() > 0.95
    assert results["verdict"] == "better"
    assert results["gains"]["behaviour_cloning"]["gain_low"] > 0
    assert results["baselines"]["fitted_q"]["estimated_gain_low"] > 0
    plain = fit(*LEARNS, "--model.plain=true", "--trainer.limit_val_batches=0", name="plain")
    assert (load_policy(plain / "export").act(states) == policy.action_names.index("save")).mean() < 0.05
    assert "The fitted_q baseline did better" in (plain / "report.html").read_text()


@pytest.mark.usefixtures("brief_estimates")
def test_an_action_is_not_taken_in_states_where_the_log_never_takes_it():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 4000)
    dares = (x < 0) & (random.random(4000) < 0.5)
    frame = pd.DataFrame({"obs_x": x, "action": dares * 1, "reward": dares * (3 + 2 * x) - 5, "terminal": 1})
    frame.to_csv("log.csv", index=False)
    line = (
        "--model.temperature=100",
        "--model.expectile=0.9",
        "--trainer.max_steps=600",
        "--trainer.limit_val_batches=0",
    )
    policy = load_policy(fit(*LEARNS, *line) / "export")
    assert policy.act([[-0.9], [-0.3], [0.5], [0.9]]).tolist() == [1, 1, 0, 0]


@pytest.mark.usefixtures("brief_estimates")
def test_a_resumed_run_chooses_as_the_unbroken_one_and_its_checkpoint_keeps_the_choice(refused):
    states = write_savings(rows=600)
    line = (*LOG, "--trainer.max_steps=6", "--model.lr=3e-2")
    whole = fit(*line, name="whole")
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(3))
    resumed = fit(*line, "--ckpt_path=last")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert report(resumed)["results"] | {"train": 0} == report(whole)["results"] | {"train": 0}
    loaded = IQL.load_from_checkpoint(whole / "checkpoints/best.ckpt")
    assert loaded.candidates[loaded.choice[0]].name == report(whole)["results"]["candidate"]
    np.testing.assert_array_equal(loaded.chosen_policy().values(states), load_policy(whole / "export").values(states))
    message = refused("test", f"--config={whole}/config.yaml", "--model.temperature=[1, 2]")
    assert "model.temperature=[1.0, 3.0, 10.0, 30.0], which cannot change" in message


@pytest.mark.usefixtures("brief_estimates")
def test_unset_settings_follow_the_run_that_training_starts_from():
    write_savings(rows=600)
    first = fit(*LOG, "--model.plain=true", name="first")
    second = fit(*LOG, f"--model.init_from={first}", "--model.lr=0", "--model.tau=1e-9")
    torch.testing.assert_close(weights(second)["actor.weights.0"], weights(first, "best")["actor.weights.0"])
    cli("test", f"--config={second}/config.yaml")


@pytest.mark.usefixtures("brief_estimates")
def test_without_validation_the_middle_settings_act_and_the_run_says_so():
    write_savings(rows=600)
    found = report(fit(*LOG, "--data.val_fraction=0"))
    assert found["results"]["candidate"] == "temperature_10, expectile_0.9"
    assert any("temperature_10, expectile_0.9 acts" in warning for warning in found["warnings"])


@pytest.mark.usefixtures("brief_estimates")
def test_new_data_teaches_an_action_that_the_first_log_lacked():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"obs_x": random.normal(size=900), "action": random.integers(3, size=900), "terminal": 1})
    frame["reward"] = (frame["action"] == 1) * 1.0
    frame[frame["action"] != 1][:300].assign(reward=frame["obs_x"] / 9).to_csv("log.csv", index=False)
    first = fit(*LOG, name="first")
    assert any("No training row takes them" in warning for warning in report(first)["warnings"])
    frame[500:].to_csv("log.csv", index=False)
    second = fit(*LEARNS, f"--model.init_from={first}", "--trainer.max_steps=100", "--trainer.val_check_interval=100")
    assert not any("No training row takes them" in warning for warning in report(second)["warnings"])
    assert load_policy(second / "export").act([0.0]) == 1
    cli("predict", f"--config={second}/config.yaml", "--output=actions.csv")
    assert (pd.read_csv("actions.csv")["action"] == 1).all()


@pytest.mark.usefixtures("brief_estimates")
def test_an_offer_that_is_seldom_allowed_keeps_its_value():
    random = np.random.default_rng(0)
    is_allowed = random.random(1500) < 0.15
    offer = random.integers(2 + is_allowed)
    frame = pd.DataFrame({"age": random.normal(size=1500), "offer": offer, "reward": np.array([1.0, 1.2, 2.0])[offer]})
    frame.assign(mask_0=1, mask_1=1, mask_2=is_allowed * 1).to_csv("log.csv", index=False)
    run = fit(*LEARNS, "--data.one_step=true", "--trainer.max_steps=200", "--trainer.val_check_interval=200")
    policy = load_policy(run / "export")
    assert policy.values([0.0], [1, 1, 1]) == pytest.approx([1, 1.2, 2], abs=0.1)
    assert policy.act([0.0], [1, 1, 1]) == 2
