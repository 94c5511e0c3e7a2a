"""Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300).

With the options of DAPO (arXiv:2503.14476), Dr. GRPO (arXiv:2503.20783), GSPO (arXiv:2507.18071) and CISPO
(arXiv:2506.13585), and the risk-seeking objective of Petersen et al. 2021 (arXiv:1912.04871).
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from litpolicy.data.text.tokens import Row
from litpolicy.errors import require

from .language.losses import MAX_LOG_RATIO, cispo_loss, clipped_loss
from .language.rollout import Piece, Rollout
from .language.rollout_algorithm import RolloutAlgorithm
from .language.weights.given import ModelOrName

Scale = Literal["group", "batch", "none"]
LossType = Literal["dapo", "grpo", "dr_grpo", "cispo"]
EPSILON = 0.2
CISPO_CAP = 5.0  # as in TRL
ALL_CUT_OFF = (
    "In some updates every answer was cut off, so model.mask_truncated left nothing to train on. Raise "
    "model.max_new_tokens. For episodes that fill the context, set model.max_turns."
)


def overlong_penalties(lengths: Tensor, failed: Tensor, limit: int, buffer: int) -> Tensor:
    """Compute DAPO's penalty of (groups, generations), which grows from 0 to 1 over the last `buffer` tokens.

    A failure pays the largest of its group, so that it still ranks last.
    """
    penalties = (lengths.double() - (limit - buffer)).clamp(min=0) / buffer
    return torch.where(failed, penalties.amax(1, keepdim=True), penalties)


def top_quantile(rewards: Tensor, share: float) -> Tensor:
    """Find the reward that the top share of each group lies above: (groups, generations) -> (groups, 1)."""
    return rewards.nanquantile(1 - share, dim=1, keepdim=True, interpolation="lower")


def group_advantages(rewards: Tensor, scale: Scale = "group", top_share: float | None = None) -> Tensor:
    """Compare each reward of (groups, generations) with its group's mean. A NaN is left out, and gets 0.

    With `top_share` it is compared with that quantile instead, and those below get 0.
    """
    if top_share is None:
        lowest = rewards.nan_to_num(math.inf).amin(1, keepdim=True)
        shifted = rewards - lowest  # equal rewards become exactly 0, where subtracting their mean would leave a residue
        advantages = (shifted - shifted.nanmean(1, keepdim=True)).nan_to_num(0.0)
    else:
        advantages = (rewards - top_quantile(rewards, top_share)).clamp(min=0).nan_to_num(0.0)
    if scale == "none":
        return advantages
    compared = rewards if scale == "group" else rewards.view(1, -1)
    squares = (compared - compared.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
    counts = (~compared.isnan()).sum(1, keepdim=True)
    deviation = (squares / (counts - 1).clamp(min=1)).sqrt()
    return advantages / (deviation + 1e-4)


def token_weights(lengths: Tensor, loss_type: LossType, max_new_tokens: int) -> Tensor:
    """Return what each token of a sequence weighs in the loss of one optimiser step: (sequences,)."""
    if loss_type in ("dapo", "cispo"):
        counted = lengths.float().mean()
    elif loss_type == "grpo":
        counted = lengths
    else:
        counted = lengths.new_tensor(max_new_tokens)
    return torch.ones_like(lengths) / (len(lengths) * counted)


def k3(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Estimate KL(π ‖ π_ref) from each sampled token, as Schulman does."""
    difference = (reference - log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return difference.expm1() - difference


def sequence_means(values: Tensor, sequence: Tensor) -> Tensor:
    """Replace each of (tokens,) by the mean of its sequence."""
    _, index, lengths = sequence.unique(return_inverse=True, return_counts=True)
    means: Tensor = values.new_zeros(len(lengths)).index_add(0, index, values) / lengths
    return means[index]


class GRPO(RolloutAlgorithm):
    """Raise the probability of the answers that beat the others to the same prompt.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/, adapters included. On SymbolicData,
            scratch makes a small new model.
        num_generations: Answers sampled for each prompt.
        kl_coef: The weight β of the KL penalty against the starting policy. At 0 no reference is kept.
        scale_rewards: Advantages are divided by the standard deviation of the group, of the batch, or by nothing.
        loss_type: The loss is a mean over all tokens (dapo), over each sequence and then over sequences (grpo), or a
            sum divided by sequences × max_new_tokens (dr_grpo). cispo is a mean over all tokens that caps the ratio
            and keeps every token's gradient, where the others clip.
        epsilon: The ratio is clipped to 1 ± this.
        epsilon_high: Another bound for the upper side, as in DAPO. Unset: epsilon. With cispo it is the ratio's cap
            itself, and 5 if unset.
        ratio_level: `sequence` gives every token its sequence's geometric mean ratio, as in GSPO.
        num_iterations: Epochs over each rollout.
        max_resamples: Dynamic sampling: how often a group with equal rewards is replaced by a new prompt's.
        top_share: For searches in which only the best answer counts: train on this top share of each group alone,
            against that quantile. Unset: on all, against the mean.
        mask_truncated: Do not train on answers that were cut off. Their rewards still count in their group's mean.
        overlong_buffer: DAPO's penalty on long answers. In training, an answer's reward falls by up to 1 over this many
            last tokens of max_new_tokens.
    """

    applies_importance_weights = True
    metric_names = ("reward", "kl", "entropy", "completion_length", "clipped", "sampler_gap", "overlong_penalty")

    def __init__(
        self,
        model_name_or_path: ModelOrName,
        *,
        num_generations: int = 8,
        kl_coef: float = 0.0,
        scale_rewards: Scale = "group",
        loss_type: LossType = "dapo",
        epsilon: float = EPSILON,
        epsilon_high: float | None = None,
        ratio_level: Literal["token", "sequence"] = "token",
        num_iterations: int = 1,
        max_resamples: int = 0,
        top_share: float | None = None,
        mask_truncated: bool = False,
        overlong_buffer: int = 0,
        **settings: Any,
    ) -> None:
        require(num_generations >= 2, "model.num_generations must be at least 2: GRPO compares a prompt's answers.")
        super().__init__(model_name_or_path, num_generations=num_generations, kl_coef=kl_coef, **settings)
        self.scale_rewards = scale_rewards
        self.loss_type = loss_type
        self.epsilon_low = epsilon
        unset_high = CISPO_CAP if loss_type == "cispo" else epsilon
        self.epsilon_high = unset_high if epsilon_high is None else epsilon_high
        self.ratio_level = ratio_level
        self.num_iterations = num_iterations
        self.max_resamples = max_resamples
        self.top_share = top_share
        self.mask_truncated = mask_truncated
        self.overlong_buffer = overlong_buffer
        require(min(epsilon, self.epsilon_high) >= 0, "model.epsilon and model.epsilon_high must be at least 0.")
        require(num_iterations >= 1, "model.num_iterations must be at least 1.")
        require(max_resamples >= 0, "model.max_resamples must be at least 0.")
        require(top_share is None or 0 < top_share <= 1, "model.top_share must be above 0 and at most 1, or null.")
        require(
            0 <= overlong_buffer <= self.max_new_tokens,
            f"model.overlong_buffer must be from 0 to model.max_new_tokens, which is {self.max_new_tokens}.",
        )
        if loss_type == "cispo":
            require(epsilon == EPSILON, "model.epsilon has no effect with cispo, whose cap is model.epsilon_high.")
            require(
                self.epsilon_high >= 1, "With cispo, model.epsilon_high is the ratio's cap, and must be at least 1."
            )

    def check_rows(self) -> None:
        """Refuse the options for long answers where no answer can end earlier."""
        super().check_rows()
        stops = self.collector.stops
        require(
            bool(stops.token_ids or stops.strings) or not (self.mask_truncated or self.overlong_buffer),
            "model.mask_truncated and model.overlong_buffer need answers that can stop. Set model.stop_token_ids or "
            "model.stop_strings.",
        )

    def update(self, batches: list[list[Row]]) -> None:
        """Sample, score, compare within each group, and step."""
        rollout = self.roll_out(batches, self.max_resamples)
        rewards = self.shaped_rewards(rollout)
        advantages = group_advantages(rewards, self.scale_rewards, self.top_share).flatten()

        # Without a KL penalty or a subclass's own loss, an advantage of 0 gives no gradient. Such an answer needs no
        # pass, but still counts.
        has_other_terms = self.reference is not None or type(self).token_losses is not GRPO.token_losses
        useful = (advantages != 0) | has_other_terms
        if self.top_share is not None:
            useful &= (rewards >= top_quantile(rewards, self.top_share)).flatten()
        lengths = rollout.lengths
        if self.mask_truncated:  # an answer that was cut off has had its part in the baseline, and has none in the loss
            useful &= rollout.stopped
            lengths = lengths * rollout.stopped.to(lengths)
            if not rollout.stopped.any():
                self.warnings.add(ALL_CUT_OFF)
        weights = torch.zeros(len(advantages), device=self.device)
        steps = []  # the pieces of each optimiser step
        for minibatch in self.minibatches(torch.arange(len(advantages))):
            weights[minibatch] = token_weights(lengths[minibatch], self.loss_type, self.max_new_tokens)
            steps.append(self.pieces(rollout, minibatch[useful[minibatch]]))

        pieces = [piece for step in steps for piece in step]
        takes_several_steps = len(steps) * self.num_iterations > 1
        old = self.log_probs(rollout, pieces) if takes_several_steps else None
        reference = self.log_probs(rollout, pieces, self.reference) if self.reference else None
        advantages = advantages.to(weights)
        for step in steps * self.num_iterations:
            for piece in step:
                log_probs = self.score(piece).log_probs
                losses = self.token_losses(rollout, piece, log_probs, advantages, old, reference)
                loss = (losses * weights[rollout.sequence[piece.places]]).sum()
                loss.backward()
            self.apply_gradients(self.trained_parameters())

    def shaped_rewards(self, rollout: Rollout) -> Tensor:
        """Return the rewards that answers are compared by, after any overlong penalty: (groups, generations)."""
        rewards = rollout.rewards.view(-1, self.num_generations)
        if not self.overlong_buffer:
            return rewards
        lengths, failed = rollout.longest_turns.view_as(rewards), rollout.failed.cpu().view_as(rewards)
        penalties = overlong_penalties(lengths, failed, self.max_new_tokens, self.overlong_buffer)
        self.train_means.update({"overlong_penalty": penalties.mean()}, penalties.numel())
        return rewards - penalties

    def token_losses(
        self,
        rollout: Rollout,
        piece: Piece,
        log_probs: Tensor,
        advantages: Tensor,
        old: Tensor | None,
        reference: Tensor | None,
    ) -> Tensor:
        """Compute the loss of each token in one pass, from the policy's `log_probs` of them.

        advantages: (sequences,). old and reference: log-probabilities of all the rollout's (tokens,).
        """
        sequence = rollout.sequence[piece.places]
        old = log_probs.detach() if old is None else old[piece.places]  # before any step, π_old is π
        log_ratio = log_probs - old

        compared = sequence_means(log_ratio, sequence) if self.ratio_level == "sequence" else log_ratio
        if self.loss_type == "cispo":
            losses, clipped = cispo_loss(log_probs, compared, advantages[sequence], self.epsilon_high)
        else:
            losses, clipped = clipped_loss(compared, advantages[sequence], self.epsilon_low, self.epsilon_high)
        losses = losses * self.importance_weights(old, piece.sampled)
        metrics = {"clipped": clipped.float().mean(), "sampler_gap": (old - piece.sampled).abs().mean()}
        if reference is not None:
            # The factor ρ is 1 in value at the first step, but makes this the gradient of the KL itself.
            kl = k3(log_probs, reference[piece.places])
            losses = losses + self.kl_coef * kl * log_ratio.clamp(max=MAX_LOG_RATIO).exp()
            metrics["kl"] = kl.mean()
        self.train_means.update(metrics, len(log_probs))
        return losses
