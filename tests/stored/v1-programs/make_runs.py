"""How this folder was made, with the first release: `python make_runs.py CHECKOUT`, beside a copy of ../v1's inputs.

rloo.py and sums.py are that release's examples.
"""

import importlib
import inspect
import json
import runpy
import shutil
import sys
from pathlib import Path

INPUTS = ("market.csv", "rows.jsonl", "parity.py")
SHORT = ("--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.accelerator=cpu")
LANGUAGE = (*SHORT, "--model.model_name_or_path=model", "--model.max_new_tokens=4", "--model.lora={r: 1}")
ROWS = (*LANGUAGE, "--model.lr=1e-3", "--data=TextData", "--data.path=rows.jsonl", "--data.batch_size=4")
RUNS = {
    "iql": (
        *("--config=iql.yaml", *SHORT, "--data.path=market.csv", "--data.history_length=2", "--model.hidden_dim=8"),
        *("--trainer.check_val_every_n_epoch=null", "--data.batch_size=16"),
    ),
    "sft": ("--config=sft.yaml", *ROWS),
    "grpo": ("--config=grpo.yaml", *ROWS, "--model.rewards=parity.py:even_share", "--model.kl_coef=0.1"),
    "ppo": ("--config=ppo.yaml", *ROWS, "--model.rewards=parity.py:even_share"),
    "own": (
        *("--config=grpo.yaml", *LANGUAGE, "--model=rloo.RLOO", "--model.kl_coef=0.1", "--model.lr=1e-2"),
        *("--data=sums.Sums", "--data.largest=4", "--model.rewards=[sums.closeness, parity.py:even_share]"),
    ),
}
LONGER = ("--ckpt_path=last", "--trainer.max_steps=6")


def public_names():
    """Each exported name under its package and under its own module, with its arguments."""
    names = {"litpolicy.errors.UsageError": []}
    for package in ("lightning_modules", "datamodules", "callbacks", "tasks.rewards"):
        module = importlib.import_module(f"litpolicy.{package}")
        for name in module.__all__:
            found = getattr(module, name)
            names[f"{module.__name__}.{name}"] = []
            if found.__module__.startswith("litpolicy"):
                own = [kind for kind in getattr(found, "__mro__", ()) if kind.__module__.startswith("litpolicy")]
                signatures = [inspect.signature(function) for function in [kind.__init__ for kind in own] or [found]]
                keys = {key for signature in signatures for key in signature.parameters}
                names[f"{found.__module__}.{name}"] = sorted(keys - {"self", "settings", "cut"})
    return names


if __name__ == "__main__":
    main = runpy.run_path(f"{sys.argv[1]}/cli.py")["main"]
    Path("names.json").write_text(json.dumps(public_names()) + "\n")
    for name, line in RUNS.items():
        run = Path("runs", name, "version_0")
        main(["fit", *line, f"--name={name}"])
        shutil.copytree(run, name, ignore=shutil.ignore_patterns("export", "events*", "previous*", "*.html", ".*"))
        main(["predict", f"--config={run}/config.yaml", f"--output={name}/predicted.jsonl"])
        main(["fit", f"--config={run}/config.yaml", *LONGER])
        train = json.loads((run / "train_report.json").read_text())["results"]["train"]
        kept = {key: value for key, value in train.items() if not key.startswith("seconds/")}
        Path(name, "resumed.json").write_text(json.dumps(kept) + "\n")
