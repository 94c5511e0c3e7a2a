"""A reward model: score each answer so that the better one of a pair is ahead (Bradley and Terry's model).

As in Ouyang et al. 2022 (arXiv:2203.02155), with the centring of Eisenstein et al. 2023 (arXiv:2312.09244).
"""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from litpolicy.errors import require

from .language.preferences.pieces import PairPiece
from .language.preferences.scorer import ScoringAlgorithm
from .language.weights.given import ModelOrName


def reward_loss(chosen: Tensor, rejected: Tensor, margins: Tensor, centring: float) -> Tensor:
    """Compute each pair's loss from the scores of its two answers. All are (pairs,)."""
    return -logsigmoid(chosen - rejected - margins) + centring * (chosen + rejected).square()


class RewardModel(ScoringAlgorithm):
    """Train a language model, with a head of one output, to score answers.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/. A reward model keeps its head.
        center_rewards_coefficient: The weight of a penalty on the squared sum of a pair's scores, which holds the
            mean score near 0.
    """

    metric_names = ("loss", "accuracy", "margin", "mean_score")
    lr_for_an_adapter = 5e-4

    def __init__(
        self, model_name_or_path: ModelOrName, *, center_rewards_coefficient: float = 0.0, **settings: Any
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        require(0 <= center_rewards_coefficient < math.inf, "model.center_rewards_coefficient must be at least 0.")
        self.center_rewards_coefficient = center_rewards_coefficient

    def check_model(self) -> None:
        """Also refuse an adapter that the export could not hold."""
        super().check_model()
        self.lm.require_mergeable("a reward model is always exported merged")

    def compare(self, piece: PairPiece) -> dict[str, Tensor]:
        """Score both answers of each pair at their last token."""
        chosen, rejected = piece.sides(self.scores(piece.inputs))
        loss = reward_loss(chosen, rejected, piece.margins, self.center_rewards_coefficient)
        return {"loss": loss, "margin": chosen - rejected, "mean_score": (chosen + rejected) / 2}
