"""Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290).

With the losses of IPO (arXiv:2310.12036) and robust DPO (arXiv:2403.00409).
"""

import math
from typing import Any, Literal, get_args

from torch import Tensor
from torch.nn.functional import logsigmoid

from litpolicy.data.text.pairs.encoder import Pairs
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import Encoder
from litpolicy.errors import listing, require

from .language.preferences.pieces import PairPiece
from .language.preferences.policy import ImplicitRewardAlgorithm
from .language.weights.given import ModelOrName

Loss = Literal["sigmoid", "ipo", "robust", "sigmoid_norm", "sft"]


def preference_loss(name: Loss, log_ratios: Tensor, lengths: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """Compute each pair's loss. log_ratios, the summed log π − log π_ref, and lengths: (2, pairs), chosen first."""
    if name in ("ipo", "sigmoid_norm"):
        log_ratios = log_ratios / lengths
    lead = log_ratios[0] - log_ratios[1]
    if name == "ipo":
        return (lead - 1 / (2 * beta)).square()
    if name == "robust":
        as_labelled = -(1 - label_smoothing) * logsigmoid(beta * lead)
        return (as_labelled + label_smoothing * logsigmoid(-beta * lead)) / (1 - 2 * label_smoothing)
    return -logsigmoid(beta * lead)


class DPO(ImplicitRewardAlgorithm):
    """Make the chosen answer of each pair likelier than the rejected one, relative to the starting model.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/. It is also the reference.
        beta: How strongly the policy is held to the reference.
        loss_type: One loss, or a list of them to add up.
        loss_weights: One for each loss. Unset: all 1.
        label_smoothing: For the robust loss, the share of pairs that are taken to be labelled the wrong way round.
    """

    metric_names = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")

    def __init__(
        self,
        model_name_or_path: ModelOrName,
        *,
        beta: float = 0.1,
        loss_type: Loss | list[Loss] = "sigmoid",
        loss_weights: list[float] | None = None,
        label_smoothing: float = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        names = [loss_type] if isinstance(loss_type, str) else loss_type
        weights = [1.0] * len(names) if loss_weights is None else loss_weights
        require(0 < beta < math.inf, "model.beta must be above 0.")
        require(names and set(names) <= set(get_args(Loss)), f"model.loss_type takes {listing(get_args(Loss))}.")
        require(len(weights) == len(names), f"model.loss_weights has {len(weights)} for {len(names)} losses.")
        require(all(map(math.isfinite, weights)), "model.loss_weights must be finite numbers.")
        require(0 <= label_smoothing < 0.5, "model.label_smoothing must be at least 0 and below 0.5.")
        require("robust" in names or not label_smoothing, "model.label_smoothing is for model.loss_type robust.")
        self.beta = beta
        self.losses = list(zip(names, weights, strict=True))
        self.label_smoothing = label_smoothing

    def compare(self, piece: PairPiece) -> dict[str, Tensor]:
        """Compute the losses from the two answers' log-probabilities."""
        log_probs, log_ratios = self.log_probs_and_ratios(piece)
        loss = log_probs.new_zeros(len(piece.pairs))
        for name, weight in self.losses:
            if name == "sft":  # so that the mean over the pairs is the mean over all chosen tokens
                part = -log_probs[0] / self.mean_length
            else:
                part = preference_loss(name, log_ratios, piece.lengths, self.beta, self.label_smoothing)
            loss = loss + weight * part
        chosen, rejected = self.beta * log_ratios.detach()
        return {"loss": loss, "margin": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}

    # Rows

    def row_request(self, stage: str) -> RowRequest:
        """Ask for pairs."""
        return RowRequest("pairs")

    def row_encoder(self, rows: TextSplits) -> Encoder:
        """Have each answer tokenised after its prompt."""
        return Pairs(self.lm.tokeniser, self.lm.source.max_positions)
