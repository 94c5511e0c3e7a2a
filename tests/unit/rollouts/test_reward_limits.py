"""Rewards that fail on some answers, and reward models that cannot read a whole text."""

import time

import pytest
from transformers import AutoModelForSequenceClassification

from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.finding import find_rewards
from litpolicy.rollouts.rewards.runner import Completion, RewardRunner
from litpolicy.rollouts.user_code.importing import Importer
from litpolicy.tasks.rewards import ClassifierReward
from support.models import chat, config, grpo_line, prompts, save_model, tokenizer, write_rows
from support.running import fit, report


def skipping(reward, count=8, workers=1):
    cases = [Completion(Example("go", columns={"n": n}), [5], Answer("", "", True, [0])) for n in range(count)]
    return RewardRunner(find_rewards([reward], None, Importer(tokenizer)), 0.1, workers, True)(cases, None)


def raises(n):
    return [1 / (value - 3) for value in n]


def nonsense(n):
    return [float("nan") if value == 3 else 1 for value in n]


def hangs(n):
    time.sleep(2 * (3 in n))
    return n


async def raises_later(n):
    return raises(n)


@pytest.mark.parametrize(
    ("reward", "workers"), [(raises, 1), (raises, 2), (nonsense, 1), (hangs, 1), (raises_later, 1)]
)
def test_only_the_answer_that_makes_a_reward_fail_loses_it(reward, workers):
    assert [result.total is None for result in skipping(reward, workers=workers)] == [n == 3 for n in range(8)]


def test_a_judge_that_hangs_on_everything_is_not_waited_for_once_for_each_answer():
    calls = []
    results = skipping(lambda n: (calls.append(n), time.sleep(2)), count=64)
    assert all(result.failure for result in results)
    assert len(calls) < 8


def save_judge(**options):
    settings = config("llama", id2label={0: "SCORE"}, pad_token_id=0, max_position_embeddings=48)
    AutoModelForSequenceClassification.from_config(settings).save_pretrained("judge")
    tokenizer(**options).save_pretrained("judge")


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_model_reads_the_whole_answer_or_gives_no_score(is_chat):
    save_judge(bos=True)
    asked = ["a" + "?" * 99, "b" + "?" * 99, "b" + "?" * 99, "?"]
    answers = ["x" + "!" * 30, "x" + "!" * 30, "z" + "!" * 30, "x" + "!" * 60]
    if is_chat:
        asked, answers = list(map(chat, asked)), [chat("", text)[1:] for text in answers]
    first, other_prompt, other_answer, too_long = ClassifierReward("judge")(asked, answers)
    assert first == other_prompt != other_answer
    assert too_long is None


def test_what_does_not_fit_into_a_reward_model_is_counted():
    save_judge()
    rows = [{"prompt": chat("?" * 60 * (row["number"] % 2) + str(row["number"]))} for row in prompts(8)]
    whole = "--data.val_fraction=0", "--data.test_fraction=0", "--data.batch_size=8", "--trainer.max_steps=1"
    facts = report(fit(*grpo_line(save_model(), write_rows(rows), "./judge"), *whole, "--model.max_new_tokens=2"))
    assert [facts["results"]["train"][f"too_long/{part}"] for part in ("prompt", "answer")] == [0.5, 0]
    assert any("lose the start of their prompt" in warning for warning in facts["warnings"])
