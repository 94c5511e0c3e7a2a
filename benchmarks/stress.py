"""Kill runs at random moments, and fill a disk under them. Every one must resume to the unbroken run's weights.

python benchmarks/stress.py [--kills 50] [--small-disk FOLDER]

The folder should be a file system of its own that may be filled, as from `mount -t tmpfs -o size=8m tmpfs FOLDER`.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tiny_jobs import scratch_jobs

OFTEN = "--checkpoints.every_minutes=0"  # after every update
WAYS = [  # the signal, the processes, and whether it waits for a save
    ("SIGKILL", 1, False),
    ("SIGKILL", 1, True),
    ("SIGKILL", 2, False),
    ("SIGKILL", 2, True),
    ("SIGTERM", 2, False),
    ("SIGUSR1", 1, False),
    ("SIGINT", 1, False),
]


def outcome(run):
    """The last weights and the exported best ones, as bytes."""
    from support.running import weights

    exported = [file.read_bytes() for file in sorted((run / "export").glob("*.safetensors"))]
    assert exported
    return [weight.numpy().tobytes() for weight in weights(run).values()], exported


def wait_for(condition, ranks):
    while not condition() and all(rank.is_alive() for rank in ranks):
        time.sleep(0.0002)


def unbroken(jobs, algorithm, processes):
    """Its outcome, and the seconds from its first checkpoint to its end."""
    run = Path(f"runs/{algorithm}{processes}/version_0")
    ranks = jobs.start(*jobs.job(algorithm, processes), OFTEN, f"--name={run.parent.name}", processes=processes)
    wait_for((run / "checkpoints/last.ckpt").exists, ranks)
    start = time.perf_counter()
    assert jobs.finish(ranks) == [0] * processes
    return outcome(run), time.perf_counter() - start


def kill_and_resume(jobs, algorithm, way, seconds, rng):
    """Whether the signal stopped the run, and the outcome after a relaunch with the same line."""
    (name, processes, in_a_save), run = way, Path("runs/killed/version_0")
    shutil.rmtree(run.parent, ignore_errors=True)
    line = *jobs.job(algorithm, processes), OFTEN, "--name=killed"
    ranks = jobs.start(*line, processes=processes)
    wait_for((run / "config.yaml" if rng.random() < 0.2 else run / "checkpoints/last.ckpt").exists, ranks)
    time.sleep(rng.uniform(0, seconds * (0.6 if in_a_save else 1)))
    if in_a_save:
        wait_for(lambda: any((run / f"checkpoints/.{n}.ckpt.partial").exists() for n in ("last", "best")), ranks)
    victim = ranks[0] if in_a_save else rng.choice(ranks)
    if victim.is_alive():
        with suppress(ProcessLookupError):
            os.kill(victim.pid, getattr(signal, name))
    statuses = jobs.finish(ranks, 60)
    assert None not in statuses, f"a process hung after {way}"
    assert jobs.finish(jobs.start(*line, processes=processes)) == [0] * processes, Path("process0.log").read_text()
    return any(statuses), outcome(run)


def fill_and_resume(jobs, algorithm, disk):
    run, ballast = disk / "full/version_0", disk / "ballast"
    line = *jobs.job(algorithm), OFTEN, "--name=full", f"--trainer.default_root_dir={disk}"
    ranks = jobs.start(*line)
    wait_for((run / "checkpoints/previous.ckpt").exists, ranks)
    with ballast.open("wb", buffering=0) as file:
        while ranks[0].is_alive():  # again and again, since replacing a checkpoint frees some room
            with suppress(OSError):
                file.write(bytes(1 << 20))
    status, message = jobs.finish(ranks), Path("process0.log").read_text().splitlines()[-1]
    ballast.unlink()
    print(f"{algorithm}, disk full: status {status[0]}, {message}", flush=True)
    assert status == [2]
    assert jobs.finish(jobs.start(*line)) == [0]
    found = outcome(run)
    shutil.rmtree(run.parent)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--small-disk", type=lambda name: Path(name).resolve())
    arguments, rng, counts = parser.parse_args(), random.Random(0), Counter()
    disk = arguments.small_disk
    if disk and shutil.disk_usage(disk).total > 1 << 28:
        raise SystemExit(f"{disk} is on a file system of over 256 MiB, which this script will not fill.")
    with scratch_jobs() as jobs:
        whole = {key: unbroken(jobs, *key) for key in itertools.product(jobs.ALGORITHMS, (1, 2))}
        for algorithm in jobs.ALGORITHMS if disk else ():
            assert fill_and_resume(jobs, algorithm, disk) == whole[algorithm, 1][0]
        trials = zip(itertools.cycle(jobs.ALGORITHMS), itertools.cycle(WAYS))
        while counts.total() < arguments.kills:
            algorithm, way = next(trials)
            expected, seconds = whole[algorithm, way[1]]
            stopped, found = kill_and_resume(jobs, algorithm, way, seconds, rng)
            assert found == expected, f"{algorithm} differs after {way}"
            counts[way] += stopped  # a signal that came too late is not counted
    for (name, processes, in_a_save), count in counts.items():
        print(f"{count:3} resumed exactly after {name} to one of {processes}{', during a save' * in_a_save}")


if __name__ == "__main__":
    main()
