"""Run a model's tower on pictures, and keep the results of a frozen one."""

import threading
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from litpolicy.errors import require

from .picture import Picture
from .processor import PictureProcessor
from .towers import trained_tower_weights

CACHE_SHARE = 0.25  # of the bytes of the model's weights
SMALLEST_CACHE = 16 << 20
LARGEST_CACHE = 2 << 30  # each process of a node has its own
_lock = threading.Lock()  # of the module, since a model that held one could not be copied


def cache_bytes(weight_bytes: int) -> int:
    """Return how much main memory the features of pictures may take."""
    return min(max(SMALLEST_CACHE, int(CACHE_SHARE * weight_bytes)), LARGEST_CACHE)


class PictureEncoder:
    """Turns pictures into what the decoder reads in their places. All copies of a model share one, in any thread.

    Each picture is encoded by itself, so the result never depends on the batch, or on what the cache holds.

    Attributes:
        capacity: The bytes of the cache. What was used longest ago leaves it first.
        is_expected: Whether pictures may come, so that the fast path for them is worth its check.
    """

    def __init__(self, processor: PictureProcessor) -> None:
        self.processor = processor
        self.is_expected = False
        self.capacity = SMALLEST_CACHE
        self._kept: OrderedDict[tuple[int, bool], Tensor] = OrderedDict()
        self._bytes = 0

    def empty_cache(self) -> None:
        """Forget all features, since the weights or the processor have changed."""
        with _lock:
            self._kept.clear()
            self._bytes = 0

    def features(self, model: Any, picture: Picture, device: torch.device) -> Tensor:
        """Return one vector for each of a picture's tokens: (tokens, width)."""
        if trained_tower_weights(model):
            return self._encode(model, picture, device)
        key = picture.token, torch.is_autocast_enabled(device.type)
        with _lock:
            if key not in self._kept:
                with torch.inference_mode(False), torch.no_grad():
                    self._kept[key] = self._encode(model, picture, device).cpu()
                self._bytes += self._kept[key].nbytes
            self._kept.move_to_end(key)
            while self._bytes > self.capacity and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1].nbytes
            return self._kept[key].to(device)

    def _encode(self, model: Any, picture: Picture, device: torch.device) -> Tensor:
        inputs = {name: value.to(device) for name, value in self.processor.tower_inputs([picture]).items()}
        parts = model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
        features = torch.cat([part.flatten(0, -2) for part in parts])
        count = self.processor.expansion(picture).count
        require(
            len(features) == count,
            f"The processor of {self.processor.name} gives a picture {count} tokens, and its tower {len(features)}.",
        )
        return features
