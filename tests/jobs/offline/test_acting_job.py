"""What people need in order to act, from the command line to the export: history, parts, values and their own rule."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.datamodules import TransitionData
from litpolicy.lightning_modules import load_policy
from support.callbacks import terminate_after
from support.running import cli, fit, report, weights
from support.tables.logs import OFFERS, SMALL_LOGS, episodes, offers, table

ONE_SETTING = ("--model.expectile=0.9", "--model.temperature=30", "--model.lr=1e-2", "--model.tau=0.1")
LEARNS = (*SMALL_LOGS, *ONE_SETTING, "--data.batch_size=256", "--trainer.max_steps=300")
LEARNS += ("--trainer.val_check_interval=300", "--model.gamma=0.5", "--data.estimate_gamma=0.5")

pytestmark = pytest.mark.usefixtures("brief_estimates")


@pytest.fixture(autouse=True)
def brief_cloning(monkeypatch):
    monkeypatch.setattr(TransitionData, "cloning_epochs", 1)


def test_history_and_parts_solve_an_environment_and_the_model_card_plays_it(monkeypatch):
    run = fit(*LEARNS, "--data.env_id=Recall-v0", "--data.generated_steps=1500", "--data.history_length=2")
    assert report(run)["results"]["test"]["return"] == 10
    monkeypatch.chdir(run)
    (shown,) = re.findall(r"```python\n(.*?)```", Path("export/README.md").read_text(), re.DOTALL)
    start, each_step = re.split(r"(?m)^(?=action = )", shown)
    names, env, total = {}, gymnasium.make("Recall-v0"), 0
    exec(start, names)
    observation, info = env.reset(seed=0)
    for _ in range(6):
        names.update(observation=observation, mask=info["action_mask"])
        exec(each_step, names)
        observation, reward, _, _, info = env.step(names["action"])
        total += reward
    assert total == 10
    assert names["policy"].action_names[np.nanargmax(names["values"])] == "{}_{}".format(*names["action"])


def test_values_are_discounted_returns_in_the_units_of_the_log(capsys):
    """Sowing costs 100 and pays 600 a step later, which only the history shows. The last step's choice is a waste."""
    rng = np.random.default_rng(0)
    sown, step = rng.integers(2, size=2000), np.arange(2000) % 2
    frame = pd.DataFrame({"episode": np.arange(2000) // 2, "obs_step": step, "terminal": step})
    frame["action_seed"], frame["action_note"] = np.array(["rest", "sow"])[sown], rng.choice([3, 8], 2000)
    frame["reward"] = 1000 - 100 * sown + 600 * np.roll(sown, 1) * step
    frame.assign(rule_0="rest", rule_1=3).to_csv("log.csv", index=False)
    run = fit(*LEARNS, "--data.path=log.csv", "--data.history_length=2", "--data.columns.candidate=rule")
    assert "candidate" in report(run)["results"]["gains"]
    assert "`candidate` is your own rule" in capsys.readouterr().out

    new = {"episode": [0, 0, 1, 1], "obs_step": [0, 1, 0, 1], "action_seed": ["sow", None, "rest", None]}
    pd.DataFrame(new | {"action_note": [3, None, 8, None]}).to_csv("new.csv", index=False)
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=actions.csv")
    decided = pd.read_csv("actions.csv")
    values = decided[["value_rest_3", "value_rest_8", "value_sow_3", "value_sow_8"]].to_numpy()
    last = 990  # the 0.9 expectile of 1,000 and 900
    first = [1000 + last / 2, 900 + (600 + last) / 2]
    np.testing.assert_allclose(values, np.repeat([first, [1600, 1500], first, [1000, 900]], 2, 1), atol=30)
    assert decided["action_seed"].tolist() == ["sow", "rest", "sow", "rest"]
    policy = load_policy(run / "export")
    np.testing.assert_allclose(policy.values([1], history=[([0], [1, 3])]), values[1], rtol=1e-5)


def test_one_step_values_are_expected_rewards():
    frame, _ = offers(3000)
    frame.assign(reward=100 * frame["reward"] + 500).to_csv("offers.csv", index=False)
    run = fit(*LEARNS, "--data.path=offers.csv", "--data.one_step=true", "--trainer.limit_test_batches=0")
    new, expected = offers(300, seed=1)
    new.to_csv("new.csv", index=False)
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.csv", "--output=actions.parquet")
    values = pd.read_parquet("actions.parquet")[[f"value_{offer}" for offer in OFFERS]].to_numpy()
    assert np.abs(values - (100 * expected + 500)).mean() < 15
    np.testing.assert_allclose(load_policy(run / "export").values(new), values, rtol=1e-5)


def test_an_action_that_was_never_logged_is_not_chosen_where_all_others_lose():
    frame = table(episodes(count=60))
    frame.assign(action=3 * frame["action"], reward=frame["reward"] - 5).to_csv("log.csv", index=False)
    short = "--trainer.max_steps=60", "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"
    policy = load_policy(fit(*LEARNS, "--data.path=log.csv", *short) / "export")
    assert set(policy.act(frame.filter(like="obs_"))) <= {0, 3, 6}


def test_a_run_with_history_and_parts_resumes_exactly_and_starts_another(refused, capsys):
    frame = table(episodes(count=60))
    frame.rename(columns={"action": "action_0"}).assign(action_1=frame["step"] % 2).to_csv("log.csv", index=False)
    line = (*SMALL_LOGS, *ONE_SETTING, "--data.path=log.csv", "--trainer.limit_test_batches=0", "--model.sparsity=1")
    with_history = (*line, "--data.history_length=3")
    whole = fit(*with_history, name="whole")
    with pytest.raises(SystemExit, match="143"):
        fit(*with_history, *terminate_after(3))
    torch.testing.assert_close(weights(fit(*with_history, "--ckpt_path=last")), weights(whole), rtol=0, atol=0)
    assert "trained with data.history_length=3" in refused("fit", *line, f"--model.init_from={whole}")
    later = fit(*with_history, f"--model.init_from={whole}", name="later")
    assert load_policy(later / "export").action_parts == {"action_0": ["0", "1", "2"], "action_1": ["0", "1"]}
    cli("preview", *with_history)
    assert "action_1 is 1[-2]=0" in " ".join(capsys.readouterr().out.split())
