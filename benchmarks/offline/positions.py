"""How much of the best no-trade band's return `positions.yaml` earns, and how often it sees an edge in a random walk.

python benchmarks/run.py positions column hidden costly cheap short panel --seeds 100 103
python benchmarks/run.py positions column --seeds 100 103 --model.gamma 0
python benchmarks/run.py positions walk --seeds 100 140

Other flags go to `fit`. A share is what the positions of `predict` are expected to earn after costs on fresh bars, over
the same for the best band. That is on the true signal or, where no column has it, on its Kalman filter.
"""

import argparse
import contextlib
import io
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from litpolicy.cli import main

from harness.processes import report_of

FRESH_ROWS = 100_000


@dataclass(frozen=True)
class Problem:
    """Bars whose expected move is `edge` times a signal of unit variance, plus `drift`. All is in volatilities."""

    persistence: float = 0.97
    edge: float = 0.1
    cost: float = 0.3
    rows: int = 40_000
    volatility: float = 0.002
    step: str = "5min"
    is_hidden: bool = False
    drift: float = 0.0
    assets: int = 1

    @property
    def cost_bps(self):
        return round(1e4 * self.cost * self.volatility, 6)

    def bars(self, rows, rng, symbol="A"):
        """Return a table with four idle columns, two of them slow, and each bar's signal."""
        slow = lfilter([np.sqrt(1 - self.persistence**2)], [1, -self.persistence], rng.normal(size=(3, rows)))
        move = self.volatility * (self.drift + self.edge * np.append(0, slow[0, :-1]) + rng.normal(size=rows))
        close = 100 * np.cumprod(1 + move)
        table = pd.DataFrame({"time": pd.date_range("1990-01-01", periods=rows, freq=self.step), "symbol": symbol})
        table = table.assign(open=np.append(100, close[:-1]), close=close, volume=rng.lognormal(size=rows))
        table = table.assign(a=slow[1], b=slow[2], c=rng.normal(size=rows), d=rng.normal(size=rows))
        return (table if self.is_hidden else table.assign(signal=slow[0])), slow[0]

    def training_table(self, rng):
        """Each further asset starts later than the one before, and has from half to twice the volatility."""
        tables = []
        for number in range(self.assets):
            asset = replace(self, volatility=self.volatility * (2 ** rng.uniform(-1, 1) if number else 1))
            tables.append(asset.bars(self.rows, rng, f"S{number}")[0][number * self.rows // (4 * self.assets) :])
        return pd.concat(tables)

    def best_forecast(self, table, signal):
        if not self.is_hidden:
            return signal
        variance = 1.0  # of the signal before a bar's move is seen
        for _ in range(5000):
            gain = variance * self.edge / (variance * self.edge**2 + 1)
            variance = self.persistence**2 * variance * (1 - gain * self.edge) + 1 - self.persistence**2
        moves = (table["close"] / table["open"] - 1).to_numpy() / self.volatility - self.drift
        return lfilter([self.persistence * gain], [1, -self.persistence * (1 - gain * self.edge)], moves)

    def share(self, forecast, position):
        """Compare the expected return of some positions after costs with that of the best band."""

        def earned(position):
            return np.mean(position * self.edge * forecast - self.cost * np.abs(np.diff(position, prepend=0)))

        side = pd.Series(np.sign(forecast))
        widths = np.linspace(0, 2, 41) * forecast.std()
        bands = (side.where(np.abs(forecast) > width).ffill().fillna(0).to_numpy() for width in widths)
        return earned(position) / max(map(earned, bands))


PROBLEMS = {
    "column": Problem(),
    "hidden": Problem(persistence=0.99, edge=0.15, rows=60_000, is_hidden=True),
    "costly": Problem(persistence=0.99, cost=1.5, volatility=0.0005, step="1min"),
    "cheap": Problem(persistence=0.9, cost=0.05, volatility=0.005, step="1h"),
    "short": Problem(persistence=0.98, edge=0.2, cost=0.2, rows=6000, volatility=0.01, step="4h"),
    "panel": Problem(rows=4000, volatility=0.01, step="4h", assets=12),
    "walk": Problem(edge=0, cost=0.02, rows=20_000),
    "drift": Problem(edge=0, cost=0.02, rows=20_000, drift=0.08),
}


def quietly(*line):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        main(list(line))


def run(name, seed, flags, folder):
    problem = PROBLEMS[name]
    rng = np.random.default_rng([seed, *name.encode()])
    problem.training_table(rng).to_parquet(folder / "bars.parquet", index=False)
    data = f"--data.path={folder / 'bars.parquet'}", f"--data.cost_bps={problem.cost_bps}"
    place = f"--trainer.default_root_dir={folder}", "--name=run"
    start = time.process_time()
    quietly("fit", "--config=positions.yaml", *data, f"--seed_everything={seed}", *place, *flags)
    seconds = time.process_time() - start
    results = report_of(folder / "run/version_0")["results"]
    text = f"{name} {seed}: {results['verdict']} ({results['doubt']}), evidence {results['val'].get('evidence', 0):.1f}"
    text += f", {results['test']['trades']:.0f} trades in the test, {seconds:.0f} s of CPU"
    if problem.edge:
        fresh, signal = problem.bars(FRESH_ROWS, rng)
        fresh.to_parquet(folder / "fresh.parquet")
        files = f"--data.path={folder / 'fresh.parquet'}", f"--output={folder / 'positions.parquet'}"
        quietly("predict", f"--config={folder / 'run/version_0/config.yaml'}", *files)
        position = pd.read_parquet(folder / "positions.parquet")["position"].to_numpy()
        text += f"; share {problem.share(problem.best_forecast(fresh, signal), position):.1%}"
    print(text, flush=True)
    return results["verdict"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("problems", nargs="+", choices=list(PROBLEMS))
    parser.add_argument("--seeds", nargs=2, type=int, default=[100, 103], help="the first, and one past the last")
    arguments, flags = parser.parse_known_args()
    for name in arguments.problems:
        verdicts = []
        for seed in range(*arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                verdicts.append(run(name, seed, flags, Path(folder)))
        print(f"{name}: edge in {verdicts.count('edge')} of {len(verdicts)}")
