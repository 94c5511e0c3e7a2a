"""Lightning's loggers for MLflow and W&B, on local files. Neither may send anything anywhere."""

import json
import os
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import MLFlowLogger

from litpolicy.callbacks import Export
from litpolicy.datamodules import MarketData
from litpolicy.lightning_modules import IQL
from litpolicy.lightning_modules.core.mlflow_logging import mlflow_name
from support.models import grpo_line, prompts, save_model, write_rows
from support.rollouts.judge import judge_server
from support.running import cli, fit, in_subprocess, report, scalars
from support.tables.markets import bars

KEY = "sk-MARK7731"
REWARD = """
class Graded:
    def __init__(self, openai_key):
        self.key = openai_key

    def __call__(self, completion_ids, log_metric, log_extra):
        for value, name in enumerate(("a", "a/b", "../up", "长", "短", "x" * 300)):
            log_metric(name, value)
        log_extra("said", [self.key] * len(completion_ids))
        return [sum(ids) % 3 for ids in completion_ids]
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE", "WANDB_X_DISABLE_META"):
        monkeypatch.setenv(name, "")  # so that what a run sets is undone too
        monkeypatch.delenv(name)


def line(logger, **arguments):
    Path("mine.py").write_text(REWARD)
    reward = json.dumps({"class_path": "mine.py:Graded", "init_args": {"openai_key": KEY}})
    entry = json.dumps({"class_path": logger, "init_args": arguments})
    variables = json.dumps({"$odd/../name": "long " * 100})
    flags = f"--trainer.logger={entry}", "--trainer.max_steps=2", f"--model.chat_template_kwargs={variables}"
    return *grpo_line(save_model(), write_rows(prompts()), reward), *flags


def files_with(text, folder):
    return [file for file in Path(folder).rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_mlflow_s_file_store_gets_every_metric_and_setting_and_no_secret_and_its_run_can_go_on(capsys):
    from mlflow import MlflowClient

    store = Path("mlruns").absolute().as_uri()
    run = fit(*line("MLFlowLogger", tracking_uri=store))
    client = MlflowClient(store)
    (logged,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert logged.info.status == "FINISHED"
    for split in ("train", "val", "test"):
        ours = {mlflow_name(f"{split}/{name}"): value for name, value in report(run)["results"][split].items()}
        assert len(ours) == len(report(run)["results"][split])
        assert {name: logged.data.metrics[name] for name in ours} == pytest.approx(ours)
    assert {"val/reward", "val/reward.Graded", "val/logged.a", "val/logged.a.b"} <= logged.data.metrics.keys()
    settings = logged.data.params
    assert settings["model.init_args.rewards.init_args.openai_key"] == "<hidden>"
    assert [value for name, value in settings.items() if "_odd" in name] == [("long " * 100)[:247] + "..."]
    assert not files_with(KEY, "mlruns")

    same_run = f"--trainer.logger.run_id={logged.info.run_id}"
    cli("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=3", same_run)
    assert "MLflow run keeps its earlier value" in capsys.readouterr().out
    history = {one.step: one.value for one in client.get_metric_history(logged.info.run_id, "train/reward.Graded")}
    assert history == pytest.approx(scalars(run, "train/reward/Graded"))
    assert list(history) == [1, 2, 3]


def test_a_stock_trainer_logs_to_mlflow_and_exports_outside_its_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    bars(600).to_csv("bars.csv", index=False)
    logger = MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())
    model, data = IQL(), MarketData("bars.csv")
    trainer = Trainer(logger=logger, max_steps=2, accelerator="cpu", callbacks=[Export()], enable_checkpointing=False)
    trainer.fit(model, datamodule=data)
    (results,) = trainer.test(model, datamodule=data, verbose=False)
    assert set(map(mlflow_name, results)) <= logger.experiment.get_run(logger.run_id).data.metrics.keys()
    assert Path("export/model.safetensors").exists()


def test_wandb_gets_the_metrics_and_no_secret_from_the_command_line(monkeypatch):
    pytest.importorskip("wandb", reason="wandb is large, so it is no dependency of the tests")
    with judge_server() as nobody:  # in place of every address that wandb knows
        settings = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true"}
        settings |= dict.fromkeys(("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"), nobody.url)
        settings |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), os.getcwd())
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        in_subprocess("fit", *line("WandbLogger"))
    assert report(Path("runs/grpo/version_0"))["results"]["test"]
    for logged in ("val/reward/Graded", "test/reward/Graded", "num_generations"):
        assert ".wandb" in {file.suffix for file in files_with(logged, "wandb")}
    assert not files_with(KEY, "wandb")
