"""The optimisers of a language model, and the memory that each takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

BYTES_IN_TRAINING = {"adamw": 16, "adafactor": 8}  # for each weight, with its gradient and the optimiser's state


def make_optimizer(name: str, weights: Sequence[Tensor], lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """Make AdamW, or Adafactor with a learning rate that means the same as Adam's. Only matrices decay."""
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    if name == "adamw":
        return torch.optim.AdamW(groups, lr, fused=True)
    from transformers.optimization import Adafactor

    return Adafactor(groups, lr, scale_parameter=False, relative_step=False)
