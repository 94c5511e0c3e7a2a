"""An archive reads as its folder does, without being unpacked, and only up to a limit."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from litpolicy.data.readers import archives
from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import read_table
from litpolicy.datamodules import PositionData, TextData, TransitionData
from litpolicy.errors import UsageError
from support.tables import markets

FIRST, SECOND = "x,y\n1,2.5\n2,3.5\n", "x,y\n3,4.5\n4,5.5\n"


def pack(name, files):
    contents = {member: text if isinstance(text, bytes) else text.encode() for member, text in files.items()}
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, content in contents.items():
                archive.writestr(member, content)
        return name
    with tarfile.open(name, "w:gz") as archive:
        for member, content in contents.items():
            entry = tarfile.TarInfo(member)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return name


def xs(path):
    return read_table(path, FileOptions()).frame["x"].tolist()


@pytest.mark.parametrize("name", ["a.zip", "a.csv.zip", "a.tar.gz", "a.tgz"])
@pytest.mark.parametrize("member", ["a.csv", "./folder/a.csv", "folder\\a.csv", "../../a.csv", "/a.csv"])
def test_one_file_is_found_among_what_archivers_add_and_nothing_is_written(name, member):
    junk = {"__MACOSX/._a.csv": b"\0\5", "folder/": "", ".DS_Store": b"\0", "README.txt": "Two points"}
    pack(name, junk | {member: FIRST})
    before = set(Path().rglob("*"))
    assert xs(name) == [1, 2]
    assert set(Path().rglob("*")) == before


def test_several_files_are_joined_or_chosen_after_a_colon():
    pack("all.zip", {"2024/b.csv": SECOND, "2023/a.csv": FIRST})
    assert xs("all.zip") == xs("all.zip:*.csv") == [1, 2, 3, 4]
    assert xs("all.zip:2024") == xs("all.zip:2024/b.csv") == [3, 4]
    assert read_table("all.zip", FileOptions()).where(3) == "all.zip:2024/b.csv, line 3"
    with pytest.raises(UsageError, match=r"holds no c.csv. It has: 2024/b.csv, 2023/a.csv"):
        xs("all.zip:c.csv")


def test_a_folder_of_archives_is_read_and_an_archive_beside_its_content_is_not():
    Path("data").mkdir()
    pack("data/1.zip", {"a.csv": FIRST}), pack("data/2.zip", {"a.csv": SECOND})
    assert xs("data") == xs("data/*.zip") == [1, 2, 3, 4]
    Path("data/a.csv").write_text(FIRST)
    assert xs("data") == [1, 2]


def test_a_workbook_in_an_archive_is_read():
    pd.read_csv(io.StringIO(FIRST)).to_excel(book := io.BytesIO(), sheet_name="Data", index=False)
    assert xs(pack("a.zip", {"a.xlsx": book.getvalue()})) == xs("a.zip:a.xlsx:Data") == [1, 2]


def test_names_in_an_archive_give_splits_and_a_changed_archive_is_read_anew():
    def prompts(word, count):
        return "".join(f'{{"prompt": "{word} {number}", "completion": "yes"}}\n' for number in range(count))

    for count in (3, 4):
        pack("set.zip", {"set/train.jsonl": prompts("seen", 8), "set/test.jsonl": prompts("new", count)})
        data = TextData("set.zip", val_fraction=0)
        assert (data.size("train"), data.size("test")) == (8, count)


def test_files_of_assets_name_them_as_in_a_folder():
    times = pd.date_range("2024-01-01", periods=300, freq="h")
    bars = {"AAA": markets.bars_at(times), "BBB": markets.bars_at(times, seed=1)}
    pack("bars.zip", {f"{name}.csv": frame.to_csv(index=False) for name, frame in bars.items()})
    pd.concat(frame.assign(symbol=name) for name, frame in bars.items()).to_csv("bars.csv", index=False)
    packed, clean = (PositionData(path, cost_bps=5, history_length=3).describe() for path in ("bars.zip", "bars.csv"))
    assert (packed["assets"], packed["splits"]) == (clean["assets"], clean["splits"])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds no file"),
        ({"photo.png": b"\x89"}, "holds no data file"),
        ({"a.csv": FIRST, "b.csv.gz": gzip.compress(SECOND.encode())}, "packed again: b.csv.gz"),
        ({"a.csv": FIRST, "./a.csv": SECOND}, "more than one file named a.csv"),
        ({"log.npz": b"PK"}, "packed arrays"),
    ],
)
def test_what_cannot_be_read_in_an_archive_is_named(files, cause):
    with pytest.raises(UsageError, match=cause):
        TransitionData(pack("a.zip", files)).setup("fit")


def test_a_password_and_a_cut_are_named():
    content = Path(pack("a.zip", {"a.csv": FIRST})).read_bytes()
    flags = content.index(b"PK\1\2") + 8
    Path("locked.zip").write_bytes(content[:flags] + b"\1" + content[flags + 1 :])
    Path("cut.zip").write_bytes(content[:40])
    for name, cause in (("locked.zip", "has a password"), ("cut.zip", "cannot be read as an archive")):
        with pytest.raises(UsageError, match=cause):
            xs(name)


@pytest.mark.parametrize("name", ["a.zip", "a.tgz", "a.xlsx", "a.csv.gz", "a.csv.bz2", "a.csv.xz"])
def test_a_file_that_unpacks_past_the_limit_is_refused_before_any_row(name, monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED", 1 << 20)
    content = b"prompt,completion\n" + b"a,b\n" * (1 << 19)
    compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.get(Path(name).suffix)
    if compress:
        Path(name).write_bytes(compress(content))
    else:
        Path(pack(name.replace("xlsx", "zip"), {"a.csv": content})).rename(name)
    for read in (xs, lambda path: TextData(path).size("train")):
        with pytest.raises(UsageError, match="unpacks to more than the limit"):
            read(name)


def test_a_large_file_of_an_ordinary_ratio_is_read(monkeypatch):
    monkeypatch.setattr(archives, "MAX_UNPACKED", 10)
    assert xs(pack("a.zip", {"a.csv": FIRST})) == [1, 2]
