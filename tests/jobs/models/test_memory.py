from pathlib import Path

import pytest
import torch

from litpolicy.runtime.machine import memory
from support.models import chats, save_model, sft_line, write_rows

JOB = "slurm/job_7"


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
    Path("cgroup").write_text(own + "\n")
    for name, limit in limits.items():
        Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("groups", name).write_text(limit + "\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path("groups"))
    assert memory.available_bytes(torch.device("cpu")) == 50000
    assert "billion weights, and needs" in refused("fit", *sft_line(save_model(), write_rows(chats())))
