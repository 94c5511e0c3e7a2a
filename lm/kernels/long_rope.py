"""A LongRoPE turns all positions by other angles once a row passes its switching point.

transformers decides that once for a whole batch, by its width. Here each row of a padded pass decides for itself.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def switching_point(config: "PreTrainedConfig") -> float:
    """Return the most tokens that a model reads with its short angles. It is infinite without a LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    points = [math.inf]
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            points.append(settings.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return min(points)


@contextmanager
def switching_by_row(model: "PreTrainedModel", mask: Tensor, point: float) -> Iterator[None]:
    """Give the rows that end before the switching point their short angles, for one forward call."""
    rotary = getattr(model.get_decoder(), "rotary_emb", None) if mask.shape[1] > point else None
    if rotary is None:
        yield
        return
    is_short = (mask.sum(1) <= point)[:, None, None]

    def shortened(value: Any) -> Any:
        """Hold the positions, which are the only whole numbers among the arguments, below the switching point."""
        is_positions = isinstance(value, Tensor) and not value.is_floating_point()
        return value.clamp(max=int(point) - 1) if is_positions else value

    def hook(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], long: Any) -> Any:
        short = layer.forward(*map(shortened, arguments), **{key: shortened(value) for key, value in keywords.items()})
        if isinstance(long, Tensor):
            return torch.where(is_short, short, long)
        return tuple(torch.where(is_short, *both) for both in zip(short, long, strict=True))

    with rotary.register_forward_hook(hook, with_kwargs=True):
        yield
