"""How this folder was made, with the last release of format 1: `python make_runs.py CHECKOUT`, in an empty folder.

The model is that of ../v1.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

CODE = """\
class Share:
    def __init__(self, every: int = 2, header: str = ""):
        self.every = every

    def __call__(self, completion_ids):
        return [sum(token % self.every == 0 for token in ids) / len(ids) for ids in completion_ids]


class Echo:
    def reset(self, number):
        self.left = 1 + number % 2

    def step(self, text):
        self.left -= 1
        return " again", sum(map(ord, text)) % 7 / 7, self.left == 0
"""
MARK = "marked-header-text"
SHORT = (
    *("--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.check_val_every_n_epoch=null"),
    *("--trainer.accelerator=cpu", "--trainer.log_every_n_steps=1"),
)
LANGUAGE = (*SHORT, "--model.model_name_or_path=model", "--model.max_new_tokens=4", "--model.lora={r: 1}")
TEXT = (*LANGUAGE, "--model.lr=1e-2", "--data=TextData", "--data.batch_size=4")
ROWS = (*TEXT, "--data.path=rows.jsonl", "--data.val_fraction=0.2", "--data.test_fraction=0.2")
SHARE = f"--model.rewards={{class_path: mine.Share, init_args: {{every: 3, header: {MARK}}}}}"
SMALL = (*SHORT, "--model.hidden_dim=8", "--data.batch_size=16")
RUNS = {
    "sft": ("--config=sft.yaml", *ROWS),
    "mix": ("--config=sft.yaml", *TEXT, "--data.path=[rows.jsonl, pairs.jsonl]", "--data.max_rows=50"),
    "dpo": ("--config=dpo.yaml", *TEXT, "--data.path=pairs.jsonl"),
    "reward": ("--config=reward.yaml", *SHORT, *LANGUAGE[-3::2], "--data.path=pairs.jsonl"),
    "grpo": ("--config=grpo.yaml", *ROWS, SHARE, "--model.num_generations=4"),
    "agent": ("--config=grpo.yaml", *ROWS, "--model.environment=mine.py:Echo", "--model.num_generations=4"),
    "ppo": ("--config=ppo.yaml", *ROWS, SHARE),
    "formula": (
        *("--config=formula.yaml", *SHORT, "--data.path=points.csv", "--data.target=y"),
        *("--model.num_generations=10", "--model.max_new_tokens=8"),
    ),
    "bars": ("--config=iql.yaml", *SMALL, "--data.path=bars.csv", "--data.history_length=2"),
    "episodes": ("--config=iql_logs.yaml", *SMALL, "--data.path=episodes.csv"),
    "offers": ("--config=iql_logs.yaml", *SMALL, "--data.path=offers.csv", "--data.one_step=true"),
}
LONGER = ("--ckpt_path=last", "--trainer.max_steps=6")


def write_inputs():
    random = np.random.default_rng(0)
    Path("mine.py").write_text(CODE)
    questions = [[{"role": "user", "content": f"is {number} even?"}] for number in range(40)]
    answers = [[{"role": "assistant", "content": text}] for text in ("yes", "no")]
    rows = [{"messages": asked + answers[number % 2], "number": number} for number, asked in enumerate(questions)]
    pairs = [
        {"prompt": asked, "chosen": answers[number % 2], "rejected": answers[1 - number % 2]}
        for number, asked in enumerate(questions)
    ]
    for name, lines in (("rows.jsonl", rows), ("pairs.jsonl", pairs)):
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    x = random.uniform(1, 3, 30)
    close = 100 * np.exp(random.normal(0, 1e-2, 200).cumsum())
    opening = np.r_[100, close[:-1]]
    lengths = random.integers(4, 9, 30)
    steps = lengths.sum()
    tables = {
        "points": {"x": x, "y": x**2.5 / (1 + x) + random.normal(0, 0.1, 30)},
        "bars": {
            "time": pd.date_range("2025-01-01", periods=200, freq="5min"),
            "open": opening,
            "close": close,
            "high": np.maximum(opening, close) + 0.1,
            "low": np.minimum(opening, close) - 0.1,
        },
        "episodes": {
            "episode": np.repeat(np.arange(30), lengths),
            "obs_0": random.normal(size=steps),
            "action": random.integers(0, 2, steps),
            "reward": random.normal(size=steps),
            "terminal": np.isin(np.arange(steps), lengths.cumsum() - 1).astype(int),
        },
        "offers": {
            "customer_id": random.integers(0, 150, 300),
            "age": random.integers(18, 80, 300),
            "plan": random.choice(["Basic", "basic", "Plus"], 300),
            "offer": random.choice(["call", "none"], 300),
            "reward": random.normal(size=300),
        },
    }
    for name, table in tables.items():
        pd.DataFrame(table).to_csv(f"{name}.csv", index=False, float_format="%.3f")


if __name__ == "__main__":
    main = runpy.run_path(f"{sys.argv[1]}/cli.py")["main"]
    shutil.copytree(f"{sys.argv[1]}/tests/stored/v1/model", "model")
    write_inputs()
    for name, line in RUNS.items():
        run = Path("runs", name, "version_0")
        main(["fit", *line, f"--name={name}"])
        left_out = ["events*", "previous*", "*.html", "*.png", "*.onnx", ".*"]
        shutil.copytree(run, name, ignore=shutil.ignore_patterns(*left_out))
        main(["predict", f"--config={run}/config.yaml", f"--output={name}/predicted.jsonl"])
        main(["fit", f"--config={run}/config.yaml", *LONGER])
        train = json.loads((run / "train_report.json").read_text())["results"]["train"]
        kept = {key: value for key, value in train.items() if not key.startswith("seconds/")}
        Path(name, "resumed.json").write_text(json.dumps(kept) + "\n")
    shutil.rmtree("runs")
    shutil.rmtree("model")
