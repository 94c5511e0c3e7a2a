"""Estimate the memory that an image tower takes while it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from litpolicy.lm.packing import Tokens


@dataclass(frozen=True)
class TowerLoad:
    """The shape of an image tower, and the pictures that it gets."""

    patches_per_token: int
    layers: int
    width: int
    inner: int
    largest_picture: int  # in tokens
    pictures_in_update: int  # the tokens of the distinct ones

    @classmethod
    def of(cls, config: Any, updates: Sequence[Sequence[Tokens]]) -> "TowerLoad | None":
        """Measure the pictures of some updates. Returns None if there are none."""
        sizes = [
            {picture: int((tokens.ids == picture.token).sum()) for tokens in update for picture in tokens.pictures}
            for update in updates
        ]
        if not any(sizes):
            return None
        tower = config.vision_config
        width = getattr(tower, "embed_dim", None) or tower.hidden_size
        return cls(
            patches_per_token=_patches_per_token(config),
            layers=getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 1),
            width=width,
            inner=getattr(tower, "intermediate_size", 4 * width),
            largest_picture=max(count for update in sizes for count in update.values()),
            pictures_in_update=max(sum(update.values()) for update in sizes),
        )

    def working_numbers(self) -> int:
        """Count what one layer holds of the one picture that is being encoded."""
        return self.largest_picture * self.patches_per_token * self._layer_numbers

    def kept_numbers(self, tokens: int, *, recomputes: bool) -> int:
        """Count what a trained tower keeps for the backward pass, in a pass of so many tokens."""
        patches = min(tokens, self.pictures_in_update) * self.patches_per_token
        return patches * self.layers * (self.width if recomputes else self._layer_numbers)

    @property
    def _layer_numbers(self) -> int:
        return 8 * self.width + 2 * self.inner


def _patches_per_token(config: Any) -> int:
    tower = config.vision_config
    if getattr(config, "mm_tokens_per_image", None):  # Gemma pools its patches to a fixed count
        return int((tower.image_size // tower.patch_size) ** 2 // config.mm_tokens_per_image)
    return int(getattr(config, "scale_factor", None) or getattr(tower, "spatial_merge_size", 1)) ** 2
