"""IQL on logs in which the order of decisions matters, with no environment, beside fitted Q iteration.

python benchmarks/run.py decisions gain [FLAG ...]     # whole runs of iql_logs.yaml, with any further flags
python benchmarks/run.py decisions noise [FLAG ...]    # the verdicts on small logs in which no policy is better

Seeds from 10 on were used to choose the defaults.
"""

import argparse
import io
import tempfile
from collections import Counter
from contextlib import chdir, redirect_stderr, redirect_stdout
from itertools import product
from pathlib import Path

from litpolicy import cli
from litpolicy.datamodules import TransitionData
from litpolicy.lightning_modules import load_policy

from harness.processes import report_of, trained
from offline.problems import PROBLEMS, Noise

ROWS = 100_000
NOISE_ROWS = (1000, 2000, 5000, 10_000)


def gain(options, flags):
    for name, seed in product(options.problems, options.seeds):
        problem = PROBLEMS[name]
        with tempfile.TemporaryDirectory() as folder:
            file = f"{folder}/log.csv"
            problem.log(ROWS, seed).to_csv(file, index=False)
            line = "--config=iql_logs.yaml", f"--data.path={file}", f"--seed_everything={seed}", *flags
            with trained(*line) as (run, seconds, _):
                report = report_of(run)
                share = problem.share_of_gain(load_policy(run / "export").act, options.episodes)
            rival = TransitionData(file, seed=seed).splits.scorer.rivals["fitted_q"]
        results = report["results"]
        print(
            f"{name}, seed {seed}: IQL {share:.3f}, fitted Q {problem.share_of_gain(rival, options.episodes):.3f}; "
            f"{results['candidate']} at update {report['best_update']}; {results['verdict']}; {seconds:.0f} s",
            flush=True,
        )


def noise(options, flags):
    verdicts = Counter()
    for seed in range(options.logs):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            Noise().log(NOISE_ROWS[seed % len(NOISE_ROWS)], seed).to_csv("log.csv", index=False)
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                cli.main(["fit", "--config=iql_logs.yaml", "--data.path=log.csv", f"--seed_everything={seed}", *flags])
            results = report_of(Path("runs/iql_logs/version_0"))["results"]
        verdicts[results["verdict"]] += 1
        print(f"seed {seed}: {results['verdict']}; {results['candidate']}", flush=True)
    print(dict(verdicts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("gain", "noise"))
    parser.add_argument("--problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=4000)
    parser.add_argument("--logs", type=int, default=40)
    options, flags = parser.parse_known_args()
    {"gain": gain, "noise": noise}[options.measure](options, flags)


if __name__ == "__main__":
    main()
