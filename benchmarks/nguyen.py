"""Symbolic regression after a warm start: PPO, beside as many samples from the warm start with no training.

python benchmarks/nguyen.py FOLDER [problems]

Warm starts are kept in FOLDER, one for each number of variables, and reused.
"""

import json
import re
import sys
from pathlib import Path

from harness import ROOT, measure


def cli(*arguments):
    return measure(ROOT / "cli.py", *arguments, f"--trainer.default_root_dir={sys.argv[1]}")[0]


def main():
    for problem in map(int, sys.argv[2:] or (1, 5, 7, 9)):
        data, warm = f"--data.nguyen={problem}", Path(sys.argv[1], "warm_1" if problem < 9 else "warm_2")
        if not (warm / "version_0/export").is_dir():
            cli("fit", "--config=sft_symbolic.yaml", data, f"--name={warm.name}", "--ckpt_path=last")
        line = ("--config=ppo.yaml", data, f"--model.model_name_or_path={warm}/version_0/export")
        cli("fit", *line, f"--name=nguyen_{problem}")
        export = max(Path(sys.argv[1], f"nguyen_{problem}").glob("version_*")) / "export"
        report, found = (json.loads((export / name).read_text()) for name in ("train_report.json", "expressions.json"))
        before, test = report["results"]["test_before"], report["results"]["test"]
        print(f"Nguyen-{problem}: {before['valid_fraction']:.0%} valid at the start; {found['expressions'][0]}")
        print(
            f"  PPO      R² {test['best_r2']:.4f}  exact {test['exact']:.0f}  mean reward {test['sampled_reward']:.2f}"
        )

        # PPO chooses among its training samples and those of its test.
        model, batch = report["config"]["model"]["init_args"], report["config"]["data"]["init_args"]["batch_size"]
        rows = report["dataset"]["splits"]["test"]
        draws = report["updates"] * batch * model["num_generations"] // rows + model["eval_generations"]
        output = cli("test", *line, f"--model.eval_generations={draws}", "--name=control")
        control = {name: float(value) for name, value in re.findall(r"^(\w+) +([-\d.e]+)$", output, re.MULTILINE)}
        print(
            f"  control  R² {control['best_r2']:.4f}  exact {control['exact']:.0f}  mean reward "
            f"{control['sampled_reward']:.2f}  {control['valid_fraction']:.1%} valid of {draws * rows}",
            flush=True,
        )


if __name__ == "__main__":
    main()
