"""Learning rates as pure functions of the update, so that a resumed run needs no scheduler state."""

import math
from typing import Literal

Decay = Literal["cosine", "linear", "constant"]


def lr_factor(update: int, total: int | None, decay: Decay, warmup: int = 0) -> float:
    """Return the share of the peak rate for an update, counted from 0. Without a known end there is no decay."""
    if update < warmup:
        return (update + 1) / warmup
    if total is None or decay == "constant":
        return 1.0
    progress = min(1.0, (update - warmup) / max(1, total - warmup))
    return 1 - progress if decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
