"""Seconds per update of this checkout and of another one, which take turns on the workloads of speed.py.

git worktree add ../before COMMIT
python benchmarks/same_speed.py ../before [WORKLOAD ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import ROOT
from speed import spread
from turns import Player
from workloads import COMMON, WORKLOADS


def compare(name, other, turns):
    workload = WORKLOADS[name]
    updates = 1 + turns * workload.turn
    with tempfile.TemporaryDirectory() as folder:
        line = (*workload.flags(Path(folder)), *COMMON, f"--data.path={workload.write(Path(folder), updates)}")
        line += (f"--trainer.max_steps={updates + 1}", f"--trainer.default_root_dir={folder}")
        line += ("--trainer.callbacks+=clock.Clock",)
        before, now = (Player([sys.executable, root / "cli.py", "fit", *line], workload.turn) for root in (other, ROOT))
        for player in (before, now) * turns:
            player.take_turn()
        for player in (before, now):
            player.stop()
    unit = (" ms", 1e3) if workload.turn > 1 else (" s", 1)
    ratios = [ours / theirs for ours, theirs in zip(now.seconds, before.seconds, strict=True)]
    print(
        f"{name}: before {spread(before.seconds, *unit)}, now {spread(now.seconds, *unit)}, {spread(ratios, '%', 100)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    for workload_name in arguments.workloads:
        compare(workload_name, arguments.other, arguments.turns)
