import asyncio
import re
import signal
import sqlite3
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from litpolicy.errors import UsageError, summary_of
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.finding import find_rewards
from litpolicy.rollouts.rewards.runner import Completion, RewardRunner
from litpolicy.rollouts.user_code.importing import Importer
from support.models import chat, config, tokenizer

TEXTS = ["<think>\nso\n</think>\nyes", "no", "the answer is yes", ""]


def run_rewards(entries, weights=None, prompt=None, count=4, **settings):
    cases = [
        Completion(Example(prompt or chat("is it?"), columns={"n": n}), [5, 6], Answer(text, text, True, [7] * n + [0]))
        for n, text in enumerate(TEXTS[:count])
    ]
    return RewardRunner(find_rewards(entries, weights, Importer(tokenizer)), **settings)(cases)


def totals(*arguments, **options):
    return [result.total for result in run_rewards(*arguments, **options)]


def test_plain_functions_run_with_nothing_else():
    def right(final_answers, answer):
        return (given == gold for given, gold in zip(final_answers, answer, strict=True))

    runner = RewardRunner(find_rewards([right, lambda completions: [len(text) / 10 for text in completions]]))
    results = runner([Completion.of_text("2 + 2?", text, answer="4") for text in ("4", "22")])
    assert [result.total for result in results] == [1.1, 0.2]


def test_a_reward_that_needs_the_tokenizer_says_how_to_give_it():
    with pytest.raises(UsageError, match=r"needs a tokenizer.*Importer"):
        find_rewards([torch.nn.Identity()])


def test_trls_own_rewards_work_unchanged():
    from trl.rewards import get_soft_overlong_punishment

    assert totals(["trl.rewards.think_format_reward"]) == [1, 0, 0, 0]
    assert totals([get_soft_overlong_punishment(3, 2)]) == [0, -0.5, -1, -1]


def test_a_reward_gets_trls_keywords_in_the_prompts_own_form():
    seen = {}

    def reward(**keywords):
        seen.update(keywords)
        keywords["log_metric"]("mine", 3)
        keywords["log_extra"]("note", list("abcd"))
        return np.arange(4)

    results = run_rewards([reward])
    assert (seen["prompts"][1], seen["completions"][1]) == (chat("is it?"), [{"role": "assistant", "content": "no"}])
    assert (seen["completion_ids"][1], seen["n"], seen["trainer_state"]) == ([7, 0], [0, 1, 2, 3], None)
    assert (results[2].total, results[2].metrics, results[2].extras) == (2, {"mine": 3}, {"note": "c"})
    run_rewards([reward], prompt="plain")
    assert (seen["prompts"], seen["completions"]) == (["plain"] * 4, TEXTS)


def test_weights_add_up_and_none_means_does_not_apply():
    def odd(n):
        n.reverse()  # which the next reward must not see
        return [1 if value % 2 == 0 else None for value in n]

    results = run_rewards([odd, lambda n: [None, *map(torch.tensor, n[1:])], partial(odd)], [2, 0.5, 0])
    assert [result.total for result in results] == [None, 2.5, 1, 3.5]
    assert results[3].parts == {"odd": 1, "lambda": 3, "odd_2": 1}


def test_files_import_paths_and_classes():
    Path("my dir").mkdir()
    Path("my dir/beside_math.py").write_text("VALUE = 3")
    Path("my dir/math.py").write_text(
        "\ufeffimport math, beside_math\ndef three(n): return [math.floor(beside_math.VALUE)] * len(n)"
    )
    Path("in_the_working_folder.py").write_text("async def one(n): return (1,) * len(n)")
    letters = {"class_path": "support.rewards.Mentions", "init_args": {"letter": "|"}}
    entries = ["my dir/math.py:three", "in_the_working_folder.one", "support.rewards:Length", letters]
    assert run_rewards(entries)[2].parts == {"three": 3, "one": 1, "Length": 4, "Mentions": 2}


@pytest.mark.parametrize("template", [False, True])
def test_a_classifier_reads_with_its_own_tokenizer_and_gives_the_chosen_label(template):
    own = tokenizer(spaces="pieces", **({} if template else {"template": None}))
    settings = config("llama", id2label={0: "BAD", 1: "GOOD"}, pad_token_id=0)
    model = AutoModelForSequenceClassification.from_config(settings).eval()
    model.save_pretrained("judge")
    own.save_pretrained("judge")
    texts = [
        own.apply_chat_template(chat("is it?", t), tokenize=False) if template else f"is it?\n\n{t}" for t in TEXTS
    ]
    logits = torch.cat([model(torch.tensor([own.encode(text)])).logits for text in texts])
    assert totals(["judge:good"]) == pytest.approx(logits.softmax(1)[:, 1].tolist(), abs=1e-5)
    arguments = {"name_or_path": "judge", "label": 0, "output": "logit"}
    entry = {"class_path": "litpolicy.tasks.rewards.ClassifierReward", "init_args": arguments}
    assert totals([entry]) == pytest.approx(logits[:, 0].tolist(), abs=1e-5)
    with pytest.raises(UsageError, match=r"\(BAD, GOOD\), as in judge:GOOD"):
        run_rewards(["judge"])


def test_async_rewards_and_slices_really_run_at_the_same_time():
    meeting = threading.Barrier(3, timeout=10)

    async def waits(n):
        await asyncio.to_thread(meeting.wait)
        return n

    def blocks(n):
        meeting.wait()
        return n

    assert totals([blocks, waits, lambda n: n, waits]) == [0, 4, 8, 12]
    assert totals([blocks], workers=3) == [0, 1, 2, 3]


def test_a_plain_reward_may_use_alarms_and_connections_of_the_main_thread():
    connection = sqlite3.connect(":memory:")

    def reward(n):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [connection.execute("SELECT ? + 1", [value]).fetchone()[0] for value in n]

    assert totals([reward]) == [1, 2, 3, 4]


def exits(n):
    sys.exit()


def interrupts(n):
    raise KeyboardInterrupt


async def exits_in_a_task(n):
    async def score():
        exits(n)

    await asyncio.gather(score())


@pytest.mark.parametrize(
    ("reward", "workers", "raised"),
    [
        (exits, 1, "SystemExit"),
        (exits, 2, "SystemExit"),
        (exits_in_a_task, 1, "SystemExit"),
        (interrupts, 2, "KeyboardInterrupt"),
    ],
)
def test_a_reward_that_exits_fails_like_any_other(reward, workers, raised):
    with pytest.raises(Exception, match=raised) as failure:
        run_rewards([reward], workers=workers)
    assert summary_of(failure.value).startswith(f"The reward {reward.__name__} raised {raised}() (at ")
    (result,) = run_rewards([reward], count=1, workers=workers, skip_failures=True, retry_pauses=())
    assert f"{raised} at test_rewards.py" in result.failure


def sleeps(n):
    time.sleep(30)


def swallows(n):
    while True:
        try:
            signal.alarm(0)
        except Exception:
            continue


def backtracks(n):
    re.fullmatch("(a+)+b", "a" * 60)


async def awaits(n):
    await asyncio.sleep(30)


@pytest.mark.parametrize(("reward", "workers"), [(sleeps, 1), (sleeps, 2), (swallows, 1), (backtracks, 1), (awaits, 1)])
def test_a_reward_that_hangs_is_stopped_or_skipped(reward, workers):
    with pytest.raises(UsageError, match=f"{reward.__name__} took longer than model.reward_timeout=0.05"):
        run_rewards([reward], seconds=0.05, workers=workers)
    results = run_rewards([reward, lambda n: n], count=2, seconds=0.05, workers=workers, skip_failures=True)
    assert [(result.total, reward.__name__ in result.failure) for result in results] == [(None, True)] * 2


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ([1, 2], "returned 2"),
        (1.0, "returned 1.0"),
        (None, "returned None"),
        ([1, 2, 3, float("nan")], "one is nan"),
        ([1, 2, 3, float("-inf")], "one is -inf"),
        ([1, 2, 3, 10**400], "one is 1000"),
        ([1, 2, 3, "4"], "one is '4'"),
        ([1, 2, 3, {"score": 1}], "one is {"),
    ],
)
def test_a_wrong_result_names_the_reward(returned, expected):
    def mine(n):
        return returned

    with pytest.raises(UsageError, match=f"The reward mine must .* 4 completions, but .*{re.escape(expected)}"):
        run_rewards([mine])
