"""Compiled FlexAttention. Each kind of input compiles a kernel of its own, so each is checked when it first comes."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from litpolicy.runtime.internals.torch_internals import recompile_limit
from litpolicy.runtime.machine.memory import is_out_of_memory

from .static_cache import power_of_two

BLOCK = 128
CHECKED_QUERIES = 192  # spread over the row: plain attention for all would take the row's length squared
TOLERANCE = 0.05  # relative; bf16 rounding explains a fifth of it


class FlexError(Exception):
    """The kernel does not compile or run for some input, or its results are wrong."""


def bucket(length: int) -> int:
    """Round a length up to a power of two. That leaves few shapes to compile, and padding is skipped anyway."""
    return max(4 * BLOCK, power_of_two(length))


def attend(inputs: Sequence[Tensor], mask: BlockMask, scale: float, cap: float | None, proven: set[Hashable]) -> Tensor:
    """Attend on queries, keys and values (1, heads, length, size). Raises `FlexError` where it cannot be trusted."""
    tensors = ((x.shape[1], x.shape[3], x.dtype, x.requires_grad) for x in inputs)
    kind = (mask.seq_lengths, scale, cap, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *tensors)
    try:
        if kind not in proven:
            _prove(inputs, mask, scale, cap)
            proven.add(kind)
        return _flex(inputs, mask, scale, cap)
    except Exception as error:  # the compiler has errors of its own
        if is_out_of_memory(error):
            raise
        raise FlexError(str(error) or type(error).__name__) from error


def _prove(like: Sequence[Tensor], mask: BlockMask, scale: float, cap: float | None) -> None:
    """Compare with plain attention on random inputs. Backward too, since its failure could not be undone later."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(x.shape, generator=generator).to(x).requires_grad_(x.requires_grad) for x in like]
    trained = [x for x in inputs if x.requires_grad and torch.is_grad_enabled()]
    length = like[0].shape[2]
    queries = torch.arange(length - 1, -1, -(1 + length // CHECKED_QUERIES), device=like[0].device)
    results = []
    # Gradient checkpointing must not see what is saved here, since it will not be computed again.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        for output in (_flex(inputs, mask, scale, cap)[:, :, queries], _plain(inputs, queries, mask, scale, cap)):
            gradients = torch.autograd.grad(output.float().square().sum(), trained) if trained else ()
            results.append([output.detach(), *gradients])
    found, expected = results
    _require_close(found[:1], expected[:1])
    if trained:
        _require_close(found[1:], expected[1:])


def _require_close(found_parts: list[Tensor], expected_parts: list[Tensor]) -> None:
    found = torch.cat([part.float().flatten() for part in found_parts])
    expected = torch.cat([part.float().flatten() for part in expected_parts])
    if not (found - expected).norm() <= TOLERANCE * expected.norm() + 1e-3:
        raise ValueError("its results differ from plain attention's")


def _flex(inputs: Sequence[Tensor], mask: BlockMask, scale: float, cap: float | None) -> Tensor:
    length = inputs[0].shape[2]
    size = mask.seq_lengths[0]
    padded = [functional.pad(x, (0, 0, 0, size - length)).contiguous() for x in _with_equal_heads(inputs)]
    capped = None if cap is None else lambda score, batch, head, i, j: (score / cap).tanh() * cap
    # Each bucket compiles for training and for evaluation. Past the limit, torch would fall back to dense scores.
    with recompile_limit(64):
        output: Tensor = _kernel(inputs[0].device.type)(*padded, score_mod=capped, block_mask=mask, scale=scale)
    return output[:, :, :length]


def _plain(inputs: Sequence[Tensor], queries: Tensor, mask: BlockMask, scale: float, cap: float | None) -> Tensor:
    query, key, value = (x.float() for x in _with_equal_heads(inputs))
    zero = queries.new_zeros(())
    visible = mask.mask_mod(zero, zero, queries[:, None], torch.arange(key.shape[2], device=key.device))
    with torch.autocast(key.device.type, enabled=False):
        scores = query[:, :, queries] @ key.mT * scale
        if cap is not None:
            scores = (scores / cap).tanh() * cap
        return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value


def _with_equal_heads(inputs: Sequence[Tensor]) -> list[Tensor]:
    query, *others = inputs
    return [query, *(x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in others)]


@cache
def _kernel(device_type: str) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False) if device_type == "cuda" else flex_attention
