"""Run the real CLI, and read what it leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from litpolicy.cli import main

ROOT = Path(__file__).parent.parent.parent
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
UNSCORED = "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"
SMALL_IQL = (
    *("--config=iql_reference.yaml", "--name=iql"),
    *("--data.generated_rows=1500", "--data.history_length=3", "--data.batch_size=128"),
    *("--model.hidden_dim=16", "--trainer.max_epochs=2", "--trainer.check_val_every_n_epoch=1"),
    *("--early_stopping.patience=null", "--trainer.accelerator=cpu"),
)

SMALL_EDGE = (  # the shipped settings, with an edge that a few seconds can find
    *("--config=iql.yaml", "--data.generated_rows=4000", "--data.planted_edge=0.25", "--data.history_length=3"),
    *("--trainer.max_steps=120", "--model.lr=1e-2", "--model.tau=0.1", "--trainer.accelerator=cpu"),
)


SHORTCUTS = "LITPOLICY_TEST_SHORTCUTS"  # tells a forked process which ones its test takes
_DRAW = Figure.draw


def take_shortcuts(monkeypatch, plots=False):
    """Do not wait for the disk. Without `plots`, every figure is still built and saved, but as a blank picture."""
    monkeypatch.setenv(SHORTCUTS, "plots" if plots else "blank")
    monkeypatch.setattr(os, "fsync", lambda handle: None)
    monkeypatch.setattr(Figure, "draw", _DRAW if plots else lambda figure, renderer: None)


def cli(*arguments):
    main([str(argument) for argument in arguments])


def command(*arguments):
    return [sys.executable, str(ROOT / "cli.py"), *map(str, arguments)]


def in_subprocess(*arguments):
    result = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=400, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def fit(*arguments, name="run"):
    """Train, and return the newest run folder of that name."""
    cli("fit", *arguments, "--name", name)
    return max(Path("runs", name).glob("version_*"))


def run_folder(name):
    return Path("runs", name, "version_0")


def stops(status, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    assert stop.value.code == status


def report(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((run / "train_report.json").read_text(), parse_constant=refuse)


def weights(run, name="last"):
    file = run / "checkpoints" / f"{name}.ckpt"
    checkpoint = torch.load(file, weights_only=True)
    if "shards" not in checkpoint["litpolicy"]:
        return checkpoint["state_dict"]
    import torch.distributed.checkpoint as dcp

    facts = checkpoint["litpolicy"]["shards"]
    whole = {name: torch.empty(shape) for name, shape in facts["shapes"].items() if name.startswith("weights/")}
    dcp.load(whole, checkpoint_id=file.parent / "shards" / facts["folder"], no_dist=True)
    return {name.removeprefix("weights/"): tensor for name, tensor in whole.items()}


def events(run):
    return EventAccumulator(str(run), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def scalars(run, tag):
    return {event.step: event.value for event in events(run).Scalars(tag)}


def last_update(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)["global_step"]


def rollouts(run):
    """Every sample in a run's log of rollouts."""
    files = sorted(run.glob("rollouts/*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]
