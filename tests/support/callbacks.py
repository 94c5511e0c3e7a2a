"""Callbacks that tests name on the command line."""

import signal
import subprocess
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback

from litpolicy.lightning_modules import RolloutAlgorithm

SAVE_STEPS = "--trainer.callbacks+=support.callbacks.Steps"


class Terminate(Callback):
    """Send the last process some signals after so many batches, or make it raise."""

    def __init__(self, batches: int, how: str = "SIGTERM"):
        self.left, self.how = batches, how

    def on_train_batch_end(self, trainer, *arguments):
        self.left -= 1
        if self.left == 0 and trainer.global_rank == trainer.world_size - 1:
            if self.how == "raise":
                raise ZeroDivisionError("on one process")
            for name in self.how.split():
                signal.raise_signal(getattr(signal, name))


class TerminateInTest(Callback):
    def on_test_start(self, *arguments):
        signal.raise_signal(signal.SIGTERM)


class MakeReadOnly(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == 3:
            subprocess.run(["chmod", "-R", "a-w", trainer.default_root_dir], check=True)


class Steps(Callback):
    """Save the rollout, the weights and the gradients at each optimiser step, on the main process."""

    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        trained = {name.removeprefix("model."): w for name, w in module.named_parameters() if w.requires_grad}
        samples = module.latest_rollout.samples if isinstance(module, RolloutAlgorithm) else []
        assert samples or not isinstance(module, RolloutAlgorithm)
        self.steps.append(
            {
                "weights": {name: weight.detach().clone() for name, weight in trained.items()},
                "gradients": {name: w.grad.clone() for name, w in trained.items() if w.grad is not None},
                "samples": [(sample.prompt, sample.answer.ids, sample.reward.total) for sample in samples],
                "sampled": [sample.log_probs for sample in samples],
            }
        )

    def on_train_end(self, trainer, module):
        if trainer.is_global_zero:
            torch.save(self.steps, Path(trainer.default_root_dir) / "steps.pt")


def assert_same_steps(first, second, tolerance=1e-5):
    """Two runs under `Steps` drew the same samples and took the same gradients."""
    for one, other in zip(*(torch.load(run / "steps.pt") for run in (first, second)), strict=True):
        assert one["samples"] == other["samples"]
        torch.testing.assert_close(one["gradients"], other["gradients"], rtol=0, atol=tolerance)


class Memory(Callback):
    """Write down the resident memory, in bytes, after every hundredth update."""

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step % 100 == 0:
            with Path(trainer.default_root_dir, "memory.txt").open("a") as file:
                print(psutil.Process().memory_info().rss, file=file)


def terminate_after(batches, how="SIGTERM"):
    settings = f"--trainer.callbacks.batches={batches}", f"--trainer.callbacks.how={how}"
    return "--trainer.callbacks+=support.callbacks.Terminate", *settings


class SpoilOneShard(Callback):
    """In the second update, one row of one gradient is not finite. Only the last process holds that row."""

    def on_train_start(self, trainer, module):
        def spoil(layer, arguments, output):
            if trainer.global_step == 1 and output.requires_grad:
                layer.weight.register_post_accumulate_grad_hook(overflow)

        def overflow(weight):
            if trainer.global_step == 1:
                weight.grad[-1] = torch.inf

        module.model.model.norm.register_forward_hook(spoil)


class WholeWeights(Callback):
    """Write down how many numbers of the model this process holds after an update, and whether it read the file."""

    def setup(self, trainer, module, stage):
        from transformers import PreTrainedModel

        load = PreTrainedModel.from_pretrained.__func__

        def noting(cls, *arguments, **options):
            Path(f"read{trainer.global_rank}").touch()
            return load(cls, *arguments, **options)

        PreTrainedModel.from_pretrained = classmethod(noting)

    def on_train_batch_end(self, trainer, module, *arguments):
        held = sum(weight.to_local().numel() for weight in module.model.parameters())
        moments = sum(state["exp_avg"].numel() for state in trainer.optimizers[0].state.values())
        Path(f"held{trainer.global_rank}").write_text(f"{held} {moments}")
