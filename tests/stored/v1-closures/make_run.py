"""How this folder was made, with the first release: `python make_run.py CHECKOUT`.

That release took the table's nights for gaps, read its ticks as a thousandth of themselves, and left `change` unread.
"""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

LINE = (
    *("--config=iql.yaml", "--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.accelerator=cpu"),
    *("--trainer.check_val_every_n_epoch=null", "--data.path=sessions.csv", "--data.history_length=2"),
    *("--data.batch_size=16", "--model.hidden_dim=8", "--model.num_layers=1"),
)


def write_table():
    rng = np.random.default_rng(0)
    time = [day + pd.Timedelta(hours=9 + hour) for day in pd.bdate_range("2024-01-08", periods=20) for hour in range(7)]
    prices = (100 * np.exp(np.cumsum(rng.normal(0, 0.01, (len(time), 2))))).round(2).reshape(-1, 2)
    frame = pd.DataFrame({"time": time, "open": prices[:, 0], "close": prices[:, 1]})
    frame["ticks"] = [f"{count:_}".replace("_", ".") for count in rng.integers(1000, 9000, len(time))]
    frame["change"] = [f"{close / start - 1:.1%}".replace(".", ",") for start, close in prices]
    frame.to_csv("sessions.csv", sep=";", decimal=",", index=False)


if __name__ == "__main__":
    write_table()
    main = runpy.run_path(f"{sys.argv[1]}/cli.py")["main"]
    main(["fit", *LINE, "--name=run"])
    unneeded = shutil.ignore_patterns("events*", "previous*", "*.html", "*.onnx", "*.md", "train_report.json", ".*")
    shutil.copytree("runs/run/version_0", "run", ignore=unneeded)
    main(["predict", "--config=runs/run/version_0/config.yaml", "--output=predicted.csv"])
    from litpolicy.datamodules import market_observation

    np.savetxt("observation.txt", market_observation("run/export", "sessions.csv"))
    shutil.rmtree(Path("runs"))
