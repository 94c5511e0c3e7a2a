"""The cache of rows and tokens: reuse, size, damage, its bound, and several processes."""

import multiprocessing
import os
import time
from pathlib import Path

import pytest

from litpolicy.data import cache_entries as entries
from litpolicy.data.text import tokens
from support.models import chat, chats, write_rows
from support.templates import load, shown


def files():
    return sorted(Path(os.environ["HF_DATASETS_CACHE"]).rglob("*.arrow"))


def test_another_seed_and_other_splits_tokenise_nothing(monkeypatch):
    file = write_rows(chats())
    first = load(file, seed=1, val_fraction=0.2)
    monkeypatch.setattr(tokens, "encode_batch", lambda *given: pytest.fail("it tokenised"))
    second = load(file, seed=2, test_fraction=0.3)
    assert shown(first) != shown(second)
    assert sorted(shown(first) + shown(first, "val")) == sorted(shown(second) + shown(second, "test"))


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_a_token_takes_about_five_bytes_also_where_every_turn_forks(template):
    rows = [
        {"messages": chat(*(f"the answer is {row * 7919 + turn * 104729} " * 6 for turn in range(24)))}
        for row in range(20)
    ]
    data = load(rows, template, max_length=9000)
    count = sum(len(row.sequences[-1].ids) for row in data.token_rows("train", range(20)))
    assert sum(file.stat().st_size for file in files()) < {"qwen2_5": 5, "qwen3": 7.5}[template] * count


@pytest.mark.parametrize("damage", ["one bit", "cut", "gone"])
def test_a_damaged_entry_is_made_again(damage):
    file = write_rows(chats())
    expected = shown(load(file))
    for stored in files():
        content = bytearray(stored.read_bytes())
        content[len(content) * 2 // 3] ^= 4
        stored.unlink()
        if damage != "gone":
            stored.write_bytes(content[:700] if damage == "cut" else content)
    assert shown(load(file)) == expected


def test_the_entries_that_were_used_longest_ago_go_when_the_cache_is_full(monkeypatch):
    monkeypatch.setenv(entries.LIMIT, "0.0000035")
    for age, name in ((9, "old"), (5, "used again"), (7, "older than that"), (0, "new"), (0, "newest")):
        with entries.opened(Path("rows", name), lambda folder: (folder / "a.arrow").write_bytes(bytes(1000))):
            for path in (Path("rows", name), *Path("rows", name).iterdir()):
                os.utime(path, (time.time() - age * 86400,) * 2)
    assert {path.name for path in Path("rows").iterdir() if path.is_dir()} == {"used again", "new", "newest"}


def slowly(folder):
    with open("makers", "a") as makers, open(folder / "a.arrow", "w") as file:
        makers.write("x")
        for _ in range(5):
            print("part", file=file, flush=True)
            time.sleep(0.02)


def read_entry():
    with entries.opened(Path("rows/shared"), slowly) as (file,):
        assert file.read_text() == "part\n" * 5


def test_of_several_processes_one_makes_an_entry_and_the_others_wait():
    processes = [multiprocessing.get_context("fork").Process(target=read_entry) for _ in range(3)]
    for process in processes:
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0, 0, 0]
    assert Path("makers").read_text() == "x"
