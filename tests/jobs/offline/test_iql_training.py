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
from support.running import QUIET, SMALL_IQL, cli, fit, report, weights

LEARNS = (
    *("--data.generated_rows=12000", "--data.batch_size=512", "--model.hidden_dim=64", "--model.lr=1e-2"),
    *("--model.tau=0.03", "--trainer.max_epochs=12", "--trainer.check_val_every_n_epoch=4"),
)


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
    settings |= {"plain": True}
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
    def one_update(key=None, flag=None):
        module = IQL(hidden_dim=8, max_grad_norm=key)
        options = {"gradient_clip_val": flag, "limit_val_batches": 0, "accelerator": "cpu", **QUIET}
        Trainer(max_steps=1, **options).fit(module, datamodule=small_data())
        return module.record.results["train"]["grad_norm"], module.q.weights[0]

    (free_norm, free), (_, by_key), (norm, by_flag) = one_update(), one_update(key=1e-9), one_update(flag=1e-9)
    assert norm == free_norm > 1e-3
    assert torch.equal(by_flag, by_key)
    assert not torch.allclose(by_flag, free, atol=1e-4)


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
