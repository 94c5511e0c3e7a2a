import pytest
import torch
from safetensors.torch import load_file

from support.running import SMALL_IQL, fit, report, scalars, weights

# A fast rate on little data soon overfits, which the held-out Q loss shows.
OVERFITS = (*SMALL_IQL, "--trainer.max_epochs=60", "--model.lr=0.02", "--early_stopping.monitor=val/q_loss")


def exported(run):
    return load_file(run / "export/model.safetensors")["layers.0.weight"]


def test_it_stops_after_its_patience_and_exports_the_best_weights():
    run = fit(*OVERFITS, "--early_stopping.patience=3")
    losses, facts = scalars(run, "val/q_loss"), report(run)
    best = min(losses, key=losses.get)
    assert (facts["best_update"], facts["updates"]) == (best, best + 3 * 8)
    assert facts["results"]["val"]["q_loss"] == pytest.approx(losses[best])
    assert scalars(run, "val/best")[facts["updates"]] == losses[best]
    assert torch.equal(exported(run), weights(run, "best")["actor.weights.0"][0].T)
    assert not torch.equal(exported(run), weights(run)["actor.weights.0"][0].T)

    in_memory = fit(*OVERFITS, "--early_stopping.patience=3", "--trainer.enable_checkpointing=false", name="memory")
    assert torch.equal(exported(in_memory), exported(run))
    assert not (in_memory / "checkpoints").exists()

    relaunched = report(fit(*OVERFITS, "--early_stopping.patience=3", "--ckpt_path=last"))
    assert (relaunched["updates"], relaunched["results"]) == (facts["updates"], facts["results"])


def test_the_last_weights_are_validated_too():
    assert list(scalars(fit(*SMALL_IQL, "--trainer.max_steps=11"), "val/sharpe")) == [8, 11]


def test_without_held_out_data_the_last_weights_are_exported():
    run = fit(*SMALL_IQL, "--data.val_fraction=0", "--data.test_fraction=0", "--early_stopping.patience=2")
    assert torch.equal(exported(run), weights(run)["actor.weights.0"][0].T)
    assert report(run)["results"]["val"] == report(run)["results"]["test"] == {}
    assert any("cannot stop this run" in warning for warning in report(run)["warnings"])
