"""An episode that breaks off, or an answer that a reward has no number for, gains nothing in training or in a score."""

import random
import runpy
import statistics
from pathlib import Path

import pytest
import torch

from litpolicy.lightning_modules import GRPO, PPO
from support.models import grpo_line, prompts, save_model, write_rows
from support.rollouts.agents import agent_line
from support.rollouts.escapes import Fragile, Wordy, has_digit, logged, silent, strict, train
from support.running import ROOT, fit, report

RLOO = runpy.run_path(str(ROOT / "examples/rloo.py"))["RLOO"]
SIZES = {GRPO: {"batch_size": 4}, RLOO: {"batch_size": 8}, PPO: {"batch_size": 32, "prompts": 32, "ppo_epochs": 1}}


def digit_share(rollouts):
    return statistics.fmean(has_digit(sample.answer.text) for rollout in rollouts for sample in rollout.samples)


def zero(completions):
    return [0.0] * len(completions)


def weights_of(module):
    return {name: weight.detach() for name, weight in module.named_parameters()}


@pytest.mark.parametrize(("kind", "environment"), [(GRPO, Fragile), (PPO, Fragile), (RLOO, Wordy)])
def test_a_model_learns_not_to_break_an_environment_whose_steps_cost(kind, environment):
    _, rollouts = train(kind, 12, environment=environment, lr=1e-2, **SIZES[kind])
    assert digit_share(rollouts[-3:]) < 0.85 * digit_share(rollouts[:3])


@pytest.mark.parametrize("kind", [GRPO, PPO])
@pytest.mark.parametrize("rewards", [[strict], [silent], [silent, zero]], ids=["raises", "none", "one of two"])
def test_an_answer_that_escapes_its_reward_is_not_above_any_other(kind, rewards):
    module, (rollout,) = train(kind, rewards=rewards, on_reward_error="skip", max_new_tokens=8, **SIZES[kind])
    escaped = torch.tensor([has_digit(sample.answer.plain_text) for sample in rollout.samples])
    assert 0 < escaped.sum() < len(escaped) / 2
    groups = (tensor.view(-1, 8 if kind is GRPO else 32) for tensor in (rollout.rewards, escaped))
    for totals, is_escape in zip(*groups, strict=True):
        assert (totals[is_escape] <= totals[~is_escape].min()).all()
    assert len(module.warnings) == 1


@pytest.mark.parametrize("kind", [GRPO, PPO])
def test_a_reward_that_does_not_apply_to_a_row_is_just_left_out(kind):
    def on_even_rows(completions, number):
        return [None if n % 2 else -1.0 - len(text) for text, n in zip(completions, number, strict=True)]

    module, (rollout,) = train(kind, rewards=on_even_rows, **SIZES[kind])
    expected = [-1.0 - len(sample.answer.plain_text) if sample.reward.parts else None for sample in rollout.samples]
    assert [sample.reward.total for sample in rollout.samples] == expected
    assert None in expected
    assert not module.warnings


@pytest.mark.parametrize("offset", [-100, 100])
def test_answers_are_compared_on_the_rewards_that_all_of_them_have(offset):
    def length(completions):
        return [float(len(text)) for text in completions]

    def patchy(completion_ids):
        return [offset if ids[0] % 2 else None for ids in completion_ids]

    (alone, _), (both, _) = train(GRPO, rewards=length), train(GRPO, rewards=[length, patchy])
    torch.testing.assert_close(weights_of(both), weights_of(alone), rtol=0, atol=1e-6)


def test_a_judge_that_refuses_at_random_costs_no_answer_its_reward():
    chance = random.Random(0)

    def steady(completions):
        return [float(len(text) % 3) for text in completions]

    def flaky(completions):
        if any(chance.random() < 1 / 40 for _ in completions):
            raise ConnectionError("429 Too Many Requests")
        return steady(completions)

    runs = [train(GRPO, 3, rewards=reward, on_reward_error="skip")[0] for reward in (steady, flaky)]
    torch.testing.assert_close(*map(weights_of, runs), rtol=0, atol=0)


def test_answers_that_a_reward_still_fails_on_are_counted_and_logged():
    rows = write_rows([{"prompt": f"case {i}"} for i in range(8)])
    flags = "--model.on_reward_error=skip", "--model.num_generations=8", "--trainer.max_steps=1"
    run = fit(*grpo_line(save_model(), rows, "support.rollouts.escapes.strict"), *flags)
    lines = logged(run)
    failed = [line for line in lines if has_digit(line["answer"])]
    assert failed == [line for line in lines if line["reward"] is None]
    assert all(line["ranked_as"] < -1 and "ValueError" in line["failure"] for line in failed)
    assert report(run)["results"]["train"]["reward_failures"] == pytest.approx(len(failed) / len(lines))
    assert failed
    assert "the reward strict fails" in report(run)["warnings"][0]


def test_failures_rank_the_same_however_the_update_is_split():
    settings = {"environment": Fragile, "rewards": silent, "prompts": 16, "num_generations": 1}
    _, (whole,) = train(PPO, batch_size=16, **settings)
    _, (*_, split) = train(PPO, batch_size=4, accumulate=4, **settings)
    assert len(set(whole.rewards.tolist())) > 2
    assert whole.rewards.tolist() == split.rewards.tolist()


@pytest.mark.parametrize(
    ("settings", "metric", "best"),
    [
        ({"environment": Fragile}, "reward/Fragile", -4),
        ({"environment": Wordy}, "reward", -4),
        ({"rewards": [silent, zero], "max_new_tokens": 12, "eval_generations": 0}, "reward", -1),
    ],
    ids=["crash", "context", "none"],
)
def test_failures_do_not_flatter_a_held_out_score(settings, metric, best):
    module, _ = train(GRPO, prompts=48, batch_size=1, val_fraction=0.7, **settings)
    values = module.record.rows_before["val"]["columns"][metric]
    assert min(values) < max(values) == best


def test_where_every_episode_crashes_there_is_no_score_and_the_run_says_why():
    Path("mine.py").write_text("class Broken:\n def reset(self): ...\n def step(self, text): raise KeyError(text)")
    run = fit(*agent_line(environment="mine.py:Broken"), "--model.rewards=null", "--trainer.max_steps=2")
    assert "reward" not in report(run)["results"]["test"]
    assert "step raised KeyError" in report(run)["warnings"][0]
    assert all(line["reward"] < 0 == line["reward/Broken"] for line in logged(run))


def test_a_column_cannot_stand_in_for_the_models_answers(refused):
    rows = write_rows([{**row, "answer": "1", "final_answers": "1"} for row in prompts()])
    line = grpo_line(save_model(), rows, "litpolicy.tasks.rewards.math_answer")
    assert "a column of that name" in refused("fit", *line)
