import gzip
from pathlib import Path

import pandas as pd
import pytest

from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import read_table
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from support.tables.markets import load, table

FRAME = table(4000)  # long enough to reach the 13th of the month
TIMES = pd.to_datetime(FRAME["time"], unit="s", utc=True)


def csv(frame=FRAME, **options):
    return frame.to_csv(**{"index": False, **options})


def timed(times):
    return csv(FRAME.assign(time=times)).encode()


SAVED = {
    "bom.csv": lambda: csv().encode("utf-8-sig"),
    "utf16.tsv": lambda: csv(sep="\t").encode("utf-16"),
    "crlf.CSV": lambda: csv(lineterminator="\r\n").encode(),
    "european.csv": lambda: csv(sep=";", decimal=",").encode(),
    "titled.csv": lambda: ("Export, März\n\n" + csv() + "\n,,,,,\n").encode("cp1252"),
    "indexed.csv": lambda: csv(index=True).encode(),
    "time_index.csv": lambda: csv(FRAME.drop(columns="time").set_index(TIMES.rename(None)), index=True).encode(),
    "headers.csv": lambda: csv(FRAME.rename(columns=lambda name: f" {name.title().replace('_', ' ')}")).encode(),
    "newest_first.csv": lambda: csv(FRAME[::-1]).encode(),
    "accounting.csv": lambda: csv(
        FRAME.assign(
            price=FRAME["price"].map("{:,}".format), signal=[f"({-x})" if x < 0 else x for x in FRAME["signal"]]
        )
    ).encode(),
    "grouped.csv": lambda: csv(
        FRAME.assign(price=[f"{x:_}".replace(".", ",").replace("_", ".") for x in FRAME["price"]]), sep=";", decimal=","
    ).encode(),
    "flags.csv": lambda: csv(FRAME.assign(outcome=FRAME["outcome"] == "up")).encode(),
    "packed.csv.gz": lambda: gzip.compress(csv().encode()),
    "ms.csv": lambda: timed(FRAME["time"] * 1000),
    "ns.csv": lambda: timed(FRAME["time"] * 10**9),
    "zoned.csv": lambda: timed(TIMES.dt.tz_convert("Asia/Kolkata")),
    "american.csv": lambda: timed(TIMES.dt.strftime("%m/%d/%Y %I:%M %p")),
    "german.csv": lambda: timed(TIMES.dt.strftime("%d.%m.%Y %H:%M")),
    "a.parquet": lambda: FRAME.assign(time=TIMES).set_index("time").to_parquet(),
}


def facts(path, **settings):
    data = load(path, **settings)
    return {**data.describe(), "source": None, "warnings": data.warnings}


@pytest.fixture(scope="module")
def clean():
    return facts(FRAME)


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(name, clean):
    Path(name).write_bytes(SAVED[name]())
    found = facts(name)
    if name == "titled.csv":
        assert found["warnings"].pop().startswith("titled.csv is not UTF-8, and is read as cp1252.")
    assert found == clean


def test_folders_and_globs_join_their_files(clean):
    Path("parts").mkdir()
    FRAME[:900].to_feather("parts/b.feather")
    FRAME[900:].to_csv("parts/a.csv", index=False)
    Path("parts/NOTES.txt").write_text("not data")
    assert facts("parts") == facts("parts/*") == clean


@pytest.mark.parametrize(
    "path", ["hf://datasets/tester/btc/data/all.parquet", "hf://datasets/tester/btc/data", "tester/btc"]
)
def test_a_table_on_the_hub(hub, path, clean):
    hub.add("tester/btc", {"data/all.parquet": FRAME.to_parquet(), "README.md": b"text"})
    assert facts(path) == clean
    with pytest.raises(UsageError, match="could not be fetched"):
        load(path.replace("btc", "eth"))


def test_day_and_month_are_never_guessed():
    short = FRAME[:900].assign(time=TIMES[:900].dt.strftime("%d/%m/%Y %H:%M"))
    with pytest.raises(UsageError, match=r"line 290: .* 0[12] \w+ 2025 or 0[12] \w+ 2025\. Set data\.time_format"):
        load(short)
    assert facts(short, time_format="%d/%m/%Y %H:%M") == facts(FRAME[:900])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.csv", b"", "is empty"),
        ("header.csv", b"time,outcome\n", "no rows"),
        ("twice.csv", b"time,outcome,Time\n1,up,2\n", "more than one column named time"),
        ("ragged.csv", b"time,outcome\n1,up\n2,up\n3,up,4,5\n", "line 4"),
        ("long.csv", b"x" * 2_000_000, "limit of 1 MiB"),
        ("wide.csv", b",".join([b"a"] * 3000) + b"\n", "limit of 2000 columns"),
        ("cut.parquet", FRAME.to_parquet()[:5000], "cannot be read as .parquet"),
        ("cut.csv.gz", gzip.compress(csv().encode())[:5000], "cannot be read"),
        ("table.pkl", b"", "unknown file type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load(name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("one.txt", "a b y\n1.5 2 -3\n4 5.25 6\n"),
        ("aligned.dat", "  a     b   y \n  1.5   2  -3\n\n  4  5.25   6  \n"),
        ("tabs.txt", "a\tb\ty\n1.5\t\t2\t\t-3\n4\t5.25\t\t6\n"),
        ("numpy.txt", "# a b y\n1.5e+00 2.0e+00 -3.0e+00\n4.0e+00 5.25e+00 6.0e+00\n"),
        ("commas.txt", "a b y\n1,5 2 -3\n4 5,25 6\n"),
        ("spaces.csv", '"a" "b" "y"\n1.5 2 -3\n4 5.25 6\n'),
        ("csv.txt", "a, b, y\n1.5, 2, -3\n4, 5.25, 6\n"),
    ],
)
def test_plain_text_tables_and_runs_of_spaces(name, text):
    Path(name).write_text(text)
    assert read_table(name, FileOptions()).frame.to_dict("list") == {"a": [1.5, 4], "b": [2, 5.25], "y": [-3, 6]}


def test_a_folders_notes_are_not_its_data():
    Path("folder").mkdir()
    for name in ("README.txt", "LICENSE-MIT.txt", "SOURCE.txt"):
        Path("folder", name).write_text("a b\n7 8\n")
    with pytest.raises(UsageError, match="holds no data file"):
        read_table("folder", FileOptions())
    assert len(read_table("folder/SOURCE.txt", FileOptions()).frame) == 1
    Path("folder/points.txt").write_text("a b\n1 2\n")
    assert read_table("folder", FileOptions()).frame["a"].tolist() == [1]
    Path("folder/points.csv").write_text("a,b\n3,4\n")
    options = FileOptions()
    assert read_table("folder", options).frame["a"].tolist() == [3]
    assert "points.txt" in options.warnings[0]


def test_a_txt_file_is_not_taken_for_a_table_of_text():
    Path("story.txt").write_text("text\nOnce upon a time, there was a fox.\n")
    with pytest.raises(UsageError, match="unknown file type"):
        TextData("story.txt").check_for_training()
