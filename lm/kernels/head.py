"""The output head, run only where there is a target and in chunks, so that full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .allowed import Allowed

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CHUNK_LOGITS = 1 << 25  # numbers in one chunk's logits: 128 MB in fp32


@dataclass(frozen=True)
class Head:
    """A model's own output layer, with whatever its forward does to the result."""

    layer: nn.Module
    scale: float
    cap: float | None

    @classmethod
    def of(cls, layer: nn.Module, config: "PreTrainedConfig") -> "Head":
        """Read the scale and the soft cap from a config. The self-check proves that nothing was missed."""

        def setting(*names: str) -> float | None:
            values = [getattr(config, name, None) for name in names]
            return next(filter(None, values), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        return cls(layer, scale, setting("final_logit_softcapping", "logits_soft_cap"))

    def __call__(self, hidden: Tensor) -> Tensor:
        """Compute logits in fp32: (..., width) -> (..., vocabulary)."""
        logits: Tensor = self.layer(hidden).float()
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


class _Pick(torch.autograd.Function):
    """Log-softmax at some tokens. The logits' memory is reused for the probabilities, and again for their gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, row: Tensor, token: Tensor, temperature: float, entropy: bool, allowed: Allowed | None
    ) -> tuple[Tensor, ...]:
        if allowed is not None:
            logits.detach().masked_fill_(allowed.forbidden(logits.shape[1]), -torch.inf)
        largest, likeliest = logits.max(-1, keepdim=True)
        shifted = logits.detach().sub_(largest)
        if temperature != 1:
            shifted.div_(temperature)
        picked = shifted[row, token]
        total = shifted.exp_().sum(-1)
        spread = torch.special.entr(shifted / total[:, None]).sum(-1) if entropy else torch.zeros_like(total)
        extras = spread[row], likeliest[row, 0] == token
        ctx.save_for_backward(shifted, total, row, token)
        ctx.mark_non_differentiable(*extras)
        ctx.temperature = temperature
        return picked - total.log()[row], *extras

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        (weights, total, row, token) = ctx.saved_tensors
        grad = grad / ctx.temperature
        weights.mul_((torch.zeros_like(total).index_add_(0, row, grad) / -total)[:, None])
        weights.view(-1).index_add_(0, row * weights.shape[1] + token, grad)
        return weights, None, None, None, None, None


def score_targets(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    predictor: Tensor,
    target: Tensor,
    *,
    vocabulary: int,
    temperature: float,
    entropy: bool,
    allowed: Allowed | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target's log-probability, the entropy there (0 unless asked for), and whether it is the likeliest.

    states: (positions, width); predictor and target: (targets,). A branch point's state goes through the head once.
    With `allowed`, which has a mask for each target, all three are those of the distribution over its tokens.
    """

    def score(hidden: Tensor, row: Tensor, token: Tensor, masks: Tensor) -> Any:
        of_rows = None if allowed is None else Allowed(allowed.bits, masks)
        return _Pick.apply(head(hidden), row, token, temperature, entropy, of_rows)  # type: ignore[no-untyped-call]

    # One position has two masks where it is within one row's answer, and ends another's prompt.
    mask_count = 1 if allowed is None else len(allowed.bits)
    keys = predictor if allowed is None else predictor * mask_count + allowed.mask
    distinct, row, uses = keys.unique(return_inverse=True, return_counts=True)
    order = row.argsort(stable=True)
    size = max(1, CHUNK_LOGITS // vocabulary)
    members = order.split([int(part.sum()) for part in uses.cpu().split(size)])
    chunks = states.index_select(0, distinct // mask_count).split(size)
    masks = (distinct % mask_count).split(size)
    results = []
    for number, (hidden, chosen) in enumerate(zip(chunks, members, strict=True)):
        arguments = hidden, row[chosen] - number * size, target[chosen], masks[number]
        # Backward starts with the last chunk, so only the others need to forget their logits and compute them again.
        recompute = torch.is_grad_enabled() and number < len(chunks) - 1
        results.append(checkpoint(score, *arguments, use_reentrant=False) if recompute else score(*arguments))
    back = order.argsort()
    log_probs, entropies, is_top = (torch.cat(parts)[back] for parts in zip(*results, strict=True))
    return log_probs, entropies, is_top
