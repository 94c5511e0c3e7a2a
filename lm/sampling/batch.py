"""The answers that are written together: their draws, their tokens so far, and where they end."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from litpolicy.errors import require
from litpolicy.lm.grammar.masks import Grammar
from litpolicy.lm.kernels.allowed import Allowed
from litpolicy.runtime.types import Array

from .draws import Sampling, draw
from .requests import Request


class DecodingBatch:
    """Answers that are decoded side by side. They are numbered as the requests are.

    Args:
        limits: The most tokens in each answer.
        ends: Whether an answer's newest token ends it.
        grammar: What every answer is held to.
    """

    def __init__(
        self,
        requests: list[Request],
        limits: list[int],
        sampling: Sampling,
        ends: Callable[[list[int]], bool],
        grammar: Grammar | None = None,
    ) -> None:
        self.requests = requests
        self.limits = limits
        self.sampling = sampling
        self.ends = ends
        self.ids: list[list[int]] = [[] for _ in requests]
        self.log_probs: list[list[float]] = [[] for _ in requests]
        self.entropy = [0.0] * len(requests)
        self.stopped = [False] * len(requests)
        self.live = list(range(len(requests)))
        self.has_grammar = grammar is not None
        self._cursors = [] if grammar is None else [grammar.cursor() for _ in requests]
        self._is_finished = [False] * len(requests)
        # One number for each token, from the request's own generator: no draw depends on what else is in the batch.
        self._uniforms = [
            np.full(limit, -1.0) if request.seed is None else np.random.default_rng(request.seed).random(limit)
            for request, limit in zip(requests, limits, strict=True)
        ]

    def advance(self, logits: Tensor, row_of: dict[int, int]) -> None:
        """Add a token to every live answer. Several answers may draw from the same row of the logits."""
        members: list[list[int]] = [[] for _ in logits]
        for answer in self.live:
            members[row_of[answer]].append(answer)
        points = np.full((len(logits), max(map(len, members))), -1.0)
        for row, answers in enumerate(members):
            points[row, : len(answers)] = [self._uniforms[answer][len(self.ids[answer])] for answer in answers]
        if self.has_grammar:
            logits = self.masked(logits, [answers[0] if answers else 0 for answers in members])
        results = draw(logits, _on_device(points, logits.device), self.sampling)
        for answers, tokens, log_probs, entropy in zip(members, *(part.tolist() for part in results), strict=True):
            for answer, token, log_prob in zip(answers, tokens, log_probs, strict=False):
                self._append(answer, token, log_prob, entropy)
        self.live = [answer for answer in self.live if not self._is_finished[answer]]

    def masked(self, logits: Tensor, answers: list[int]) -> Tensor:
        """Leave each row only the tokens that the grammar allows its answer."""
        allowed = Allowed.of([self._cursors[answer].mask() for answer in answers]).on(logits.device)
        return logits.masked_fill(allowed.forbidden(logits.shape[1]), -torch.inf)

    def uniforms(self, device: torch.device) -> Tensor:
        """Return every number that the answers will draw with: (answers, longest limit)."""
        points = np.full((len(self.limits), max(self.limits)), -1.0)
        for row, own in zip(points, self._uniforms, strict=True):
            row[: len(own)] = own
        return _on_device(points, device)

    def extend(self, answers: list[int], drawn: Tensor) -> None:
        """Add several steps' draws. Whatever was drawn for an answer after its end is dropped.

        drawn: (steps, answers, 3), each a token, its log-probability and the entropy.
        """
        for step in drawn.tolist():
            for answer, (token, log_prob, entropy) in zip(answers, step, strict=True):
                if not self._is_finished[answer]:
                    self._append(answer, int(token), log_prob, entropy)
        self.live = [answer for answer in self.live if not self._is_finished[answer]]

    def _append(self, answer: int, token: int, log_prob: float, entropy: float) -> None:
        require(not math.isnan(entropy), "The model's logits are not finite. Lower model.lr.")
        self.ids[answer].append(token)
        self.log_probs[answer].append(log_prob)
        self.entropy[answer] += entropy
        has_ended = self.ends(self.ids[answer])
        is_dead_end = self.has_grammar and self._cursors[answer].is_dead_end
        self.stopped[answer] = has_ended and not is_dead_end
        self._is_finished[answer] = has_ended or is_dead_end or len(self.ids[answer]) >= self.limits[answer]
        if self.has_grammar and not self._is_finished[answer]:
            self._cursors[answer].advance(token)


def _on_device(points: Array, device: torch.device) -> Tensor:
    return torch.tensor(points, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
