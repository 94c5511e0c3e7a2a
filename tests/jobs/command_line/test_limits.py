"""Input past a stated limit is refused by a process that could not hold it."""

import gzip
import sys
from pathlib import Path

import h5py
import pytest

from support.jobs import in_a_fork

ATTEMPTS = """
import resource, psutil
from litpolicy.cli import main
cap = psutil.Process().memory_info().data + (600 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for line in LINES:
    try:
        main(["fit", *line])
    except SystemExit as stop:
        assert stop.code == 2
"""


def bomb(name, start, filler):
    """0.7 GB once unpacked, which is within the limit for a compressed file."""
    Path(name).write_bytes(gzip.compress(start) + gzip.compress(filler * (2**24 // len(filler))) * 42)
    return f"--data.path={name}"


def text(name, content):
    Path(name).write_text(content)
    return name


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_each_limit_is_named():
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("observations", (10**11, 4), "f4", chunks=True)
    chat, market, log = ["--config=sft.yaml", "--data=TextData"], ["--config=iql.yaml"], ["--config=iql_logs.yaml"]
    laughs = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))
    cases = [
        ([*chat, bomb("row.jsonl.gz", b'{"text": "', b"a")], "line 1 is over the limit of 16 Mi characters"),
        ([*chat, bomb("cell.csv.gz", b"text,id\nfine,1\n", b"a")], "line 3 is over the limit of 16 Mi characters"),
        ([*chat, bomb("quote.csv.gz", b'text,id\nfine,1\n"', b"a" * 999 + b"\n")], "line 3 is over the limit of 16 Mi"),
        ([*chat, bomb("deep.jsonl.gz", b'{"text": ', b"[")], "nested deeper than the limit of 64"),
        ([*market, bomb("header.csv.gz", b"time", b"a")], "limit of 1 MiB"),
        ([*market, bomb("line.csv.gz", b"time,outcome\n1,up\n2,", b"a")], "limit of 1 MiB"),
        ([*market, "--data.path=" + text("wide.csv", "a," * 5000 + "\n" + "1," * 5000)], "limit of 2000 columns"),
        ([*log, "--data.path=huge.h5"], "too large for the memory"),
        (["--config=" + text("laughs.yaml", laughs)], "limit of 100,000 values"),
        (["--config=" + text("deep.yaml", "a: " + "[" * 100_000)], "64 levels"),
        (["--config=" + text("long.yaml", "#" * 2**21)], "limit of 1 MiB"),
    ]
    output = in_a_fork(f"LINES = {[line for line, _ in cases]}{ATTEMPTS}")
    messages = [line for line in output.splitlines() if line.startswith("Error: ")]
    assert len(messages) == len(cases), output
    for message, (_, expected) in zip(messages, cases, strict=True):
        assert expected in message
