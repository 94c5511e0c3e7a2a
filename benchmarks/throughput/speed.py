"""Seconds per update for our real CLI and for its peers, in turn, on the same model, data, precision and work.

python benchmarks/run.py speed [WORKLOAD ...]

Each peer is installed in an environment of its own and timed twice: as its reference job sets it up, and tuned.
Run it on a quiet machine. It prints a Markdown table, whose figures docs/results.md explains.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness.processes import ROOT, measure
from harness.turns import Player, our_player, spread
from harness.workloads import WORKLOADS
from peers.environments import python_of

# The peer, its reference settings, and its fastest. A tuned peer also gets the process settings of our command line.
PEERS = {
    "sft-short": ("trl", {"batch": 1}, {"batch": 8}),
    "sft-schema": ("trl", {"batch": 1}, {"batch": 2}),
    "grpo": ("trl", {"batch": 2}, {"batch": 8}),
    "agent": ("trl", {"batch": 2}, {"batch": 8}),
    "hybrid": ("trl", {"batch": 2}, {"batch": 8}),
    "ppo": ("trl-ppo", {"batch": 16}, {"batch": 16}),
    "dpo": ("trl", {"batch": 1}, {"batch": 2}),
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
products = [lambda: torch.mm(a, b, out=out)]
if torch.backends.mkldnn.is_available():
    products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
print(max(best(work, 2 * 2048**3) for work in products), best(far.sum, far.nbytes))
"""
COLUMNS = (
    *("Workload", "Baseline", "Baseline's time", "litpolicy's time", "Speed-up"),
    *("Baseline's memory", "litpolicy's memory", "Baseline's start-up", "litpolicy's start-up"),
    *("Share of peak FLOP/s in training", "Share of peak bandwidth in decoding"),
)


def duel(name, turns, settings, flags):
    """Our process and the peer's, after they have taken their turns."""
    workload = WORKLOADS[name]
    untimed = int(workload.turn > 1)  # TorchRL compiles again in its first few updates
    updates = 1 + (untimed + turns) * workload.turn
    with tempfile.TemporaryDirectory() as folder:
        file, line = workload.prepare(Path(folder), updates)
        script = python_of(PEERS[name][0]), ROOT / "benchmarks/peers/speed_peers.py", name, file, str(updates)
        players = (
            our_player((*line, *flags, f"--trainer.max_steps={updates}"), workload.turn),
            Player([*script, json.dumps(settings)], workload.turn, KEEP_MEMORY if "tuned" in settings else None),
        )
        for player in players * (untimed + turns):
            player.take_turn()
        for player in players:
            player.finish()
            del player.seconds[:untimed]
    return players


def share_of_limit(workload, ours, flops, bandwidth):
    sampling = median(facts["sampling"] for facts in ours.facts)
    training = f"{workload.flops / flops / (median(ours.seconds) - sampling):.0%}"
    return training, f"{workload.decoded_bytes / bandwidth / sampling:.0%}" if sampling else ""


def row(name, settings, flags, ours, peer, limits):
    described = [key if value is True else f"{key} {value}" for key, value in settings.items()]
    cells = (
        " ".join([name, *(f"`{flag}`" for flag in flags)]),
        ", ".join([PEERS[name][0], *described]),
        *(spread(player.seconds, *WORKLOADS[name].unit) for player in (peer, ours)),
        spread([theirs / own for theirs, own in zip(peer.seconds, ours.seconds, strict=True)], "×"),
        *(f"{player.memory:.2f} GB" for player in (peer, ours)),
        *(f"{player.first:.0f} s" for player in (peer, ours)),
        *(("", "") if flags else share_of_limit(WORKLOADS[name], ours, *limits)),
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=4, help="timed turns for each side, after its first update")
    parser.add_argument("--try", dest="trial", type=json.loads, help='other settings for the peer: {"batch": 2}')
    arguments, limits, results = parser.parse_args(), (0, 0), []
    for name in arguments.workloads:
        _, reference, tuned = PEERS[name]
        matches = [(reference, ()), ({"tuned": True} | tuned, ())]
        if name == "ppo":
            matches.append((reference, ("--model.critic=separate",)))
        for settings, flags in matches if arguments.trial is None else [(arguments.trial, ())]:
            limits = tuple(map(max, limits, map(float, measure("-c", LIMITS)[0].split()[-2:])))
            results.append((name, settings, flags, *duel(name, arguments.turns, settings, flags)))
            print(row(*results[-1], limits), file=sys.stderr, flush=True)
    print(f"At best, this machine multiplies at {limits[0] / 1e9:.0f} GFLOP/s and reads {limits[1] / 1e9:.0f} GB/s.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    print(*(row(*result, limits) for result in results), sep="\n")


if __name__ == "__main__":
    main()
