"""Masks over the vocabulary, with one bit for each token, and their effect on logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Allowed:
    """The tokens that may stand at each of some places. Equal masks are held once."""

    bits: Tensor  # (masks, bytes)
    mask: Tensor  # (places,): each one's row of the bits

    @classmethod
    def of(cls, masks: Sequence[bytes]) -> "Allowed":
        """Collect the masks of one place or more."""
        rows: dict[bytes, int] = {}
        index = [rows.setdefault(mask, len(rows)) for mask in masks]
        bits = torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.uint8).view(len(rows), -1)
        return cls(bits, torch.tensor(index))

    def on(self, device: torch.device) -> "Allowed":
        """Move the masks to a device."""
        return Allowed(self.bits.to(device), self.mask.to(device))

    def forbidden(self, vocabulary: int) -> Tensor:
        """Unpack the bits: (places, vocabulary). A model may have more logits than its tokenizer has tokens."""
        values = 2 ** torch.arange(8, dtype=torch.uint8, device=self.bits.device)
        is_clear = (self.bits[self.mask, :, None] & values).flatten(1) == 0
        return functional.pad(is_clear, (0, vocabulary - is_clear.shape[1]), value=True)
