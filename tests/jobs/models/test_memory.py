import re
from pathlib import Path

import pytest
import torch

from litpolicy.runtime.machine import control_groups, memory
from support.models import chats, save_model, sft_line, write_rows
from support.running import fit, weights

JOB = "slurm/job_7"


def in_control_group(monkeypatch, own, limits):
    Path("cgroup").write_text(own + "\n")
    for name, limit in limits.items():
        Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("groups", name).write_text(limit + "\n")
    monkeypatch.setattr(control_groups, "OWN_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(control_groups, "CGROUP_ROOT", Path("groups"))


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        (f"0::/{JOB}/step_0/task_0", {f"{JOB}/memory.max": "50000", f"{JOB}/step_0/memory.max": "max"}),
        (f"3:cpu,cpuacct:/\n5:memory:/{JOB}/step_0\n0::/", {f"memory/{JOB}/memory.limit_in_bytes": "50000"}),
        ("0::/", {"memory.max": "50000"}),
    ],
    ids=["slurm", "slurm with cgroups v1", "container"],
)
def test_a_control_groups_limit_is_seen_and_a_model_beyond_it_refused(monkeypatch, refused, own, limits):
    in_control_group(monkeypatch, own, limits)
    assert memory.available_bytes(torch.device("cpu")) == 50000
    assert "billion weights, and needs" in refused("fit", *sft_line(save_model(), write_rows(chats())))


def long_line():
    rows = [{"prompt": "the answer is", "completion": f" {number}" + " yes no" * 400} for number in range(4)]
    no_others = "--data.val_fraction=0", "--data.test_fraction=0", "--model.val_answers=0", "--model.test_answers=0"
    return *sft_line(save_model(), write_rows(rows)), *no_others, "--trainer.max_steps=2", "--data.batch_size=1"


def test_a_row_far_longer_than_a_pass_is_recomputed_without_a_key_and_trains_the_same_weights(capsys):
    recomputed = fit(*long_line(), "--model.max_tokens_per_pass=128", name="recomputed")
    assert "with 2 blocks recomputed" in capsys.readouterr().out
    whole = fit(*long_line(), name="whole")
    assert "recomputed)" not in capsys.readouterr().out
    torch.testing.assert_close(weights(recomputed), weights(whole))


def test_a_row_that_cannot_fit_is_refused_with_its_length_before_the_weights_are_read(monkeypatch, refused):
    line = long_line()
    Path("model/model.safetensors").write_bytes(b"never read")
    monkeypatch.setattr(memory, "memory_limits", lambda: [4_000_000])
    assert re.search(r"The longest row has 8\d\d tokens, and needs about .* GB", refused("fit", *line))


@pytest.mark.parametrize(
    ("own", "limits", "threads"),
    [
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
    ids=["container", "half a core for its pod", "cgroups v1", "no quota"],
)
def test_a_run_starts_no_more_threads_than_its_cpu_quota_pays_for(monkeypatch, refused, own, limits, threads):
    in_control_group(monkeypatch, own, limits)
    chosen = []
    monkeypatch.setenv("OMP_NUM_THREADS", "")  # so that it is put back
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    monkeypatch.setattr("litpolicy.runtime.machine.cores.threadpool_limits", chosen.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    refused("fit", *sft_line("no/such/folder/", write_rows(chats())))
    assert chosen == ([] if threads is None else [threads] * 2)
