"""What DPO and KTO share: a policy whose log-ratio to the starting model serves as an answer's reward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from litpolicy.data.text.tokens import Row
from litpolicy.datamodules.text import TextData
from litpolicy.errors import require
from litpolicy.lightning_modules.language.evaluation.evaluator import AnswerCounts
from litpolicy.lightning_modules.language.weights.given import ModelOrName
from litpolicy.lm.memory.estimate import Workload
from litpolicy.runtime.types import Checkpoint

from .algorithm import PreferenceAlgorithm
from .pieces import PairPiece
from .reference import ReferenceLogProbs


class ImplicitRewardAlgorithm(PreferenceAlgorithm):
    """Trains a policy on preferences directly, and keeps the reference's log-probabilities.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/. It is also the reference.
        val_answers: How many validation rows are answered, for the task's metrics and for TensorBoard.
        test_answers: How many test rows are answered. Where the task has no metrics, only the four that are shown.
    """

    lr_for_all_weights = 1e-6
    lr_for_an_adapter = 3e-4

    def __init__(
        self, model_name_or_path: ModelOrName, *, val_answers: int = 8, test_answers: int = 256, **settings: Any
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        self.reference = ReferenceLogProbs(self.lm, self.autocast)
        # A higher margin alone does not show that the answers got better.
        self.answer_counts = AnswerCounts(val_answers, test_answers)

    def log_probs_and_ratios(self, piece: PairPiece) -> tuple[Tensor, Tensor]:
        """Run one pass. Returns each answer's summed log π, and log π − log π_ref: (2, pairs), the chosen first."""
        by_sequence = piece.sums(self.lm.score(piece.inputs).log_probs)
        if self.is_the_reference:
            self.reference.remember(piece.sequences, by_sequence.detach())
        return piece.sides(by_sequence), piece.sides(by_sequence - self.reference.of(piece.sequences, piece.device))

    @property
    def is_the_reference(self) -> bool:
        """Whether no step has been taken, so that the policy's own pass serves for both."""
        return self.trainer.state.fn == "fit" and not self.is_trained

    def before_comparing(self, rows: Sequence[Row]) -> None:
        """Run the reference on the answers that it has not seen."""
        if not self.is_the_reference:
            self.reference.compute([tokens for row in rows for tokens in row.sequences])

    def after_comparing(self) -> None:
        """Share those values with the other processes."""
        self.reference.share(self.trainer.world_size)

    def workload(self, stage: str) -> Workload:
        """Keep the starting weights wherever answers are compared."""
        return replace(super().workload(stage), has_reference=stage != "predict")

    def read_training_data(self) -> None:
        """Refuse a margin that the user has mapped, since no loss here has one."""
        data = self.data
        if isinstance(data, TextData):
            mappings = [data.columns, *(source.columns or {} for source in data.sources)]
            require(
                not any("margin" in mapping for mapping in mappings),
                f"data.columns.margin would have no effect in {type(self).__name__}. Only a reward model reads it.",
            )
        super().read_training_data()

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the reference's log-probabilities."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"]["reference_log_probs"] = self.reference.stored()

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the reference's log-probabilities."""
        super().on_load_checkpoint(checkpoint)
        self.reference.restore(checkpoint["litpolicy"]["reference_log_probs"])
