"""From logits to tokens, by inverting the CDF at given uniform numbers. No random state is involved."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from litpolicy.errors import require

SHORT_LISTS = (128, 2048)  # how many tokens top-p looks at, before it sorts the whole vocabulary
BLOCK = 128  # tokens. A draw picks a block and then a token, since a running sum over all of them would be slow.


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
    scores = logits - logits.amax(-1, keepdim=True).float()
    if sampling.temperature != 1:
        scores /= sampling.temperature
    weights = scores.clamp_(min=-1e4).exp()  # the probabilities, up to a factor
    total = weights.sum(-1, keepdim=True)
    can_look = uniforms.is_cpu  # on a GPU, to skip the kind of draw that no row wants would cost a wait
    tokens = uniforms.long()
    if not can_look or (uniforms < 0).any():
        tokens = logits.argmax(-1, keepdim=True).expand(uniforms.shape)
    if not can_look or (uniforms >= 0).any():
        tokens = torch.where(uniforms >= 0, _sampled(_truncated(weights, sampling), uniforms), tokens)
    log_total = total.log()
    log_probs = scores.gather(-1, tokens) - log_total
    entropy = log_total - scores.mul_(weights).sum(-1, keepdim=True) / total
    return tokens, log_probs, entropy[:, 0]


def _sampled(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw in the vocabulary's own order: sorted by probability, rounding could swap two tokens of like probability."""
    vocabulary = weights.shape[1]
    if vocabulary % BLOCK:
        weights = functional.pad(weights, (0, -vocabulary % BLOCK))
    blocks = weights.unflatten(1, (-1, BLOCK))
    sums = blocks.sum(-1)
    block, beyond = _inverse_cdf(sums, uniforms)
    within = (1 - beyond / sums.gather(1, block)).clamp(min=0)  # uniform again
    token, _ = _inverse_cdf(blocks.gather(1, block[..., None].expand(-1, -1, BLOCK)), within[..., None])
    return (block * BLOCK + token[..., 0]).clamp(max=vocabulary - 1)


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Find the entry at each share of the weights' sum, and how much of that entry's weight lies beyond."""
    cdf = weights.cumsum(-1, dtype=uniforms.dtype)
    points = cdf[..., -1:] * uniforms.clamp(max=1 - torch.finfo(cdf.dtype).eps)
    index = torch.searchsorted(cdf, points, right=True).clamp(max=cdf.shape[-1] - 1)
    return index, cdf.gather(-1, index) - points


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
