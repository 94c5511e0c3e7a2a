"""Text that a user's class is given reaches no file but config.yaml, and a secret that was nulled is never used."""

import json
import shutil
import stat
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from litpolicy.callbacks import Checkpoints, EarlyStopping, Export, Report
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from support.models import grpo_line, prompts, save_model, write_rows
from support.running import ROOT, cli, fit, report

MARK = "MARK7731"
ARGUMENTS = {
    "openai_key": f"sk-{MARK}a",
    "url": f"https://me:{MARK}b@judge.invalid/{MARK}c/v1?sig={MARK}d",
    "headers": {"X-Custom": f"Key {MARK}e", f"{MARK}f": [{"deep": f"{MARK}g"}]},
}
CODE = """
from lightning.pytorch import Callback
from litpolicy.lightning_modules import GRPO

class Given:
    def __init__(self, openai_key="", url="", headers=None, api_key="the default"):
        self.given = [openai_key, url, headers, api_key]
        self.api_key = api_key

class Graded(Given):
    def __call__(self, completion_ids, log_extra):
        open("seen.txt", "w").write(str(self.api_key))
        log_extra("asked", [self.given[:2]] * len(completion_ids))
        return [float(ids[0] % 3) for ids in completion_ids]

class Shop(Given):
    def reset(self, number):
        return " " + self.given[0]

    def step(self, text):
        return self.given[1], 0.0, True

class Notify(Callback):
    def __init__(self, webhook: str):
        open("webhook.txt", "w").write(webhook)

class Mine(GRPO):
    def __init__(self, model_name_or_path: str, *, note: str, **settings):
        super().__init__(model_name_or_path, **settings)
        self.save_hyperparameters()
"""
SHORT = "--trainer.max_steps=2", "--model.eval_generations=0", "--model.max_new_tokens=3"


def entry(name, **arguments):
    return {"class_path": f"keyed.{name}", "init_args": arguments}


def holding(folder, text=MARK):
    return {file.name for file in Path(folder).rglob("*") if file.is_file() and text.encode() in file.read_bytes()}


@pytest.fixture
def line(monkeypatch):
    Path("keyed.py").write_text(CODE)
    monkeypatch.syspath_prepend(".")
    return *grpo_line(save_model(), write_rows(prompts())), *SHORT


def test_text_given_to_a_class_is_in_no_file_but_the_owners_config(line, capsys):
    config = {
        "model": {"rewards": [entry("Graded", **ARGUMENTS)], "environment": entry("Shop", **ARGUMENTS)},
        "callbacks": [{"class_path": "keyed.Notify", "init_args": {"webhook": f"{MARK}h"}}],
    }
    flags = [f"--model.{key}={json.dumps(value)}" for key, value in config["model"].items()]
    flags += [f"--trainer.callbacks={json.dumps(config['callbacks'])}"]
    flags += ["--trainer.logger={class_path: CSVLogger, init_args: {save_dir: runs/csv}}"]
    run = fit(*line, "--model=keyed.Mine", f"--model.note={MARK}i", *flags)
    cli("predict", f"--config={run}/config.yaml")
    assert holding("runs") == {"config.yaml"}
    assert stat.S_IMODE((run / "config.yaml").stat().st_mode) == 0o600
    assert Path("webhook.txt").read_text() == f"{MARK}h"

    other = Path(shutil.copytree(run, "other"))
    facts = report(run)
    facts["config"]["seed_everything"] = 1
    (other / "train_report.json").write_text(json.dumps(facts))
    (other / "config.yaml").write_text((run / "config.yaml").read_text().replace(f"{MARK}i", f"{MARK}j"))
    capsys.readouterr()
    cli("compare", run, other, "--output=page.html")
    text = capsys.readouterr().out
    assert MARK not in text + Path("page.html").read_text()
    assert "<hidden> (text 2)" in text  # and so the two are not pooled as seeds of one setting


def test_a_stock_trainer_and_its_loggers_store_none_of_it(line):
    from keyed import Mine, Shop

    settings = {"rewards": entry("Graded", **ARGUMENTS), "environment": Shop(f"{MARK}k", f"{MARK}l")}
    module = Mine("model", note=f"{MARK}m", max_new_tokens=3, num_generations=2, eval_generations=0, **settings)
    callbacks = [EarlyStopping(), Checkpoints(), Export(), Report()]
    loggers = [TensorBoardLogger("runs"), CSVLogger("runs", "csv")]
    options = {"accelerator": "cpu", "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = Trainer(max_steps=1, callbacks=callbacks, logger=loggers, **options)
    trainer.fit(module, datamodule=TextData("rows.jsonl", batch_size=2))
    assert module.hparams["note"] == f"{MARK}m"
    assert holding("runs") == set()
    assert holding("runs", "<hidden>") >= {"hparams.yaml", "last.ckpt", "train_report.json"}
    with pytest.raises(UsageError, match="note was not stored"):
        Mine.load_from_checkpoint(Path(trainer.log_dir, "checkpoints/last.ckpt"))


def test_a_nulled_secret_is_refused_until_a_variable_gives_it(line, refused, monkeypatch):
    run = fit(*line, f"--model.rewards={{class_path: 'keyed.py:Graded', init_args: {{api_key: {MARK}}}}}")
    assert holding(run) == set()
    file = run / "config.yaml"
    stored = yaml.safe_load(file.read_text())
    assert stored["model"]["init_args"]["rewards"]["init_args"] == {"api_key": None}
    assert "api_key was not stored" in refused("validate", f"--config={file}")

    file.write_text(file.read_text().replace("api_key: null", "api_key: ${env:JUDGE_KEY}"))
    assert "JUDGE_KEY is not set" in refused("validate", f"--config={file}")
    monkeypatch.setenv("JUDGE_KEY", f"{MARK}n")
    notify = "--trainer.callbacks=[{class_path: keyed.Notify, init_args: {webhook: 'to ${env:JUDGE_KEY}'}}]"
    cli("fit", f"--config={file}", "--ckpt_path=last", "--trainer.max_steps=3", notify)
    assert (Path("seen.txt").read_text(), Path("webhook.txt").read_text()) == (f"{MARK}n", f"to {MARK}n")
    assert holding(run) == set()
    assert holding(run, "${env:JUDGE_KEY}") >= {"config.yaml", "train_report.json"}


def test_what_is_written_from_a_run_of_the_first_format_has_none_of_it(refused):
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)
    Path("keyed.py").write_text(CODE)
    rewards = [entry("Graded", **ARGUMENTS)]
    config, facts = yaml.safe_load(Path("grpo/config.yaml").read_text()), report(Path("grpo"))
    checkpoint = torch.load("grpo/checkpoints/last.ckpt", weights_only=True)
    for arguments in (config["model"]["init_args"], facts["config"]["model"]["init_args"]):
        arguments["rewards"] = checkpoint["hyper_parameters"]["rewards"] = rewards
    torch.save(checkpoint, "grpo/checkpoints/last.ckpt")
    Path("grpo/config.yaml").write_text(yaml.safe_dump(config))
    for file in ("grpo/train_report.json", "grpo/export/train_report.json"):
        Path(file).write_text(json.dumps(facts))

    cli("export", "--config=grpo/config.yaml", "--ckpt_path=last", "--output=written/policy")
    cli("compare", "grpo", "ppo", "--output=written/page.html")
    assert Path("written/policy/train_report.json").exists()
    assert holding("written") == set()
    cli("fit", "--config=grpo/config.yaml", "--ckpt_path=last", "--trainer.max_steps=5")
    assert holding("grpo") == {"config.yaml"}

    rewards[0]["init_args"]["api_key"] = None
    Path("grpo/config.yaml").write_text(yaml.safe_dump(config))
    assert "api_key was not stored" in refused("validate", "--config=grpo/config.yaml")
