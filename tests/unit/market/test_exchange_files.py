"""What exchanges' APIs return gives the transitions of the clean table, or a refusal that says what to do."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from litpolicy.datamodules import PositionData
from litpolicy.errors import UsageError
from support.tables.markets import START, bars_at, load, table

BARS = bars_at(START + 300 * np.arange(400))
LETTERS = BARS.rename(columns=lambda name: name[0])
KRAKEN = BARS.assign(vwap=((BARS["high"] + BARS["low"]) / 2).round(2), count=np.arange(400) % 7 + 1)
BINANCE = BARS.assign(
    time=BARS["time"] * 1000,
    close_time=BARS["time"] * 1000 + 299_999,
    quote_volume=BARS["volume"] * 2000,
    count=KRAKEN["count"],
    taker_buy_volume=BARS["volume"] // 2,
    taker_buy_quote_volume=BARS["volume"] * 1000,
    ignore=0,
).rename(columns={"time": "open_time"})


def arrays(frame, order=None):
    return frame[order.split() if order else frame.columns].astype(object).to_numpy().tolist()


def quoted(rows):
    return [[time, *map(str, others)] for time, *others in rows]


def saved(content):
    Path("api.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return "api.json"


def transitions(data):
    prepared = data.splits.prepared
    market = prepared.market
    columns = [values.tolist() for values in market.columns.values()]
    return market.time.tolist(), market.outcome.tolist(), market.up_ask.tolist(), sorted(columns), prepared.splits


def warned(data):
    return " ".join(data.splits.prepared.settings.file_options.warnings)


def suggested(refusal):
    return dict(re.findall(r"--data\.columns\.(\w+) (\w+)", str(refusal.value)))


KRAKEN_ROWS = quoted(arrays(KRAKEN, "time open high low close vwap volume count"))
RESPONSES = {
    "plain": (arrays(BARS), BARS),
    "a row a line": ("".join(f"{json.dumps(row)}\n" for row in arrays(BARS)), BARS),
    "binance": (quoted(arrays(BINANCE)), BINANCE),
    "coinbase": (arrays(BARS, "time low high open close volume")[::-1], BARS),
    "kucoin": ({"code": "200000", "data": quoted(arrays(BARS, "time open close high low volume"))[::-1]}, BARS),
    "bybit": ({"retCode": 0, "result": {"symbol": "ETHUSDT", "list": arrays(BARS.astype(str))[::-1]}}, BARS),
    "gate": (
        quoted(arrays(BARS.assign(turnover=BARS["volume"] * 2000), "time turnover close high low open volume")),
        BARS.assign(turnover=BARS["volume"] * 2000),
    ),
    "kraken": ({"error": [], "result": {"XETHZUSD": KRAKEN_ROWS, "last": START}}, KRAKEN),
    "letters": ({"ticker": "ETH", "results": LETTERS.to_dict("records")}, BARS),
    "lists of columns": ({"s": "ok", **LETTERS.to_dict("list")}, BARS),
    "pandas' split": (BARS.to_json(orient="split", index=False), BARS),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_candles_read_as_the_clean_table(name):
    response, clean = RESPONSES[name]
    data = load(saved(response))
    assert transitions(data) == transitions(load(clean))
    roles = data.splits.prepared.reading.roles
    for role in ("open", "high", "low", "close", "volume"):
        assert data.splits.prepared.market.columns[roles[role]].tolist() == BARS[role].tolist()


def test_positions_read_candles_too_and_the_order_is_stated():
    BARS.to_csv("bars.csv", index=False)
    path = saved(RESPONSES["coinbase"][0])
    packed, clean = (PositionData(name, cost_bps=5, history_length=3).describe() for name in (path, "bars.csv"))
    assert packed["splits"] == clean["splits"]
    assert "taken to be time, low, high, open, close, volume" in warned(load(path))


def test_an_open_that_cannot_be_told_from_the_close_is_asked_about():
    scattered = BARS.sample(frac=1, random_state=0).assign(time=BARS["time"].to_numpy())
    path = saved(arrays(scattered, "time low high open close volume"))
    with pytest.raises(UsageError, match="do not show which of column_4 and column_5 is the open") as refusal:
        load(path)
    assert transitions(load(path, columns=suggested(refusal)))[:2] == transitions(load(scattered))[:2]
    assert transitions(load(saved(arrays(scattered)))) == transitions(load(scattered))  # the usual order is trusted


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"prices": [[START, 1.5]], "total_volumes": [[START, 9]]}, "several lists of rows: prices, total_volumes"),
        ([[START, 1, 2], [START, 1]], "row 2 has 2 values, and the first row has 3"),
        ([[START, 1], {"t": START}], "both objects and arrays"),
        (json.dumps(arrays(BARS))[:-1], "cut off"),
    ],
)
def test_a_response_that_is_no_table_is_refused(response, cause):
    with pytest.raises(UsageError, match=cause):
        load(saved(response))


@pytest.mark.parametrize("names", [("up_ask", "down_ask"), ("yes_ask_cents", "no_ask_cents")])
def test_asks_in_cents_read_as_the_clean_table_and_the_unit_is_stated(names):
    clean = table()
    cents = clean.assign(**{side: (100 * clean[side]).round().astype(int) for side in ("up_ask", "down_ask")})
    data = load(cents.rename(columns=dict(zip(("up_ask", "down_ask"), names, strict=True))))
    assert "read as cents" in warned(data)
    assert transitions(data) == transitions(load(clean))


def test_among_cents_a_row_in_dollars_is_no_bargain():
    frame = table().assign(up_ask=51.0, down_ask=52.0)
    frame.loc[100, ["up_ask", "down_ask"]] = 0.51, 0.52
    frame.loc[101, ["up_ask", "down_ask"]] = 0.5, 99.7
    market = load(frame).splits.prepared.market
    assert (len(market), sorted(set(market.up_ask))) == (399, [0.005, 0.51])


@pytest.mark.parametrize("asks", [(1.9, 1.95), (51, 0.52), (5100, 5200)])
def test_other_units_are_not_taken_for_cents(asks):
    with pytest.raises(UsageError, match="not a price strictly between 0 and 1"):
        load(table().assign(up_ask=asks[0], down_ask=asks[1]))


def test_payouts_in_cents_are_no_asks():
    frame = table()
    won = 100 * (frame["outcome"] == "up")
    assert "payout" in warned(load(frame.assign(up_ask=won, down_ask=100 - won)))


def test_a_price_history_is_told_what_it_lacks():
    path = saved({"history": [{"t": time, "p": price / 1e4} for time, price in arrays(BARS, "time close")]})
    with pytest.raises(UsageError, match=r"no outcome to bet on. It has: t, p. .*up_ask.*positions.yaml") as refusal:
        load(path)
    assert suggested(refusal) == {"close": "p"}
    with pytest.raises(UsageError, match="no close column") as refusal:
        PositionData(path, cost_bps=5).setup("fit")
    assert PositionData(path, cost_bps=5, columns=suggested(refusal), history_length=3).describe()["splits"]


@pytest.mark.parametrize(
    ("clean", "names"),
    [
        (BARS, {"time": "zeit", "open": "erster", "high": "hoch", "low": "tief", "close": "schluss"}),
        (table().drop(columns="price"), {"outcome": "ergebnis"}),
    ],
)
def test_a_refusal_suggests_the_flags_that_read_the_table(clean, names):
    with pytest.raises(UsageError, match="It has: ") as refusal:
        load(clean.rename(columns=names))
    assert suggested(refusal) == names
    assert transitions(load(clean.rename(columns=names), columns=names)) == transitions(load(clean))
