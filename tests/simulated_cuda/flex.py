"""A dense stand-in for compiled FlexAttention, which refuses what that refuses."""

import torch
from torch.utils.checkpoint import checkpoint


def flex_attention(query, key, value, score_mod=None, block_mask=None, scale=None):
    if query.shape[-1] < 16:
        raise NotImplementedError("NYI: embedding dimension of the query, key, and value must be at least 16")
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError("Expected query, key, and value to have the same dtype")

    def attend(query, key, value):
        index = torch.arange(query.shape[2], device=query.device)
        with torch.autocast("cuda", enabled=False):
            scores = query.float() @ key.float().mT * scale
            if score_mod is not None:
                scores = score_mod(scores, 0, 0, 0, 0)
            scores = scores.masked_fill(~block_mask.mask_mod(0, 0, index[:, None], index), -torch.inf)
            return (scores.softmax(-1) @ value.float()).to(query.dtype)

    if not torch.is_grad_enabled():
        return attend(query, key, value)
    return checkpoint(attend, query, key, value, use_reentrant=False)  # the real kernel keeps no scores either
