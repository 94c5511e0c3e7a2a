import json
import random

import pytest

from litpolicy.data.text.encoders import Demonstrations
from litpolicy.datamodules import TraderData
from litpolicy.errors import UsageError
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.tasks.trader.format import answer_text, parse_answer
from litpolicy.tasks.trader.generator import trajectories
from litpolicy.tasks.trader.task import METRICS, TraderTask
from support.models import tokenizer, write_rows

ACTION = {"direction": 2, "size": 0.25, "sl": 0.00123, "tp": 0.04}


def step(**changes):
    signals = {"ta_score": -0.456, "fa_sentiment": -0.001, "position_limit": 1}
    return {"state": [0.123456] * 24, "signals": signals, "action": ACTION, "final_grade": 0.5, **changes}


def load(rows, **settings):
    data = TraderData(write_rows(rows), **{"val_fraction": 0, "test_fraction": 0, **settings})
    data.check_for_training()
    return data


def everything(data, split="train"):
    return data.text_splits.examples(split, list(range(data.size(split))))


def test_the_prompt_is_rounded_and_the_answer_keeps_its_numbers():
    (example,) = everything(load([step()]))
    assert json.loads(example.prompt[1]["content"]) == {
        "state": [0.12] * 24,
        "signals": {"ta": -0.46, "fa": 0, "position_limit": 1},
    }
    text = example.completion[0]["content"]
    assert text.startswith("<thought>\nWeighing")
    assert parse_answer(text) == ACTION


def test_states_that_the_default_rounding_would_erase_are_refused():
    rows = [step(state=[0.0012] * 20 + [1.5] * 4)]
    with pytest.raises(UsageError, match=r"rounded to 0\. Set data\.decimals"):
        load(rows)
    assert "0.0012" in everything(load(rows, decimals=4))[0].prompt[1]["content"]


def test_low_grades_and_broken_steps_are_dropped_and_counted():
    ungraded = {key: value for key, value in step().items() if key != "final_grade"}
    broken = [
        step(state=[1.0]),
        step(state=[float("nan")] * 24),
        step(action={**ACTION, "direction": 3}),
        step(signals={}),
    ]
    data = load([step(), step(final_grade=0.49), ungraded, *broken])
    assert data.size("train") == 1
    assert sorted(entry.count for entry in data.account().dropped) == [1, 1, 2, 2]
    with pytest.raises(UsageError, match=r"No row is left.*data\.min_grade"):
        load([ungraded])


def test_an_answer_is_never_cut():
    data = load([step(), step(state=[1234.567] * 24)], decimals=3, max_length=520)
    data.prepare(Demonstrations(Tokeniser(tokenizer(), [0]), None))
    assert [data.describe()[key] for key in ("kept", "cut", "dropped")] == [1, 0, 1]


@pytest.mark.parametrize("named", [True, False])
def test_whole_episodes_are_held_out(named):
    rows = [
        {**row, "state": [row["episode"]] * 24, "episode": row["episode"] if named else None}
        for row in trajectories(40, 0)
    ]
    data = load(rows, val_fraction=0.2, test_fraction=0.2, max_rows=200)
    seen = [
        {json.loads(e.prompt[1]["content"])["state"][0] for e in everything(data, s)} for s in ("train", "val", "test")
    ]
    assert min(map(len, seen)) > 2
    assert sum(map(len, seen)) == len(set.union(*seen))
    assert sum(map(data.size, ("train", "val", "test"))) == 200


def test_scores_and_rewards():
    task = TraderTask()
    rows = [step(action={**ACTION, "direction": direction}, episode=0) for direction in (2, 2, 1)]
    *others, example = [task.convert(row).example for row in rows]
    score = task.scorer({"train": [*others, example], "test": [example], "val": []}.get)
    right, wrong = example.completion[0]["content"], answer_text(None, ACTION)
    assert list(score(example, Answer(right, right, stopped=True)).values()) == [1, 1, 1, 1, 0]
    assert list(score(example, Answer(wrong, wrong, stopped=False)).values()) == [1, 0, 0, 0, 0]
    assert list(score(example, Answer(right[:-3], right[:-3], stopped=True)).values()) == [0, 1, 0, 0, 0]
    untrained = task.scorer({"train": [], "test": [example], "val": others}.get)
    assert untrained(example, Answer(right, right, stopped=True)) == dict.fromkeys(METRICS, 1)
    completions = [example.completion, wrong, "buy"]
    assert [reward(completions=completions, direction=[1] * 3, prompts=None) for reward in task.rewards()] == [
        [1, 1, 0],
        [1, 0, 0],
    ]


def test_the_parser_survives_any_damage_to_an_answer():
    rng, good, parsed = random.Random(0), answer_text("why </action>", ACTION), 0
    for _ in range(3000):
        at = rng.randrange(len(good))
        text = (
            good[:at]
            + rng.choice(["", "[" * 1500, "NaN", "9" * 500, '"', "true", "<action>"])
            + good[at + rng.randint(0, 4) :]
        )
        if (action := parse_answer(text)) is not None:
            assert action["direction"] in (0, 1, 2)
            parsed += 1
    assert 0 < parsed < 1500
