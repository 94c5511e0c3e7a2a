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

from litpolicy.datamodules import MarketData, SQLData, SymbolicData, TextData, TraderData, TransitionData
from litpolicy.datamodules.readers.records import read_records
from litpolicy.errors import UsageError
from litpolicy.tasks.trader.generator import trajectories
from support import logs, markets
from support.running import SMALL_IQL, fit, report

PROMPTS = ["007", "NA", "null", "1e5", "Ça coûte 5 €, très peu", "Grüße; “schön”", "two\nlines", "true"]


def fingerprint(data):
    return data.describe()["fingerprint"]


def rows(data):
    return [(e.prompt, e.completion) for e in data.examples("train", list(range(data.size("train"))))]


def points(data):
    parts = data._table[0].items()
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


KINDS = {
    "market": (lambda: markets.table(400), lambda path: fingerprint(MarketData(path, history_length=3))),
    "log": (lambda: logs.table(logs.episodes(count=20)), lambda path: fingerprint(TransitionData(path))),
    "text": (lambda: pd.DataFrame({"prompt": PROMPTS, "completion": PROMPTS[::-1]}), lambda path: rows(TextData(path))),
    "trajectories": (steps, lambda path: rows(TraderData(path))),
    "sql": (questions, lambda path: rows(SQLData(path, database="shop"))),
    "regression": (regression, lambda path: points(SymbolicData(path))),
}


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("rows.csv", content)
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
    make().to_parquet("clean.parquet")
    clean = read("clean.parquet")
    for name, save in FORMS.items():
        Path(name).write_bytes(save(make()))
        assert read(name) == clean, name


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Où est la gare ? Ça dépend… naïve café"),
        ("cp1252", "It’s “fine” – really"),
        ("cp1251", "Сколько стоит этот билет до города и обратно?"),
        ("cp932", "この切符はいくらですか。駅までの道を教えてください。"),
        ("gb18030", "这张票多少钱？请告诉我去车站的路。"),
    ],
)
def test_windows_encodings_are_read_and_named(encoding, text, caplog):
    plain = json.dumps({"prompt": "x" * 3000}) + "\n"  # so that the first MiB tells nothing
    Path("rows.jsonl").write_bytes((plain * 400 + json.dumps({"prompt": text}, ensure_ascii=False)).encode(encoding))
    assert list(read_records(Path("rows.jsonl"), ()))[-1][1] == {"prompt": text}
    assert "is not UTF-8" in caplog.text


def test_a_stray_byte_in_utf_8_is_named_and_does_not_spoil_the_rest():
    Path("rows.jsonl").write_bytes('{"prompt": "très élevé"}\n'.encode() + '{"prompt": "é"}'.encode("cp1252"))
    with pytest.raises(UsageError, match="line 2 mixes two encodings"):
        list(read_records(Path("rows.jsonl"), ()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["windows.csv", "array.jsonl", "rows.csv.zip", "rows.feather"])
def test_damaged_files_are_read_or_refused_but_never_crash(name, seed):
    rng, refusals = random.Random(seed), 0
    for kind in ("text", "log"):
        for attempt in range(8):
            content = bytearray(FORMS[name](KINDS[kind][0]()))
            at = rng.randrange(len(content))
            content[at : at + rng.choice([1, 9, 9999])] = rng.randbytes(rng.randrange(4))
            Path(f"{attempt}{kind}{name}").write_bytes(content)
            try:
                KINDS[kind][1](f"{attempt}{kind}{name}")
            except UsageError:
                refusals += 1
    assert refusals


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_people_type_it(encoding, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    markets.table(400).to_csv("my März data.csv")
    text = "# März\r\nmodel:\r\n\xa0\xa0lr: 1e-4\r\n  max_grad_norm: ~\r\ndata:\r\n  path: ~/my März data.csv\r\n"
    Path("my config.yaml").write_bytes(text.encode(encoding))
    done = report(fit(*SMALL_IQL, "--config", "my config.yaml"))
    assert (done["config"]["model"]["init_args"]["lr"], done["dataset"]["rows"]) == (1e-4, 400)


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
        list(read_records(Path("rows.jsonl"), ()))
