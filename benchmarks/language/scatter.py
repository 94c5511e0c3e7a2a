"""What formula.yaml makes of scatter: short tables of a power law, and tables of nothing but noise.

python benchmarks/run.py scatter [--jobs 2]

A short table has 18 points with 15% of scatter. A table of noise has 15 to 500 rows and 1 to 5 inputs.
"""

import argparse
import json
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from harness.processes import trained

FIRST_SEED = 1000  # no setting was chosen on these
POWER_LAW = re.compile(r"\([^()]+\) ([*/]) (sqrt\(x_1\)|x_1( \*\* \S+)?)")


def short_table(number):
    rng = np.random.default_rng(FIRST_SEED + number)
    x = 10 ** rng.uniform(1.7, 2.6, 18)
    exponent = (3.7, 2.5, -1.3, 1.5, 0.75)[number % 5]
    return f"power {exponent}", pd.DataFrame({"x": x, "y": 50 * x**exponent * (1 + 0.15 * rng.normal(size=18))})


def noise_table(number):
    rng = np.random.default_rng(FIRST_SEED + number)
    rows, inputs = (15, 20, 30, 60, 150, 500)[number % 6], 1 + number % 5
    kind = ("normal", "uniform", "lognormal", "exponential")[number % 4]
    table = pd.DataFrame(rng.uniform(1, 5, (rows, inputs)), columns=list("abcde")[:inputs])
    return f"{kind}, {rows} by {inputs}", table.assign(y=getattr(rng, kind)(size=rows))


def best_formula(named):
    name, table = named
    with tempfile.TemporaryDirectory() as scratch:
        table.to_csv(path := Path(scratch, "table.csv"), index=False)
        line = "--config=formula.yaml", f"--data.path={path}", "--data.control=false"
        with trained(*line, env={"OMP_NUM_THREADS": "1"}) as (run, seconds, _):
            best = json.loads((run / "export/expressions.json").read_text())["expressions"][0]
    print(f"| {name} | {seconds:.0f} s | {best['formula']} |", flush=True)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="searches that run at once")
    print("| Table | Time | Formula |\n|---|---|---|")
    with ThreadPoolExecutor(parser.parse_args().jobs) as pool:
        short = list(pool.map(best_formula, map(short_table, range(10))))
        noise = list(pool.map(best_formula, map(noise_table, range(20))))
    print(f"A power law on {sum(bool(POWER_LAW.fullmatch(best['expression'])) for best in short)} of 10 short tables.")
    print(f"A formula on {sum(best['size'] > 1 for best in noise)} of 20 tables of noise.")


if __name__ == "__main__":
    main()
