"""Losses that several algorithms share. Each is a function of tensors, and runs no model."""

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
