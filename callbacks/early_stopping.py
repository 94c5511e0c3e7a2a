"""Stop when validation stops improving, and end with the best weights."""

import math
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer

from litpolicy.errors import UsageError, listing, mark_as_between_updates, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.checkpoints.files import BEST
from litpolicy.runtime.internals.lightning_internals import is_trial
from litpolicy.runtime.messages import log
from litpolicy.runtime.types import Checkpoint, Json, Metrics, Mode

from .checkpoints import Checkpoints
from .run.best_weights import BestWeights

LOWER_IS_BETTER = ("loss", "perplexity", "kl")  # endings; a task names its own metrics
SAME_SCORE = {"32-true": 1e-3, "bf16-mixed": 2e-2}  # the relative change that other hardware can explain


class EarlyStopping(Callback):
    """Select the best weights on validation, and stop once they no longer improve.

    Args:
        monitor: The validation metric that says what is best, such as val/loss. Unset: the algorithm's own. A
            validation that lacks it is passed over.
        patience: How many validations without a gain end the run. Unset: it never stops early.
        mode: Whether lower or higher is better. Unset: lower for losses, perplexity, KL and the metrics of which
            the task says so.
        min_delta: The smallest change that counts as a gain.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int | None = None,
        mode: Mode | None = None,
        min_delta: float = 0.0,
    ) -> None:
        require(patience is None or patience >= 1, "early_stopping.patience must be at least 1, or null.")
        require(min_delta >= 0, "early_stopping.min_delta must be at least 0.")
        require(
            monitor is None or not monitor.startswith(("test/", "train/")),
            f"early_stopping.monitor={monitor} is not a validation metric. Weights are selected on val/ alone.",
        )
        self.monitor = monitor
        self.patience = patience
        self.mode = mode
        self.min_delta = min_delta
        self._waited = 0
        self._judged_at = -1
        self._best = BestWeights()
        self._resumed_from: Checkpoint = {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find out whether checkpoints will hold the best weights."""
        savers = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, Checkpoints)]
        self._best.file = savers[0].folder / BEST if savers else None

    def state_dict(self) -> Json:
        """Return the count of the patience. The best score itself is in the module's record."""
        return {"waited": self._waited, "judged_at": self._judged_at}

    def load_state_dict(self, state_dict: Json) -> None:
        """Restore the count of the patience."""
        self._waited = state_dict["waited"]
        self._judged_at = state_dict["judged_at"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint) -> None:
        """Keep hold of the checkpoint until `on_resume`. It is mapped from its file, and takes no memory."""
        if trainer.state.fn == "fit":
            self._resumed_from = checkpoint

    def on_resume(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Score the best weights again, since a reward, a task or a setting may have changed meanwhile."""
        module = cast(Algorithm, pl_module)
        current = self._resumed_from
        self._resumed_from = {}
        if current and module.record.best_update is not None and _validations(trainer, module):
            self._take_new_scores(module, self._best.score_again(module, current))
        # A run that had already stopped early stays stopped.
        trainer.should_stop = trainer.should_stop or self._out_of_patience()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the count anew in a new run, and say so where the patience can never run out."""
        if not trainer.global_step:
            self._waited = 0
            self._judged_at = -1
        if self.patience is not None and not is_trial(trainer) and _validations(trainer, pl_module) <= self.patience:
            cast(Algorithm, pl_module).warnings.add(
                f"early_stopping.patience={self.patience} cannot stop this run: it does not validate often enough."
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Judge the weights that were just validated."""
        if trainer.state.fn != "fit" or trainer.sanity_checking or trainer.global_step == self._judged_at:
            return
        module = cast(Algorithm, pl_module)
        record = module.record
        (name, sign) = self._goal(module)
        metrics = record.results["val"]
        if name not in metrics:
            self._pass_over(module, name)
            return
        self._judged_at = trainer.global_step
        best = sign * record.best_val[name] if name in record.best_val else -math.inf
        if sign * metrics[name] > best + self.min_delta:
            record.best_update = trainer.global_step
            record.best_val = dict(metrics)
            self._waited = 0
            self._best.keep(module)
        else:
            self._waited += 1
        if name in record.best_val:
            for logger in trainer.loggers:  # what to compare runs by, since their last validation is not what they keep
                logger.log_metrics({"val/best": record.best_val[name]}, step=trainer.global_step)
        if self._out_of_patience():
            log.info(f"Stopping early: val/{name} has not improved in {self._waited} validations.")
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore the best weights."""
        self._best.restore(cast(Algorithm, pl_module))

    def _pass_over(self, module: Algorithm, name: str) -> None:
        """Go on after a validation that lacks the monitor, unless its name looks like a mistake."""
        metrics = module.record.results["val"]
        earlier = module.record.history.get("val", [])
        if self.monitor is None or metrics.get("reward_failures") or any(name in scores for _, scores in earlier):
            module.warnings.add(
                f"The validation at update {module.global_step:,} gave no val/{name}, so it neither selects weights "
                "nor counts against the patience."
            )
            return
        module.validation_due = True  # so that the run is validated again when it resumes
        error = UsageError(f"early_stopping.monitor: there is no val/{name}. There are: {listing(metrics)}.")
        raise mark_as_between_updates(error)

    def _take_new_scores(self, module: Algorithm, scores: Metrics) -> None:
        record = module.record
        name = self._goal(module)[0]
        if name not in scores or scores.get("reward_failures", 0) > record.best_val.get("reward_failures", 0):
            return  # an outage says nothing about the weights
        old = record.best_val.get(name)
        tolerance = SAME_SCORE[module.trainer.precision]
        if old is not None and math.isclose(scores[name], old, rel_tol=tolerance, abs_tol=1e-9):
            return
        was = "which they had no score for" if old is None else f"not {old:.4g}"
        module.warnings.add(
            f"Validation has changed since update {record.best_update:,}: the best weights so far were scored again, "
            f"and have val/{name} {scores[name]:.4g}, {was}. That is now the score to beat, and scores from before "
            f"update {module.global_step:,} are not comparable with later ones."
        )
        record.best_val = scores
        record.details.pop(f"val at {record.best_update}", None)
        record.supersede_starting_scores()
        self._waited = 0
        self._judged_at = record.best_update or 0
        module.validation_due = True  # the latest weights were judged by the old measure too

    def _out_of_patience(self) -> bool:
        return self.patience is not None and self._waited >= self.patience

    def _goal(self, module: Algorithm) -> tuple[str, int]:
        """Return the monitor's name within a split, and the sign that makes higher better."""
        monitor, mode = module.default_monitor()
        name = (self.monitor or monitor).removeprefix("val/")
        if self.monitor is not None:
            is_minimised = name in module.data.lower_is_better or name.endswith(LOWER_IS_BETTER)
            mode = "min" if is_minimised else "max"
        return name, 1 if (self.mode or mode) == "max" else -1


def _validations(trainer: Trainer, module: LightningModule) -> float:
    """Estimate how many validations the whole run has, the closing one included."""
    if not trainer.enable_validation or not cast(Algorithm, module).data.is_scored("val"):
        return 0
    epochs = trainer.max_epochs or -1
    steps = trainer.max_steps
    batches = min(
        epochs * trainer.num_training_batches if epochs > 0 else math.inf,
        steps * trainer.accumulate_grad_batches if steps > 0 else math.inf,
    )
    if not trainer.val_check_batch or batches == math.inf:
        return math.inf
    return math.ceil(batches / trainer.val_check_batch / (trainer.check_val_every_n_epoch or 1))
