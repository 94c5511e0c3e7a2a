"""Seconds per update for our real CLI and for its peers, in turn, on the same model, data, precision and work.

python benchmarks/run.py speed [WORKLOAD ...]

Each peer is installed in an environment of its own and timed twice: as its reference job sets it up, and tuned.
Run it on a quiet machine. It prints a Markdown table, whose figures docs/results.md explains.

`uneven` runs only when it is named. It reads gsm8k/train.jsonl in the folder LITPOLICY_TEST_DATA, is timed for each
sampled token, and also has the baselines `continuous` and `continuous-tuned`. Its updates take minutes, so try --once.

`experts` also runs only when it is named. Its two sides need over 20 GB together, and with --once they run apart.
"""

import argparse
import json
import sys
import tempfile
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from harness.processes import ROOT, measure
from harness.turns import Player, our_player, spread
from harness.workloads import USUAL, WORKLOADS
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
    "uneven": ("trl", {"batch": 2}, {"batch": 4}),
    "images": ("trl", {"batch": 2}, {"batch": 8}),
    "experts": ("trl", {"batch": 1}, {"batch": 4}),
}
# On a CPU, continuous batching multiplies every query with the keys of all requests, so small batches are faster there.
SMALL_BATCHES = {"max_requests_per_batch": 16, "max_batch_tokens": 256, "page_size": 32, "num_blocks": 1024}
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


def baselines(name):
    """The peer's settings and our flags in each of a workload's comparisons, by name."""
    _, reference, fastest = PEERS[name]
    tuned = {"tuned": True} | fastest
    found = {"usual": (reference, ()), "tuned": (tuned, ())}
    if name == "ppo":
        found["separate-critic"] = reference, ("--model.critic=separate",)
    if name == "uneven":
        found["continuous"] = reference | {"continuous": True}, ()
        found["continuous-tuned"] = tuned | {"continuous": SMALL_BATCHES}, ()
    return found


def start_ours(name, folder, updates, flags, warm_up=True):
    _, line = WORKLOADS[name].prepare(Path(folder), updates)
    return our_player((*line, *flags, f"--trainer.max_steps={updates}"), WORKLOADS[name].turn, warm_up=warm_up)


def start_peer(name, folder, updates, settings, warm_up=True):
    file, _ = WORKLOADS[name].prepare(Path(folder), updates)
    script = python_of(PEERS[name][0]), ROOT / "benchmarks/peers/speed_peers.py", name, file, str(updates)
    env = KEEP_MEMORY if "tuned" in settings else None
    return Player([*script, json.dumps(settings)], WORKLOADS[name].turn, env, warm_up)


def alone(start, name, settings):
    """One side's process, after it has run by itself for one turn, with no update to warm up."""
    with tempfile.TemporaryDirectory() as folder:
        player = start(name, folder, WORKLOADS[name].turn, settings, warm_up=False)
        player.take_turn()
        player.finish()
    side = "litpolicy" if start is start_ours else PEERS[name][0]
    print(f"{name}: an update of {side} took {player.seconds[0]:.1f} s. {player.facts[0]}", file=sys.stderr, flush=True)
    return player


def duel(name, turns, settings, flags):
    """Both processes, after their turns. Ours are short, so each of our times is the mean of two around the peer's."""
    workload = WORKLOADS[name]
    untimed = int(workload.turn > 1)  # TorchRL compiles again in its first few updates
    updates = 1 + (untimed + turns) * workload.turn
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory() as other:
        ours, peer = start_ours(name, own, updates + workload.turn, flags), start_peer(name, other, updates, settings)
        for player in (*(ours, peer) * (untimed + turns), ours):
            player.take_turn()
        for player in (ours, peer):
            player.finish()
            del player.seconds[:untimed], player.facts[:untimed]
    ours.seconds = [mean(around) for around in pairwise(ours.seconds)]
    ours.facts = [{key: mean([one[key], other[key]]) for key in one} for one, other in pairwise(ours.facts)]
    return ours, peer


def times(workload, player):
    if not workload.per_token:
        return player.seconds
    return [seconds / facts["tokens"] for seconds, facts in zip(player.seconds, player.facts, strict=True)]


def share_of_limit(workload, ours, flops, bandwidth):
    sampling = median(facts["sampling"] for facts in ours.facts)
    training = f"{workload.flops / flops / (median(ours.seconds) - sampling):.0%}"
    return training, f"{workload.decoded_bytes / bandwidth / sampling:.0%}" if sampling else ""


def row(name, settings, flags, ours, peer, limits):
    workload = WORKLOADS[name]
    peer_times, own_times = times(workload, peer), times(workload, ours)
    described = [key if value is True else f"{key} {value}" for key, value in settings.items()]
    cells = (
        " ".join([name, *(f"`{flag}`" for flag in flags)]),
        ", ".join([PEERS[name][0], *described]),
        *(spread(values, *workload.unit) for values in (peer_times, own_times)),
        spread([theirs / own for theirs, own in zip(peer_times, own_times, strict=True)], "×"),
        *(f"{player.memory:.2f} GB" for player in (peer, ours)),
        *(f"{player.first:.0f} s" for player in (peer, ours)),
        *(("", "") if flags or not workload.flops else share_of_limit(workload, ours, *limits)),
    )
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=USUAL)
    parser.add_argument("--turns", type=int, default=4, help="timed turns for each side, after its first update")
    parser.add_argument(
        "--once", action="store_true", help="instead, time each side's first update, and ours only once"
    )
    parser.add_argument("--baselines", nargs="+", help="only these, in this order: usual, tuned, …")
    parser.add_argument("--try", dest="trial", type=json.loads, help='other settings for the peer: {"batch": 2}')
    arguments, limits, results = parser.parse_args(), (0, 0), []
    matches = []
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name}. They are: {', '.join(WORKLOADS)}")
        known = baselines(name) if arguments.trial is None else {"tried": (arguments.trial, ())}
        if not set(arguments.baselines or ()) <= set(known):
            parser.error(f"the baselines of {name} are: {', '.join(known)}")
        matches += [(name, *known[baseline]) for baseline in arguments.baselines or known]
    ours_alone = cache(partial(alone, start_ours))
    for name, settings, flags in matches:
        if WORKLOADS[name].flops:
            limits = tuple(map(max, limits, map(float, measure("-c", LIMITS)[0].split()[-2:])))
        if arguments.once:
            players = ours_alone(name, flags), alone(start_peer, name, settings)
        else:
            players = duel(name, arguments.turns, settings, flags)
        results.append((name, settings, flags, *players))
        print(row(*results[-1], limits), file=sys.stderr, flush=True)
    if any(limits):
        flops, bandwidth = (limit / 1e9 for limit in limits)
        print(f"At best, this machine multiplies at {flops:.0f} GFLOP/s and reads {bandwidth:.0f} GB/s.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    print(*(row(*result, limits) for result in results), sep="\n")


if __name__ == "__main__":
    main()
