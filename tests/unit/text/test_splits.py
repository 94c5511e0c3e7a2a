"""A prompt's split follows from its content, and no stage scores what an earlier one trained on."""

import random
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import seed_everything

from litpolicy.data.text.splits.record import PromptRecord
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.datamodules import TextData
from support.models import chat, write_rows

SPLITS = ("train", "val", "test")
LAYOUTS = {
    "chat": ("rows", lambda text: {"messages": chat(text, "yes")}),
    "system": ("rows", lambda text: {"messages": chat(text, "yes", system="be brief")}),
    "string": ("rows", lambda text: {"prompt": f" {text.upper()}\n", "completion": "yes", "system": "be brief"}),
    "alpaca": ("rows", lambda text: {"instruction": text, "output": "yes"}),
    "rendered": ("rows", lambda text: {"text": f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\nyes"}),
    "pairs": ("pairs", lambda text: {"prompt": chat(text), "chosen": "yes", "rejected": "no"}),
    "transcripts": (
        "pairs",
        lambda text: {side: f"\n\nHuman: {text}\n\nAssistant: {side}" for side in ("chosen", "rejected")},
    ),
    "transcripts under sft": (
        "rows",
        lambda text: {side: f"\n\nHuman: {text}\n\nAssistant: {side}" for side in ("chosen", "rejected")},
    ),
    "starts": ("starts", lambda text: {"prompt": chat(text), "id": random.random()}),
}


def split(rows, reading="rows", record=None, columns=(), **settings):
    """Returns the rows of each split, and the data."""
    data = TextData(pd.DataFrame(rows), **settings)
    data.prepare(None, RowRequest(reading, record or PromptRecord(), start_columns=frozenset(columns)))
    return {name: [rows[row] for row in data.text_splits.file_rows(name)] for name in SPLITS}, data


def numbers_by_split(numbers, layout, **settings):
    reading, make = LAYOUTS[layout]
    found, data = split([make(f"what is {number}?") | {"number": number} for number in numbers], reading, **settings)
    return {name: {row["number"] for row in rows} for name, rows in found.items()}, data


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompts_split_survives_another_seed_layout_order_and_added_rows(layout):
    first, _ = numbers_by_split(range(200), "chat")
    seed_everything(7)
    second, _ = numbers_by_split(random.Random(0).sample([*range(300), *range(50)], 350), layout)
    assert 3 < len(first["val"]) < 20
    assert 3 < len(first["test"]) < 20
    assert {name: {number for number in second[name] if number < 200} for name in SPLITS} == first


def test_the_datas_own_seed_draws_another_split():
    assert numbers_by_split(range(200), "chat", seed=1)[0]["test"] != numbers_by_split(range(200), "chat")[0]["test"]


@pytest.mark.parametrize("seed", range(15))
def test_no_stage_scores_a_prompt_that_any_stage_has_trained_on(seed):
    rng = random.Random(seed)
    numbers, trained, record = [], set(), PromptRecord()
    for stage in range(3):
        numbers += [rng.randrange(400) for _ in range(rng.choice([3, 30, 100]))]
        seed_everything(rng.randrange(100))
        settings = {
            "val_fraction": rng.choice([0, 0.05, 0.3]),
            "test_fraction": rng.choice([0.05, 0.2, 0.5]),
            "seed": rng.choice([None, None, stage]),
            "max_rows": rng.choice([None, None, 40]),
        }
        found, data = numbers_by_split(numbers, rng.choice(list(LAYOUTS)), record=record, **settings)
        is_anything_new = len(set(numbers) - trained) > 1 and not settings["max_rows"]
        assert found["train"]
        assert found["test"] or found["val"] or not is_anything_new
        trained |= found["train"]
        assert not (found["val"] | found["test"]) & trained
        assert not found["val"] & found["test"]
        record |= data.text_splits.selection.record()


@pytest.mark.parametrize("count", [3, 4, 10])
@pytest.mark.parametrize("fraction", [0.05, 0.45])
def test_a_small_file_has_all_three_splits(count, fraction):
    for start in range(0, 50, 10):
        found, _ = numbers_by_split(range(start, start + count), "chat", val_fraction=fraction, test_fraction=fraction)
        assert found["train"]
        assert found["val"] or found["test"]
        assert all(found.values()) or fraction > 0.05


@pytest.mark.parametrize("read", [["level"], []], ids=["named", "unknown"])
@pytest.mark.parametrize("prompt", [{}, {"prompt": "play"}], ids=["no prompt", "one prompt"])
def test_starts_that_differ_in_an_id_alone_stay_together(read, prompt):
    rows = [{"level": row % 40, "row_id": row, **prompt} for row in range(200)]
    found, _ = split(rows, "starts", columns=read, val_fraction=0.2, test_fraction=0.2)
    levels = [{row["level"] for row in found[name]} for name in SPLITS]
    assert all(levels)
    assert sum(map(len, levels)) == 40


def test_under_a_standing_instruction_the_system_message_is_the_prompt():
    rows = [{"messages": chat("sum it up", "ok", system=f"story {number}"), "level": number} for number in range(100)]
    found, _ = split(rows)
    assert all(found.values())
    assert split(rows, "starts", columns=["level"])[0] == found


def test_a_question_that_opens_a_trained_conversation_is_not_scored():
    short = [{"messages": chat(f"is {number} even?", "yes"), "number": number} for number in range(100)]
    long = [{"messages": chat(f"is {number} even?", "yes", "sure?", "yes"), "number": number} for number in range(100)]
    found, data = split(short + long, test_fraction=0.3)
    trained = {row["number"] for row in found["train"]}
    assert not {row["number"] for row in found["test"] if row in short} & trained
    assert data.account().used == 200
    _, data = split([row | {"split": "test"} for row in short] + [row | {"split": "train"} for row in long[:60]])
    assert "trained on" in data.account().dropped[0].reason
    assert 40 <= data.size("test") < 50  # with the openings of the validation split


@pytest.mark.parametrize(
    ("train", "test", "weighted"),
    [
        ("train.jsonl", "test.jsonl", False),
        ("sums_train.jsonl", "Sums-Test.jsonl", True),
        ("sums/train/a.jsonl", "sums/test/a.jsonl", False),
        ("train/a.jsonl", "test/a.jsonl", "folders"),
    ],
)
def test_names_count_in_a_list_as_in_a_folder(train, test, weighted):
    for name, numbers in ((train, range(60)), (test, range(58, 70))):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_rows([{"prompt": f"say {number}", "completion": "yes"} for number in numbers], name)
    path = {
        False: [train, test],
        True: [{"path": train, "weight": 2}, {"path": test}],
        "folders": ["train", "test/*.jsonl"],
    }[weighted]
    data = TextData(path, val_fraction=0)
    data.check_for_training()
    assert sorted(data.text_splits.file_rows("train")) == list(range(60))
    assert sorted(data.text_splits.file_rows("test")) == list(
        range(62, 72)
    )  # the first two are in the training file too
