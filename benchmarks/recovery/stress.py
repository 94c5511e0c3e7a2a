"""Kill runs at random moments, break their rewards, and fill a disk under them.

python benchmarks/run.py stress [--runs 50] [--small-disk FOLDER] [--sharded]

Every one must end within a minute with a status other than 0, and the same line must then resume to the unbroken run's
last weights, export and report. The folder should be a file system of its own that may be filled, as from
`mount -t tmpfs -o size=8m tmpfs FOLDER`.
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

from harness.tiny_jobs import scratch_jobs

OFTEN = "--checkpoints.every_minutes=0"  # after every update
SIGNALS = [  # the signal, the processes, and whether it waits for a save
    ("SIGKILL", 1, False),
    ("SIGKILL", 1, True),
    ("SIGKILL", 2, False),
    ("SIGKILL", 2, True),
    ("SIGTERM", 2, False),
    ("SIGUSR1", 1, False),
    ("SIGINT", 1, False),
]
FAULTS = list(itertools.product(("raise", "exit", "hang"), ("training", "validation"), (1, 2)))
FAILING = ("--model.rewards=support.rollouts.failing_rewards.plain", "--model.reward_timeout=3")
FAILING += ("--trainer.callbacks+=support.rollouts.failing_rewards.Phases",)
SHARDED = ("sft", "grpo", "ppo", "dpo")
RUN = Path("runs/broken/version_0")


def line_for(jobs, algorithm, processes, *flags):
    rewards = FAILING if algorithm in ("grpo", "ppo") else ()
    return *jobs.job(algorithm, processes), *rewards, "--trainer.log_every_n_steps=3", OFTEN, *flags


def outcome(jobs, run):
    from support.running import weights

    return jobs.outcome(run), [weight.numpy().tobytes() for weight in weights(run).values()]


def wait_for(condition, ranks):
    while not condition() and all(rank.is_alive() for rank in ranks):
        time.sleep(0.0002)


def unbroken(jobs, algorithm, processes, *flags):
    """Its outcome, and the seconds from its first checkpoint to its end."""
    run = Path(f"runs/{algorithm}{processes}/version_0")
    ranks = jobs.start(*line_for(jobs, algorithm, processes, *flags), f"--name={run.parent.name}", processes=processes)
    wait_for((run / "checkpoints/last.ckpt").exists, ranks)
    start = time.perf_counter()
    assert jobs.finish(ranks) == [0] * processes
    return outcome(jobs, run), time.perf_counter() - start


def ended(jobs, ranks):
    """Their statuses."""
    statuses = jobs.finish(ranks, 60)
    logs = "".join(Path(f"process{rank}.log").read_text() for rank in range(len(ranks)))
    assert None not in statuses, f"a process hung:\n{logs}"
    assert "Traceback" not in logs, logs
    return statuses


def kill(jobs, line, way, seconds, rng):
    """Whether the signal came in time to stop the run."""
    name, processes, in_a_save = way
    ranks = jobs.start(*line, processes=processes)
    wait_for((RUN / "config.yaml" if rng.random() < 0.2 else RUN / "checkpoints/last.ckpt").exists, ranks)
    time.sleep(rng.uniform(0, seconds * (0.6 if in_a_save else 1)))
    if in_a_save:
        shards = set(RUN.glob("checkpoints/shards/*"))
        wait_for(
            lambda: any(RUN.glob("checkpoints/.*.partial")) or set(RUN.glob("checkpoints/shards/*")) - shards, ranks
        )
        time.sleep(rng.uniform(0, 0.05) if shards else 0)
    victim = ranks[0] if in_a_save and not shards else rng.choice(ranks)
    if victim.is_alive():
        with suppress(ProcessLookupError):
            os.kill(victim.pid, getattr(signal, name))
    return any(ended(jobs, ranks))


def break_reward(jobs, line, fault, rng):
    way, phase, processes = fault
    update = rng.randrange(12) if phase == "training" else rng.choice([4, 8, 12])
    rank = 0 if update % 5 == 4 else rng.randrange(processes)  # an epoch may end with no row for the second
    os.environ["FAULT"] = f"{way}, {phase}, {update}, {rank}"
    try:
        assert all(ended(jobs, jobs.start(*line, processes=processes))), os.environ["FAULT"]
    finally:
        del os.environ["FAULT"]
    return True


def fill_and_resume(jobs, algorithm, disk):
    run, ballast = disk / "full/version_0", disk / "ballast"
    line = *line_for(jobs, algorithm, 1), "--name=full", f"--trainer.default_root_dir={disk}"
    ranks = jobs.start(*line)
    wait_for((run / "checkpoints/previous.ckpt").exists, ranks)
    with ballast.open("wb", buffering=0) as file:
        while ranks[0].is_alive():  # again and again, since replacing a checkpoint frees some room
            with suppress(OSError):
                file.write(bytes(1 << 20))
    status, message = ended(jobs, ranks), Path("process0.log").read_text().splitlines()[-1]
    ballast.unlink()
    print(f"{algorithm}, disk full: status {status[0]}, {message}", flush=True)
    assert status == [2]
    assert jobs.finish(jobs.start(*line)) == [0]
    found = outcome(jobs, run)
    shutil.rmtree(run.parent)
    return found


def trials(jobs, rng, sharded):
    """Signals and failing rewards, in turn, each over the algorithms that it applies to."""
    if sharded:
        yield from zip(itertools.cycle(SHARDED), itertools.cycle([SIGNALS[2], SIGNALS[3], SIGNALS[3]]))
    signals = zip(itertools.cycle(jobs.ALGORITHMS), itertools.cycle(SIGNALS))
    for fault in itertools.cycle(FAULTS):
        yield next(signals)
        yield rng.choice(["grpo", "ppo"]), fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--small-disk", type=lambda name: Path(name).resolve())
    parser.add_argument("--sharded", action="store_true", help="SIGKILL to runs under fsdp on two processes")
    arguments, rng, counts = parser.parse_args(), random.Random(0), Counter()
    disk = arguments.small_disk
    if disk and shutil.disk_usage(disk).total > 1 << 28:
        raise SystemExit(f"{disk} is on a file system of over 256 MiB, which this script will not fill.")
    with scratch_jobs() as jobs:
        flags = (jobs.FSDP, "--trainer.max_steps=6") if arguments.sharded else ()
        kinds = itertools.product(SHARDED, [2]) if flags else itertools.product(jobs.ALGORITHMS, (1, 2))
        whole = {key: unbroken(jobs, *key, *flags) for key in kinds}
        for algorithm in jobs.ALGORITHMS if disk else ():
            assert fill_and_resume(jobs, algorithm, disk) == whole[algorithm, 1][0]
        for algorithm, way in trials(jobs, rng, arguments.sharded):
            if counts.total() == arguments.runs:
                break
            processes = way[1] if way in SIGNALS else way[2]
            expected, seconds = whole[algorithm, processes]
            line = *line_for(jobs, algorithm, processes, *flags), f"--name={RUN.parent.name}"
            shutil.rmtree(RUN.parent, ignore_errors=True)
            stopped = kill(jobs, line, way, seconds, rng) if way in SIGNALS else break_reward(jobs, line, way, rng)
            assert not any(ended(jobs, jobs.start(*line, processes=processes))), Path("process0.log").read_text()
            assert outcome(jobs, RUN) == expected, f"{algorithm} differs after {way}"
            counts[way] += stopped  # a signal that came too late is not counted
    for way, count in counts.items():
        if way in SIGNALS:
            print(f"{count:3} resumed exactly after {way[0]} to one of {way[1]}{', during a save' * way[2]}")
        else:
            print(f"{count:3} resumed exactly after a reward's {way[0]} in {way[1]}, on one of {way[2]}")


if __name__ == "__main__":
    main()
