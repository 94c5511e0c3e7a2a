"""Measure the share of a run that evaluation takes, in CPU seconds, with a tiny model on 20,000 chats.

python benchmarks/run.py evaluation_share GSM8K_TRAIN.jsonl CONFIG [FLAGS OF fit]

The chats are GSM8K's problems, numbered and repeated.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path

from lightning.pytorch import Callback

from litpolicy.cli import main
from support.models import chat, save_model, write_rows

CHATS = 20_000
EVALUATION = ("scores before training", "validation", "test")
SECONDS = Counter()


class Stopwatch(Callback):
    """Adds the CPU time between two hooks to the phase that the first one began."""

    phase = "the rest"
    since = 0.0

    def begin(self, phase):
        now = sum(os.times()[:4])  # with that of the processes which tokenise
        SECONDS[Stopwatch.phase] += now - Stopwatch.since
        Stopwatch.phase = phase
        Stopwatch.since = now

    def on_train_start(self, *_):
        self.begin("scores before training")

    def on_train_batch_start(self, *_):
        self.begin("updates")

    def on_validation_start(self, *_):
        self.begin("validation")

    def on_test_start(self, *_):
        self.begin("test")

    def on_validation_end(self, *_):
        self.begin("the rest")

    on_test_end = on_train_end = on_validation_end


def measure(problems, config, flags):
    rows = [problems[number % len(problems)] for number in range(CHATS)]
    write_rows({"messages": chat(f"{number}. {row['question']}", row["answer"])} for number, row in enumerate(rows))
    line = ["--data=TextData", "--data.path=rows.jsonl", f"--model.model_name_or_path={save_model()}"]
    line += ["--trainer.callbacks+=__main__.Stopwatch", "--early_stopping.patience=null", "--trainer.accelerator=cpu"]
    main(["fit", "--config", config, *line, *flags])
    Stopwatch().begin("the rest")
    for phase, seconds in SECONDS.items():
        print(f"{phase}: {seconds:.1f} s")
    evaluation = sum(SECONDS[phase] for phase in EVALUATION)
    without_start = evaluation / (evaluation + SECONDS["updates"])
    print(f"Evaluation is {evaluation / SECONDS.total():.0%} of the command, and {without_start:.0%} without the rest.")


if __name__ == "__main__":
    problems = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        measure(problems, sys.argv[2], sys.argv[3:])
