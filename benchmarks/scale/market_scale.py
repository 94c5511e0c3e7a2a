"""Time and memory from a table of 3.3 million rows and 20 features to the end of the first update.

python benchmarks/run.py market_scale
"""

import sys
import tempfile
from pathlib import Path

from harness.processes import ROOT, measure

ROWS, FEATURES = 3_300_000, 20
FILES = {
    "one row a market, Parquet": "one.parquet",
    "300 rows a market, Parquet": "many.parquet",
    "one row a market, CSV": "one.csv",
}


def market_table(rows, features):
    """One row for each five-minute market, with random features and no asks."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, features)), columns=[f"f{i}" for i in range(features)])
    return table.assign(time=1_000_000_200 + 300 * np.arange(rows), outcome=rng.choice(["up", "down"], rows))


def write_tables(folder):
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    table = market_table(ROWS, FEATURES)
    table.to_parquet(folder / "one.parquet")
    pyarrow.csv.write_csv(pa.Table.from_pandas(table.round(5)), folder / "one.csv")
    market = np.arange(ROWS) // 300
    outcome = table["outcome"].to_numpy()[market]
    table.assign(time=1_000_000_200 + np.arange(ROWS), market_id=market, outcome=outcome).to_parquet(
        folder / "many.parquet"
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure(__file__, folder)  # in another process, whose memory the measured ones do not inherit
        known = ",".join(f"f{i}" for i in range(FEATURES // 2))
        for name, file in FILES.items():
            _, seconds, memory = measure(
                *(ROOT / "cli.py", "fit", "--config=iql_reference.yaml", f"--data.path={folder}/{file}"),
                *(f"--data.known_at_decision=[{known}]", f"--trainer.default_root_dir={folder}"),
                *("--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"),
            )
            print(f"{name:28} {seconds:5.1f} s  {memory:.2f} GB", flush=True)


if __name__ == "__main__":
    write_tables(Path(sys.argv[1])) if len(sys.argv) > 1 else main()
