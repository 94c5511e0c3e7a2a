"""Check litpolicy on a real GPU, offline and on random weights, and write one file that can be sent to us.

python benchmarks/gpu_check.py [PART ...] [--output gpu-check.json] [--minutes 8]

Each part runs in a process of its own, so one that fails or hangs does not stop the rest. A part for which no time is
left says so, and can be run by name. docs/running/gpus.md explains the file.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from harness.processes import ROOT

FORMAT_VERSION = 2
WORKLOADS = ("iql", "grpo-7b", "grpo-1.5b", "sft-schema-1.5b")
UNTIMED = ("versions", "tests", "precision")  # these run side by side
PEERS = tuple(f"{name}-peer" for name in WORKLOADS)
PEERS += tuple(f"{name}-{rival}" for name in WORKLOADS if "grpo" in name for rival in ("served", "async"))
PARTS = (*UNTIMED, *WORKLOADS, *PEERS)
SHARE = 0.35  # of the time, that the untimed parts or any one other may take while more are to come
SHORTEST_SECONDS = 15
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def run_part(name, seconds, toy):
    """The part's entry in the file."""
    if seconds < SHORTEST_SECONDS:
        return {"status": "not run", "reason": f"No time was left. Run it by name: make gpu-check ARGS={name}"}
    with tempfile.TemporaryDirectory() as scratch:
        result, log = Path(scratch, "result.json"), Path(scratch, "log")
        inherited = {key: value for key, value in os.environ.items() if "TOKEN" not in key}
        paths = filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")])
        env = inherited | OFFLINE | {"PYTHONPATH": os.pathsep.join(paths), "HF_DATASETS_CACHE": f"{scratch}/cache"}
        command = [sys.executable, "-m", "gpu.part", name, result, *["--toy"] * toy]
        start = time.monotonic()
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(command, cwd=scratch, env=env, start_new_session=True, **streams)
        try:
            process.wait(seconds)
            entry = json.loads(result.read_text()) if result.is_file() else {"status": "failed"}
        except subprocess.TimeoutExpired:
            entry = {"status": "out of time", "reason": f"Give it longer: make gpu-check ARGS={name}"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
            process.wait()
        if entry["status"] in ("failed", "out of time"):
            entry["output"] = log.read_text(errors="replace")[-12_000:].splitlines()
    return entry | {"seconds": round(time.monotonic() - start, 1)}


def add_ratios(parts):
    """Ours runs on one GPU, so a peer's seconds count once for each of its own."""
    for name in PEERS:
        workload, _, rival = name.rpartition("-")
        ours, peer = parts.get(workload, {}), parts.get(name, {})
        if "seconds_per_update" in ours and "seconds_per_update" in peer:
            gpu_seconds = peer["seconds_per_update"] * peer.get("gpus", 1)
            ours[f"times_as_fast_as_{rival}"] = round(gpu_seconds / ours["seconds_per_update"], 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; unset: all")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the check itself")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}. The parts are: {', '.join(PARTS)}.")
    chosen = [name for name in PARTS if name in (arguments.parts or PARTS) or name == "versions"]
    total = 60 * arguments.minutes - 5
    deadline, parts = time.monotonic() + total, {}

    def allowed(is_last):
        left = deadline - time.monotonic()
        return left if is_last else min(left, SHARE * total)

    def note(name, entry):
        parts[name] = entry
        add_ratios(parts)
        content = {"format_version": FORMAT_VERSION, "toy_sizes": arguments.toy, "parts": parts}
        arguments.output.write_text(json.dumps(content, indent=2).replace(str(Path.home()), "~") + "\n")
        print(f"{name:22}{entry['status']:13}{entry.get('reason', '')}".rstrip(), flush=True)

    untimed = [name for name in chosen if name in UNTIMED]
    seconds = allowed(is_last=untimed == chosen)
    with ThreadPoolExecutor(len(untimed)) as pool:
        entries = pool.map(lambda name: run_part(name, seconds, arguments.toy), untimed)
        for name, entry in zip(untimed, entries, strict=True):
            note(name, entry)
    if parts["versions"].get("devices"):
        for name in chosen[len(untimed) :]:
            note(name, run_part(name, allowed(is_last=name == chosen[-1]), arguments.toy))
    print(f"Wrote {arguments.output}")
    own = [entry["status"] for name, entry in parts.items() if name not in PEERS]
    raise SystemExit(0 if set(own) <= {"passed", "skipped"} else 1)


if __name__ == "__main__":
    main()
