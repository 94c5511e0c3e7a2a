import gzip
import json
import random
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from litpolicy.data import cache
from litpolicy.data.readers import records
from litpolicy.data.readers.files import FileOptions
from litpolicy.data.splits import UNSTATED, assign_splits
from litpolicy.data.text.encoders import Demonstrations
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from support.lm.templates import load, shown
from support.models import CHATML, chat, chats, write_rows

PAIRS = [
    {"prompt": p, "completion": c} for p, c in [("007", "NA"), ("null", "1.50"), ('a, "b"; c\nd', "é 漢"), ("x", "y")]
]
TURN = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n>>>A<|im_end|><<<"
SYSTEM = "<|im_start|>system\n{}<|im_end|>\n"


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"messages": chat("Q", "A")}, {}, TURN),
        ({"messages": chat("Q", "A", "unanswered")}, {}, TURN),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, *chat("", "A")[1:]]}, {}, TURN),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
            {},
            SYSTEM.format("S") + TURN,
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, {}, TURN),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "unused"}, {}, TURN.replace("Q", "Q\n\nI")),
        ({"prompt": chat("Q"), "completion": "A"}, {}, TURN),
        ({"prompt": "Q", "completion": chat("", "A")[1:]}, {}, TURN),
        ({"prompt": "Q", "completion": '{"a": 1}'}, {}, 'Q>>>{"a": 1}<|endoftext|><<<'),
        ({"Query": "Q", "response": 42}, {}, "Q>>>42<|endoftext|><<<"),
        ({"text": "QA"}, {}, "Q>>>A<|endoftext|><<<"),
        ({"q": "Q", "a": "A", "messages": "other"}, {"columns": {"instruction": "q", "completion": "a"}}, TURN),
        ({"messages": chat("Q", "A", system="old")}, {"system_prompt": "new"}, SYSTEM.format("new") + TURN),
        ({"messages": chat("Q", "A", system="old")}, {"system_prompt": ""}, TURN),
        ({"prompt": "Q", "completion": "A"}, {"system_prompt": "S"}, "S\n\nQ>>>A<|endoftext|><<<"),
        (
            {"instruction": "Q", "output": "A"},
            {"template": None},
            "### Instruction:\nQ\n\n### Response:\n>>>A<|endoftext|><<<",
        ),
    ],
)
def test_each_shape_of_row(row, settings, expected):
    assert shown(load([row], **settings)) == [expected]


def test_a_turn_with_weight_0_is_context_only():
    messages = chat("Q", "wrong", "Q", "A")
    messages[1]["weight"] = 0
    (text,) = shown(load([{"messages": messages}]))
    assert text.endswith(f"wrong<|im_end|>\n{TURN}")


def test_a_file_to_predict_on_needs_no_mapped_answer():
    data = TextData(write_rows([{"prompt": "Q"}]), columns={"completion": "answer"})
    assert data.text_splits.examples("predict", [0])[0].prompt == "Q"


def test_openai_tool_calls_are_not_quoted_twice_or_silently_lost():
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}],
    }
    rows = [{"messages": [*chat("Q"), call], "tools": '[{"name": "add"}]'}, {"messages": chat("Q", "A")}]
    assert '>>><call>{"name": "add", "arguments": {"a": 1}}</call>' in shown(load(rows))[0]
    assert "does not show their tool calls" in load(rows, CHATML.replace("m.tool_calls", "[]")).warnings[0]


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in PAIRS)
SAVED = {
    "bom.jsonl": lambda: LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": lambda: LINES.encode("utf-16"),
    "array.jsonl": lambda: json.dumps(PAIRS, indent=2).encode(),
    "lines.json": lambda: LINES.strip().encode(),
    "packed.jsonl.gz": lambda: gzip.compress(LINES.encode()),
    "plain.csv": lambda: pd.DataFrame(PAIRS).to_csv().encode(),
    "titled.csv": lambda: (
        "My rows\n\n" + pd.DataFrame(PAIRS).rename(columns=str.title).to_csv(index=False, sep=";")
    ).encode(),
    "tabs.tsv": lambda: pd.DataFrame(PAIRS).to_csv(index=False, sep="\t").encode("utf-16"),
    "spaced.csv": lambda: "\n".join(
        ", ".join(map(quoted, row)) for row in [PAIRS[0], *map(dict.values, PAIRS)]
    ).encode(),
    "rows.parquet": lambda: pd.DataFrame(PAIRS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_stays_text_however_the_file_was_saved(name):
    Path(name).write_bytes(SAVED[name]())
    assert shown(load(name)) == sorted(f"{row['prompt']}>>>{row['completion']}<|endoftext|><<<" for row in PAIRS)


def test_conversations_in_tables_and_saved_datasets():
    expected = shown(load(chats()))
    pd.DataFrame(chats()).to_parquet("chat.parquet")
    pd.DataFrame(chats()).map(json.dumps).to_csv("chat.csv", index=False)
    datasets.Dataset.from_list(chats()).save_to_disk("saved")
    assert [shown(load(path)) for path in ("chat.parquet", "chat.csv", "saved")] == [expected] * 3


@pytest.mark.parametrize("seed", range(30))
def test_the_json_stream_does_not_depend_on_where_its_chunks_end(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(records, "_CHUNK", rng.randint(1, 40))
    values = ['a]["\\\n},', 1.5e-7, None, True, [[], {"é": -12}], "😀"]
    rows = [{str(key): rng.choice(values) for key in range(rng.randint(0, 3))} for _ in range(9)]
    indent = rng.choice([None, 1])
    text = json.dumps(rows, indent=indent) if seed % 2 else "\n".join(json.dumps(row, indent=indent) for row in rows)
    Path("rows.json").write_text(text)
    found = list(records.read_records(Path("rows.json"), (), FileOptions()))
    assert [row for _, row in found] == rows
    assert all("{" in text.split("\n")[int(place.split()[-1]) - 1] for place, _ in found)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"prompt": "cut\n' + LINES, "line 5 is not valid JSON"),
        (LINES + '{"prompt": "a",\n' + LINES, "line 5 is not valid JSON"),
        (LINES + '"just text"\n', "line 5 is not a JSON object"),
        ("[" + LINES, "ends before its JSON array"),
        ('{"text": ' + "[" * 100 + "]" * 100 + "}", "nested deeper than the limit of 64"),
        ('{"text": ' + "[" * 100_000, "nested deeper than the limit of 64"),
        ('{"text": "' + "a" * 20_000_000, "over the limit"),
        ('{"text": "\\ud83d"}', "line 1 holds half of a Unicode character"),
        (LINES + '{"messages": [{"role": "narrator", "content": "x"}]}', "line 5: unknown role 'narrator'"),
        ('{"messages": [{"role": "user", "content": [{"type": "video"}]}]}', "must be text"),
        ('{"question": "q", "answer": "a"}', "It has: question, answer. .* --data.columns.completion answer$"),
        ('{"query": "q"}', "No row is left.*no answer"),
        ('{"text": "ab", "split": "holdout"}', "unknown split 'holdout'"),
        ("\n", "has no rows"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_name_their_cause(content, message):
    Path("bad.jsonl").write_text(content)
    with pytest.raises(UsageError, match=message):
        load("bad.jsonl")


def test_long_rows_are_counted_and_never_get_a_false_stop_token():
    rows = [
        {"prompt": p, "completion": c} for p, c in [("Q", "A"), ("Q", "1" * 30), ("1" * 30, "A"), ("Q", " "), ("", "A")]
    ]
    data = load(rows, max_length=8)
    assert shown(data) == ["Q>>>1111111<<<", "Q>>>A<|endoftext|><<<"]
    assert [data.describe()[key] for key in ("rows", "kept", "cut", "dropped")] == [5, 1, 1, 3]
    account = data.account()
    assert sorted(entry.first[-1] for entry in account.dropped) == ["3", "4", "5"]
    assert [entry.first for entry in account.partly_used] == ["rows.jsonl, line 2"]
    assert shown(load(rows, max_length=8, over_length="drop")) == ["Q>>>A<|endoftext|><<<"]


def test_split_files_and_columns_win_over_the_fractions():
    Path("folder").mkdir()
    write_rows(chats(30)[:20], "folder/train.jsonl")
    write_rows(chats(30)[20:], "folder/test-0001.jsonl")
    labelled = [{**row, "split": "Train" if index < 20 else "test"} for index, row in enumerate(chats(30))]
    for source in ("folder", labelled):
        data = load(source, val_fraction=0.25, test_fraction=0.7)
        assert data.describe()["splits"] == {"train": 14, "val": 6, "test": 10}
        assert shown(data, "test") == shown(load(write_rows(chats(30)[20:], "held.jsonl")))


@pytest.mark.parametrize("seed", range(25))
def test_splits_keep_groups_whole_and_come_near_their_shares(seed):
    rng = np.random.default_rng(seed)
    groups, fractions = rng.integers(rng.integers(60, 300), size=400), {"val": rng.uniform(0, 0.3), "test": 0.2}
    splits = assign_splits(groups, np.full(400, UNSTATED), fractions, seed)
    assert len({*zip(groups, splits, strict=True)}) == len(set(groups))
    assert np.bincount(splits)[1:] / 400 == pytest.approx(list(fractions.values()), abs=0.03)


def test_a_changed_file_or_tokenizer_is_never_served_from_the_cache():
    assert shown(load([{"messages": chat("Q", "A")}])) == [TURN]
    assert shown(load([{"messages": chat("Q", "B")}])) == [TURN.replace("A", "B")]
    assert shown(load("rows.jsonl", "X" + CHATML)) == ["X" + TURN.replace("A", "B")]


def test_rows_stay_on_disk():
    TextData(write_rows(chats())).check_for_training()  # so that no import is measured
    write_rows({"text": f"{index} " + "word " * 400} for index in range(8000))
    data = TextData("rows.jsonl")
    tracemalloc.start()
    data.check_for_training()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.size("train") == pytest.approx(7200, abs=80)
    assert peak < Path("rows.jsonl").stat().st_size / 2


def test_many_rows_are_tokenised_by_several_processes_to_the_same_tokens(monkeypatch):
    alone = load(chats(40))
    monkeypatch.setattr(cache, "BYTES_PER_PROCESS", 1000)
    shared = load(chats(40))  # the file is written anew, so nothing is reused
    assert shown(shared) == shown(alone)
    assert shared.describe() == alone.describe()
    with pytest.raises(UsageError, match=r"rows\.jsonl, line 1: .*no chat template"):
        load(chats(40), template=None)


def test_another_seed_reuses_the_tokens(monkeypatch):
    first = load(chats(40), seed=1)
    monkeypatch.setattr(Demonstrations, "encode", None)
    second = load("rows.jsonl", seed=2)
    assert shown(second) == shown(first)
    assert second.describe()["fingerprint"] != first.describe()["fingerprint"]


@pytest.mark.parametrize("path", ["tester/chats", "hf://datasets/tester/chats/data"])
def test_a_data_set_on_the_hub(hub, path):
    parts = {"train": chats(30)[:20], "test": chats(30)[20:]}
    hub.add(
        "tester/chats",
        {f"data/{name}-00000-of-00001.parquet": pd.DataFrame(rows).to_parquet() for name, rows in parts.items()},
    )
    data = load(path)
    assert (shown(data), data.size("test")) == (shown(load(parts["train"])), 10)
    with pytest.raises(UsageError, match="from the Hub"):
        load(path.replace("chats", "absent"))
