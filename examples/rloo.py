"""A new loss on rollouts, outside the package: REINFORCE with a leave-one-out baseline (Ahmadian et al. 2024).

litpolicy fit --config grpo.yaml --model rloo.RLOO
"""

import torch

from litpolicy.errors import UsageError
from litpolicy.lightning_modules import RolloutAlgorithm


def leave_one_out(rewards):
    """Take the mean of the others off each reward of (prompts, answers). A NaN means no reward, and gets 0."""
    sum_of_others = rewards.nansum(1, keepdim=True) - rewards
    count_of_others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    return (rewards - sum_of_others / count_of_others).nan_to_num(0.0)


class RLOO(RolloutAlgorithm):
    """Raise the probability of whole answers that beat the others to their prompt.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/.
        num_generations: Answers sampled for each prompt.
        kl_coef: The weight of the KL penalty, which is taken off the reward.
    """

    def __init__(self, model_name_or_path: str, *, num_generations: int = 4, kl_coef: float = 0.0, **settings):
        if num_generations < 2:
            raise UsageError("model.num_generations must be at least 2.")
        super().__init__(model_name_or_path, num_generations=num_generations, kl_coef=kl_coef, **settings)

    def update(self, batches):
        rollout = self.roll_out(batches)  # sampled and rewarded, on all processes
        rewards = rollout.rewards.to(self.device, torch.float32)
        count = len(rewards)
        pieces = self.pieces(rollout, torch.arange(count))  # this process's share, as packed passes

        if self.reference:
            log_ratios = self.log_probs(rollout, pieces) - self.log_probs(rollout, pieces, self.reference)
            kl = self.global_sum(torch.zeros_like(rewards).index_add(0, rollout.sequence, log_ratios))
            rewards = rewards - self.kl_coef * torch.where(rollout.failed, kl.max(), kl)  # failing early saves no KL
            self.log_mean({"sequence_kl": kl.mean()}, count)

        advantages = leave_one_out(rewards.view(-1, self.num_generations)).flatten()
        for piece in pieces:
            weights = advantages[rollout.sequence[piece.places]]
            loss = -(weights * self.score(piece).log_probs).sum() / count
            loss.backward()
        self.apply_gradients(self.trained_parameters())
