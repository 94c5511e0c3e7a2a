"""`make gpu-check` itself, at toy sizes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.running import ROOT


@pytest.fixture
def check(simulated):
    def run(arguments, **environment):
        output = Path("result.json").resolve()
        command = ["make", "-s", "-C", ROOT, "gpu-check", f"ARGS=--toy --minutes 20 --output '{output}' {arguments}"]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
        return result, json.loads(output.read_text())["parts"] if output.exists() else None

    return run


def test_each_kind_of_part_passes_and_reports_its_figures(check):
    result, parts = check(
        "tests precision grpo-7b grpo-7b-peer sft-schema-1.5b sft-schema-1.5b-peer", HF_TOKEN="hf_neverInTheFile"
    )
    assert result.returncode == 0, parts
    assert {name: part["status"] for name, part in parts.items() if part["status"] != "passed"} == {}
    assert len(parts["versions"]["devices"]) == 2
    assert "2 passed" in parts["tests"]["reason"]
    assert 0 < parts["precision"]["mean_log_prob_error"]["sampler"] < 0.05
    for name in ("grpo-7b", "sft-schema-1.5b"):
        assert all(parts[name]["fast_paths"].values())
        assert min(parts[name][figure] for figure in ("peak_gigabytes", "estimated_gigabytes")) > 0
    assert all(part["times_as_fast_as_peer"] > 0 for part in parts.values() if "fast_paths" in part)
    assert "hf_neverInTheFile" not in json.dumps(parts)


def test_a_part_that_fails_does_not_stop_the_next(check):
    Path("pytest.py").write_text("raise SystemExit('a broken installation')")
    result, parts = check("tests iql iql-peer", PYTHONPATH=f"{Path.cwd()}{os.pathsep}{os.environ['PYTHONPATH']}")
    assert result.returncode != 0
    assert [(name, part["status"]) for name, part in parts.items()] == [
        ("versions", "passed"),
        ("tests", "failed"),
        ("iql", "passed"),
        ("iql-peer", "passed"),
    ]
    assert "a broken installation" in parts["tests"]["output"]


def test_an_unknown_part_is_named_with_the_known_ones(check):
    result, parts = check("speed", PYTHONPATH="")
    assert parts is None
    assert "there is no part speed. The parts are: versions, tests" in result.stderr
