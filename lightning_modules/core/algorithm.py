"""What all algorithms share: one update for each global batch, however that batch is split.

`training_step` only collects batches. When Lightning would step the optimiser, `update` gets all of them at once,
so it can weigh its loss by the global count. A stock Trainer thus keeps `accumulate_grad_batches` and
`gradient_clip_val`, and its `global_step` counts updates.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from litpolicy.datamodules.base import Data
from litpolicy.errors import require
from litpolicy.runtime.internals import lightning_internals as internals
from litpolicy.runtime.machine.distributed import Processes, sum_in_place
from litpolicy.runtime.messages import Warnings, log
from litpolicy.runtime.seeds import derive_seed, run_seed
from litpolicy.runtime.storage.arguments import constructor_arguments
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.storage.redaction import redacted, remember_texts
from litpolicy.runtime.storage.secrets import known_keys, public_arguments, require_whole
from litpolicy.runtime.types import Checkpoint, Json, Metrics, Mode

from .checkpoints.resume import (
    READERS_VERSION,
    Position,
    RunShape,
    changed_data_message,
    changed_data_warning,
    keep_new_settings,
    require_same_settings,
)
from .gradients import clip_and_step, sum_gradients
from .means import Means
from .mlflow_logging import adapt_to_mlflow
from .placement import placement, placement_warnings
from .plan import plan
from .record import Clock, Record
from .strategy import FullyShardedStrategy
from .trainer_checks import check_data, check_trainer, check_validation_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

MAX_SKIPS_IN_A_ROW = 10


class Algorithm(LightningModule):
    """The update loop. A subclass supplies `prepare`, `update`, `lr_factor`, `export` and its evaluation steps.

    Attributes:
        metric_names: What goes into `train_means` and `eval_means`.
        code_arguments: The constructor's arguments that may hold code, which is never stored.
        arguments: What the constructor was given, for the report.
        figures: The test's plots, for the report.
        tables: The test's tables, each of which becomes a CSV file in the run's folder.
        run_folder: Where the run leaves its files. The `Report` callback sets it.
        answers_every_row: Whether an evaluation is to have an answer for each row, since they are written out.
        validation_due: Whether a validation has begun and not ended, so that a resumed run must make up for it.
    """

    data_type: ClassVar[type[Data]] = Data
    metric_names: ClassVar[tuple[str, ...]] = ()
    code_arguments: ClassVar[tuple[str, ...]] = ()
    can_be_sharded: ClassVar[bool] = False

    def __init__(self, lr: float, max_grad_norm: float | None, stand_ins: Json | None = None) -> None:
        """`stand_ins` are recorded in place of the arguments of their names, which may be objects."""
        super().__init__()
        require(0 <= lr < math.inf, f"model.lr must be at least 0, not {lr}.")
        require((max_grad_norm or 0) >= 0, "model.max_grad_norm must be at least 0; 0 or null turns clipping off.")
        self.lr = lr
        self.max_grad_norm = max_grad_norm
        self.allow_changed_data = False
        self.seed = run_seed()
        self.arguments: Json = {}
        given = {key: value for key, value in constructor_arguments(self).items() if key not in self.code_arguments}
        del given["stand_ins"]
        given |= stand_ins or {}
        require_whole("model", given)
        remember_texts({key: given[key] for key in given.keys() - known_keys(type(self))})
        self.remember_arguments(given)
        self.train_means = Means([*self.metric_names, "grad_norm"])
        self.eval_means = Means(self.metric_names)
        self.record = Record()
        self.clock = Clock()
        self.warnings = Warnings()
        self.figures: dict[str, Figure] = {}
        self.tables: dict[str, DataFrame] = {}
        self.run_folder: Path | None = None
        self.answers_every_row = False
        self.position = Position()
        self.total_updates: int | None = None
        self.validation_due = False
        self._as_of: tuple[int, int] | None = None
        self._batches: list[object] = []
        self._shape: RunShape | None = None
        self._skips_in_a_row = 0
        self._logged_at = 0
        self._peak_rates: list[float] = []  # of each parameter group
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
        """Make the one optimiser. Each parameter group's learning rate is its peak, which `lr_factor` scales."""
        raise NotImplementedError

    def lr_factor(self, update: int) -> float:
        """Return the share of the peak learning rate for an update."""
        raise NotImplementedError

    def default_monitor(self) -> tuple[str, Mode]:
        """Name the validation metric that says which weights are best."""
        raise NotImplementedError

    def export(self, folder: Path, *, merge_lora: bool, dtype: torch.dtype = torch.float32) -> None:
        """Write the weights in the form that the ecosystem loads."""
        raise NotImplementedError

    def export_after_test(self, folder: Path) -> None:
        """Write those of the export's files that the test may have changed."""
        self.data.export(folder)

    def check_export(self, *, merge_lora: bool, dtype: torch.dtype) -> None:
        """Refuse settings under which `export` would fail."""

    def ready_to_export(self, *, merge_lora: bool) -> AbstractContextManager[None]:
        """Give the main process all that `export` needs, for a while. Every process enters this together."""
        return nullcontext()

    def usage(self) -> str:
        """Write the model card's Markdown on how to load and call the export."""
        raise NotImplementedError

    def fixed_settings(self) -> Json:
        """Return the settings that the stored weights depend on, by key. A checkpoint with others is refused."""
        return {}

    def preferred_precision(self, trainer: Trainer) -> str:
        """Choose the precision that the command line uses where `trainer.precision` is not set."""
        return "32-true"

    def adopt_settings(self, checkpoint: Checkpoint) -> None:
        """Take from a checkpoint whatever decides how the data is read, before the two are compared."""

    def summarise(self, means: Metrics) -> Metrics:
        """Turn some means into the metrics to publish. A subclass may derive more from them."""
        return means

    def provenance(self) -> Json:
        """Return what the report records, beside the config, of where the starting weights came from."""
        return {}

    def preview(self, rows: Sequence[int] | None) -> list[str]:
        """Write lines that show what would be trained, without making any network."""
        return []

    def scored_rows(self, split: str) -> "DataFrame":
        """Make a table with one line for each row of the split that was just scored. Its column `row` orders them."""
        raise NotImplementedError

    # What a subclass calls

    @property
    def data(self) -> Data:
        """The Trainer's DataModule."""
        return cast(Data, internals.datamodule_of(self.trainer))

    @property
    def run_processes(self) -> Processes:
        """This process's place among the run's."""
        return Processes(self.global_rank, self.trainer.world_size)

    @property
    def evaluated_moment(self) -> tuple[int, int]:
        """The epoch and the update that rewards are told of."""
        return self._as_of or (self.current_epoch, self.global_step)

    @contextmanager
    def as_of(self, epoch: int, update: int) -> Iterator[None]:
        """Evaluate as at an earlier moment, for a while."""
        self._as_of = epoch, update
        try:
            yield
        finally:
            self._as_of = None

    def later_updates(self, count: int) -> list[tuple[int, list[Any]]]:
        """Look ahead from within an update: return the epoch and this process's batches of up to `count` next ones."""
        trainer = self.trainer
        size = trainer.accumulate_grad_batches
        in_epoch = int(trainer.num_training_batches)
        epoch = self.position.epoch
        first = self.position.batches_in_epoch // trainer.world_size
        updates = []
        for _ in range(min(count, (self.total_updates or sys.maxsize) - self.global_step - 1)):
            epoch, first = (epoch, first + size) if first + size < in_epoch else (epoch + 1, 0)
            batches = self.data.train_dataloader().batches(epoch, first)
            updates.append((epoch, list(islice(batches, min(size, in_epoch - first)))))
        return updates

    def remember_arguments(self, arguments: Json) -> None:
        """Record constructor arguments for the report, for checkpoints, and for a subclass that looks them up."""
        self.arguments = self.arguments | arguments
        self.save_hyperparameters(arguments, logger=False)

    @property
    def hparams_initial(self) -> AttributeDict:
        """What a stock Trainer gives its loggers, if a subclass calls `save_hyperparameters`."""
        return AttributeDict(public_arguments(self.arguments, known_keys(type(self))))

    def autocast(self) -> AbstractContextManager[None]:
        """Use the Trainer's precision, for a forward pass inside `update`."""
        return self.trainer.precision_plugin.forward_context()

    def global_count(self, count: int) -> int:
        """Sum a count over all processes."""
        if self.trainer.world_size == 1:
            return count
        return int(self.global_sum(torch.tensor(int(count), device=self.device)))

    def global_sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all processes, in place."""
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
        return self.count_step(self.step_optimizer(parameters).item())

    def step_optimizer(self, parameters: Sequence[Tensor]) -> Tensor:
        """Do the part of `apply_gradients` that runs on the device, and return the gradient's norm."""
        trainer = self.trainer
        optimizer = trainer.optimizers[0]
        norm = sum_gradients(parameters, trainer.world_size)
        for callback in internals.callbacks_of(trainer):
            callback.on_before_optimizer_step(trainer, self, optimizer)
        max_norm = self.max_grad_norm if trainer.gradient_clip_val is None else trainer.gradient_clip_val
        clip_and_step(optimizer, parameters, norm, max_norm)
        return norm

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

    def publish(self, split: str, metrics: Metrics) -> None:
        """Send metrics, the same on every process, to the loggers, the callbacks and the report."""
        if self.trainer.sanity_checking:
            return
        self.record.results[split] = metrics
        named = {f"{split}/{name}": value for name, value in metrics.items()}
        if self.trainer.state.fn != "fit":
            on_device = {name: torch.tensor(value, device=self.device) for name, value in named.items()}
            self.log_dict(on_device, sync_dist=True)
            return
        if split == "val":
            self.validation_due = False
        self.record.remember(split, self.global_step, metrics)
        # `self.log` costs a millisecond a key, and would count batches on the axis.
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in named.items()})
        for logger in self.loggers:
            logger.log_metrics(named, step=self.global_step)

    # The loop

    def check(self, trainer: Trainer, data: object) -> None:
        """Refuse what cannot work, before anything is loaded."""
        check_trainer(trainer)
        require(
            self.can_be_sharded or not isinstance(trainer.strategy, FullyShardedStrategy),
            f"trainer.strategy=fsdp is not supported for {type(self).__name__}, whose networks are small. Use ddp.",
        )
        check_data(type(self).__name__, self.data_type, data)

    def read_training_data(self) -> None:
        """Read and check the data now, so that a mistake in it costs no download."""
        self.data.setup("fit")

    def setup(self, stage: str) -> None:
        """Check the Trainer and the data, and have the networks made."""
        trainer = self.trainer
        self.check(trainer, internals.datamodule_of(trainer))
        internals.amend_teardown(trainer)
        for logger in trainer.loggers:
            adapt_to_mlflow(logger)
        if stage == "fit":
            log.info(placement(trainer, self.data.batch_size))
            for warning in placement_warnings(trainer):
                self.warnings.add(warning)
        self.prepare(stage)
        if stage == "fit":
            self.data.print_account()
            check_validation_interval(trainer, len(self.data.train_dataloader()))
            self._shape = self._run_shape()

    def on_train_start(self) -> None:
        """Size the schedule, say how long it is, and start the clock."""
        self._start_counting()
        log.info(plan(self.trainer, self.data, self.total_updates))

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        """Collect the batch. Lightning insists on a loss, which `backward` then ignores."""
        self._batches.append(batch)
        return torch.zeros(())

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        """Do nothing: `update` runs its own backward passes."""

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: object) -> None:
        """Do nothing: `apply_gradients` clears the gradients."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: object, optimizer_closure: Callable[[], object] | None = None
    ) -> None:
        """Collect the last batch of an update, and run the update."""
        assert optimizer_closure is not None
        trainer = self.trainer
        strategy = trainer.strategy
        # DDP's own reduction stays off: it needs every process to run the same backward passes.
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            optimizer_closure()
        self._set_learning_rates()
        self._seed_dropout()
        internals.set_logged_step(trainer, self.global_step)
        batches = self._batches
        self._batches = []
        self.run_update(batches)
        done = self.position.batches + len(batches) * trainer.world_size
        if batch_idx + 1 == trainer.num_training_batches:
            self.position = Position(epoch + 1, 0, done)
        else:
            self.position = Position(epoch, (batch_idx + 1) * trainer.world_size, done)

    def run_update(self, batches: list[Any]) -> None:
        """Call `update`. A base class puts here what must surround each update of its subclasses."""
        self.update(batches)

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        """Keep time, log now and then, and see that the last weights are validated too."""
        trainer = self.trainer
        if self.global_step == self.total_updates or trainer.should_stop:
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1
        if self._batches:  # the update is still being collected
            return
        self.record.training_seconds += self.clock.end_update()
        period = internals.logging_period(trainer)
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
            self.record.training_seconds += self.clock.restart()

    def on_train_end(self) -> None:
        """Log the updates since the last line, and leave the Trainer as it was."""
        self._log_training()
        self.trainer.check_val_every_n_epoch = self._validation_period

    def _start_counting(self) -> None:
        """Size the schedule. Doing so any earlier would make Lightning forget a restored position."""
        trainer = self.trainer
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits = [limit for limit in (trainer.max_steps, (trainer.max_epochs or 0) * per_epoch) if limit > 0]
        self.total_updates = min(limits, default=None)
        self._peak_rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
        self._validation_period = trainer.check_val_every_n_epoch
        self._logged_at = self.global_step
        if not self.global_step:  # another Trainer may have trained this module before
            self.position = Position()
        self._batches = []
        self.clock.restart()

    def _set_learning_rates(self) -> None:
        factor = self.lr_factor(self.global_step)
        groups = self.trainer.optimizers[0].param_groups
        for group, peak in zip(groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor
        self._current_lr = groups[0]["lr"]

    def _seed_dropout(self) -> None:
        seed = derive_seed(self.seed, "update", self.global_step, self.global_rank)
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes far longer
        else:
            torch.manual_seed(seed)

    def _log_training(self) -> None:
        if self._logged_at != self.global_step:
            self._logged_at = self.global_step
            self.publish("train", {**self.summarise(self.train_means.take()), "lr": self._current_lr})

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the format version, the position and the record, and take out what may be a secret."""
        for key, owner in (("hyper_parameters", self), ("datamodule_hyper_parameters", self.data)):
            if key in checkpoint:
                checkpoint[key] = public_arguments(checkpoint[key], known_keys(type(owner)))
        self.record.warnings = list(self.warnings)
        checkpoint["litpolicy"] = {
            "format_version": VERSIONS["checkpoint"],
            "algorithm": type(self).__name__,
            "readers_version": READERS_VERSION,
            "fixed_settings": self.fixed_settings(),
            "position": asdict(self.position),
            "record": redacted(asdict(self.record)),
            "update_seconds": list(self.clock.update_seconds),
            "shape": self._shape and asdict(self._shape),
            "validation_due": self.validation_due,
            "train_means": self.train_means.stored(self.trainer.world_size),
            "skips_in_a_row": self._skips_in_a_row,
        }

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Refuse a checkpoint that does not fit this run, and in `fit` go on from its position."""
        upgrade("checkpoint", checkpoint, "The file given as ckpt_path")
        stored = checkpoint["litpolicy"]
        name = type(self).__name__
        require(stored["algorithm"] == name, f"The checkpoint is from {stored['algorithm']}, not {name}.")
        require_same_settings(checkpoint, self.fixed_settings(), self.arguments)
        self.adopt_settings(checkpoint)
        if self._shape is None or self.trainer.state.fn != "fit":
            return
        self._shape = self._run_shape()  # the checkpoint's date may have changed the rows
        was = RunShape(**stored["shape"])
        self.position = Position(**stored["position"]).moved(was, self._shape)
        has_other_rows = was.fingerprint != self._shape.fingerprint
        if has_other_rows:
            require(self.allow_changed_data, changed_data_message(stored))
            self.warnings.add(changed_data_warning(stored))
        self.position.write_into(checkpoint, self.trainer)
        keep_new_settings(checkpoint, self.configure_optimizers())
        self.record = Record(**stored["record"])
        if has_other_rows:
            self.record.supersede_starting_scores()
        self.clock.update_seconds.extend(stored["update_seconds"])
        self.warnings.extend(warning for warning in self.record.warnings if warning not in self.warnings)
        self.validation_due = stored["validation_due"]
        self._skips_in_a_row = stored["skips_in_a_row"]
        self.train_means.restore(stored["train_means"], self.global_rank, self.trainer.world_size)
        internals.before_training(self.trainer, partial(self._catch_up, checkpoint["epoch"]))

    def _run_shape(self) -> RunShape:
        batches = self.trainer.accumulate_grad_batches * self.trainer.world_size
        return RunShape(self.data.describe()["fingerprint"], self.seed, self.data.batch_size, batches)

    def _catch_up(self, epoch: int) -> None:
        """After a resume, call the callbacks that have `on_resume`, and make up for a validation that broke off."""
        self._start_counting()
        for callback in reversed(internals.callbacks_of(self.trainer)):
            if hasattr(callback, "on_resume"):  # checkpoints come last in that list, and must take the signals first
                callback.on_resume(self.trainer, self)
        if self.validation_due and self.trainer.enable_validation:
            with self.as_of(epoch, self.global_step):
                internals.run_validation(self.trainer)
        self.validation_due = False
