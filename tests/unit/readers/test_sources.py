"""Several sources in `data.path`, tables in memory, and the samples and whole files that are scored."""

import gzip
import random
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from litpolicy.data.mixing import Mix
from litpolicy.data.text.encoders import Demonstrations
from litpolicy.datamodules import MarketData, SQLData, SymbolicData, TextData, TraderData, TransitionData
from litpolicy.errors import UsageError
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.tasks.sql import shop
from litpolicy.tasks.trader.generator import trajectories
from support.models import chat, tokenizer, write_rows

SPLITS = ("train", "val", "test")


def pairs(word, count, **more):
    return [{"prompt": f"{word} {i}", "completion": "yes", **more} for i in range(count)]


def ready(data, stage="fit"):
    data.setup(stage)
    data.prepare(Demonstrations(Tokeniser(tokenizer(), [0]), 1000))
    if stage == "fit":
        data.check_for_training()
    return data


def prompts(data, split):
    found = (example.prompt for example in data.text_splits.examples(split, range(data.size(split))))
    return [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in found]


def names(data, split):
    return data.text_splits.source_names(split, range(data.size(split)))


def drawn(data):
    return data.text_splits.source_names("train", [row.number for batch in data.train_dataloader() for row in batch])


@pytest.mark.parametrize("seed", range(30))
def test_a_mix_keeps_its_proportions_and_repeats_no_row_before_the_others(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 40) for _ in range(rng.randint(2, 5))]
    weights = [rng.choice([0.01, 0.3, 1, 3, 10]) for _ in sizes]
    sources = np.random.default_rng(seed).permutation(np.repeat(range(len(sizes)), sizes))
    epochs = [Mix(sources, weights, seed).order(epoch) for epoch in range(6)]
    assert {len(order) for order in epochs} == {sum(sizes)}
    draws = np.concatenate(epochs)
    for source, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        so_far = np.cumsum(sources[draws] == source)
        assert np.abs(so_far - np.arange(1, len(draws) + 1) * weight / sum(weights)).max() <= 2 * len(sizes)
        own = draws[sources[draws] == source]
        passes = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(rows)) == len(rows) for rows in passes)
    assert not np.array_equal(Mix(sources, weights, seed + 1).order(0), epochs[0])


def test_weights_decide_the_draws_and_without_them_each_row_comes_once():
    files = write_rows(pairs("a", 40), "a.jsonl"), write_rows(pairs("b", 160), "b.jsonl")
    joined = ready(TextData(list(files)))
    assert Counter(drawn(joined)) == {"a": 37, "b": 149}
    mixed = ready(TextData([{"path": files[0], "weight": 3}, {"path": files[1], "weight": 1}]))
    assert Counter(drawn(mixed)) == {"a": 140, "b": 46}
    resampled = mixed.text_splits.source_names("train", [mixed.text_splits.random_row(seed) for seed in range(1000)])
    assert 700 < resampled.count("a") < 800
    facts = mixed.describe()
    assert facts["fingerprint"] != joined.describe()["fingerprint"]
    assert [(source["rows"], source["splits"], source["share"]) for source in facts["sources"]] == [
        (40, {"train": 37, "val": 1, "test": 2}, 0.75),
        (160, {"train": 149, "val": 6, "test": 5}, 0.25),
    ]
    alone, listed = ready(TextData(files[0])), ready(TextData([{"path": files[0], "weight": 2}]))
    assert alone.describe() == listed.describe()
    assert names(listed, "val") is None


@pytest.mark.parametrize("seed", range(2))
def test_a_prompt_stays_in_one_split_across_sources_and_each_source_is_held_out(seed):
    shared = [{"messages": chat(f"a {i}", "no", system="be brief")} for i in range(20, 120)]
    Path("own").mkdir()
    write_rows(pairs("c", 30), "own/train.jsonl"), write_rows(pairs("a", 5), "own/test.jsonl")
    paths = [write_rows(pairs("a", 60), "a.jsonl"), write_rows(shared, "b.jsonl"), "own"]
    data = ready(TextData(paths, val_fraction=0.1, test_fraction=0.1, seed=seed))
    found = [set(prompts(data, split)) for split in SPLITS]
    assert sum(map(len, found)) == len(set.union(*found)) == 150
    assert {f"a {i}" for i in range(5)} <= found[2]
    assert all(set(names(data, split)) == {"a", "b", "own"} for split in SPLITS)
    assert data.account().read == data.account().used == 195


def test_each_source_has_its_own_columns_labels_and_name():
    for folder in "xy":
        Path(folder).mkdir()
    write_rows([{"q": "Q", "a": "A"}], "x/rows.jsonl")
    write_rows([{"ask": f"K{i}", "say": "S", "label": bool(i)} for i in range(2)], "y/rows.jsonl")
    paths = [{"path": "x/rows.jsonl", "columns": {"prompt": "q", "completion": "a"}}, "y/rows.jsonl", "y/*.jsonl"]
    data = ready(TextData(paths, columns={"prompt": "ask", "completion": "say"}, val_fraction=0, test_fraction=0))
    assert sorted(zip(names(data, "train"), prompts(data, "train"), strict=True)) == [
        ("x_rows", "Q"),
        ("y", "K1"),
        ("y_rows", "K1"),
    ]


def test_the_tasks_take_several_sources_too():
    questions = list(shop.questions())[:12]
    renamed = pd.DataFrame(questions[6:]).rename(columns={"question": "Asked", "sql": "gold"})
    paths = [write_rows(questions[:6]), {"path": renamed, "columns": {"question": "asked", "sql": "gold"}}]
    data = SQLData(paths, database="shop", val_fraction=0, test_fraction=0)
    assert Counter(names(data, "train")) == {"rows": 6, "source_2": 6}
    steps = list(trajectories(4, 0))
    paths = [write_rows(steps[:20]), {"path": pd.DataFrame(steps[20:]), "name": "live"}]
    data = TraderData(paths, min_grade=-9, val_fraction=0, test_fraction=0)
    assert Counter(names(data, "train")) == {"rows": 20, "live": 20}


@pytest.mark.parametrize("kind", ["frame", "frame from Arrow", "dataset"])
def test_a_table_in_memory_reads_as_its_file_does_and_follows_its_content(kind):
    def table(rows):
        if kind == "frame":
            return pd.DataFrame(rows)
        dataset = datasets.Dataset.from_list(rows)
        return dataset if kind == "dataset" else dataset.to_pandas()

    rows = [{"messages": chat(f"secret {i}", "yes"), "number": i or None} for i in range(300)]
    data, saved = (ready(TextData(source, max_rows=10)) for source in (table(rows), write_rows(rows)))
    assert prompts(data, "predict") == prompts(saved, "predict")
    assert data.describe()["fingerprint"] == saved.describe()["fingerprint"]
    assert data.arguments["path"] == data.describe()["source"]
    assert "secret" not in repr((data.hparams, data.hparams_initial, data.arguments))
    rows[150]["messages"] = chat("changed", "yes")
    assert "changed" in prompts(TextData(table(rows)), "predict")


def test_a_dataset_dict_keeps_its_splits_and_a_selection_is_followed():
    whole = datasets.Dataset.from_list(pairs("a", 30))
    data = TextData(datasets.DatasetDict(train=whole.select(range(20)), test=whole.select([29, 25])), val_fraction=0)
    assert (data.size("train"), sorted(prompts(data, "test"))) == (20, ["a 25", "a 29"])


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ([], "empty list"),
        ([{"path": "a.jsonl", "weight": 0}], "entry 1: its weight must be a number above 0"),
        ([{"path": "a.jsonl", "weight": -1}], "above 0"),
        ([{"path": "a.jsonl", "weight": True}], "above 0"),
        ([{"path": "a.jsonl", "weight": 1}, "b.jsonl"], "missing for b.jsonl"),
        (["a.jsonl", {"path": "a.jsonl", "wieght": 1}], "entry 2 has the unknown key wieght"),
        ([{"weight": 1}], "has no path"),
        ([{"path": "a.jsonl", "columns": {"promt": "q"}}], "no role promt"),
        ([{"path": "a.jsonl", "name": "a/b"}], "a name is text"),
        ([{"path": "a.jsonl", "name": "a"}] * 2, "more than one source named a"),
        ([["a.jsonl"]], "not list"),
        (["a.jsonl", "empty.jsonl"], "empty.jsonl has no rows"),
        (["a.jsonl", pd.DataFrame()], "has no rows"),
        (["a.jsonl", "blank.jsonl"], "No row of blank.jsonl is left to use. Dropped 1 row: they have no prompt"),
        (["a.jsonl", "unanswered.jsonl"], "No row of unanswered.jsonl is left to use"),
        ([{"path": "a.jsonl", "weight": 1}, {"path": "held.jsonl", "weight": 1}], "held.jsonl has a weight, but no"),
    ],
)
def test_a_bad_source_is_refused(path, message):
    write_rows(pairs("a", 9), "a.jsonl"), write_rows([], "empty.jsonl"), write_rows([{"prompt": ""}], "blank.jsonl")
    write_rows([{"prompt": "Q"}], "unanswered.jsonl"), write_rows(pairs("h", 3, split="test"), "held.jsonl")
    with pytest.raises(UsageError, match=message):
        ready(TextData(path))


@pytest.mark.parametrize("kind", [MarketData, SymbolicData, TransitionData])
@pytest.mark.parametrize("path", [["a.csv", "b.csv"], pd.DataFrame({"y": [1]})])
def test_a_table_of_numbers_has_one_path(kind, path):
    with pytest.raises(UsageError, match="Only text data takes a list"):
        kind(path)


def test_a_sample_covers_every_source_and_the_rest_is_counted_and_not_trained_on():
    paths = [write_rows(pairs("a", 1000), "a.jsonl"), write_rows(pairs("b", 10), "b.jsonl")]
    whole, data = ready(TextData(paths)), ready(TextData(paths, max_val_rows=4, max_test_rows=6))
    assert Counter(names(data, "val")) == {"a": 3, "b": 1}
    assert set(prompts(data, "val")) < set(prompts(whole, "val"))
    assert prompts(data, "train") == prompts(whole, "train")
    account = data.account()
    assert (account.read, account.used, [entry.count for entry in account.unscored]) == (1010, 1010, [41, 42])
    assert "Set data.max_val_rows to null to score them all." in "\n".join(account.lines())
    assert (data.describe()["splits"]["val"], data.describe()["scored"]) == (45, {"val": 4, "test": 6})
    with pytest.raises(UsageError, match="max_val_rows must be at least 2"):
        TextData(paths, max_val_rows=1)


@pytest.mark.parametrize(
    ("name", "stage", "settings", "count"),
    [
        ("test.jsonl", "test", {}, 100),
        ("test.jsonl.gz", "test", {}, 100),
        ("GSM8K_test-00000-of-00001.jsonl", "test", {}, 100),
        ("dev.jsonl", "validate", {}, 100),
        ("validation.jsonl", "validate", {}, 100),
        ("dev.jsonl", "test", {}, 2),
        ("latest.jsonl", "test", {}, 2),
        ("train_test.jsonl", "test", {}, 2),
        ("test.jsonl", "test", {"score_all": False}, 2),
        ("rows.jsonl", "validate", {"score_all": True}, 100),
        ("rows.jsonl", "test", {"test_fraction": 1, "val_fraction": 0, "max_rows": None}, 100),
    ],
)
def test_a_file_that_is_named_after_the_split_is_scored_whole(name, stage, settings, count):
    content = Path(write_rows(pairs("a", 100))).read_bytes()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    data = TextData(name, **{"max_rows": 80, "max_val_rows": 2, "max_test_rows": 2, **settings})
    data.setup(stage)
    assert data.size("test" if stage == "test" else "val") == count


def test_training_splits_such_a_file_before_and_after():
    data = TextData(write_rows(pairs("a", 100), "test.jsonl"))
    sizes = [ready(data, stage).size("test") for stage in ("test", "fit", "test")]
    assert sizes == [100, 7, 7]


def test_the_test_command_gets_all_of_a_stated_split():
    path = write_rows(pairs("a", 50, split="train") + pairs("b", 50, split="test"))
    sizes = [ready(TextData(path, max_rows=40, max_test_rows=3), stage).size("test") for stage in ("fit", "test")]
    assert sizes == [3, 50]
