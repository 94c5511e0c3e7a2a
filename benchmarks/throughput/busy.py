"""An update of the shipped recipes beside one busy process for each core, against one on a quiet machine.

python benchmarks/run.py busy [iql.yaml] [grpo.yaml] [--turns 3]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from harness.turns import our_player, spread

UPDATES_IN_A_TURN = {"iql.yaml": 150, "grpo.yaml": 1}
UNEVALUATED = ("--trainer.limit_val_batches=0", "--trainer.accelerator=cpu")


@contextmanager
def busy_machine():
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=list(UPDATES_IN_A_TURN))
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    for recipe in arguments.recipes:
        with tempfile.TemporaryDirectory() as folder:
            line = f"--config={recipe}", *UNEVALUATED, f"--trainer.default_root_dir={folder}"
            # Two runs with one seed, so that each turn compares the same update.
            quiet, busy = (our_player((*line, f"--name={name}"), UPDATES_IN_A_TURN[recipe]) for name in "ab")
            for _ in range(arguments.turns):
                quiet.take_turn()
                with busy_machine():
                    busy.take_turn()
            quiet.stop()
            busy.stop()
        ratios = [slow / fast for fast, slow in zip(quiet.seconds, busy.seconds, strict=True)]
        print(f"{recipe}: quiet {spread(quiet.seconds, ' ms', 1e3)}, busy {spread(ratios, '×')} of that", flush=True)


if __name__ == "__main__":
    main()
