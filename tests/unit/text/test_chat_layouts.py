"""Chats as other tools store them, and the account of what is not trained."""

import gzip
import json
import random
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from litpolicy.errors import UsageError
from litpolicy.lm.packing import tree_passes
from support.lm.templates import load, shown
from support.models import chat, write_rows


def function(name, key, kind):
    parameters = {"type": "object", "properties": {key: {"type": kind, "description": key}}, "required": [key]}
    return {"name": name, "description": f"Runs {name}.", "parameters": parameters}


def calling(*arguments, name="water", content=""):
    calls = [{"type": "function", "function": {"name": name, "arguments": given}} for given in arguments]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def sequences(data):
    rows = data.fetch("train", torch.arange(data.size("train")))
    return [tokens for row in rows for tokens in row.sequences]


def token_lists(data):
    return sorted((tokens.ids.tolist(), tokens.is_target.tolist()) for tokens in sequences(data))


def learned(data):
    return sorted(data.reader.decode(tokens.ids[tokens.is_target]) for tokens in sequences(data))


def counted(data):
    account = data.account()
    assert account.used + sum(entry.count for entry in account.dropped) == account.read
    return {entry.reason: entry.count for entry in (*account.dropped, *account.partly_used)}


def count_of(data, words):
    return sum(count for reason, count in counted(data).items() if words in reason)


WATER = function("water", "bed", "integer")
TOOLS = [{"type": "function", "function": WATER}]
ASK = chat("Water beds 4 and 5.")
RESULTS = [{"role": "tool", "content": "ok"}] * 2
DONE = {"role": "assistant", "content": "Wet."}
EPISODE = {"messages": [*ASK, calling({"bed": 4}, {"bed": 5}, content="Now."), *RESULTS, DONE], "tools": TOOLS}
BARE = [{"name": "water", "arguments": {"bed": bed}} for bed in (4, 5)]
UNLIKE_ROWS = [
    {"messages": [*ASK, calling({"bed": 4})], "tools": TOOLS},
    {
        "messages": [*chat("Open it."), calling({"side": "north"}, name="vent")],
        "tools": [{"type": "function", "function": function("vent", "side", "string")}],
        "chat_template_kwargs": {"enable_thinking": False},
    },
]


def as_table():
    return pa.Table.from_struct_array(pa.array(UNLIKE_ROWS))


def with_json_type(file):
    features = {"messages": datasets.List(datasets.Json()), "tools": datasets.List(datasets.Json())}
    features["chat_template_kwargs"] = datasets.Json()
    rows = [{"chat_template_kwargs": None, **row} for row in UNLIKE_ROWS]
    datasets.Dataset.from_list(rows, features=datasets.Features(features)).to_parquet(file)


STORED = {
    "padded.parquet": lambda file: pq.write_table(as_table(), file),
    "padded.jsonl": lambda file: write_rows(as_table().to_pylist(), file),
    "saved": lambda file: datasets.Dataset(as_table()).save_to_disk(file),
    "json_type.parquet": with_json_type,
    "cells.csv": lambda file: pd.DataFrame(UNLIKE_ROWS).map(json.dumps, na_action="ignore").to_csv(file, index=False),
}


@pytest.mark.parametrize("name", STORED)
def test_a_tables_padding_is_never_trained(name):
    if name == "json_type.parquet" and not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets has no JSON type")
    STORED[name](name)
    assert token_lists(load(name, "qwen3")) == token_lists(load(UNLIKE_ROWS, "qwen3"))


def test_a_data_set_on_the_hub_loses_its_padding_too(hub):
    pq.write_table(as_table(), "rows.parquet")
    hub.add("tester/tools", {"data/train-00000-of-00001.parquet": Path("rows.parquet").read_bytes()})
    assert token_lists(load("tester/tools", "qwen3")) == token_lists(load(UNLIKE_ROWS, "qwen3"))


def test_a_null_argument_that_was_meant_is_kept():
    assert (
        '{"bed": null}' in learned(load([{"messages": [*ASK, calling({"bed": None})], "tools": TOOLS}], "qwen2_5"))[0]
    )


def turns(*pairs, speaker="role", text="content"):
    return [{speaker: role, text: content} for role, content in pairs]


LAYOUTS = {
    "ShareGPT": {
        "conversations": turns(
            *(("human", ASK[0]["content"]), ("gpt", "Now."), ("function_call", json.dumps(BARE))),
            *(("observation", "ok"), ("observation", "ok"), ("gpt", "Wet.")),
            speaker="from",
            text="value",
        ),
        "tools": json.dumps([WATER]),
    },
    "a message for each call": {
        "messages": ASK
        + turns(("assistant", "Now."), *(("tool_call", json.dumps(call)) for call in BARE))
        + turns(("tool_response", "ok"), ("tool_response", "ok"), ("assistant", "Wet.")),
        "tools": json.dumps(TOOLS),
    },
    "bare calls": {
        "messages": [*ASK, {"role": "assistant", "content": "Now.", "tool_calls": BARE}, *RESULTS, DONE],
        "functions": [WATER],
    },
    "typed parts": {
        "messages": turns(
            ("user", [{"type": "input_text", "value": ASK[0]["content"]}]),
            (
                "assistant",
                [
                    {"type": "text", "text": "Now."},
                    *({"type": "tool_use", "id": "a", "name": "water", "input": {"bed": bed}} for bed in (4, 5)),
                ],
            ),
            ("user", [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}] * 2),
            ("assistant", [{"type": "text", "content": "Wet."}]),
        ),
        "tools": [{"name": "water", "description": "Runs water.", "input_schema": WATER["parameters"]}],
    },
    "another name for the column": {"traj": EPISODE["messages"], "tools": TOOLS, "trial": 0},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_an_episode_gives_the_same_tokens(layout):
    assert token_lists(load([LAYOUTS[layout]], "qwen2_5")) == token_lists(load([EPISODE], "qwen2_5"))


@pytest.mark.parametrize("content", ["One moment.", None])
def test_the_older_form_of_a_call_is_read(content):
    old = {"role": "assistant", "content": content, "function_call": {"name": "water", "arguments": '{"bed": 4}'}}
    result = {"role": "function", "name": "water", "content": "ok"}
    new = {"messages": [*ASK, calling({"bed": 4}, content=content or ""), RESULTS[0], DONE], "tools": TOOLS}
    data = load([{"messages": [*ASK, old, result, DONE], "functions": [WATER]}], "qwen2_5")
    assert token_lists(data) == token_lists(load([new], "qwen2_5"))
    assert (counted(data), data.account().unread) == ({}, [])


@pytest.mark.parametrize(
    "turn",
    [
        {"content": "42", "reasoning_content": "Hm."},
        {"content": "42", "reasoning": "Hm."},
        {"content": "42", "thinking": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "42"}]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "42"}]},
        {"content": "<think>\nHm.\n</think>\n\n42"},
    ],
)
@pytest.mark.parametrize("template", ["qwen3", "qwen3_8", "deepseek_r1_distill"])
def test_reasoning_is_trained_wherever_the_row_keeps_it(turn, template):
    (text,) = shown(load([{"messages": [*chat("Q"), {"role": "assistant", **turn}]}], template))
    assert "<think>\nHm.\n</think>\n\n42<" in text.replace(">>>", "")
    assert text.index(">>>") < text.index("Hm.")


def test_an_answer_that_ends_in_its_reasoning_is_dropped():
    data = load([{"messages": chat("Q", "<think>\nSo first")}, {"messages": chat("R", "A")}], "qwen3")
    assert (data.size("train"), count_of(data, "within its reasoning")) == (1, 1)


def test_a_rows_template_variables_are_used_and_cannot_steer_the_renderer():
    row = {"prompt": chat("Q"), "completion": "42", "chat_template_kwargs": {"enable_thinking": False, "typo": 1}}
    data = load([row], "qwen3")
    assert shown(data)[0].endswith("<think>\n\n</think>\n\n>>>42<|im_end|><<<")
    assert count_of(data, "does not read their chat_template_kwargs.typo") == 1
    with pytest.raises(UsageError, match=r"line 1: .*cannot set chat_template"):
        load([{**row, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}], "qwen3")


@pytest.mark.parametrize(
    ("row", "template", "words"),
    [
        ({"messages": [*chat("Q"), {**DONE, "reasoning_content": "Hm."}]}, "qwen2_5", "reasoning is not trained"),
        ({"messages": [*chat("Q"), {**DONE, "thinking": "Hm."}]}, "qwen3_5_nothink", "switches thinking off"),
        ({"messages": chat("Q", "A"), "tools": TOOLS}, "smollm2", "list of tools"),
        (EPISODE, "gptoss", "only the first of their tool calls"),
        ({"messages": [*ASK, calling({"bed": 4}, content="Now.")]}, "llama3_1", "not the text beside"),
        ({"messages": [*chat("Q"), RESULTS[0], DONE]}, "phi3", "every tool result"),
        ({"messages": chat("Q", "A", system="S")}, "phi4_mini", "nothing is left out"),
        ({"messages": chat("Q", "A", "Thanks.")}, "qwen2_5", "after the last trained answer"),
        ({"prompt": "Q", "completion": "A", "tools": TOOLS}, "qwen2_5", "have no effect"),
    ],
)
def test_whatever_a_template_leaves_out_is_counted(row, template, words):
    data = load([row, row], template)
    assert count_of(data, words) == (0 if words == "nothing is left out" else 2)
    assert bool(data.warnings) == (words != "nothing is left out")


def test_a_turn_is_not_trained_with_only_some_of_its_calls():
    assert learned(load([EPISODE], "gptoss")) == ["<|channel|>final<|message|>Wet.<|return|>"]


def corrected(**mark):
    messages = chat("Legs?", "Six.", "Again.", "Eight.")
    messages[1] |= mark
    return [{"messages": messages}]


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"weight": "0"}, {"loss_weight": 0.0}, {"train": "False"}, {"masked": True}]
)
def test_a_marked_turn_is_context_only(mark):
    data = load(corrected(**mark))
    assert learned(data) == ["Eight.<|im_end|>"]
    assert count_of(data, "marked as not to be trained") == 1


@pytest.mark.parametrize("mark", [{"use_it": False}, {"use_it": 0}, {"mask": 1}])
def test_an_unknown_field_that_may_be_a_mark_is_refused_until_the_user_decides(mark):
    (name,) = mark
    with pytest.raises(UsageError, match=rf"line 1: .* has {name}, .*data\.columns\.weight .*data\.ignore"):
        load(corrected(**mark))
    assert learned(load(corrected(**mark), ignore=[name])) == ["Six.<|im_end|>Eight.<|im_end|>"]
    assert ("Six" in learned(load(corrected(**mark), columns={"weight": name}))[0]) == bool(mark[name])


def test_a_mark_on_a_part_of_a_turn_is_refused():
    with pytest.raises(UsageError, match="has train,"):
        load(corrected(content=[{"type": "text", "text": "Six.", "train": False}]))


@pytest.mark.parametrize(
    ("column", "bad", "good"),
    [("label", False, True), ("label", "False", "True"), ("kto_tag", False, True), ("label", 0, 1)],
)
def test_an_answer_that_is_labelled_bad_is_not_trained(column, bad, good):
    rows = [{"messages": chat("Spider?", "Six."), column: bad}, {"messages": chat("Ant?", "Six."), column: good}]
    data = load(rows)
    assert ["Ant?" in text for text in shown(data)] == [True]
    assert count_of(data, "marks the answer as bad") == 1
    assert any("1 of 2 rows (50%)" in warning and "data.ignore" in warning for warning in data.warnings)
    assert load(rows, ignore=[column]).size("train") == 2


@pytest.mark.parametrize(
    "classes", [{0: "negative", 1: "positive"}, {False: "No", True: "Yes"}, {0: "a", 1: "b", 2: "c"}]
)
def test_a_label_that_names_a_class_keeps_no_row_out(classes):
    rows = [{"prompt": f"{n}?", "completion": name, "label": label} for n in "ab" for label, name in classes.items()]
    data = load(rows)
    assert (data.size("train"), data.account().unread) == (len(rows), ["label"])


HISTORY = chat("Hi.", "Hello.", "Legs?")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Eight.", "Six."))


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": HISTORY, "chosen": {"from": "gpt", "value": "Eight."}, "rejected": BAD},
        {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": HISTORY, "chosen": "Eight.", "rejected": "Six."},
        {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
        {"prompt": "Legs?", "chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
        {"instruction": "Legs?", "history": [["Hi.", "Hello."]], "chosen": "Eight.", "rejected": "Six."},
    ],
)
def test_of_a_pair_only_the_chosen_answer_is_trained(row):
    data = load([row])
    assert shown(data) == shown(load([{"prompt": HISTORY, "completion": [GOOD]}]))
    assert count_of(data, "rejected answer is not trained") == 1


def test_columns_and_fields_that_nothing_reads_are_listed():
    messages = chat("Q", "A", system="S")
    messages[1]["language"] = "en"
    row = {"Messages": messages, "Source": "web", "system": "other", "split": "train", "blank": None}
    assert sorted(load([row]).account().unread) == ["Source", "language (of a turn)", "system"]


@pytest.mark.parametrize("seed", range(3))
def test_the_account_adds_up_and_points_at_a_first_example(seed):
    rng = random.Random(seed)
    kinds = {
        "": {"prompt": "Q", "completion": "A"},
        "no prompt": {"prompt": " ", "completion": "A"},
        "is empty": {"prompt": "Q", "completion": ""},
        "starts beyond": {"prompt": "1" * 30, "completion": "A"},
        "lose their end": {"prompt": "Q", "completion": "1" * 30},
    }
    drawn = ["", *rng.choices(list(kinds), k=40)]
    rows = [kinds[kind] for kind in drawn]
    data = load(rows, max_length=8)
    for entry in (*data.account().dropped, *data.account().partly_used):
        (kind,) = (kind for kind in kinds if kind and kind in entry.reason)
        assert (entry.count, entry.first) == (drawn.count(kind), f"rows.jsonl, line {drawn.index(kind) + 1}")
    assert data.account().used == drawn.count("") + drawn.count("lose their end")
    assert count_of(load(rows, max_length=8, max_rows=20), "max_rows") == 21 - drawn.count("no prompt")


def test_real_agent_episodes_read_the_same_from_each_format(real_data):
    file = real_data / "tau_bench/gpt-4o-airline.json.gz"
    episodes = [
        {"traj": row["traj"], "reward": row["reward"]} for row in json.loads(gzip.decompress(file.read_bytes()))
    ]
    data = load(file, "qwen2_5", max_rows=4, max_length=50_000)
    examples = data.text_splits.examples("predict", range(200))
    messages = [turn for example in examples for turn in (*example.prompt, *(example.completion or ()))]
    assert (data.account().read, sum(len(turn.get("tool_calls", ())) for turn in messages)) == (200, 1164)
    pq.write_table(pa.Table.from_pylist(episodes), "episodes.parquet")
    for other in (write_rows(episodes), "episodes.parquet"):
        assert token_lists(load(other, "qwen2_5", max_rows=4, max_length=50_000)) == token_lists(data)
    (tree,) = tree_passes(dict(enumerate(sequences(data))), 1 << 20)
    assert tree.ids.numel() < 0.8 * sum(len(tokens.ids) for tokens in sequences(data))
