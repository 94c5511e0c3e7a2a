"""A run says where it runs, and warns when that is probably not what was meant."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Trainer

from litpolicy.datamodules import MarketData
from litpolicy.lightning_modules import IQL
from litpolicy.lightning_modules.core import placement
from support.callbacks import terminate_after
from support.jobs import in_a_fork, job
from support.running import QUIET, cli, command, report

RUN = Path("runs/run/version_0")


@pytest.fixture
def sbatch(monkeypatch):
    """The environment of a batch script, outside srun."""
    for name, value in {"NTASKS": 1, "NNODES": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_ID": 71}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("SLURM_JOB_NAME", "job")


def test_one_line_says_where_a_run_trains(capsys):
    cli(*job("sft"), "--trainer.max_steps=1", "--trainer.accumulate_grad_batches=3", "--name=run")
    output = capsys.readouterr().out
    line = "Running on the CPU, in 1 process, at precision 32-true, with 24 rows in an update (data.batch_size 8 x 3 "
    assert output.index(line) < output.index("Model: ")
    assert (report(RUN)["rows_per_update"], report(RUN)["warnings"]) == (24, [])


def test_sbatch_without_srun_starts_the_processes_and_an_error_on_one_ends_all_with_that_error(sbatch, refused):
    line = *job("iql", 2), *terminate_after(2, "raise"), "--trainer.devices=2"
    result = subprocess.run(command(*line), capture_output=True, text=True, timeout=300, check=False)
    assert "with 256 rows in an update (data.batch_size 128 x 2 processes)" in result.stdout
    assert result.returncode == 1
    assert "Error: Process 1 failed with ZeroDivisionError: on one process" in result.stderr
    assert result.stderr.count("Traceback") == 1
    assert "Start the command with srun" in refused(*job("iql"), "--trainer.num_nodes=2")


@pytest.mark.parametrize("strategy", ["fsdp_cpu_offload", "deepspeed", "ddp_spawn"])
def test_other_strategies_are_refused_by_name(refused, strategy):
    assert strategy.removeprefix("ddp_") in refused(*job("iql"), f"--trainer.strategy={strategy}").lower()


def test_tasks_that_slurm_allotted_and_nothing_started_are_warned_of(sbatch, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    cli(*job("sft"), "--trainer.max_steps=1", "--name=run")
    assert "The SLURM job asks for 4 processes, but only 1 started" in report(RUN)["warnings"][0]


def test_a_stock_trainer_that_starts_too_few_processes_is_warned_of(sbatch):
    script = (
        "from lightning.pytorch import Trainer\n"
        "from litpolicy.datamodules import MarketData; from litpolicy.lightning_modules import IQL\n"
        "trainer = Trainer(accelerator='cpu', devices=2, max_steps=1, limit_val_batches=0, logger=False)\n"
        "trainer.fit(IQL(hidden_dim=8), datamodule=MarketData(generated_rows=900, history_length=2))"
    )
    assert "ask for 2 processes, but only 1 started" in in_a_fork(script)


def test_a_card_that_this_torch_cannot_use_is_warned_of(monkeypatch):
    Path("nvidia0").touch()
    monkeypatch.setattr(placement, "DEVICE_FILES", Path.cwd())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    model, trainer = IQL(hidden_dim=8), Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, **QUIET)
    trainer.fit(model, datamodule=MarketData(generated_rows=900, history_length=2))
    assert "cannot use it, so this run is on the CPU" in model.warnings[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placement.placement_warnings(trainer) == []


def test_apples_gpu_is_said_to_be_untested():
    trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("mps")))
    vars(trainer).update(world_size=1, num_devices=1, num_nodes=1)
    assert "(MPS), where litpolicy has never been tested" in placement.placement_warnings(trainer)[0]
