"""`make gpu-check` itself, at toy sizes."""

import json
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from support.jobs import forking
from support.lm.gpus import part_of_the_check
from support.running import ROOT

pytestmark = pytest.mark.usefixtures("simulated")


def passed(name):
    with ProcessPoolExecutor(1, forking()) as pool:
        part = pool.submit(part_of_the_check, name, os.environ["HF_DATASETS_CACHE"]).result()
    assert part["status"] == "passed", part
    return part


@pytest.mark.parametrize("name", ["grpo-7b", "sft-schema-1.5b"])
def test_a_workload_reports_its_fast_paths_and_its_memory(name):
    part = passed(name)
    assert all(part["fast_paths"].values())
    assert min(part[figure] for figure in ("peak_gigabytes", "estimated_gigabytes", "seconds_per_update")) > 0


@pytest.mark.parametrize("name", ["grpo-7b", "sft-schema-1.5b", "iql"])
def test_a_peer_is_timed(name):
    assert passed(f"{name}-peer")["seconds_per_update"] > 0


def test_the_precision_is_measured():
    assert 0 < passed("precision")["mean_log_prob_error"]["sampler"] < 0.05


def test_the_tests_are_run():
    assert "2 passed" in passed("tests")["reason"]


def test_a_part_that_fails_does_not_stop_the_next_and_no_token_reaches_the_file():
    Path("pytest.py").write_text("import os; raise SystemExit(f'broken, with the token {os.getenv(\"HF_TOKEN\")}')")
    output = Path("result.json").resolve()
    command = ["make", "-s", "-C", ROOT, "gpu-check", f"ARGS=--toy --minutes 20 --output '{output}' tests iql"]
    own = {"HF_TOKEN": "hf_neverInTheFile", "PYTHONPATH": f"{Path.cwd()}{os.pathsep}{os.environ['PYTHONPATH']}"}
    assert subprocess.run(command, env=os.environ | own, capture_output=True, check=False).returncode != 0
    parts = json.loads(output.read_text())["parts"]
    statuses = [(name, part["status"]) for name, part in parts.items()]
    assert statuses == [("versions", "passed"), ("tests", "failed"), ("iql", "passed")]
    assert len(parts["versions"]["devices"]) == 2
    assert "broken, with the token None" in parts["tests"]["output"]


def test_trl_takes_the_settings_of_its_servers_which_are_private(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu import jobs, peers, server

    job, url = jobs.job_named("grpo-1.5b", toy=False), "http://127.0.0.1:1"
    assert peers.served_settings(job, "served", url).generation_batch_size == 64
    assert peers.served_settings(job, "async", url).token_budget == 400 + 8 * 256
    assert "--host 127.0.0.1" in " ".join(server.command_for("model", 1, []))
    assert peers.measure("grpo-7b", "async", toy=True)["status"] == "skipped"
