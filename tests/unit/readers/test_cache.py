"""The cache of rows and tokens: reuse, size, damage, its bound, and several processes."""

import errno
import multiprocessing
import os
import signal
import time
from functools import partial
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

from litpolicy.data import cache_entries as entries
from litpolicy.data.cache import cached_rows, column
from litpolicy.data.text import tokens
from litpolicy.errors import UsageError
from support.lm.templates import load, shown
from support.models import chat, chats, write_rows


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
    count = sum(len(row.sequences[-1].ids) for row in data.text_splits.token_rows("train", range(20)))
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


SCHEMA = pa.schema({"number": pa.int64()})
NUMBERS = list(range(1000))


def numbers(key="key", at_the_end=lambda: None):
    """Read an entry. `at_the_end` is called if it has to be made, once most of it is written."""

    def rows():
        yield from ({"number": number} for number in NUMBERS)
        at_the_end()

    return column(cached_rows(key, SCHEMA, rows, "numbers"), "number").tolist()


def exit_codes(count, target):
    processes = [multiprocessing.get_context("fork").Process(target=target) for _ in range(count)]
    for process in processes:
        process.start()
    return [process.join() or process.exitcode for process in processes]


def test_an_entry_is_reused_under_its_own_key_only():
    made = []
    for key in ("a", "b", "a"):
        assert numbers(key, partial(made.append, key)) == NUMBERS
    assert made == ["a", "b"]


def test_of_several_processes_one_makes_an_entry_and_the_others_wait():
    def slowly():
        with open("makers", "a") as makers:
            makers.write("x")
        time.sleep(0.1)

    def read():
        assert numbers(at_the_end=slowly) == NUMBERS

    assert exit_codes(3, read) == [0, 0, 0]
    assert Path("makers").read_text() == "x"


def test_what_a_killed_process_wrote_is_replaced():
    assert exit_codes(1, lambda: numbers(at_the_end=lambda: os.kill(os.getpid(), signal.SIGKILL))) == [-signal.SIGKILL]
    assert len(files()) == 1
    assert (numbers(), len(files())) == (NUMBERS, 1)


def test_a_cache_that_cannot_be_written_is_refused_with_the_way_out(monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UsageError, match=r"No space left on device.* Set HF_DATASETS_CACHE"):
        numbers(at_the_end=full)
    assert not files()
    Path("a file").touch()
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", "a file")
    with pytest.raises(UsageError, match=r"Cannot write to a file.* Set HF_DATASETS_CACHE"):
        numbers()
