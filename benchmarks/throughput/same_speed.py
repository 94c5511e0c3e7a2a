"""Seconds per update of this checkout and of another one, which take turns on the workloads of `speed`.

git worktree add ../before COMMIT
python benchmarks/run.py same_speed ../before [WORKLOAD ...]
"""

import argparse
import tempfile
from pathlib import Path

from harness.processes import ROOT
from harness.turns import our_player, spread
from harness.workloads import USUAL, WORKLOADS


def compare(name, other, turns):
    workload = WORKLOADS[name]
    updates = 1 + turns * workload.turn
    with tempfile.TemporaryDirectory() as folder:
        line = *workload.prepare(Path(folder), updates)[1], f"--trainer.max_steps={updates + 1}"
        before, now = (our_player(line, workload.turn, checkout, "Clock") for checkout in (other, ROOT))
        for player in (before, now) * turns:
            player.take_turn()
        for player in (before, now):
            player.stop()
    unit = (" s", 1) if workload.per_token else workload.unit  # its clock counts no tokens
    ratios = [ours / theirs for ours, theirs in zip(now.seconds, before.seconds, strict=True)]
    print(
        f"{name}: before {spread(before.seconds, *unit)}, now {spread(now.seconds, *unit)}, {spread(ratios, '%', 100)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("workloads", nargs="*", default=USUAL)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    for workload_name in arguments.workloads:
        compare(workload_name, arguments.other, arguments.turns)
