"""Callbacks that tests name on the command line."""

import os
import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback


class Terminate(Callback):
    """Send this process SIGTERM after so many batches."""

    def __init__(self, batches: int):
        self.left = batches

    def on_train_batch_end(self, *arguments):
        self.left -= 1
        if self.left == 0:
            os.kill(os.getpid(), signal.SIGTERM)


class Steps(Callback):
    """Save the rollout, the weights and the gradients at each optimiser step, on the main process."""

    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        trained = {name.removeprefix("model."): w for name, w in module.named_parameters() if w.requires_grad}
        samples = module._latest.samples
        self.steps.append(
            {
                "weights": {name: weight.detach().clone() for name, weight in trained.items()},
                "gradients": {name: weight.grad.clone() for name, weight in trained.items()},
                "samples": [(sample.prompt, sample.answer.ids, sample.verdict.total) for sample in samples],
            }
        )

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(self.steps, Path(trainer.default_root_dir) / "steps.pt")


def terminate_after(batches):
    return "--trainer.callbacks+=support.callbacks.Terminate", f"--trainer.callbacks.batches={batches}"
