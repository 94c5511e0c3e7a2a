import copy
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer

from litpolicy.callbacks import EarlyStopping, Export, Report
from litpolicy.datamodules import MarketData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import IQL, load_policy
from support.callbacks import terminate_after
from support.running import QUIET, SMALL_IQL, cli, fit, in_subprocess, report, scalars, weights

LEARNS = ("--data.generated_rows=12000", "--model.hidden_dim=64", "--trainer.max_epochs=15", "--model.lr=3e-3")


def small_data():
    return MarketData(generated_rows=1500, history_length=3, batch_size=128, all_actions=False, evidence_level=None)


class States(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append((batch, copy.deepcopy(module.state_dict())))


def test_it_finds_a_planted_edge():
    results = report(fit(*SMALL_IQL, *LEARNS))["results"]
    assert results["verdict"] == "edge"
    assert results["test"]["log_return"] > 0.6 * results["baselines"]["planted_rule"]["log_return"]
    assert results["baselines"]["behaviour_cloning"]["log_return"] <= 0


def test_it_finds_no_edge_in_a_fair_market():
    assert report(fit(*SMALL_IQL, *LEARNS, "--data.planted_edge=0"))["results"]["verdict"] == "no edge"


def test_training_equals_a_plain_loop_with_one_optimiser_for_each_network():
    settings = {"hidden_dim": 8, "dropout": 0.0, "lr": 1e-2, "weight_decay": 0.5, "tau": 0.2}
    settings |= {"gamma": 0.99, "expectile": 0.7, "temperature": 3.0, "policy_update_freq": 2, "sparsity": None}
    ours, data, states = IQL(**settings), small_data(), States()
    Trainer(max_steps=6, callbacks=[states], accelerator="cpu", **QUIET).fit(ours, datamodule=data)

    plain = IQL(**settings)
    plain.build(data.spaces(), data.splits.statistics())
    networks = {"q_loss": plain.q, "v_loss": plain.value, "policy_loss": plain.actor}
    optimizers = {name: torch.optim.AdamW(net.parameters(), weight_decay=0.5) for name, net in networks.items()}
    for step, (batch, _) in enumerate(states.seen):
        losses = plain.losses(batch)
        due = [name for name in networks if name != "policy_loss" or step % 2 == 0]
        for name in due:
            optimizers[name].zero_grad()
            losses[name].backward()
        for name in due:
            optimizers[name].param_groups[0]["lr"] = 1e-2 * (1 + math.cos(math.pi * step / 6)) / 2
            optimizers[name].step()
        for target, online in zip(plain.target_q.parameters(), plain.q.parameters(), strict=True):
            target.data = 0.8 * target.data + 0.2 * online.data
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    actor = [state["actor.weights.0"] for _, state in states.seen]
    assert [torch.equal(actor[i], actor[i + 1]) for i in range(4)] == [False, True, False, True]


def test_a_parameter_groups_own_learning_rate_is_respected():
    class SlowActor(IQL):
        def configure_optimizers(self):
            critics = [*self.q.parameters(), *self.value.parameters()]
            return torch.optim.AdamW([{"params": critics}, {"params": self.actor.parameters(), "lr": 1e-5}], 1e-2)

    module, states = SlowActor(hidden_dim=8, sparsity=None, weight_decay=0), States()
    Trainer(max_steps=2, callbacks=[states], accelerator="cpu", **QUIET).fit(module, datamodule=small_data())
    (_, before), (_, after) = states.seen
    moved = {name: (after[name] - before[name]).abs().max().item() for name in ("q.weights.0", "actor.weights.0")}
    assert moved == pytest.approx({"q.weights.0": 1e-2, "actor.weights.0": 1e-5}, rel=0.02)  # Adam's first step


def test_any_split_of_the_global_batch_gives_the_same_run():
    same = (*SMALL_IQL, "--model.dropout=0", "--data.generated_rows=1450")  # the last batch leaves a process idle
    whole = fit(*same, name="whole")
    accumulated = fit(*same, "--data.batch_size=32", "--trainer.accumulate_grad_batches=4", name="parts")
    in_subprocess("fit", *same, "--data.batch_size=64", "--trainer.devices=2", "--trainer.strategy=ddp", "--name=ddp")
    assert 0 < report(whole)["dataset"]["splits"]["train"]["transitions"] % 128 < 64
    assert [run.name for run in Path("runs/ddp").iterdir()] == ["version_0"]
    for run in (accumulated, Path("runs/ddp/version_0")):
        torch.testing.assert_close(weights(run), weights(whole), rtol=0, atol=1e-5)
        assert report(run)["updates"] == report(whole)["updates"]
        for split in ("train", "val", "test"):
            assert report(run)["results"][split] == pytest.approx(report(whole)["results"][split], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("batches", "limit"), [(5, "max_epochs=3"), (16, "max_epochs=3"), (21, "max_steps=14")])
def test_a_terminated_run_resumes_to_the_same_weights(batches, limit):
    line = (*SMALL_IQL, "--data.batch_size=64", "--trainer.accumulate_grad_batches=2", f"--trainer.{limit}")
    unbroken = fit(*line, name="unbroken")
    with pytest.raises(SystemExit, match="143"):
        fit(*line, "--ckpt_path=last", *terminate_after(batches))
    resumed = fit(*line, "--ckpt_path=last")
    assert resumed.name == "version_0"
    for name in ("last", "best"):
        torch.testing.assert_close(weights(resumed, name), weights(unbroken, name), rtol=0, atol=0)
    assert report(resumed)["results"]["test"] == report(unbroken)["results"]["test"]


def test_a_changed_setting_is_applied_or_refused_on_resume(refused):
    run = fit(*SMALL_IQL)
    again = ("fit", *SMALL_IQL, "--name=run", "--ckpt_path=last", "--trainer.max_epochs=3")
    config = (run / "config.yaml").read_text()
    assert "model.hidden_dim=16" in refused(*again, "--model.hidden_dim=8")
    assert "data or its settings" in refused(*again, "--data.fee_rate=0")
    assert "global batch" in refused(*again, "--data.batch_size=64")
    assert (run / "config.yaml").read_text() == config
    before = weights(run)
    cli(*again, "--model.lr=0")
    assert report(run)["updates"] == 24
    assert torch.equal(weights(run)["q.weights.0"], before["q.weights.0"])


def test_gradient_clip_val_clips_and_grad_norm_is_logged_before_it():
    logged = (*SMALL_IQL, "--trainer.log_every_n_steps=1")
    free, key = fit(*logged, name="free"), fit(*logged, "--model.max_grad_norm=1e-9", name="key")
    flag = fit(*logged, "--trainer.gradient_clip_val=1e-9", name="flag")
    assert scalars(flag, "train/grad_norm")[1] == scalars(free, "train/grad_norm")[1]
    assert torch.equal(weights(flag)["q.weights.0"], weights(key)["q.weights.0"])
    assert not torch.allclose(weights(flag)["q.weights.0"], weights(free)["q.weights.0"], atol=1e-4)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    module = IQL(hidden_dim=8, reward_scale=1e38)
    with pytest.raises(UsageError, match="not finite"):
        Trainer(max_epochs=3, **QUIET).fit(module, datamodule=small_data())
    assert all(parameter.isfinite().all() for parameter in module.parameters())


def test_plain_python_with_a_stock_trainer(tmp_path):
    module, data = IQL(hidden_dim=8), small_data()
    callbacks = [Export(), Report(), EarlyStopping()]
    trainer = Trainer(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1.0, callbacks=callbacks)
    trainer.fit(module, datamodule=data)
    (scores,) = trainer.test(module, datamodule=data)
    run = Path(trainer.log_dir)
    assert report(run / "export")["results"]["test"]["sharpe"] == pytest.approx(scores["test/sharpe"])
    observations = data.fetch("test", torch.arange(50)).observation.cpu().numpy()
    assert (load_policy(run / "export").act(observations) == module.policy().act(observations)).all()
    assert IQL.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).spaces == data.spaces()
