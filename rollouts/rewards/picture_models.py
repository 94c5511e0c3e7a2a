"""Run a reward model that takes pictures. The answers to one prompt share its tokens, and so its pictures."""

from collections.abc import Sequence

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import load_frozen
from litpolicy.lm.hub.source import ModelSource
from litpolicy.lm.memory.plan import CPU_PASS
from litpolicy.lm.packing import Tokens
from litpolicy.lm.pictures.features import PictureEncoder, cache_bytes
from litpolicy.lm.pictures.picture import pictures_among
from litpolicy.lm.pictures.processor import PictureProcessor
from litpolicy.lm.self_check import check_passes
from litpolicy.runtime.messages import log


class PictureScorer:
    """An image-text model, and a head that reads its state at a text's last token.

    Args:
        head: (labels, width)
    """

    def __init__(self, source: ModelSource, processor: PictureProcessor, head: Tensor, device: torch.device) -> None:
        stored = source.config.dtype
        dtype = stored if device.type == "cuda" and isinstance(stored, torch.dtype) else torch.float32
        self.model = load_frozen(source, dtype).to(device)
        self._head = head.to(device, torch.float32)
        self._engine = Engine(self.model)
        self._engine.pictures = PictureEncoder(processor)
        self._engine.pictures.is_expected = processor.is_usable
        self._engine.pictures.capacity = cache_bytes(sum(weight.nbytes for weight in self.model.parameters()))
        check_passes(self._engine)
        for warning in self._engine.disabled.values():
            log.info(f"The reward {source.base}: {warning}")
        self._engine.flex = False  # compiling it is not safe beside another thread that does

    def logits(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Score some texts: (rows, labels)."""
        sequences = [Tokens.of(ids, [0]) for ids in rows]
        budget = max(CPU_PASS, 3 * max(map(len, rows)) // 2)
        logits = self._head.new_empty(len(rows), len(self._head))
        with torch.no_grad():
            for inputs in self._engine.passes(sequences, budget):
                logits[inputs.sequences] = self._engine.last_states(inputs).float() @ self._head.T
        return logits


def past_any_picture(ids: list[int], place: int, processor: PictureProcessor) -> int:
    """Move a place at which a text is to be cut to the end of the picture that it lies within, if there is one."""
    for picture in pictures_among(ids[:place]):
        missing = -ids[:place].count(picture.token) % processor.expansion(picture).count
        if missing:
            return [index for index in range(place, len(ids)) if ids[index] == picture.token][missing - 1] + 1
    return place
