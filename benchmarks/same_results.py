"""Check that this checkout trains exactly as another one does: the same weights, bit for bit, and the same reports.

    git worktree add ../before COMMIT
    python benchmarks/same_results.py ../before [JOB ...]

Both run small seeded jobs through their own command line. With --keep FOLDER, the other checkout's runs are recorded
there once and reused, so that a refactoring can be compared after each step.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

from harness.processes import ROOT, report_of

SHORT = ("--trainer.max_steps=6", "--trainer.val_check_interval=3", "--trainer.log_every_n_steps=1")
LOGS = (
    *("--config=iql_logs.yaml", *SHORT, "--model.hidden_dim=32", "--data.generated_steps=600"),
    *("--data.val_episodes=2", "--data.test_episodes=2"),
)
MARKET = (
    *(
        f"--config={ROOT}/configs/iql_reference.yaml",
        "--data.generated_rows=1500",
        "--data.history_length=3",
        "--trainer.max_epochs=4",
    ),
    *("--data.batch_size=128", "--trainer.check_val_every_n_epoch=1"),
)
LANGUAGE = (
    *(*SHORT, "--model.model_name_or_path=model", "--model.max_new_tokens=6", "--model.lr=1e-3"),
    *("--trainer.limit_val_batches=2", "--trainer.limit_test_batches=2", "--data.batch_size=4"),
)
CHATS = ("--data=TextData", "--data.path=chats.jsonl")
PROMPTS = ("--data=TextData", "--data.path=prompts.jsonl", "--data.val_fraction=0.2", "--model.rewards=reward.py:even")
PAIRS = (*LANGUAGE, "--data.path=pairs.jsonl", "--data.val_fraction=0.2", "--data.test_fraction=0.2")
JOBS = {
    "iql-market-shipped": (
        *("--config=iql.yaml", "--data.generated_rows=4000", "--data.planted_edge=0.25", "--data.history_length=3"),
        *("--trainer.max_steps=60", "--model.lr=1e-2", "--model.tau=0.1"),
    ),
    "iql-market": MARKET,
    "iql-market-accumulated": (*MARKET, "--trainer.accumulate_grad_batches=2", "--model.max_grad_norm=0.5"),
    "iql-discrete": LOGS,
    "iql-continuous": (*LOGS, "--data.env_id=Pendulum-v1", "--model.dropout=0.1"),
    "iql-estimated": (*LOGS, "--data.use_env=false"),
    "sft-chats": ("--config=sft.yaml", *LANGUAGE, *CHATS, "--model.lora={r: 2}", "--model.max_tokens_per_pass=64"),
    "sft-trader": ("--config=sft.yaml", *LANGUAGE, "--data.generated_episodes=20", "--data.max_length=1000"),
    "grpo-prompts": (
        *("--config=grpo.yaml", *LANGUAGE, *PROMPTS, "--model.kl_coef=0.1", "--model.num_iterations=2"),
        *("--model.num_generations=3", "--model.max_resamples=1", "--model.num_minibatches=2"),
    ),
    "grpo-sql": ("--config=grpo.yaml", *LANGUAGE, "--data.max_rows=40", "--model.num_generations=2"),
    "ppo-prompts": ("--config=ppo.yaml", *LANGUAGE, *PROMPTS, "--model.kl_target=0.01", "--model.critic=separate"),
    "ppo-symbolic": ("--config=ppo.yaml", *LANGUAGE, "--data.rows=32", "--model.num_minibatches=2"),
    "grpo-episodes": (
        *("--config=grpo.yaml", *LANGUAGE, *PROMPTS),
        *("--model.environment=reward.py:Countdown", "--model.num_generations=3"),
    ),
    "grpo-grammar": ("--config=grpo.yaml", *LANGUAGE, *PROMPTS, "--model.grammar={regex: '[a-f]{1,4}'}"),
    "grpo-formula": (
        *("--config=formula.yaml", *SHORT, "--data.path=points.csv", "--data.rows=8", "--model.num_generations=16"),
    ),
    "dpo-pairs": ("--config=dpo.yaml", *PAIRS, "--model.val_answers=2", "--model.loss_type=[sigmoid,sft]"),
    "reward-pairs": ("--config=reward.yaml", *PAIRS),
    "rloo-sums": ("--config=grpo.yaml", *LANGUAGE, "--model=rloo.RLOO", "--data=sums.Sums", "--model.kl_coef=0.1"),
}
REWARD = """
def even(completion_ids):
    return [sum(t % 2 == 0 for t in ids) / len(ids) for ids in completion_ids]

class Countdown:
    def reset(self, number, seed):
        self.left = 1 + (number + seed) % 3
        return f" ({self.left})"

    def step(self, text):
        self.left -= 1
        return f"{self.left} left", sum(map(ord, text)) % 7 / 7, self.left == 0
"""
RUN_ALL = """
import json, runpy, sys
main = runpy.run_path(sys.argv[1])["main"]
for name, line in json.loads(sys.argv[2]).items():
    main(["fit", *line, "--name", name, "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"])
"""
TIMES = ("seconds_per_update", "training_time_seconds")


def write_inputs(folder, other):
    """A tiny model, its rows, and the other checkout's examples."""
    sys.path.insert(0, str(ROOT / "tests"))
    from support import models

    shutil.copytree(other / "examples", folder, dirs_exist_ok=True)
    with chdir(folder):
        models.save_model()
        models.write_rows(models.chats(45), "chats.jsonl")
        models.write_rows(models.prompts(), "prompts.jsonl")
        models.write_rows(models.pairs(45), "pairs.jsonl")
        points = (f"{x / 10},{2.5 * math.sin(x / 10) + x % 3 / 20}\n" for x in range(1, 51))
        Path("points.csv").write_text("x,y\n" + "".join(points))
        Path("reward.py").write_text(REWARD)


def record(checkout, inputs, folder, names):
    """Run the jobs that the folder does not hold yet, all in one process."""
    shutil.copytree(inputs, folder, dirs_exist_ok=True)
    jobs = {name: JOBS[name] for name in names if not (folder / "runs" / name).exists()}
    if jobs:
        command = [sys.executable, "-c", RUN_ALL, checkout / "cli.py", json.dumps(jobs)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{checkout} failed:\n{done.stdout[-1000:]}{done.stderr[-4000:]}")


def outcome(run):
    """A run's weights as bytes, and its report without the times, by the path of each value."""
    weights = torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    found = {f"weights/{name}": weight.numpy().tobytes() for name, weight in weights.items()}
    found.update(leaves(report_of(run), "report"))
    return {path: value for path, value in found.items() if "/seconds/" not in path and not path.endswith(TIMES)}


def leaves(value, path):
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, f"{path}/{key}")
    else:
        yield path, value


def agreement(paths, changed, part):
    compared = {path for path in paths if path.startswith(f"{part}/")}
    return f"{len(compared - set(changed))} of {len(compared)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("jobs", nargs="*", help=f"Any of: {', '.join(JOBS)}")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--ignore", action="append", default=[], metavar="PATH", help="As in report/results/baselines")
    options = parser.parse_args()
    names = options.jobs or list(JOBS)
    all_same = True
    with tempfile.TemporaryDirectory() as scratch:
        kept = (options.keep or Path(scratch)).resolve()
        if not (kept / "inputs").exists():
            write_inputs(kept / "inputs", options.other)
        folders = kept / "other", Path(scratch, "this")
        record(options.other.resolve(), kept / "inputs", folders[0], names)
        record(ROOT, kept / "inputs", folders[1], names)
        for name in names:
            before, now = (outcome(folder / "runs" / name / "version_0") for folder in folders)
            before = {path: value for path, value in before.items() if not path.startswith(tuple(options.ignore))}
            changed = [path for path in before if path not in now or now[path] != before[path]]  # new keys are fine
            tensors, values = (agreement(before, changed, part) for part in ("weights", "report"))
            print(f"{name}: {tensors} tensors and {values} report values are the same")
            for path in changed[:10]:
                print(f"  {path}: {str(before[path])[:200]} -> {str(now.get(path))[:200]}")
            all_same = all_same and not changed
    raise SystemExit(0 if all_same else 1)


if __name__ == "__main__":
    main()
