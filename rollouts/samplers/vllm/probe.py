"""Tell which weights a server holds, from the log-probabilities that it gives a fixed text."""

from collections.abc import Sequence

import numpy as np
import torch

from litpolicy.lm.engine import evaluating
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.packing import Tokens
from litpolicy.runtime.machine.connection import UnsuitableError
from litpolicy.runtime.types import Array

TEXT = (
    "Q: A ferry takes 17 carts and 240 geese over the river twice a day. How many geese cross in a week?\n"
    "A: Let me think. def geese(days): return 2 * 240 * days, so the answer is 3360. Très bien! SELECT name FROM ports"
)
MAX_TOKENS = 64

# The mean gap between two sides that have the same weights, at most, as a share of the mean log-probability.
IN_FP32 = 0.003  # a GPU may still multiply in TF32
IN_16_BITS = 0.07  # over four times what SmolLM2-135M shows
QUANTISED = 0.2
LEAST_SCALE = 3.0
LEAST_MOVE = 1e-5  # what fp32 can tell from rounding


def probe_ids(lm: LanguageModel) -> list[int]:
    """Return the tokens of the fixed text."""
    ids: list[int] = lm.source.tokenizer.encode(TEXT)
    return ids[: min(MAX_TOKENS, (lm.source.max_positions or MAX_TOKENS + 1) - 1)]


def probe_log_probs(lm: LanguageModel) -> list[float]:
    """Score the fixed text under the current weights. With a sharded model, all processes must call this together."""
    with evaluating(lm.network), torch.no_grad():
        scores = [lm.score(inputs).log_probs for inputs in lm.passes([Tokens.of([], probe_ids(lm))])]
    return torch.cat(scores).tolist()


class ProbeComparison:
    """Compares one server's log-probabilities with ours, sync after sync."""

    def __init__(self) -> None:
        self._baseline: tuple[Array, Array] | None = None  # both sides', when the server's last changed

    def require_match(self, our_log_probs: Sequence[float], their_log_probs: Sequence[float], share: float) -> None:
        """Refuse a server that is further off than precision explains, or that stands still while our weights move.

        One update may move less than two kinds of kernels differ. But the same kernels on the same weights repeat
        their results, so a server that has not loaded is found as soon as ours have moved by a few times that gap.
        """
        ours, theirs = np.array(our_log_probs), np.array(their_log_probs)
        if self._baseline is not None:
            ours_before, theirs_before = self._baseline
            moved = _gap(ours, ours_before)
            is_clear = moved > max(3 * _gap(ours_before, theirs_before), LEAST_MOVE)
            if is_clear and _gap(theirs, theirs_before) < moved / 100:
                raise UnsuitableError(
                    f"has stale weights: its log-probabilities stayed as they were, and ours moved by {moved:.2g}"
                )
        gap = _gap(ours, theirs)
        if not gap <= share * max(np.abs(ours).mean(), LEAST_SCALE):
            raise UnsuitableError(f"has another model or stale weights: its log-probabilities are {gap:.2g} off ours")
        if self._baseline is None or _gap(theirs, self._baseline[1]) > 0:
            self._baseline = ours, theirs


def _gap(first: Array, second: Array) -> float:
    return float(np.abs(first - second).mean())
