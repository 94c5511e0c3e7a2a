"""From logits to tokens, by inverting the CDF at given uniform numbers. No random state is involved."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from litpolicy.errors import require

SHORT_LISTS = (128, 2048)  # how many tokens top-p looks at, before it sorts the whole vocabulary


@dataclass(frozen=True)
class Sampling:
    """The only settings that shape a draw: none is inherited from the model."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require(0 < self.temperature < math.inf, f"model.temperature must be above 0, not {self.temperature}.")
        require((self.top_k or 0) >= 0, "model.top_k must be at least 1; 0 or null keeps every token.")
        require(0 < self.top_p <= 1, f"model.top_p must be above 0 and at most 1, not {self.top_p}.")


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor]:
    """Draw tokens. Returns them and their log-probabilities (rows, draws), and each row's entropy (rows,).

    logits: (rows, vocabulary); uniforms: (rows, draws), in [0, 1), or negative for the likeliest token.
    """
    scaled = logits if sampling.temperature == 1 else logits.float() / sampling.temperature
    log_probs = scaled.log_softmax(-1, torch.float32)
    probs = log_probs.exp()
    entropy = -log_probs.clamp(min=-1e4).mul_(probs).sum(-1)
    can_look = uniforms.is_cpu  # on a GPU, to skip the kind of draw that no row wants would cost a wait
    tokens = uniforms.long()
    if not can_look or (uniforms < 0).any():
        tokens = logits.argmax(-1, keepdim=True).expand(uniforms.shape)
    if not can_look or (uniforms >= 0).any():
        # In the vocabulary's own order: sorted by probability, rounding could swap two tokens of like probability.
        cdf = _truncated(probs, sampling).cumsum(-1, dtype=uniforms.dtype)
        total = cdf[:, -1:]
        points = torch.minimum(uniforms * total, total * (1 - torch.finfo(total.dtype).eps))
        drawn = torch.searchsorted(cdf, points, right=True).clamp(max=cdf.shape[1] - 1)
        tokens = torch.where(uniforms >= 0, drawn, tokens)
    return tokens, log_probs.gather(-1, tokens), entropy


def _truncated(probs: Tensor, sampling: Sampling) -> Tensor:
    """Keep the k likeliest tokens, and of those the fewest that hold a share p. Tokens tied at the edge stay."""
    if not sampling.top_k and sampling.top_p == 1:
        return probs
    if sampling.top_k:
        best = probs.topk(min(sampling.top_k, probs.shape[1])).values
        wanted = sampling.top_p * best.sum(-1, keepdim=True)
    else:
        wanted = sampling.top_p * probs.sum(-1, keepdim=True)
        best = _likeliest_holding(probs, wanted)
    kept = (best.cumsum(-1) - best < wanted) | (sampling.top_p == 1)
    return probs * (probs >= best.masked_fill(~kept, 1).amin(-1, keepdim=True))


def _likeliest_holding(probs: Tensor, wanted: Tensor) -> Tensor:
    """Sort enough of the largest probabilities to exceed a sum in each row. A GPU sorts all, to avoid a wait."""
    for count in SHORT_LISTS if probs.is_cpu else ():
        best = probs.topk(min(count, probs.shape[1])).values
        if (best.cumsum(-1)[:, -1:] > wanted).all():
            return best
    return probs.sort(descending=True).values
