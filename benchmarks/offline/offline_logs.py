"""Returns on d3rlpy's four example logs: the log's own, behaviour cloning, d3rlpy and iql_logs.yaml.

python benchmarks/run.py offline_logs FOLDER

The folder holds cartpole_random_v1.1.0.h5 and the others, at any depth.
"""

import argparse
import json
from pathlib import Path

from harness.processes import ROOT, fit, measure
from peers.environments import python_of

LOGS = ("cartpole_random", "cartpole", "pendulum_random", "pendulum")
TASKS = {  # the environment, and d3rlpy's algorithms for it with their updates
    "cartpole": ("CartPole-v1", {"DiscreteCQL": 30_000, "DiscreteBCQ": 30_000}),
    "pendulum": ("Pendulum-v1", {"IQL": 10_000, "TD3PlusBC": 10_000}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--logs", nargs="*", default=LOGS)
    parser.add_argument("--seeds", nargs="*", default=[42, 1, 2])
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.logs:
        file, (env_id, peers) = next(arguments.folder.rglob(f"{name}_v1.1.0.h5")), TASKS[name.split("_")[0]]
        for seed in arguments.seeds:
            line = f"--data.path={file}", f"--data.env_id={env_id}", f"--seed_everything={seed}"
            report, seconds, _ = fit("--config=iql_logs.yaml", *line)
            scores = {**report["results"]["baselines"], "litpolicy": report["results"]["test"]}
            shown = ", ".join(f"{who} {s['return']:.1f} ± {s['return_error']:.1f}" for who, s in scores.items())
            print(f"{name}, seed {seed}: {shown}, {seconds:.0f} s", flush=True)
        for algorithm, updates in {} if arguments.no_peer else peers.items():
            script = ROOT / "benchmarks/peers/d3rlpy_peer.py"
            output, seconds, _ = measure(script, file, env_id, algorithm, updates, python=python_of("d3rlpy"))
            result = json.loads(output.splitlines()[-1])
            print(f"{name}, d3rlpy {algorithm}: val {result['val']:.1f}, test {result['test']:.1f}, {seconds:.0f} s")


if __name__ == "__main__":
    main()
