"""IQL gives the same run on two processes, and after a stop."""

from pathlib import Path

import pytest
import torch

from support.callbacks import terminate_after
from support.jobs import on_two_processes
from support.running import SMALL_IQL, fit, report, take_shortcuts, weights
from support.tables.logs import SMALL_LOGS

TWO = Path("runs/ddp/version_0")


def stop_after(batches, *line, name="run"):
    with pytest.raises(SystemExit, match="143"):
        fit(*line, "--ckpt_path=last", *terminate_after(batches), name=name)


def test_any_split_of_the_global_batch_gives_the_same_run():
    same = (*SMALL_IQL, "--model.dropout=0", "--data.generated_rows=1450")  # the last batch leaves a process idle
    whole = fit(*same, name="whole")
    accumulated = fit(*same, "--data.batch_size=32", "--trainer.accumulate_grad_batches=4", name="parts")
    on_two_processes("fit", *same, "--data.batch_size=64", "--trainer.strategy=ddp", "--name=ddp")
    assert 0 < report(whole)["dataset"]["splits"]["train"]["transitions"] % 128 < 64
    assert list(TWO.parent.iterdir()) == [TWO]
    for run in (accumulated, TWO):
        torch.testing.assert_close(weights(run), weights(whole), rtol=0, atol=1e-5)
        assert report(run)["updates"] == report(whole)["updates"]
        for split in ("train", "val", "test"):
            assert report(run)["results"][split] == pytest.approx(report(whole)["results"][split], rel=1e-3, abs=1e-6)


def test_a_run_that_is_terminated_within_an_update_and_at_an_epochs_end_resumes_to_the_same_weights():
    line = (*SMALL_IQL, "--data.batch_size=64", "--trainer.accumulate_grad_batches=2")  # 8 updates in an epoch
    unbroken = fit(*line, name="unbroken")
    for batches, update in ((5, 3), (10, 8), (5, 11)):
        stop_after(batches, *line)
        assert torch.load("runs/run/version_0/checkpoints/last.ckpt")["global_step"] == update
    resumed = fit(*line, "--ckpt_path=last")
    assert resumed.name == "version_0"
    for name in ("last", "best"):
        torch.testing.assert_close(weights(resumed, name), weights(unbroken, name), rtol=0, atol=0)
    assert report(resumed)["results"]["test"] == report(unbroken)["results"]["test"]


@pytest.mark.usefixtures("brief_estimates")
@pytest.mark.parametrize("environment", ["support.tables.logs:Aim-v0", "CartPole-v1"], ids=["continuous", "discrete"])
def test_a_run_on_episodes_is_the_same_when_split_or_resumed(environment):
    line = (*SMALL_LOGS, f"--data.env_id={environment}", "--data.generated_steps=1000", "--trainer.max_steps=8")
    whole = fit(*line, name="whole")
    stop_after(5, *line)  # in the second epoch
    torch.testing.assert_close(weights(fit(*line, "--ckpt_path=last")), weights(whole), rtol=0, atol=0)
    on_two_processes("fit", *line, "--data.batch_size=128", "--name=ddp")
    torch.testing.assert_close(weights(TWO), weights(whole), rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("error:AutoDateLocator")
def test_walk_forward_pools_folds_that_never_saw_their_test_rows(monkeypatch):
    walk = (*SMALL_IQL, "--data.folds=3", "--data.test_fraction=0.45", "--model.lr=3e-3", "--model.dropout=0")
    walk += ("--trainer.max_epochs=1",)
    run = fit(*walk)
    with monkeypatch.context() as drawing:  # the dates on a short period's axis must raise no warning
        take_shortcuts(drawing, plots=True)
        last = fit(*walk, "--data.fold=3", name="alone")
    folds, pooled = [report(folder) for folder in (run / "fold_1", run / "fold_2", last)], report(run)["results"]
    periods = [fold["dataset"]["splits"] for fold in folds]
    assert all(p["train"]["to"] < p["val"]["from"] < p["val"]["to"] < p["test"]["from"] for p in periods)
    assert periods[0]["test"]["to"] < periods[1]["test"]["from"] < periods[1]["test"]["to"] < periods[2]["test"]["from"]
    assert periods[0]["train"]["rows"] < periods[1]["train"]["rows"] < periods[2]["train"]["rows"]
    tests = [fold["results"]["test"] for fold in folds]
    assert all(test["trades"] for test in tests)
    for name in ("log_return", "trades", "fees"):
        assert pooled["test"][name] == pytest.approx(sum(test[name] for test in tests))
        assert [fold[name] for fold in pooled["folds"]] == [test[name] for test in tests]
    always_up = [fold["results"]["baselines"]["always_up"]["log_return"] for fold in folds]
    assert pooled["baselines"]["always_up"]["log_return"] == pytest.approx(sum(always_up))

    stop_after(3, *walk, name="stopped")
    assert report(fit(*walk, "--ckpt_path=last", name="stopped"))["results"]["test"] == pooled["test"]
    on_two_processes("fit", *walk, "--data.batch_size=64", "--name=ddp")
    assert report(TWO)["results"]["test"] == pytest.approx(pooled["test"], rel=1e-3)
