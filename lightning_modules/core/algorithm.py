"""What the algorithms share: one update for each global batch, however that batch is split.

`training_step` only collects batches. When Lightning would step the optimiser, `update` gets all of them at once,
so it can weigh its loss by the global count. A stock Trainer thus keeps `accumulate_grad_batches` and
`gradient_clip_val`, and its `global_step` counts updates.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from litpolicy import datamodules
from litpolicy.datamodules.base import Data
from litpolicy.errors import UsageError, require
from litpolicy.runtime.formats import VERSIONS, check_version
from litpolicy.runtime.messages import Warnings, log
from litpolicy.runtime.seeds import derive_seed, run_seed

from .distributed import sum_in_place
from .lightning_internals import amend_teardown, before_training, run_validation
from .means import Means
from .placement import placement, placement_warnings
from .record import Record
from .resume import Position, RunShape
from .trainer_checks import check_trainer, check_validation_interval

MAX_SKIPS_IN_A_ROW = 10


class Algorithm(LightningModule):
    """A subclass supplies `prepare`, `update`, `lr_factor`, `export` and its evaluation steps."""

    data_type: ClassVar[type[Data]] = Data
    metric_names: ClassVar[tuple[str, ...]] = ()  # what goes into `train_means` and `eval_means`
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()  # keys that the stored weights depend on

    def __init__(self, lr: float, max_grad_norm: float | None) -> None:
        super().__init__()
        require(0 <= lr < math.inf, f"model.lr must be at least 0, not {lr}.")
        require((max_grad_norm or 0) >= 0, "model.max_grad_norm must be at least 0; 0 or null turns clipping off.")
        self.lr = lr
        self.max_grad_norm = max_grad_norm
        self.seed = run_seed()
        self.train_means = Means([*self.metric_names, "grad_norm"])
        self.eval_means = Means(self.metric_names)
        self.record = Record()
        self.warnings = Warnings()
        self.position = Position()
        self.update_seconds: deque[float] = deque(maxlen=1000)
        self.figures: dict[str, Any] = {}  # of the test, for the report
        self.total_updates: int | None = None
        self.stopped_between_updates = False  # by an error on all processes at once, so a checkpoint is still sound
        self.validation_due = False  # one has begun and not ended, so a resumed run must make up for it
        self._as_of: tuple[int, int] | None = None
        self._batches: list[Any] = []
        self._shape: RunShape | None = None
        self._skips_in_a_row = 0
        self._clock = 0.0
        self._logged_at = 0
        self._current_lr = lr
        self._validation_period: int | None = None

    # What a subclass supplies

    def prepare(self, stage: str) -> None:
        """Make the networks, once the Trainer and the data are known to fit."""
        raise NotImplementedError

    def update(self, batches: list[Any]) -> None:
        """Learn from this process's part of one global batch, ending with `apply_gradients`."""
        raise NotImplementedError

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """One optimiser. Its learning rate is set before each update."""
        raise NotImplementedError

    def lr_factor(self, update: int) -> float:
        """The share of the peak learning rate for an update."""
        raise NotImplementedError

    def default_monitor(self) -> tuple[str, Literal["min", "max"]]:
        """The validation metric that says which weights are best."""
        raise NotImplementedError

    def export(self, folder: Path, *, merge_lora: bool) -> None:
        """Write the weights in the form that the ecosystem loads."""
        raise NotImplementedError

    def usage(self) -> str:
        """The model card's Markdown on how to load and call the export."""
        raise NotImplementedError

    def preferred_precision(self, trainer: Trainer) -> str:
        """What the command line uses where `trainer.precision` is not set."""
        return "32-true"

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """The metrics to publish for some means. A subclass may derive more from them."""
        return means

    def provenance(self) -> dict[str, Any]:
        """What the report records, beside the config, of where the starting weights came from."""
        return {}

    # What a subclass calls

    @property
    def data(self) -> Data:
        """The Trainer's DataModule."""
        data: Data = self.trainer.datamodule  # type: ignore[attr-defined]
        return data

    @property
    def evaluated_moment(self) -> tuple[int, int]:
        """The epoch and the update that rewards are told of."""
        return self._as_of or (self.current_epoch, self.global_step)

    @contextmanager
    def as_of(self, epoch: int, update: int) -> Iterator[None]:
        """Within this, an evaluation is that of an earlier moment."""
        self._as_of = epoch, update
        try:
            yield
        finally:
            self._as_of = None

    def autocast(self) -> AbstractContextManager[None]:
        """The Trainer's precision, for a forward pass inside `update`."""
        return self.trainer.precision_plugin.forward_context()

    def global_count(self, count: int) -> int:
        """A count, summed over all processes."""
        if self.trainer.world_size == 1:
            return count
        return int(self.global_sum(torch.tensor(int(count), device=self.device)))

    def global_sum(self, tensor: Tensor) -> Tensor:
        """A tensor, summed over all processes in place."""
        sum_in_place([tensor], self.trainer.world_size)
        return tensor

    def log_mean(self, values: Mapping[str, Tensor | float], count: float) -> None:
        """Log means over `count` items under train/. Every process must name the same ones, if need be with count 0."""
        self.train_means.include(values)
        self.train_means.update(values, count)

    def apply_gradients(self, parameters: Sequence[Tensor]) -> bool:
        """Sum the gradients over the processes, clip them and step. Other parameters stay untouched.

        Returns whether the step was taken: a gradient that is not finite never reaches the weights.
        """
        for parameter in parameters:
            if parameter.grad is None:  # this process had no work
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        sum_in_place(gradients, self.trainer.world_size)
        norm = torch.nn.utils.get_total_norm(gradients)
        optimizer = self.trainer.optimizers[0]
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_before_optimizer_step(self.trainer, self, optimizer)
        if finite := self.count_step(size := norm.item()):
            if self.clip_norm and size > self.clip_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)
            optimizer.step()
        optimizer.zero_grad()
        return finite

    @property
    def clip_norm(self) -> float | None:
        """The norm that gradients are clipped to."""
        return self.max_grad_norm if self.trainer.gradient_clip_val is None else self.trainer.gradient_clip_val

    def count_step(self, norm: float) -> bool:
        """Log a gradient's norm, or count its step as skipped. Returns whether it is finite."""
        if math.isfinite(norm):
            self.train_means.update({"grad_norm": norm}, 1)
            self._skips_in_a_row = 0
            return True
        self.record.skipped_updates += 1
        self._skips_in_a_row += 1
        self.warnings.add("Some updates were skipped, because their gradient was not finite.")
        require(
            self._skips_in_a_row < MAX_SKIPS_IN_A_ROW,
            f"The gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row. Lower model.lr.",
        )
        return False

    def evaluated_share(self, split: str) -> float:
        """How much of `val` or `test` the Trainer's limits let it run."""
        trainer = self.trainer
        if split == "test":
            return trainer.num_test_batches[0] / len(self.data.test_dataloader())
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        return batches[0] / len(self.data.val_dataloader())

    def publish(self, split: str, metrics: dict[str, float]) -> None:
        """Send metrics, the same on every process, to the loggers, the callbacks and the report."""
        if self.trainer.sanity_checking:
            return
        self.record.results[split] = metrics
        named = {f"{split}/{name}": value for name, value in metrics.items()}
        if self.trainer.state.fn != "fit":
            on_device = {name: torch.tensor(value, device=self.device) for name, value in named.items()}
            self.log_dict(on_device, sync_dist=True)
            return
        self.validation_due = self.validation_due and split != "val"
        self.record.remember(split, self.global_step, metrics)
        # `self.log` costs a millisecond a key, and would count batches on the axis.
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in named.items()})
        for logger in self.loggers:
            logger.log_metrics(named, step=self.global_step)

    # Lightning's hooks

    def check(self, trainer: Trainer, data: object) -> None:
        """Refuse what cannot work, before anything is loaded."""
        check_trainer(trainer)
        if not isinstance(data, self.data_type):
            choices = " or ".join(sorted(_public_subclasses(self.data_type)))
            raise UsageError(f"{type(self).__name__} cannot learn from {type(data).__name__}. Use --data {choices}.")

    def setup(self, stage: str) -> None:
        """Check the Trainer and the data."""
        self.check(self.trainer, getattr(self.trainer, "datamodule", None))
        amend_teardown(self.trainer)
        if stage == "fit":
            log.info(placement(self.trainer, self.data.batch_size))
            for warning in placement_warnings(self.trainer):
                self.warnings.add(warning)
        self.prepare(stage)
        if stage == "fit":
            check_validation_interval(self.trainer, len(self.data.train_dataloader()))
            self._shape = self._run_shape()

    def on_train_start(self) -> None:
        """See `_start_counting`."""
        self._start_counting()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Collect the batch. Lightning insists on a loss, which `backward` then ignores."""
        self._batches.append(batch)
        return torch.zeros(())

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """`update` runs its own backward passes."""

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        """`apply_gradients` clears the gradients."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Run one update."""
        assert optimizer_closure is not None
        trainer = self.trainer
        strategy = self.trainer.strategy
        # DDP's own reduction stays off: it needs every process to run the same backward passes.
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            optimizer_closure()
        self._current_lr = self.lr * self.lr_factor(self.global_step)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self._current_lr
        seed = derive_seed(self.seed, "update", self.global_step, self.global_rank)  # for dropout
        (torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed)(seed)
        # The axis of `self.log`, which Lightning moves on by one when it resumes within an epoch.
        trainer.fit_loop.epoch_loop._batches_that_stepped = self.global_step
        batches = self._batches
        self._batches = []
        self.update(batches)
        done = self.position.batches + len(batches) * trainer.world_size
        if batch_idx + 1 == trainer.num_training_batches:
            self.position = Position(epoch + 1, 0, done)
        else:
            self.position = Position(epoch, (batch_idx + 1) * trainer.world_size, done)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Keep time, log now and then, and see that the last weights are validated too."""
        trainer = self.trainer
        if self.global_step == self.total_updates or trainer.should_stop:
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1
        if not self._batches:
            self.update_seconds.append(self._tick())
            period = vars(trainer)["log_every_n_steps"]
            if trainer.should_stop or (period and self.global_step % period == 0):
                self._log_training()

    def on_validation_start(self) -> None:
        """Bring the training metrics up to date, since a checkpoint follows."""
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._log_training()
            self.validation_due = True

    def on_validation_end(self) -> None:
        """Keep validation and checkpoints out of the time of an update."""
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.validation_due = False
            self._tick()

    def on_train_end(self) -> None:
        """Log the updates since the last line, and leave the Trainer as it was."""
        self._log_training()
        self.trainer.check_val_every_n_epoch = self._validation_period

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the format version, the position and the record."""
        self.record.warnings = list(self.warnings)
        checkpoint["litpolicy"] = {
            "format_version": VERSIONS["checkpoint"],
            "algorithm": type(self).__name__,
            "position": asdict(self.position),
            "record": asdict(self.record),
            "update_seconds": list(self.update_seconds),
            "shape": self._shape and asdict(self._shape),
            "validation_due": self.validation_due,
            "train_means": self.train_means.stored(self.trainer.world_size),
            "skips_in_a_row": self._skips_in_a_row,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a checkpoint that does not fit this run, and take up its position."""
        stored = checkpoint.get("litpolicy", {})
        check_version("checkpoint", stored.get("format_version"), "The file given as ckpt_path")
        name = type(self).__name__
        require(stored["algorithm"] == name, f"The checkpoint is from {stored['algorithm']}, not {name}.")
        for key in self.fixed_on_resume:
            was = checkpoint["hyper_parameters"][key]
            require(was == self.hparams[key], f"The checkpoint has model.{key}={was}, which cannot change.")
        if self._shape is None or self.trainer.state.fn != "fit":
            return
        self._shape = self._run_shape()  # the checkpoint's date may have changed the rows
        self.position = Position(**stored["position"]).moved(RunShape(**stored["shape"]), self._shape)
        self.position.write_into(checkpoint, self.trainer)
        self.record = Record(**stored["record"])
        # The stored optimiser would bring back its old settings along with its state.
        stored_groups = checkpoint["optimizer_states"][0]["param_groups"]
        for old, new in zip(stored_groups, self.configure_optimizers().param_groups, strict=True):
            old.update({key: value for key, value in new.items() if key != "params"})
        self.update_seconds.extend(stored["update_seconds"])
        self.warnings.extend(warning for warning in self.record.warnings if warning not in self.warnings)
        self.validation_due = stored.get("validation_due", False)
        self._skips_in_a_row = stored.get("skips_in_a_row", 0)
        if "train_means" in stored:
            self.train_means.restore(stored["train_means"], self.global_rank, self.trainer.world_size)
        before_training(self.trainer, partial(self._catch_up, checkpoint["epoch"]))

    def _run_shape(self) -> RunShape:
        batches = self.trainer.accumulate_grad_batches * self.trainer.world_size
        return RunShape(self.data.describe()["fingerprint"], self.seed, self.data.batch_size, batches)

    def _start_counting(self) -> None:
        """Size the schedule. Doing so any earlier would make Lightning forget a restored position."""
        trainer = self.trainer
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits = [limit for limit in (trainer.max_steps, (trainer.max_epochs or 0) * per_epoch) if limit > 0]
        self.total_updates = min(limits, default=None)
        self._validation_period = trainer.check_val_every_n_epoch
        self._logged_at = self.global_step
        self._batches = []
        self._clock = time.perf_counter()
        self.stopped_between_updates = False

    def _catch_up(self, epoch: int) -> None:
        """After a resume, call the callbacks that have `on_resume`, and make up for a validation that broke off."""
        self._start_counting()
        for callback in reversed(self.trainer.callbacks):  # type: ignore[attr-defined]
            if hasattr(callback, "on_resume"):  # checkpoints come last in that list, and must take the signals first
                callback.on_resume(self.trainer, self)
        if self.validation_due and self.trainer.enable_validation:
            with self.as_of(epoch, self.global_step):
                run_validation(self.trainer)
        self.validation_due = False

    def _tick(self) -> float:
        now = time.perf_counter()
        elapsed = now - self._clock
        self._clock = now
        self.record.training_seconds += elapsed
        return elapsed

    def _log_training(self) -> None:
        if self._logged_at != self.global_step:
            self._logged_at = self.global_step
            self.publish("train", {**self.summarise(self.train_means.take()), "lr": self._current_lr})


def _public_subclasses(base: type) -> set[str]:
    return {name for name in datamodules.__all__ if base in getattr(getattr(datamodules, name), "__mro__", ())}
