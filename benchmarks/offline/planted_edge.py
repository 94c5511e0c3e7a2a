"""How much of a small edge `iql.yaml` finds, and how often it sees one that is not there.

python benchmarks/run.py planted_edge linear product moving --seeds 100 103
python benchmarks/run.py planted_edge fair flat trend --seeds 100 114

Other flags go to `fit`. A share is the expected Sharpe ratio on the test rows, from their true probabilities, over that
of a trader who knows them and sizes each stake freely.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.cli import main
from litpolicy.datamodules import MarketData
from litpolicy.tasks.market.scoring.logistic import logistic_trader

from harness.processes import report_of

FEATURES = ["a", "b", "c", "d", "e"]


def markets(kind, rows, rng):
    """Return a table of markets with five features, and each row's probability of Up."""
    x = rng.normal(size=(rows, 5))
    weights = rng.normal(size=5)
    first, second = rng.choice(5, 2, replace=False)
    z = x[:, first] * x[:, second] if kind == "product" else x @ weights / np.linalg.norm(weights)
    mid = rng.uniform(0.25, 0.75, rows).round(2) if kind == "moving" else np.full(rows, 0.5)
    probability = mid + (0 if kind == "fair" else 0.08 * np.tanh(z))
    table = pd.DataFrame(x, columns=FEATURES).assign(up_ask=mid + 0.01, down_ask=1.01 - mid)
    return table.assign(outcome=np.where(rng.random(rows) < probability, "up", "down")), probability


def bars(kind, rows, rng):
    """Return a random walk that either drifts upwards, or has quiet spells in which many bars are flat."""
    move = rng.normal(0.2 if kind == "trend" else 0, 1, rows) / 1000
    is_quiet = np.repeat(rng.random(rows // 100 + 1) < 0.4, 100)[:rows]
    if kind == "flat":
        move[is_quiet & (rng.random(rows) < 0.5)] = 0
    price = 100 * np.exp(np.cumsum([0, *move]))
    return pd.DataFrame({"open": price[:-1], "close": price[1:], "volume": rng.lognormal(size=rows)}), None


def share_of_best(table, probability, test_rows, row, is_up, stake):
    def moments(rows, up):
        ask = np.where(up, table["up_ask"].to_numpy()[rows], table["down_ask"].to_numpy()[rows])
        cost = ask + 0.07 * ask * (1 - ask)
        chance = np.where(up, probability[rows], 1 - probability[rows])
        return chance / cost - 1, chance * (1 - chance) / cost**2

    best = sum((mean.clip(0) ** 2 / variance).sum() for mean, variance in (moments(test_rows, up) for up in (1, 0)))
    mean, variance = moments(row, is_up)
    return (stake * mean).sum() / np.sqrt((stake**2 * variance).sum() * best) if len(row) else 0.0


def logistic_share(file, table, probability):
    data = MarketData(str(file), known_at_decision=FEATURES)
    prepared = data.splits.prepared
    rows = prepared.ready_rows("test")
    trader = logistic_trader(prepared)
    action = np.array([trader(row, ()) for row in rows])
    return share_of_best(table, probability, rows, rows[action > 0], action[action > 0] <= 3, 1.0)


def run(kind, seed, rows, flags, folder):
    make = bars if kind in ("flat", "trend") else markets
    table, probability = make(kind, rows, np.random.default_rng([seed, *kind.encode()]))
    file = folder / "table.parquet"
    table.assign(time=pd.date_range("2025-01-01", periods=rows, freq="5min")).to_parquet(file)
    known = [f"--data.known_at_decision={json.dumps(FEATURES)}"] if make is markets else []
    line = ["fit", "--config=iql.yaml", f"--data.path={file}", f"--seed_everything={seed}", *known, *flags]
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        main([*line, f"--trainer.default_root_dir={folder}", "--name=run"])
    seconds = time.perf_counter() - start
    report = report_of(folder / "run/version_0")
    results = report["results"]
    test_rows = np.arange(rows - report["dataset"]["splits"]["test"]["rows"], rows)
    trades = pd.read_csv(folder / "run/version_0/trades.csv")
    text = f"{kind} {seed}: {results['verdict']} ({results['doubt']}), evidence {results['val']['evidence']:.1f}, "
    text += f"trades {len(trades) / len(test_rows):.0%} of the rows, {len(results['inputs'])} inputs, "
    text += f"{results.get('candidate')}, update {report['best_update']}, {seconds:.0f} s"
    if kind in ("linear", "product", "moving"):
        placed = (trades["row"].to_numpy(int), trades["side"] == "up", trades["stake"].to_numpy())
        ours = share_of_best(table, probability, test_rows, *placed)
        text += f"; share {ours:.0%}, logistic {logistic_share(file, table, probability):.0%}"
    print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="+", choices=["linear", "product", "moving", "fair", "flat", "trend"])
    parser.add_argument("--seeds", nargs=2, type=int, default=[100, 103], help="the first, and one past the last")
    parser.add_argument("--rows", type=int, default=60_000)
    arguments, flags = parser.parse_known_args()
    for seed in range(*arguments.seeds):
        for kind in arguments.kinds:
            with tempfile.TemporaryDirectory() as folder:
                run(kind, seed, arguments.rows, flags, Path(folder))
