"""Losses of a policy's sampled tokens. Each is a function of tensors, and runs no model."""

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0  # so that no exponential overflows


def clipped_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Compute the clipped surrogate objective (Schulman et al. 2017, equation 7).

    Returns each token's −min(ρA, clip(ρ, 1 − low, 1 + high) A), and whether the clip was what counted.
    """
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def cispo_loss(log_probs: Tensor, log_ratio: Tensor, advantages: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """Compute the objective of CISPO (MiniMax 2025), in which the ratio is a weight without a gradient.

    Returns each token's −min(ρ, cap) A log π, and whether the cap was what counted.
    """
    ratio = log_ratio.detach().clamp(max=MAX_LOG_RATIO).exp()
    return -ratio.clamp(max=cap) * advantages * log_probs, ratio > cap
