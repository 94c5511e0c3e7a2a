"""A table gives the same numbers however it is written, or a message that names the key which decides."""

import csv
import io
import random
import re
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.files import FileOptions
from litpolicy.data.readers.tables import read_table
from litpolicy.datamodules import MarketData, SymbolicData, TransitionData
from litpolicy.errors import UsageError
from support.tables.markets import bars_at, load

BAR = ["open", "high", "low", "close", "volume"]
BARS = bars_at(pd.date_range("2024-12-22", periods=400, freq="h", tz="UTC"))
DAYS = bars_at(pd.bdate_range("2023-01-02", periods=400, tz="UTC"))


def read_bars(data):
    """The times and the five numbers of each bar, as the market has them."""
    market = data.splits.prepared.market
    return np.column_stack([market.time, *(market.columns[data.splits.schema.roles[role]] for role in BAR)])


def expected_bars(frame):
    return np.column_stack([frame["time"].dt.as_unit("ns").astype("int64"), frame[BAR]])


def epoch(frame, unit):
    return frame["time"].dt.as_unit(unit).astype("int64")


def text(frame, time_format=None, **options):
    return frame.to_csv(**{"index": False, "date_format": time_format, **options})


# One table in many dialects

DATES = ("%Y-%m-%d", "%Y.%m.%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d-%b-%y")
CLOCKS = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p", "%I-%p", "%H:%M:%S+00:00")
MARKS = [(".", group) for group in ("", ",", "'", " ", "indian")] + [(",", g) for g in ("", ".", " ", "\u00a0")]


def spelled(value, decimals, decimal, group):
    whole, _, fraction = f"{value:,.{decimals}f}".partition(".")
    if group == "indian":
        whole = re.sub(r"(\d)(?=(\d\d)*\d{3}$)", r"\1,", whole.replace(",", ""))
    else:
        whole = whole.replace(",", group)
    return whole + decimal + fraction if decimals else whole


TIME_FORMATS = [*product(DATES, CLOCKS), "s", "ms", "us", "ns"]


def time_columns(frame, time_format, rng):
    if isinstance(time_format, str):
        return {"Timestamp": epoch(frame, time_format).astype(str)}
    date, clock = map(frame["time"].dt.strftime, time_format)
    return {"Date": date, "Time": clock} if rng.random() < 1 / 3 else {"Date": date + " " + clock}


def in_a_dialect(frame, time_format, marks, decimals, rng):
    columns = time_columns(frame, time_format, rng)
    times = len(columns)
    for name in BAR:
        columns[name.title()] = [spelled(value, 0 if name == "volume" else decimals, *marks) for value in frame[name]]
    names = list(columns)
    tickers = ["Ticker", *[""] * (times - 1), *["MÖBEL"] * 5]
    headers = [[], [names], [["Börsenkurse für März"], [], names], [names, tickers]]
    if times == 1:
        headers.append([["Price", *names[1:]], tickers, [names[0], *[""] * 5]])
    rows = list(zip(*columns.values(), strict=True))
    rows = rng.choice([rows, rows[::-1], rng.sample(rows, len(rows))])
    header = rng.choice(headers)
    delimiter = rng.choice(",;\t|" if header[1:] else ",;\t| ")
    if delimiter == "," and marks == (",", ".") and not decimals:
        delimiter = ";"  # between commas, a bare 1.234 is a decimal by every convention
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator=rng.choice(["\n", "\r\n"])).writerows(header + rows)
    return stream.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def test_every_dialect_gives_the_same_numbers_or_a_message():
    """Each format of times, and each of numbers twice, with a header, delimiter, order and encoding at random."""
    cases = [(time_format, "7h") for time_format in TIME_FORMATS]
    cases += [((date, "%H:%M"), "2h") for date in DATES[4:]]  # these end before the 13th of the month
    number_formats = cycle(product(MARKS, [0, 2, 3]))
    doubted = []
    for seed, ((time_format, step), (marks, decimals)) in enumerate(zip(cases, number_formats, strict=False)):
        frame = bars_at(pd.date_range("2024-03-01", periods=100, freq=step, tz="UTC"), seed)
        frame[BAR] = frame[BAR].round(decimals)
        Path("bars.txt").write_bytes(in_a_dialect(frame, time_format, marks, decimals, random.Random(seed)))
        try:
            data = load("bars.txt")
            doubts = [warning for warning in data.warnings if "data.decimal" in warning]
        except UsageError as error:
            doubts = [str(error)]
        if not doubts:
            np.testing.assert_array_equal(read_bars(data), expected_bars(frame), f"seed {seed}")
            continue
        key = re.match(r"bars.txt, line \d+: .* [Ss]et data\.(decimal|time_format)", doubts[0])[1]
        assert step == "2h" if key == "time_format" else decimals != 2, doubts[0]
        doubted.append(key)
    assert set(doubted) == {"decimal", "time_format"}
    assert len(doubted) <= len(cases) * 2 // 15


# What exporters write


def klines(unit="ms", header=False):
    opens = epoch(BARS, unit)
    frame = BARS.assign(time=opens, close_time=opens + (opens[1] - opens[0] - 1))
    frame = frame.assign(quote_volume=1.5, count=7, taker_buy_volume=2.5, taker_buy_quote_volume=3.5, ignore=0)
    return text(frame.rename(columns={"time": "open_time"}), header=header).splitlines(keepends=True)


def with_ticker(ticker="ZZZZ", first=0, index="Date"):
    frame = DAYS.set_index("time").rename_axis(index).rename(columns=str.title).sort_index(axis=1)
    frame.columns = pd.MultiIndex.from_product([frame.columns, [ticker]], names=["Price", "Ticker"])
    return frame.swaplevel(axis=1) if first else frame


def split_time(frame, date, clock):
    times = pd.DataFrame({"date": frame["time"].dt.strftime(date), "time": frame["time"].dt.strftime(clock)})
    return times.join(frame[BAR])


def investing(decimal=".", group=","):
    shown = DAYS[["time", "close", "open", "high", "low"]].set_axis(["Date", "Price", "Open", "High", "Low"], axis=1)
    for name in shown.columns[1:]:
        shown[name] = [spelled(value, 2, decimal, group) for value in shown[name]]
    shown["Vol."] = [spelled(value / 1000, 2, decimal, group) + "K" for value in DAYS["volume"]]
    shown["Change %"] = [spelled(value, 2, decimal, "") + "%" for value in DAYS["close"] - DAYS["open"]]
    return text(shown[::-1], "%m/%d/%Y" if decimal == "." else "%d.%m.%Y", quoting=csv.QUOTE_ALL)


EXPORTS = {
    "yfinance": (DAYS, lambda: with_ticker().to_csv()),
    "yfinance by ticker": (DAYS, lambda: with_ticker(first=1).to_csv()),
    "yfinance, numbered ticker": (DAYS, lambda: with_ticker("7203").to_csv()),
    "yfinance, two rows": (DAYS, lambda: with_ticker(index=None).to_csv()),
    "yfinance, index reset": (DAYS, lambda: text(with_ticker().reset_index())),
    "yfinance, no header": (DAYS, lambda: with_ticker().to_csv(header=False)),
    "MetaTrader 4": (BARS, lambda: text(split_time(BARS, "%Y.%m.%d", "%H:%M"), header=False)),
    "MetaTrader 5": (
        BARS,
        lambda: text(split_time(BARS, "%Y.%m.%d", "%H:%M:%S").rename(columns=lambda n: f"<{n.upper()}>"), sep="\t"),
    ),
    "Stooq": (BARS, lambda: text(split_time(BARS, "%Y%m%d", "%H%M%S"))),
    "HistData": (BARS, lambda: text(BARS, "%Y%m%d %H%M%S", sep=";", header=False)),
    "Dukascopy": (BARS, lambda: text(BARS.rename(columns={"time": "Gmt time"}), "%d.%m.%Y %H:%M:%S.000")),
    "Binance": (BARS, lambda: "".join(klines())),
    "Binance, header": (BARS, lambda: "".join(klines(header=True))),
    "Binance, a change of unit": (BARS, lambda: "".join(klines()[:200] + klines("us")[200:])),
    "Coinbase": (
        BARS,
        lambda: text(BARS.assign(time=epoch(BARS, "s"))[["time", "low", "high", "open", *BAR[3:]]], header=False),
    ),
    "CryptoDataDownload": (BARS, lambda: "https://example.com\n" + text(BARS[::-1], "%Y-%m-%d %I-%p")),
    "investing.com": (DAYS, investing),
    "investing.com in German": (DAYS, lambda: investing(",", ".")),
    "Nasdaq": (DAYS, lambda: text(DAYS.rename(columns={"close": "Close/Last"}), "%m/%d/%Y", float_format="$%.2f")),
    "quantmod": (DAYS, lambda: text(DAYS.set_index("time").add_prefix("ZZZZ.").reset_index(), "%b %d, %Y")),
    "no midnight": (BARS, lambda: text(BARS, "%d/%m/%Y %H:%M").replace(" 00:00", "")),
    "small pm": (BARS, lambda: text(BARS, "%m/%d/%Y %I:%M%p").lower()),
    "day numbers": (DAYS, lambda: text(DAYS.assign(time=epoch(DAYS, "s") // 86_400 + 25_569))),
    "grouped epoch": (BARS, lambda: text(BARS.assign(time=epoch(BARS, "ms").map("{:,}".format)))),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_exporters_bars(name):
    frame, write = EXPORTS[name]
    Path("bars.csv").write_text(write())
    np.testing.assert_array_equal(read_bars(load("bars.csv")), expected_bars(frame))


def test_klines_have_the_same_features_with_or_without_a_header_and_in_any_unit():
    Path("months").mkdir()
    Path("months/1.csv").write_text("".join(klines()[:150]))
    Path("months/2.csv").write_text("".join(klines(header=True)[:1] + klines("us")[150:]))
    Path("whole.csv").write_text("".join(klines()))
    whole = load("whole.csv")
    assert whole.describe()["fingerprint"] == load("months").describe()["fingerprint"]
    assert "taken to be open_time, open, high" in whole.warnings[0]


def test_a_bad_cell_does_not_turn_the_first_row_into_a_header():
    Path("bars.csv").write_text("".join(klines()).replace(",2.5,", ",#DIV/0!,", 1))
    account = load("bars.csv").account()
    assert (account.read, account.dropped[0].first) == (400, "bars.csv, line 1")


def test_numbers_that_could_be_days_or_seconds_are_named():
    frame = BARS.assign(time=range(45_000, 45_400))
    assert "day numbers" in load(frame).warnings[-1]
    assert load(frame.rename(columns={"time": "date"})).describe()["step_seconds"] == 86_400


def test_other_tables_without_a_header_are_mapped_by_number():
    BARS[["close", "time", "open"]].to_csv("bars.csv", index=False, header=False)
    with pytest.raises(UsageError, match="It has: column_1, column_2, column_3"):
        load("bars.csv")
    data = load("bars.csv", columns={"open": "column_3", "close": "column_1"})
    assert data.splits.prepared.market.columns["column_1"].tolist() == BARS["close"].tolist()


def test_several_tickers_must_be_chosen_between():
    with_ticker("A").join(with_ticker("B") * 2).to_csv("two.csv")
    with pytest.raises(UsageError, match=r"data\.columns\.open.*close_a.*close_b"):
        load("two.csv")
    assert load("two.csv", columns={"open": "open_b", "close": "close_b"}).describe()["rows"] == 400


def test_a_header_of_numbers_is_kept_and_named():
    Path("rows.csv").write_text("0,1,2\n0.5,1.5,2.5\n3.5,4.5,5.5\n")
    options = FileOptions()
    assert read_table("rows.csv", options).frame.to_dict("list")["2"] == [2.5, 5.5]
    assert "line 1 is taken to be the header" in options.warnings[0]


def test_a_first_row_with_blanks_is_no_part_of_the_header():
    Path("rows.csv").write_text("date,x\n2024-01-01,null\n2024-01-02,2\n2024-01-03,3\n")
    assert len(read_table("rows.csv", FileOptions()).frame) == 3


# Decimal marks


def column(content, name="a", file="rows.csv", **options):
    Path(file).write_text(content)
    options = FileOptions(**options)
    return read_numbers(read_table(file, options).frame[name]).tolist(), list(options.warnings)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("a;b\n65.825;6.000,00\n7.530;5,5\n", [65_825, 7530]),
        ("a\tb\n1,234\t0.5\n12,500\t1\n", [1234, 12_500]),
        ("a\tb\n1,234\t0,5\n12,500\t1\n", [1.234, 12.5]),
        ("a\tb\n1,234\t1\n1,234,567\t1\n", [1234, 1_234_567]),
        ("a;b\n1.234;1\n1.234.567;1\n", [1234, 1_234_567]),
        ("a;b\n1.234;0.125\n2.500;1\n", [1.234, 2.5]),
        ("a;b\n1.234;1.5\n2.500;1\n", [1.234, 2.5]),
        ("a;b\n1.234e+03;1\n2.500e+00;1\n", [1234, 2.5]),
        ("a,b\n1.234,1\n2.500,1\n", [1.234, 2.5]),
        ('a,b\n"1,234",1\n950,1\n', [1234, 950]),
        ('a,b\n65.825,"1,5"\n950,"2,25"\n', [65_825, 950]),
        ('a,b\n1.234,"0,1"\n0.5,"1,1"\n', [1.234, 0.5]),
        ("a;b\n" + "1.234;1\n" * 3000 + "1.234;0,5\n", [1234] * 3001),
        ("a,b\n4.96K,1\n1.2M,1\n-3B,1\n0.44%,1\n1’234.5,1\n", [4960, 1.2e6, -3e9, 0.0044, 1234.5]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_whole_file_settles_the_decimal_mark(content, values):
    assert column(content) == (values, [])


def test_numbers_that_json_holds_as_text_follow_their_file():
    assert column('{"a": "1.234", "b": "0,5"}', file="rows.jsonl") == ([1234], [])


@pytest.mark.parametrize(
    ("content", "with_point", "with_comma"),
    [("a\tb\n7\t1\n1,234\t2\n", 1234, 1.234), ("a;b\n7;1\n65.825;2\n", 65.825, 65_825)],
)
def test_a_number_that_nothing_settles_is_refused_with_both_readings(content, with_point, with_comma):
    with pytest.raises(UsageError, match=rf"line 3: .* column 'a' is {with_point} .* and {with_comma} .*data\.decimal"):
        column(content)
    assert column(content, decimal=".") == ([7, with_point], [])
    assert column(content, decimal=",") == ([7, with_comma], [])


def test_three_decimals_throughout_stay_decimals_with_a_warning():
    values, (warning,) = column("a\tb\n1.234\t1\n2.500\t2\n")
    assert values == [1.234, 2.5]
    assert "data.decimal" in warning


@pytest.mark.parametrize("data", [MarketData, TransitionData, partial(SymbolicData, rows=20)])
def test_every_reader_of_tables_obeys_the_decimal_key(data):
    frame = BARS[["time"]].assign(outcome=[0, 1, 1, 0] * 100, y=[f"1,{n:03}" for n in range(400)])
    if data is not MarketData:
        frame = frame.assign(time=range(400), obs=range(400), action=[0, 1] * 200, reward=1, terminal=frame["outcome"])
    frame.to_csv("rows.tsv", sep="\t", index=False)
    with pytest.raises(UsageError, match=r"Set data\.decimal"):
        data("rows.tsv").size("train")
    assert data("rows.tsv", decimal=",").size("train")
    with pytest.raises(UsageError, match=r"data\.decimal is '\.' or ','"):
        data("rows.tsv", decimal="comma")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("cp1250", "Spółka Śląska;wzrósł;złożenie zleceń"), ("cp1254", "İş Bankası;yükseliş;değişim ağırlığı")],
)
def test_a_tables_windows_encoding_is_detected(encoding, words):
    Path("rows.csv").write_bytes(f"a;b;c\n{words}\n".encode(encoding))
    assert read_table("rows.csv", FileOptions()).frame.iloc[0].tolist() == words.split(";")
