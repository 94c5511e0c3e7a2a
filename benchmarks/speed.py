"""Seconds per update for our real CLI and for its peers, in turn, on the same model, data, precision and work.

python benchmarks/speed.py [WORKLOAD ...]

Each peer is installed in an environment of its own and timed twice: as its reference job sets it up, and tuned.
Run it on a quiet machine. It prints a Markdown table, which docs/speed.md explains.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from environments import python_of
from harness import ROOT, measure, time_fit, time_script
from workloads import COMMON, WORKLOADS

# The peer, its reference settings, and its fastest. A tuned peer also gets the process settings of our command line.
PEERS = {
    "sft-short": ("trl", {"batch": 1}, {"batch": 8}),
    "sft-schema": ("trl", {"batch": 1}, {"batch": 4}),
    "grpo": ("trl", {"batch": 2}, {"batch": 8}),
    "ppo": ("trl-ppo", {"batch": 16}, {"batch": 16}),
    "iql": ("torchrl", {"compiled": True}, {"compiled": True, "whole_step": True}),
}
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
LIMITS = """
import time, torch
def best(work, amount):
    times = []
    for _ in range(20):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return amount / min(times)
a, b, out, far = *torch.randn(3, 2048, 2048), torch.ones(1 << 28)
print(best(lambda: torch.mm(a, b, out=out), 2 * 2048**3), best(far.sum, far.nbytes))
"""


def shown(seconds):
    """The median, and the middle 80% of many updates or the range of a few."""
    ordered, cut = sorted(seconds), len(seconds) // 10
    values = statistics.median(ordered), ordered[cut], ordered[-1 - cut]
    unit, scale = ("ms", 1e3) if values[0] < 0.5 else ("s", 1)
    return "{1:.1f} {0} ({2:.1f}–{3:.1f})".format(unit, *(value * scale for value in values))


def share_of_limit(workload, timing, flops, bandwidth):
    sampling = timing.report["results"]["train"].get("seconds/sampling", 0)
    training = f"{workload.flops / flops / (statistics.median(timing.seconds) - sampling):.0%} training"
    return f"{training}, {workload.decoded_bytes / bandwidth / sampling:.0%} decoding" if sampling else training


def rows(name, limits, updates, trial):
    workload, (peer, reference, tuned) = WORKLOADS[name], PEERS[name]
    updates, python = updates or workload.updates, python_of(peer)
    with tempfile.TemporaryDirectory() as folder:
        file = workload.write(Path(folder), updates)
        line = (*workload.line, *COMMON, f"--data.path={file}", f"--trainer.max_steps={updates}")
        ours = time_fit(*line)
        yield "litpolicy", ours, ours, share_of_limit(workload, ours, *limits)
        if name == "ppo":
            yield "litpolicy, separate critic", time_fit(*line, "--model.critic=separate"), ours, ""
        script = ROOT / "benchmarks/speed_peers.py", name, file, updates
        if trial is None:
            yield (
                f"{peer}, {described(reference)}",
                time_script(*script, json.dumps(reference), python=python),
                ours,
                "",
            )
        tuned = tuned if trial is None else trial
        timing = time_script(*script, json.dumps(tuned | {"tuned_process": True}), python=python, env=KEEP_MEMORY)
        yield f"{peer}, tuned, {described(tuned)}", timing, ours, ""


def described(settings):
    return ", ".join(key if value is True else f"{key} {value}" for key, value in settings.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--updates", type=int, help="of which the first is not counted")
    parser.add_argument("--try", dest="trial", type=json.loads, help='other settings for the peer: {"batch": 2}')
    arguments = parser.parse_args()
    flops, bandwidth = map(float, measure("-c", LIMITS)[0].split()[-2:])
    print(f"This machine multiplies at {flops / 1e9:.0f} GFLOP/s and reads {bandwidth / 1e9:.1f} GB/s.\n")
    print("| Workload | Trainer | Per update | Over ours | Peak memory | First update | Of the machine's limit |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.workloads:
        for who, timing, ours, share in rows(name, (flops, bandwidth), arguments.updates, arguments.trial):
            ratio = statistics.median(timing.seconds) / statistics.median(ours.seconds)
            cells = [name, who, shown(timing.seconds), "" if timing is ours else f"{ratio:.2f}×"]
            print("|", " | ".join([*cells, f"{timing.memory:.2f} GB", f"{timing.first:.0f} s", share]), "|", flush=True)


if __name__ == "__main__":
    main()
