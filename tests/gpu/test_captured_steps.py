"""IQL's update as a CUDA graph, against the same update run as it is."""

import math

import pytest
import torch
from lightning.pytorch import Callback, Trainer

from litpolicy.datamodules import TransitionData
from litpolicy.lightning_modules import IQL
from support.running import QUIET


class Watch(Callback):
    """A callback that sees each gradient, which no graph can show it."""

    def on_before_optimizer_step(self, *arguments):
        pass


class TwoRates(IQL):
    def configure_optimizers(self):
        critics = [*self.q.parameters(), *self.value.parameters()]
        groups = [{"params": critics}, {"params": self.actor.parameters(), "lr": 1e-3}]
        return torch.optim.AdamW(groups, self.lr, fused=True)


class SpoiltOnce(TransitionData):
    fetched = 0

    def fetch(self, split, indices):
        batch = super().fetch(split, indices)
        self.fetched += 1
        return batch._replace(reward=batch.reward * math.inf) if self.fetched == 7 else batch


def train(kind=IQL, data=TransitionData, env_id="CartPole-v1", *, replayed, **settings):
    module = kind(hidden_dim=8, lr=1e-2, dropout=0.0, **settings)
    options = {"callbacks": [] if replayed else [Watch()], "limit_val_batches": 0, **QUIET}
    trainer = Trainer(max_steps=10, accelerator="cuda", devices=1, **options)
    trainer.fit(module, datamodule=data(env_id=env_id, generated_steps=1000, batch_size=100))
    return module


@pytest.mark.parametrize(
    "settings",
    [{"max_grad_norm": 0.01}, {"env_id": "Pendulum-v1", "kind": TwoRates}, {"data": SpoiltOnce}],
    ids=["clipped", "continuous with two rates", "a skipped step"],
)
def test_replayed_updates_equal_plain_ones(settings):
    plain, replayed = train(replayed=False, **settings), train(replayed=True, **settings)
    assert (plain.captured.is_enabled, replayed.captured.is_enabled) == (False, True)
    torch.testing.assert_close(replayed.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    assert replayed.record.results["train"] == pytest.approx(plain.record.results["train"], rel=1e-3, nan_ok=True)
    assert replayed.record.skipped_updates == plain.record.skipped_updates == ("data" in settings)


def test_a_step_that_cannot_be_replayed_runs_as_it_is():
    class Drifting(IQL):
        calls = 0

        def losses(self, batch, **options):
            self.calls += 1  # a graph keeps the value that it was captured with
            return super().losses(batch, **options) | {"advantage": batch.reward.mean() * self.calls}

    fallen_back = train(Drifting, replayed=True)
    assert any("not replayed as a CUDA graph" in warning for warning in fallen_back.warnings)
    torch.testing.assert_close(fallen_back.state_dict(), train(replayed=False).state_dict(), rtol=1e-5, atol=1e-6)
