"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024, arXiv:2402.01306), from answers that each have a label."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from litpolicy.data.text.pairs.unpaired import LabelledAnswers, labelled_answers
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import Encoder, Row
from litpolicy.errors import require
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import log

from .language.evaluation.evaluator import HeldOut, Measurement
from .language.preferences.mismatching import mismatched
from .language.preferences.pieces import PairPiece
from .language.preferences.policy import ImplicitRewardAlgorithm
from .language.preferences.scores import labelled_scores
from .language.weights.given import ModelOrName

NEARLY_EVEN = 4 / 3  # the most by which the paper lets one label outweigh the other


def kto_loss(log_ratios: Tensor, is_desirable: Tensor, kl: float, beta: float) -> Tensor:
    """Compute each answer's loss before its label's weight. log_ratios is the summed log π − log π_ref: (answers,)."""
    gain = beta * (log_ratios - kl)
    return 1 - torch.where(is_desirable, gain, -gain).sigmoid()


def balancing_weights(desirable: int, undesirable: int) -> tuple[float, float]:
    """Weigh the labels so that each has half of the loss, unless their counts are nearly even."""
    if max(desirable, undesirable) <= NEARLY_EVEN * min(desirable, undesirable):
        return 1.0, 1.0
    half = (desirable + undesirable) / 2
    return half / desirable, half / undesirable


class KTO(ImplicitRewardAlgorithm):
    """Make desirable answers likelier and undesirable ones less likely, relative to the starting model.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/. It is also the reference.
        beta: How strongly the policy is held to the reference.
        desirable_weight: The weight of a desirable answer's loss. Unset: 1 if the other weight is set or the labels
            are nearly even, and otherwise such that each label has half of the loss.
        undesirable_weight: The same for an undesirable answer.
    """

    metric_names = ("loss", "chosen_reward", "rejected_reward", "kl")

    def __init__(
        self,
        model_name_or_path: ModelOrName,
        *,
        beta: float = 0.1,
        desirable_weight: float | None = None,
        undesirable_weight: float | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        require(0 < beta < math.inf, "model.beta must be above 0.")
        for key, weight in (("desirable_weight", desirable_weight), ("undesirable_weight", undesirable_weight)):
            require(weight is None or 0 < weight < math.inf, f"model.{key} must be above 0.")
        self.beta = beta
        self.label_weights = desirable_weight or 1.0, undesirable_weight or 1.0
        self._balances = desirable_weight is None and undesirable_weight is None
        self._weights = self.label_weights  # these two are of the update or the split that is being compared
        self._kl = 0.0

    def begin_comparing(self, split: str, rows: Sequence[Row]) -> None:
        """Estimate the KL divergence, which is the reference point, from mismatched answers of all processes."""
        self._weights = self.label_weights if split == "train" else (1.0, 1.0)
        self._kl = 0.0
        if self.is_the_reference:
            return
        answers = mismatched(rows, self.text_splits, split, self.trainer.world_size)
        sequences = [tokens for answer in answers for tokens in answer]
        # The rows' own answers go along, so that the reference reads each prompt once.
        self.reference.compute([*sequences, *(tokens for row in rows for tokens in row.sequences)])
        total = float(self.global_sum(self.reference.log_ratios(sequences).sum()))
        self._kl = max(0.0, total / max(self.global_count(len(answers)), 1))

    def compare(self, piece: PairPiece) -> dict[str, Tensor]:
        """Compute the losses. Each answer is the only side of its pair, so the other side's log-ratio is 0."""
        _, log_ratios = self.log_probs_and_ratios(piece)
        is_desirable = piece.lengths[0] > 0
        loss = kto_loss(log_ratios.sum(0), is_desirable, self._kl, self.beta)
        loss = loss * torch.where(is_desirable, *self._weights)
        chosen, rejected = self.beta * log_ratios.detach()
        kl = torch.full_like(chosen, self._kl)
        return {"loss": loss, "chosen_reward": chosen, "rejected_reward": rejected, "kl": kl}

    def measure_held_out(self, held_out: HeldOut) -> Measurement:
        """Score the held-out answers, beside the rule that the longer answer wins."""
        return labelled_scores(self.compare_held_out(held_out))

    # Rows

    def row_request(self, stage: str) -> RowRequest:
        """Ask for labelled answers, or for pairs to take apart."""
        return RowRequest("labelled")

    def row_encoder(self, rows: TextSplits) -> Encoder:
        """Have each answer tokenised after its prompt."""
        return LabelledAnswers(self.lm.tokeniser, self.lm.source.max_positions)

    def check_rows(self) -> None:
        """Weigh the labels by how often they are trained on."""
        if self.trainer.state.fn not in (None, "fit") or not self.text_splits.size("train"):
            return
        good, bad = self.text_splits.answers_in_an_epoch()
        if self._balances:
            advice = "Train on them with sft.yaml" if good else "Add some good answers"
            require(
                good and bad,
                f"Every training answer is {'desirable' if good else 'undesirable'}, and KTO needs both kinds. "
                f"{advice}, or set model.desirable_weight to 1 to train all the same.",
            )
            self.label_weights = balancing_weights(good, bad)
        for_good, for_bad = self.label_weights
        log.info(f"Answers: {good:,} desirable, of weight {for_good:.3g}, and {bad:,} undesirable, of {for_bad:.3g}.")
        if self.data.batch_size * self.trainer.accumulate_grad_batches * self.trainer.world_size == 1:
            self.warnings.add("An update of one row has no other to mismatch, so its KL is 0. Raise data.batch_size.")

    def remarks_on(self, example: Example) -> list[str]:
        """Tell a preview each answer's label."""
        labels = ["desirable" if is_desirable else "undesirable" for _, is_desirable in labelled_answers(example)]
        return [f"  {'Label' if len(labels) == 1 else 'Labels, in order'}: {', '.join(labels)}"]
