"""Rows that any stage of a policy was trained on are not scored."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from litpolicy.datamodules import MarketData, TransitionData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import IQL
from support.running import QUIET, ROOT, SMALL_IQL, cli, fit, report
from support.tables.markets import table


def train(data, name, init_from=None):
    trainer = Trainer(max_steps=1, limit_val_batches=0, accelerator="cpu", **QUIET)
    trainer.fit(IQL(hidden_dim=4, init_from=init_from), datamodule=data)
    trainer.save_checkpoint(name)
    return data


def market(frame, **settings):
    frame.to_csv("market.csv", index=False)
    return MarketData("market.csv", history_length=3, **settings)


def period(data, split):
    return [pd.Timestamp(data.describe()["splits"][split][end]) for end in ("from", "to")]


def test_a_markets_held_out_rows_follow_all_that_any_stage_trained_on():
    frame = table(1000)
    first = train(market(frame, val_fraction=0.1, test_fraction=0.1), "first.ckpt")
    train(market(frame[:600].assign(outcome=table(600, seed=1)["outcome"])), "other.ckpt", "first.ckpt")
    third = train(market(frame.round({"signal": 1})), "third.ckpt", "other.ckpt")
    assert period(third, "val")[0] > period(first, "train")[1]
    assert min(third.size("val"), third.size("test")) > 80
    with pytest.raises(UsageError, match="already trained on"):
        train(market(frame[:700]), "none.ckpt", "other.ckpt")


def test_such_a_run_resumes_and_scores_with_its_own_splits(capsys):
    table(900).to_csv("market.csv", index=False)
    line = (*SMALL_IQL, "--data.path=market.csv", "--trainer.max_steps=2")
    first = fit(*line, "--data.val_fraction=0.05", "--data.test_fraction=0.1", name="first")
    run = fit(*line, f"--model.init_from={first}")
    splits = report(run)["dataset"]["splits"]
    assert splits["val"]["from"] > report(first)["dataset"]["splits"]["train"]["to"]
    assert any("an earlier run was trained on 180 rows" in warning for warning in report(run)["warnings"])

    shutil.rmtree(first)
    config = (f"--config={run}/config.yaml", "--model.init_from=null")
    cli("fit", *config, "--ckpt_path=last", "--trainer.max_steps=3")
    assert (report(run)["updates"], report(run)["dataset"]["splits"]) == (3, splits)
    cli("test", *config, "--output=rows.csv")
    assert len(pd.read_csv("rows.csv")) == splits["test"]["rows"]


def test_a_stored_run_without_a_record_has_its_table_read_again():
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)
    line = ("--config=iql_reference.yaml", "--data.path=market.csv", "--data.history_length=2", "--model.hidden_dim=4")
    run = fit(*line, "--model.init_from=iql", "--data.val_fraction=0.3", "--trainer.max_steps=1")
    assert report(run)["dataset"]["splits"]["val"]["from"] > report(Path("iql"))["dataset"]["splits"]["train"]["to"]


def steps(count, length, seed=0):
    rng = np.random.default_rng(seed)
    rows = np.arange(count * length)
    frame = pd.DataFrame(
        {"episode": rows // length, "obs_0": rng.normal(size=len(rows)).round(6), "obs_1": rows // length}
    )
    return frame.assign(action=rng.integers(2, size=len(rows)), reward=1.0, terminal=rows % length == length - 1)


def log(frame, seed):
    frame.to_csv("log.csv", index=False)
    return TransitionData("log.csv", seed=seed)


def episodes_in(data, *splits):
    return {int(x) for split in splits for x in data.fetch(split, torch.arange(data.size(split))).observation[:, 1]}


@pytest.mark.parametrize("seed", range(3))
def test_a_logs_held_out_episodes_are_new_to_every_stage(seed):
    frame = steps(150, 5, seed)
    shuffled = frame.sample(frac=1, random_state=seed)["episode"].unique()
    stages = [frame[:302], frame[200:500], frame.set_index("episode").loc[shuffled].reset_index()]
    trained = set()
    for stage, rows in enumerate(stages):
        data = train(log(rows, seed + stage), f"{stage}.ckpt", f"{stage - 1}.ckpt" if stage else None)
        held_out = episodes_in(data, "val", "test")
        assert len(held_out) >= 0.15 * rows["episode"].nunique()
        assert not held_out & trained
        trained |= episodes_in(data, "train")

    longer = log(pd.concat([frame, steps(200, 5, seed + 9)[750:]]), seed + 9)
    Trainer(limit_val_batches=0, **QUIET).validate(IQL(hidden_dim=4), datamodule=longer, ckpt_path="2.ckpt")
    assert not episodes_in(longer, "val", "test") & trained


def test_equal_rows_of_a_fresh_log_are_not_taken_for_trained_ones():
    def coarse(seed):
        return steps(1000, 1, seed).assign(obs_0=lambda f: f["obs_0"].round(), obs_1=0)

    first = train(log(coarse(0), 0), "first.ckpt")
    fresh = train(log(coarse(1), 1), "fresh.ckpt", "first.ckpt")
    assert (fresh.splits.prepared.split == log(coarse(1), 1).splits.prepared.split).all()
    longer = train(log(pd.concat([coarse(0), coarse(1).assign(episode=range(1000, 2000))]), 1), "b.ckpt", "first.ckpt")
    assert not longer.splits.prepared.split[first.splits.prepared.rows["train"]].any()
