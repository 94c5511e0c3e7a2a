"""Every DataModule reads a file as people save it, or names what is wrong with it."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch

from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.records import read_records
from litpolicy.data.readers.tables import read_table
from litpolicy.datamodules import MarketData, SQLData, SymbolicData, TextData, TraderData, TransitionData
from litpolicy.errors import UsageError
from litpolicy.tasks.trader.generator import trajectories
from support.tables import logs, markets

PROMPTS = ["007", "NA", "null", "1e5", "Ça coûte 5 €, très peu", "Grüße; “schön”", "two\nlines", "true"]


def fingerprint(data):
    return data.describe()["fingerprint"]


def rows(data):
    return [(e.prompt, e.completion) for e in data.text_splits.examples("train", list(range(data.size("train"))))]


def records(name, options=None):
    return [row for _, row in read_records(Path(name), ("prompt",), options or FileOptions())]


def points(data):
    parts = data.task.problem.points.items()
    return {split: (part.target.tolist(), [x.tolist() for x in part.inputs.values()]) for split, part in parts}


def steps():
    frame = pd.DataFrame(trajectories(6, 0)).drop(columns="episode")
    return frame.assign(final_grade=0.75, **{key: frame[key].map(json.dumps) for key in ("state", "signals", "action")})


def questions():
    queries = [f"SELECT name FROM customers WHERE id = {number}" for number in range(8)]
    return pd.DataFrame({"question": PROMPTS, "sql": queries})


def regression():
    values = torch.rand(30, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return pd.DataFrame(values.numpy().round(3), columns=["mass", "air_speed", "y"])


def readable(make, data, summary, **fixed):
    """A clean table, and a function that reads a file of it with a DataModule."""
    return make, lambda path, **settings: summary(data(path, **fixed, **settings))


KINDS = {
    "market": readable(lambda: markets.table(400), MarketData, fingerprint, history_length=3),
    "log": readable(lambda: logs.table(logs.episodes(count=20)), TransitionData, fingerprint),
    "text": readable(lambda: pd.DataFrame({"prompt": PROMPTS, "completion": PROMPTS[::-1]}), TextData, rows),
    "trajectories": readable(steps, TraderData, rows),
    "sql": readable(questions, SQLData, rows, database="shop"),
    "regression": readable(regression, SymbolicData, points),
}


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("rows.csv", content)
    return buffer.getvalue()


def workbook(frame, title=None):
    with pd.ExcelWriter(buffer := io.BytesIO(), "openpyxl") as writer:
        frame.to_excel(writer, sheet_name="Data", index=False, startrow=2 if title else 0, startcol=1 if title else 0)
        if title:
            writer.sheets["Data"]["A1"] = title
    return buffer.getvalue()


def csv(frame, **options):
    return frame.to_csv(**{"index": False, **options})


def lines(frame):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in frame.to_dict("records"))


FORMS = {
    "bom.csv": lambda f: csv(f).encode("utf-8-sig"),
    "unicode.tsv": lambda f: csv(f, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "unmarked.csv": lambda f: csv(f).encode("utf-16-le"),
    "windows.csv": lambda f: csv(f, sep=";", decimal=",", lineterminator="\r\n").encode("cp1252"),
    "titled.csv": lambda f: ("My export\n\n" + csv(f) + "\n\n").encode(),
    "indexed.csv": lambda f: csv(f, index=True).encode(),
    "headers.csv": lambda f: csv(f.rename(columns=lambda name: name.title().replace("_", " ") + " ")).encode(),
    "rows.csv.zip": lambda f: zipped(csv(f)),
    "rows.zip": lambda f: zipped(csv(f)),
    "rows.xlsx": workbook,
    "titled.xlsx": lambda f: workbook(f, "My export"),
    "rows.csv.xz": lambda f: lzma.compress(csv(f).encode()),
    "rows.jsonl.gz": lambda f: gzip.compress(lines(f).encode()),
    "rows.json.bz2": lambda f: bz2.compress(json.dumps({"data": f.to_dict("records")}).encode()),
    "array.jsonl": lambda f: json.dumps(f.to_dict("records"), indent=2).encode("utf-16"),
    "windows.jsonl": lambda f: lines(f).replace("\n", "\r\n\r\n").encode("cp1252"),
    "rows.feather": lambda f: f.to_feather(buffer := io.BytesIO()) or buffer.getvalue(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_form_reads_as_the_clean_file(kind):
    make, read = KINDS[kind]
    frame = make()
    frame.to_parquet("clean.parquet")
    clean = read("clean.parquet")
    for name, save in FORMS.items():
        Path(name).write_bytes(save(frame))
        assert read(name) == clean, name


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Où est la gare ? Ça dépend… naïve café"),
        ("cp1252", "It’s “fine” – really"),
        ("cp1250", "Zażółć gęślą jaźń, proszę państwa, ile kosztuje bilet?"),
        ("cp1254", "Bu bilet ne kadar? Lütfen istasyona giden yolu gösterin, teşekkür ederim, ağabey ışık"),
        ("cp1251", "Сколько стоит этот билет до города и обратно?"),
        ("cp932", "この切符はいくらですか。駅までの道を教えてください。"),
        ("gb18030", "这张票多少钱？请告诉我去车站的路。"),
    ],
)
@pytest.mark.parametrize("separator", ["\n", ","])
def test_windows_encodings_are_read_and_named(encoding, text, separator):
    plain = json.dumps({"prompt": "x" * 3000}) + separator  # so that the first MiB tells nothing
    Path("rows.json").write_bytes(f'[{plain * 400}{{"prompt": "{text}"}}]'.encode(encoding))
    options = FileOptions()
    assert records("rows.json", options)[-1] == {"prompt": text}
    (warning,) = options.warnings
    assert "rows.json is not UTF-8" in warning
    assert "data.encoding" in warning


@pytest.mark.parametrize(
    "text",
    [
        "é \x00\x01\x02\x1b[0m",
        "\x00".join("a cell of UTF-16") * 20,
        "\x00".join("une cellule abîmée") * 20,
        "x+AGEAYg- ~{<:Ky2;S{#~} \x1b$B",
        "<meta charset=windows-1251> é",
        "ID3 é",
        "GIF89a é",
        "%PDF-1.4 é",
    ],
)
def test_utf_8_is_read_as_that_whatever_it_holds(text):
    Path("rows.csv").write_bytes(f"prompt\n{text}\n".encode())
    options = FileOptions()
    assert records("rows.csv", options) == [{"prompt": text}]
    assert not options.warnings


@pytest.mark.parametrize("kind", KINDS)
def test_a_named_encoding_is_used_in_place_of_a_guess(kind):
    make, read = KINDS[kind]
    frame = make().replace({"€": "EUR", "[“”]": ""}, regex=True)
    frame.to_parquet("clean.parquet")
    Path("mainframe.csv").write_bytes(csv(frame).encode("cp500"))  # EBCDIC, which is never guessed
    assert read("mainframe.csv", encoding="cp500") == read("clean.parquet")
    with pytest.raises(UsageError):
        read("mainframe.csv")


def test_a_named_encoding_gives_no_warning_and_utf_8_may_have_its_mark():
    for named, written in (("mac_roman", "mac_roman"), ("UTF8", "utf-8-sig")):
        Path("rows.csv").write_bytes("prompt\nnaïve café".encode(written))
        options = FileOptions(named)
        assert records("rows.csv", options) == [{"prompt": "naïve café"}]
        assert not options.warnings


@pytest.mark.parametrize("data", [MarketData, TransitionData, SQLData, SymbolicData, TraderData])
@pytest.mark.parametrize("name", ["cp9999", "hex", ""])
def test_an_unknown_encoding_is_refused_at_once(data, name):
    with pytest.raises(UsageError, match=f"data.encoding: '{name}' is not a known text encoding"):
        data(encoding=name)


def test_a_stray_byte_in_utf_8_is_named_and_spoils_no_other_line():
    line = '{"prompt": "très élevé"}\n'.encode()
    stray = '{"prompt": "é"}'.encode("cp1252")
    Path("long.jsonl").write_bytes(line * 10_000 + stray)
    with pytest.raises(UsageError, match="line 10001 mixes two encodings"):
        records("long.jsonl")
    Path("short.jsonl").write_bytes(line + stray)
    with pytest.raises(UsageError, match="line 2 mixes two encodings"):
        records("short.jsonl")


def test_a_table_with_a_stray_byte_keeps_its_other_letters_and_says_so():
    cut_off = "Geschäft".encode()[:6]  # as a database shortens a note, in the midst of a letter
    Path("rows.csv").write_bytes("offer,note\nPrämie,a\nRückruf,".encode() + cut_off + b"\n")
    options = FileOptions()
    assert read_table("rows.csv", options).frame["offer"].tolist() == ["Prämie", "Rückruf"]
    (warning,) = options.warnings
    assert "rows.csv has bytes that are not utf-8" in warning
    assert "data.encoding" in warning


def damaged(content, rng):
    """Replace a few bytes, or all from some point on. Return the result, and the share of it before the damage."""
    content = bytearray(content)
    at = rng.randrange(len(content))
    intact = at / len(content)
    content[at : at + rng.choice([1, 9, 9999])] = rng.randbytes(rng.randrange(4))
    return content, intact


@pytest.mark.parametrize("name", ["windows.csv", "array.jsonl", "rows.csv.zip", "rows.feather", "rows.xlsx"])
@pytest.mark.parametrize("kind", ["text", "log"])
def test_a_damaged_file_is_read_or_is_refused_in_one_line_that_names_it(kind, name):
    rng = random.Random(0)
    make, read = KINDS[kind]
    content = FORMS[name](make())
    for attempt in range(24):
        file = Path(f"{attempt}{name}")
        file.write_bytes(damaged(content, rng)[0])
        try:
            read(str(file))
        except UsageError as error:
            refusal = str(error)
        else:
            continue
        assert file.name in refusal
        assert len(refusal.splitlines()) == 1
        assert len(refusal) < 500


@pytest.mark.parametrize("name", ["windows.csv", "windows.jsonl", "array.jsonl"])
def test_a_damaged_file_that_is_read_keeps_the_rows_before_the_damage(name):
    rng = random.Random(0)
    content = FORMS[name](pd.DataFrame({"prompt": [f"p{n:03}" for n in range(100)], "completion": "yes"}))
    compared = 0
    for _ in range(60):
        changed, intact = damaged(content, rng)
        Path(name).write_bytes(changed)
        try:
            prompts = read_table(name, FileOptions()).frame.get("prompt", [])
        except UsageError:
            continue
        kept = max(0, int(100 * intact) - 2)  # the header and the damaged row take up the other two
        assert list(prompts[:kept]) == [f"p{n:03}" for n in range(kept)]
        compared += kept
    assert compared > 100


def test_numbered_columns_read_in_the_order_of_their_numbers():
    frame = logs.table(logs.episodes(count=20)).assign(**{f"obs_{i}": float(i) for i in range(3, 12)})
    frame.to_csv("clean.csv", index=False)
    frame[sorted(frame.columns, reverse=True)].to_csv("reordered.csv", index=False)
    assert fingerprint(TransitionData("reordered.csv")) == fingerprint(TransitionData("clean.csv"))


@pytest.mark.parametrize(("shown", "dialect"), [("${:,.2f}", {}), ("{:.2f} €", {"sep": ";", "decimal": ","})])
def test_prices_may_carry_a_currency(shown, dialect):
    (frame := markets.table(400)).to_csv("clean.csv", index=False)
    prices = frame["price"].map(shown.format).str.replace(".", dialect.get("decimal", "."))
    frame.assign(price=prices).to_csv("shown.csv", index=False, **dialect)
    assert KINDS["market"][1]("shown.csv") == KINDS["market"][1]("clean.csv")


@pytest.mark.parametrize(
    ("line", "cause"), [("// mine", "a comment"), ("```json", "a code fence"), ('{"text": "b",}', "trailing comma")]
)
def test_json_as_people_type_it_has_its_fault_named(line, cause):
    Path("rows.jsonl").write_text(f'{{"text": "a"}}\n{line}')
    with pytest.raises(UsageError, match=f"line 2 is not valid JSON.*{cause}"):
        records("rows.jsonl")


@pytest.mark.parametrize("kind", ["text", "market"])
def test_a_code_fence_around_a_csv_is_named(kind):
    make, read = KINDS[kind]
    Path("rows.csv").write_text(f"```csv\n{csv(make())}```\n")
    with pytest.raises(UsageError, match="line 1 is a code fence"):
        read("rows.csv")


@pytest.mark.parametrize("as_dates", [False, True])
def test_a_row_of_totals_below_a_market_is_left_out_and_counted(as_dates):
    frame = markets.table(400)
    frame = frame.assign(time=pd.to_datetime(frame["time"], unit="s")) if as_dates else frame
    Path("totals.csv").write_text(f"{csv(frame)}Total,,,,{frame['signal'].sum()},\n")
    data = markets.load("totals.csv")
    assert fingerprint(data) == fingerprint(markets.load(frame))
    assert (1, "totals.csv, line 402") in [(entry.count, entry.first) for entry in data.account().dropped]
