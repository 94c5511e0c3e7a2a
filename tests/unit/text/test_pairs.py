"""Every layout of pairs, and what becomes of rows that have none."""

import json
import random

import pandas as pd
import pytest

from litpolicy.data.text.pairs.implicit import shared_opening
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from support.models import chat, write_rows

ASK, YES, NO = chat("sure?"), chat("", "yes")[1:], chat("", "no")[1:]
GPT = {"chosen": {"from": "gpt", "value": "yes"}, "rejected": {"from": "gpt", "value": "no"}}
CHATS = {
    "messages": {"prompt": ASK, "chosen": YES, "rejected": NO},
    "strings after messages": {"prompt": ASK, "chosen": "yes", "rejected": "no"},
    "messages after a string": {"prompt": "sure?", "chosen": YES, "rejected": "no"},
    "whole exchanges": {"chosen": ASK + YES, "rejected": ASK + NO},
    "repeated prompt": {"prompt": "sure? ", "chosen": ASK + YES, "rejected": ASK + NO, "messages": ASK + YES},
    "sharegpt": {"conversations": [{"from": "human", "value": "sure?"}], **GPT},
    "alpaca": {"instruction": "sure?", "input": "", "chosen": "yes", "rejected": "no"},
    "question": {"question": "sure?", "chosen": "yes", "rejected": "no"},
    "lists": {"prompt": ASK, "responses": ["no", "yes"], "scores": [1, 4.5]},
    "ranks": {"prompt": ASK, "completion": ["yes", "no"], "rank": [1, 2]},
    "objects": {
        "instruction": "sure?",
        "completions": [{"response": "yes", "overall_score": "9"}, {"response": "no", "overall_score": 2}],
    },
    "ranked objects": {"prompt": ASK, "answers": [{"answer": "no", "rank": 2}, {"answer": "yes", "rank": 1}]},
    "arena": {"prompt": ASK, "response_a": "no", "response_b": "yes", "winner": "model_b"},
    "numbered": {"prompt": ASK, "response_0": "yes", "response_1": "no", "better_response_id": 0},
}


def read(rows, file=None, **settings):
    data = TextData(file or write_rows(rows), **{"val_fraction": 0, "test_fraction": 0, **settings})
    data.prepare(None, RowRequest("pairs"))
    data.check_for_training()
    return data


def compared(data):
    examples = data.text_splits.examples("train", range(data.size("train")))
    return [(one.prompt, one.answers[better], one.answers[worse]) for one in examples for better, worse in one.pairs]


@pytest.mark.parametrize("layout", CHATS)
def test_each_layout_gives_the_same_pair(layout):
    row = CHATS[layout]
    table = pd.DataFrame(
        [{key: cell if isinstance(cell, str | int) else json.dumps(cell) for key, cell in row.items()}]
    )
    table.to_csv("rows.csv", index=False)
    table.to_parquet("rows.parquet")
    write_rows([row])
    for file in ("rows.jsonl", "rows.csv", "rows.parquet"):
        data = read(None, file)
        assert compared(data) == [(ASK, YES, NO)], file
        assert data.account().unread == [], file


def test_exchanges_part_at_their_first_difference_and_keep_their_tools_and_variables():
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    history = chat("hi", "hello", "sure?", system="be brief")
    row = {"chosen": history + YES + chat("why?", "so"), "rejected": history + NO, "margin": "0,5", "tools": tools}
    data = read([row | {"chat_template_kwargs": {"enable_thinking": False}}])
    assert compared(data) == [(history, YES + chat("why?", "so"), NO)]
    (example,) = data.text_splits.examples("train", [0])
    assert (example.margin, example.tools, example.template_variables) == (0.5, tools, {"enable_thinking": False})


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("The sky is blue.", "The sky is black.", "The sky is"),
        (
            "\n\nHuman: Hi\n\nAssistant: I can help",
            "\n\nHuman: Hi\n\nAssistant: I can't",
            "\n\nHuman: Hi\n\nAssistant:",
        ),
        ("Say hi <|im_end|>", "Say hi <|im_start|>", "Say hi"),
        ("Say hi <|end of turn|>", "Say hi <|end of text|>", "Say hi"),
        ("<|im_start|>assistant\nyes", "<|im_start|>assistant\nyet", "<|im_start|>assistant\n"),
        ("天空是什么颜色？蓝色", "天空是什么颜色？蓝绿色", "天空是什么颜色？"),
        ("yes", "yet", ""),
    ],
)
def test_an_implicit_prompt_never_ends_inside_a_word_or_a_special_token(chosen, rejected, prompt):
    found = compared(read([{"chosen": chosen, "rejected": rejected}]))
    assert found == [(prompt, chosen[len(prompt) :], rejected[len(prompt) :])]


def test_an_implicit_prompt_is_a_run_of_whole_words_of_both_texts():
    rng = random.Random(0)
    for _ in range(300):
        texts = [" ".join(rng.choices(["a", "ab", "abc", "<x>", "<xy>"], k=rng.randint(1, 5))) for _ in range(2)]
        opening = shared_opening(texts).text
        assert all(text.startswith(opening + " ") for text in texts) or not opening


@pytest.mark.parametrize("high", ["1,200.5", "1.200,5", "1,200,000", "999,75", "1 200"])
def test_a_rating_is_read_with_either_decimal_mark_unless_that_is_in_doubt(high):
    rows = [{"prompt": "sure?", "response": "no", "score": "999.5"}, {"prompt": "sure?", "response": "yes"}]
    assert compared(read([rows[0], rows[1] | {"score": high}])) == [("sure?", "yes", "no")]
    with pytest.raises(UsageError, match="line 2: the comma in '1,200' may mark decimals or thousands"):
        read([rows[0], rows[1] | {"score": "1,200"}])


def test_rows_of_one_rated_answer_are_joined_by_prompt():
    rows = [{"prompt": f"say {i % 2}", "response": f"answer {i}", "helpfulness": i // 2} for i in range(6)]
    found = compared(read(rows, columns={"rating": "helpfulness"}))
    expected = [(f"say {a % 2}", f"answer {a}", f"answer {b}") for a in range(6) for b in range(a % 2, a, 2)]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda prompt, chosen, rejected: {"prompt": prompt, "chosen": chosen, "rejected": rejected},
        lambda prompt, chosen, rejected: {"chosen": chat(prompt, chosen), "rejected": chat(prompt, rejected)},
        lambda prompt, *sides: dict(zip(GPT, [f"Human: {prompt}\n\nAssistant: {side}" for side in sides], strict=True)),
        lambda prompt, *sides: dict(zip(GPT, [f"{prompt} {side}" for side in sides], strict=True)),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_pairs_of_one_prompt_are_in_one_split(make, seed):
    answers = [("it is so", "it is not"), ("yes", "no"), ("that is right", "that is wrong")]
    rows = [make(f"Number {i} is even", *pair) for i in range(30) for pair in answers]
    data = read(rows, val_fraction=0.2, test_fraction=0.2, seed=seed)
    prompts = [set(data.text_splits.file_rows(split) // 3) for split in ("train", "val", "test")]
    assert sorted(prompt for split in prompts for prompt in split) == list(range(30))
    assert all(prompts)


def test_rows_without_a_pair_are_dropped_and_counted_by_their_cause():
    good = {"prompt": "sure?", "chosen": "yes", "rejected": "no"}
    rows = [good, good | {"rejected": None}, good | {"chosen": " "}, {"prompt": "sure?", "chosen": "yes"}]
    rows += [good | {"rejected": "yes "}, good | {"score_chosen": 3, "score_rejected": 3.0}, good | {"margin": "wide"}]
    rows += [{"prompt": "sure?", "response1": "yes", "response2": "no", "winner": winner} for winner in (0, "tie")]
    rows += [{"chosen": chat("a", "yes"), "rejected": chat("b", "no")}, {"prompt": "sure?", "completion": "yes"}]
    rows += [{"prompt": "sure?", "answers": ["a", "b", "c", "", "d"], "ratings": [2, 2, 1, 0, None]}]
    account = read(rows).account()
    assert (account.read, account.used) == (12, 2)
    assert {entry.reason: entry.count for entry in account.dropped} == {
        "an answer of their pair is missing or empty": 3,
        "their answers are identical": 1,
        "their answers are rated the same": 3,
        "their margin is not a number": 1,
        "their answers follow different prompts": 1,
        "they have no pair of answers": 1,
    }
    assert sorted((entry.unit, entry.count) for entry in account.partly_used) == [("answer", 1)] * 2 + [("pair", 1)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "answers": ["b", "c"], "scores": [1]}, "2 answers, but 1 ratings"),
        ({"prompt": "a", "answers": list("b" * 65), "scores": [1] * 65}, "the limit is 64"),
        ({"prompt": "a", "response_a": "b", "response_b": "c", "winner": "left"}, "not a, b or tie"),
        ({"problem": "what is it", "chosen": "The one", "rejected": "The other"}, "data.columns.instruction"),
        ({"messages": chat("a", "b")}, "they have no pair of answers"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(row, cause):
    with pytest.raises(UsageError, match=cause) as error:
        read([row])
    assert "rows.jsonl, line 1" in str(error.value)
