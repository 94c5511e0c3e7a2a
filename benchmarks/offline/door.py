"""Returns on the 25 human demonstrations of D4RL's door: iql_logs.yaml, behaviour cloning and d3rlpy's IQL.

python benchmarks/run.py door FOLDER [SEED ...]

The folder is the Minari data set D4RL/door/human-v2. The simulator is installed into an environment of its own.
"""

import json
import sys
import tempfile
from pathlib import Path

from harness.processes import ROOT, measure, report_of
from peers.environments import python_of

ENV_ID = "gymnasium_robotics:AdroitHandDoor-v1"
PEER_UPDATES = 10_000


def main(folder, *seeds):
    python = python_of("door")
    for seed in seeds or [42]:
        with tempfile.TemporaryDirectory() as root:
            line = "--config=iql_logs.yaml", f"--data.path={folder}", f"--data.env_id={ENV_ID}"
            line += f"--seed_everything={seed}", f"--trainer.default_root_dir={root}"
            _, seconds, _ = measure(ROOT / "cli.py", "fit", *line, python=python)
            results = report_of(Path(root, "iql_logs/version_0"))["results"]
        scores = {**results["baselines"], "litpolicy": results["test"]}
        shown = ", ".join(f"{who} {score['return']:.0f} ± {score['return_error']:.0f}" for who, score in scores.items())
        print(f"seed {seed}: {shown}; {results['candidate']}; {seconds:.0f} s", flush=True)
        script = ROOT / "benchmarks/peers/d3rlpy_peer.py"
        output, seconds, _ = measure(script, folder, ENV_ID, "IQL", PEER_UPDATES, seed, python=python)
        result = json.loads(output.splitlines()[-1])
        print(f"seed {seed}: d3rlpy's IQL {result['test']:.0f}, {result['val']:.0f} in validation; {seconds:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
