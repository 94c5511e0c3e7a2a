"""Run one part of the check, and write its result: python -m gpu.part NAME FILE [--toy]"""

import importlib.metadata
import importlib.util
import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from harness.processes import ROOT

PACKAGES = ("torch", "triton", "lightning", "transformers", "peft", "datasets", "trl", "torchrl", "vllm")
PACKAGES += ("fla-core", "causal-conv1d", "mamba-ssm", "bitsandbytes")
DRIVER_QUERY = ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def output_of(*command):
    if shutil.which(command[0]) is None:
        return None
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False).stdout.strip() or None


def versions(toy):
    found = {"litpolicy": output_of("git", "describe", "--always", "--dirty"), "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    found |= {"cuda": torch.version.cuda, "driver": output_of(*DRIVER_QUERY), "system": platform.platform()}
    devices = [
        {
            "name": torch.cuda.get_device_name(index),
            "capability": torch.cuda.get_device_capability(index),
            "gigabytes": round(torch.cuda.get_device_properties(index).total_memory / 1e9, 1),
        }
        for index in range(torch.cuda.device_count())
    ]
    if not devices:
        return {"status": "failed", "reason": "torch sees no CUDA GPU.", "versions": found}
    return {"status": "passed", "versions": found, "devices": devices, "cpu_cores": os.cpu_count()}


def tests(toy):
    """tests/gpu. At toy sizes one file stands for them all, since the suite runs the rest anyway."""
    if importlib.util.find_spec("pytest") is None:
        return {"status": "skipped", "reason": "pytest is not installed."}
    workers = 0 if toy or importlib.util.find_spec("xdist") is None else min(6, os.cpu_count() // 2)
    chosen = "tests/gpu/test_simulation.py" if toy else "tests/gpu"
    command = [sys.executable, "-m", "pytest", chosen, "-q", "-rf", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--numprocesses={workers}"] * bool(workers)
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        lines = []
        for line in process.stdout:
            print(line, end="", flush=True)  # as it comes, should the time run out
            lines.append(line.strip())
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    return {"status": "failed" if process.returncode else "passed", "reason": lines[-1], "failures": failures}


def run(name, toy):
    if name == "versions":
        return versions(toy)
    if not torch.cuda.is_available():
        return {"status": "skipped", "reason": "There is no GPU."}
    if name == "tests":
        return tests(toy)
    runpy.run_path(str(ROOT / "cli.py"))  # makes this checkout the package `litpolicy`
    from gpu import ours, peers, precision

    if name == "precision":
        return precision.compare(toy)
    workload, _, rival = name.rpartition("-")
    if rival in ("peer", "served", "async"):
        return peers.measure(workload, rival, toy)
    return ours.measure(name, toy)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(sys.argv[1], "--toy" in sys.argv)))
