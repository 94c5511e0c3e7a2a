import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.callbacks import SAVE_STEPS, assert_same_steps, terminate_after
from support.jobs import ALGORITHMS, finish, free_port, job, on_two_processes, plain_sft, start
from support.rollouts.agents import REWRITING, agent_line
from support.running import cli, command, last_update, report, rollouts, run_folder, scalars, stops, weights


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(weights(run_folder(first)), weights(run_folder(second)), rtol=0, atol=tolerance)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_process_count_takes_the_same_gradients_and_a_stopped_run_resumes_exactly(algorithm):
    """One process resumes from between two validations in the second epoch, and two from a validation."""
    length = "--trainer.max_steps=8", *["--trainer.val_check_interval=6"] * (algorithm != "iql")
    alone, shared = ((*job(algorithm, count), *length) for count in (1, 2))
    cli(*alone, SAVE_STEPS, "--name=one")
    on_two_processes(*shared, SAVE_STEPS, "--name=two")
    assert_same_steps(run_folder("one"), run_folder("two"))
    one, two = (report(run_folder(name))["results"] for name in ("one", "two"))
    for split in ("val", "test"):
        assert two[split] == pytest.approx(one[split], rel=1e-3)

    stops(143, *alone, *terminate_after(7), "--name=stopped")
    assert last_update(run_folder("stopped")) == 7
    cli(*alone, "--name=stopped")
    assert_same_weights("stopped", "one")
    for split in ("test", "test_before"):
        assert report(run_folder("stopped"))["results"].get(split) == one.get(split)

    earlier = run_folder("two") / "checkpoints/previous.ckpt"
    assert torch.load(earlier, weights_only=True)["global_step"] < 8
    on_two_processes(*shared, f"--ckpt_path={earlier}", "--trainer.limit_test_batches=0", "--name=again")
    assert_same_weights("again", "two")


@pytest.mark.parametrize("algorithm", ["iql", "ppo"])
def test_a_signal_to_one_process_stops_both_and_the_run_goes_on_with_one(algorithm):
    length = "--trainer.max_steps=5", "--trainer.limit_test_batches=0"
    assert finish(start(*job(algorithm, 2), *length, *terminate_after(3), "--name=pair", processes=2)) == [143, 143]
    assert last_update(run_folder("pair")) == 3
    for name in ("pair", "whole"):
        cli(*job(algorithm), *length, f"--name={name}")
    assert_same_weights("pair", "whole", 1e-4)


@pytest.mark.parametrize(("how", "saved"), [("SIGINT", 6), ("SIGUSR1", 6), ("SIGINT SIGINT", 4)])
def test_each_signal_saves_and_gives_its_status_and_a_second_ctrl_c_stops_at_once(how, saved):
    before = signal.getsignal(signal.SIGINT)
    stops(128 + getattr(signal, how.split()[0]), *plain_sft(), *terminate_after(6, how), "--name=run")
    assert last_update(run_folder("run")) == saved
    assert signal.getsignal(signal.SIGINT) is before


def test_a_signal_in_the_last_update_still_stops_and_the_relaunch_exports():
    stops(143, *plain_sft(), *terminate_after(8), "--name=run")
    assert not (run_folder("run") / "export").exists()
    cli(*plain_sft(), "--name=run")
    assert report(run_folder("run") / "export")["updates"] == 8


@pytest.mark.parametrize(("minutes", "saved"), [("0", 6), ("null", 4)])
def test_sigkill_loses_only_the_work_since_the_timer_and_its_curves_are_replaced(minutes, saved):
    line = (*plain_sft(), f"--checkpoints.every_minutes={minutes}", "--name=run")
    assert finish(start(*line, *terminate_after(7, "SIGKILL"))) == [-signal.SIGKILL]
    assert last_update(run_folder("run")) == saved
    cli(*line)
    cli(*plain_sft(), "--name=whole")
    assert_same_weights("run", "whole")
    for name in ("train/loss", "test/loss"):
        assert scalars(run_folder("run"), name) == scalars(run_folder("whole"), name)


@pytest.mark.parametrize(("how", "requeues"), [("SIGUSR1", True), ("SIGTERM", False)])
def test_under_slurm_sigusr1_requeues_the_job_and_scancel_does_not(monkeypatch, refused, how, requeues):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    slurm = {"NTASKS": 1, "NNODES": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_NAME": "job", "JOB_ID": 71}
    for name, value in {**slurm, "STEP_ID": 0, "ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert "the launcher's is 1" in refused(*plain_sft(), "--trainer.devices=2")
    stops(128 + getattr(signal, how), *plain_sft(), *terminate_after(3, how), "--name=run")
    assert last_update(run_folder("run")) == 3
    assert [file.read_text() for file in Path().glob("asked")] == ["requeue 70_1\n"] * requeues
    assert not list(Path().rglob("hpc_*"))


ON_TWO_NODES = [*((algorithm, "ddp") for algorithm in ALGORITHMS), ("sft", "fsdp")]


@pytest.mark.parametrize(
    ("algorithm", "strategy"), ON_TWO_NODES if os.environ.get("LITPOLICY_TEST_SLOW") else [("ppo", "ddp")]
)
def test_two_nodes_under_torchrun_train_as_one_process(algorithm, strategy):
    cli(*job(algorithm), "--trainer.max_steps=4", "--name=one")
    meeting = "--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    torchrun, line = (sys.executable, "-m", "torch.distributed.run", *meeting), command(*job(algorithm, 2))[1:]
    line += [f"--trainer.strategy={strategy}", "--trainer.max_steps=4"]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *line, "--name=nodes"]) for node in range(2)]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert report(run_folder("nodes"))["processes"] == 2
    assert os.listdir("runs/nodes") == ["version_0"]
    assert_same_weights("nodes", "one", 1e-4)


def test_a_killed_run_of_episodes_resumes_exactly():
    line = "fit", *agent_line("ppo", REWRITING), "--model.lr=1e-4", "--ckpt_path=last", "--model.eval_generations=0"
    cli(*line, "--name=whole")
    assert finish(start(*line, *terminate_after(3, "SIGKILL"), "--name=killed")) == [-signal.SIGKILL]
    cli(*line, "--name=killed")
    assert_same_weights("killed", "whole")
    assert rollouts(run_folder("killed")) == rollouts(run_folder("whole"))
