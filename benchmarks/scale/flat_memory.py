"""Resident memory over 2,000 updates of each algorithm on a tiny model, with validation, logging and checkpoints.

python benchmarks/run.py flat_memory
"""

from pathlib import Path

from harness.tiny_jobs import scratch_jobs

FLAGS = (
    *("--trainer.max_steps=2000", "--trainer.max_epochs=-1", "--trainer.check_val_every_n_epoch=null"),
    *("--trainer.val_check_interval=50", "--trainer.log_every_n_steps=10"),
    "--trainer.callbacks+=support.callbacks.Memory",
)


def main():
    with scratch_jobs() as jobs:
        for algorithm in jobs.ALGORITHMS:
            ranks = jobs.start(*jobs.job(algorithm), *FLAGS, f"--name={algorithm}")
            assert jobs.finish(ranks, 3600) == [0], Path("process0.log").read_text()
            sizes = [int(size) / 1e6 for size in Path(f"runs/{algorithm}/version_0/memory.txt").read_text().split()]
            print(
                f"{algorithm:5}",
                *(f"{sizes[at // 100 - 1]:.1f} MB at {at}" for at in (200, 1000, 2000)),
                sep="  ",
                flush=True,
            )


if __name__ == "__main__":
    main()
