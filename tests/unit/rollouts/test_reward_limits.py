"""Rewards that fail on some answers, and reward models that cannot read a whole text."""

import time

import pytest
from transformers import AutoModelForSequenceClassification

from litpolicy.rollouts.rewards.finding import find_rewards
from litpolicy.rollouts.rewards.runner import Completion, RewardRunner
from litpolicy.tasks.rewards import ClassifierReward
from support.models import chat, config, tokenizer


def skipping(reward, count=8, workers=1):
    runner = RewardRunner(find_rewards([reward]), 0.1, workers, skip_failures=True)
    return runner([Completion.of_text("go", "", n=n) for n in range(count)])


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


def save_judge():
    settings = config("llama", id2label={0: "SCORE"}, pad_token_id=0, max_position_embeddings=48)
    AutoModelForSequenceClassification.from_config(settings).save_pretrained("judge")
    tokenizer(bos=True).save_pretrained("judge")


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reward_model_reads_the_whole_answer_or_gives_no_score(is_chat):
    save_judge()
    asked = ["a" + "?" * 99, "b" + "?" * 99, "b" + "?" * 99, "?"]
    answers = ["x" + "!" * 30, "x" + "!" * 30, "z" + "!" * 30, "x" + "!" * 60]
    if is_chat:
        asked, answers = list(map(chat, asked)), [chat("", text)[1:] for text in answers]
    first, other_prompt, other_answer, too_long = ClassifierReward("judge")(asked, answers)
    assert first == other_prompt != other_answer
    assert too_long is None
