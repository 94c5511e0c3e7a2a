import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.callbacks import SAVE_STEPS, terminate_after
from support.jobs import ALGORITHMS, finish, free_port, job, start
from support.models import save_model
from support.running import cli, command, report, scalars, weights


def run(name):
    return Path("runs", name, "version_0")


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(weights(run(first)), weights(run(second)), rtol=0, atol=tolerance)


def stops(status, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    assert stop.value.code == status


def last_update(name):
    return torch.load(run(name) / "checkpoints/last.ckpt", weights_only=True)["global_step"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_process_count_takes_the_same_gradients_and_a_stopped_run_resumes_exactly(algorithm):
    cli(*job(algorithm), SAVE_STEPS, "--name=one")
    assert finish(start(*job(algorithm, 2), SAVE_STEPS, "--name=two", processes=2)) == [0, 0]
    for first, second in zip(*(torch.load(run(name) / "steps.pt") for name in ("one", "two")), strict=True):
        assert first["samples"] == second["samples"]
        torch.testing.assert_close(first["gradients"], second["gradients"], rtol=0, atol=1e-5)
    assert report(run("two"))["results"]["val"] == pytest.approx(report(run("one"))["results"]["val"], rel=1e-3)

    stops(143, *job(algorithm), *terminate_after(7), "--name=stopped")
    assert last_update("stopped") == 7
    cli(*job(algorithm), "--name=stopped")
    assert_same_weights("stopped", "one")
    assert report(run("stopped"))["results"]["test"] == report(run("one"))["results"]["test"]

    # Only the second process gets the signal. The run then goes on with two processes, and with one.
    assert finish(start(*job(algorithm, 2), *terminate_after(7), "--name=pair", processes=2)) == [143, 143]
    cli(*job(algorithm), f"--ckpt_path={run('pair')}/checkpoints/previous.ckpt", "--name=fewer")
    assert_same_weights("fewer", "one", 1e-4)
    assert finish(start(*job(algorithm, 2), "--name=pair", processes=2)) == [0, 0]
    assert_same_weights("pair", "two")


@pytest.mark.parametrize(("how", "saved"), [("SIGINT", 6), ("SIGUSR1", 6), ("SIGINT SIGINT", 4)])
def test_each_signal_saves_and_gives_its_status_and_a_second_ctrl_c_stops_at_once(how, saved):
    before = signal.getsignal(signal.SIGINT)
    stops(128 + getattr(signal, how.split()[0]), *job("sft"), *terminate_after(6, how), "--name=run")
    assert last_update("run") == saved
    assert signal.getsignal(signal.SIGINT) is before


def test_a_signal_in_the_last_update_still_stops_and_the_relaunch_exports():
    stops(143, *job("sft"), *terminate_after(12), "--name=run")
    assert not (run("run") / "export").exists()
    cli(*job("sft"), "--name=run")
    assert report(run("run") / "export")["updates"] == 12


@pytest.mark.parametrize(("minutes", "saved"), [("0", 6), ("null", 4)])
def test_sigkill_loses_only_the_work_since_the_timer_and_its_curves_are_replaced(minutes, saved):
    line = (*job("sft"), f"--checkpoints.every_minutes={minutes}", "--name=run")
    assert finish(start(*line, *terminate_after(7, "SIGKILL"))) == [-signal.SIGKILL]
    assert last_update("run") == saved
    cli(*line)
    cli(*job("sft"), "--name=whole")
    assert_same_weights("run", "whole")
    for name in ("train/loss", "test/loss"):
        assert scalars(run("run"), name) == scalars(run("whole"), name)


@pytest.mark.parametrize("damage", ["cut", "one bit"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_offered(refused, damage):
    cli(*job("sft"), "--name=whole")
    stops(143, *job("sft"), *terminate_after(7), "--name=run")
    last = run("run") / "checkpoints/last.ckpt"
    content = bytearray(last.read_bytes())
    content[content.index(next(iter(weights(run("run")).values())).numpy().tobytes())] ^= 1
    last.write_bytes(content[:-999] if damage == "cut" else content)
    message = refused(*job("sft"), "--name=run")
    assert f"{last} is damaged" in message
    assert "from update 4" in message
    cli(*job("sft"), "--name=again", *message.split()[-2:])
    assert_same_weights("again", "whole")


def test_a_full_disk_keeps_the_last_good_checkpoint(refused, monkeypatch):
    save = torch.save

    def fills_up(checkpoint, file):
        if checkpoint["global_step"] < 8:
            return save(checkpoint, file)
        Path(file).write_bytes(b"half")
        return save(checkpoint, "/dev/full")

    monkeypatch.setattr(torch, "save", fills_up)
    assert "The earlier checkpoints are intact" in refused(*job("sft"), "--name=run")
    assert last_update("run") == 4
    assert not list(run("run").rglob("*.partial"))


@pytest.mark.parametrize("algorithm", ["sft", "ppo"])
def test_a_changed_base_or_reference_is_noticed(refused, algorithm):
    stops(143, *job(algorithm), *terminate_after(2), "--name=run")
    save_model(initializer_range=0.101)
    assert "The weights in model have changed" in refused(*job(algorithm), "--name=run")


def test_an_error_on_one_process_ends_all_with_that_error():
    line = (*job("sft", 2), *terminate_after(2, "raise"), "--trainer.devices=2", "--trainer.strategy=ddp")
    result = subprocess.run(command(*line), capture_output=True, text=True, timeout=200, check=False)
    assert result.returncode == 1
    assert "Error: Process 1 failed with ZeroDivisionError: on one process" in result.stderr
    assert result.stderr.count("Traceback") == 1


@pytest.mark.parametrize("strategy", ["fsdp_cpu_offload", "deepspeed", "ddp_spawn"])
def test_other_strategies_are_refused_by_name(refused, strategy):
    assert strategy.removeprefix("ddp_") in refused(*job("iql"), f"--trainer.strategy={strategy}").lower()


@pytest.mark.parametrize(("how", "requeues"), [("SIGUSR1", True), ("SIGTERM", False)])
def test_under_slurm_sigusr1_requeues_the_job_and_scancel_does_not(monkeypatch, refused, how, requeues):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    slurm = {"NTASKS": 1, "NNODES": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "job", "JOB_ID": 71}
    for name, value in {**slurm, "STEP_ID": 0, "ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert "the launcher's is 1" in refused(*job("sft"), "--trainer.devices=2")
    stops(128 + getattr(signal, how), *job("sft"), *terminate_after(3, how), "--name=run")
    assert last_update("run") == 3
    assert [file.read_text() for file in Path().glob("asked")] == ["requeue 70_1\n"] * requeues
    assert not list(Path().rglob("hpc_*"))


ON_TWO_NODES = [*((algorithm, "ddp") for algorithm in ALGORITHMS), ("sft", "fsdp")]


@pytest.mark.parametrize(
    ("algorithm", "strategy"), ON_TWO_NODES if os.environ.get("LITPOLICY_TEST_SLOW") else [("ppo", "ddp")]
)
def test_two_nodes_under_torchrun_train_as_one_process(algorithm, strategy):
    cli(*job(algorithm), "--name=one")
    meeting = "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    torchrun, line = (sys.executable, "-m", "torch.distributed.run", *meeting), command(*job(algorithm, 2))[1:]
    line.append(f"--trainer.strategy={strategy}")
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *line, "--name=nodes"]) for node in range(2)]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert report(run("nodes"))["processes"] == 2
    assert os.listdir("runs/nodes") == ["version_0"]
    assert_same_weights("nodes", "one", 1e-4)
