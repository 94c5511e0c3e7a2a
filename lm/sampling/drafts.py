"""Answers while they are written: their draws, their tokens so far, and where they end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from litpolicy.errors import require
from litpolicy.lm.kernels.allowed import Allowed
from litpolicy.lm.sampling.grammar.masks import Cursor
from litpolicy.runtime.types import Array

from .answers import AnswerRules
from .draws import Sampling, draw
from .requests import Request

GREEDY = -1.0  # in place of a uniform number


@dataclass(eq=False)
class Draft:
    """An answer that is being written.

    Attributes:
        uniforms: One number for each token that it may have. They come from the request's own seed, so no draw depends
            on what else is in the batch.
        cursor: Its place in the grammar, if there is one.
        first_position: That of its first token, once it is admitted. In some models a picture takes fewer than tokens.
    """

    prompt: tuple[int, ...]
    uniforms: Array
    cursor: Cursor | None = None
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    stopped: bool = False
    is_finished: bool = False
    first_position: int = 0

    @property
    def limit(self) -> int:
        """The most tokens that it may have."""
        return len(self.uniforms)

    @property
    def column(self) -> int:
        """How many of its tokens the model has been fed, which is all but the newest."""
        return len(self.ids) - 1


@dataclass(frozen=True)
class TokenChooser:
    """Starts drafts, draws their tokens from logits, and ends them."""

    rules: AnswerRules
    sampling: Sampling

    def start(self, request: Request) -> Draft:
        """Make a request's empty draft."""
        limit = self.rules.limit(request)
        uniforms = np.full(limit, GREEDY) if request.seed is None else np.random.default_rng(request.seed).random(limit)
        grammar = self.rules.grammar
        return Draft(tuple(request.prompt), uniforms, None if grammar is None else grammar.cursor())

    def choose(self, logits: Tensor, row_of: Mapping[Draft, int]) -> None:
        """Add a token to each draft. Drafts that agree so far may draw from the same row of the logits."""
        members: list[list[Draft]] = [[] for _ in range(len(logits))]
        for draft, row in row_of.items():
            members[row].append(draft)
        points = np.full((len(logits), max(map(len, members))), GREEDY)
        for row, drafts in enumerate(members):
            points[row, : len(drafts)] = [draft.uniforms[len(draft.ids)] for draft in drafts]
        logits = self.masked(logits, [next(iter(drafts or row_of)) for drafts in members])
        results = draw(logits, on_device(points, logits.device), self.sampling)
        for drafts, tokens, log_probs, entropy in zip(members, *(part.tolist() for part in results), strict=True):
            for draft, token, log_prob in zip(drafts, tokens, log_probs, strict=False):
                self.append(draft, token, log_prob, entropy)

    def masked(self, logits: Tensor, drafts: Sequence[Draft]) -> Tensor:
        """Leave each row only the tokens that the grammar allows its draft."""
        masks = [draft.cursor.mask() for draft in drafts if draft.cursor is not None]
        if not masks:
            return logits
        return logits.masked_fill(Allowed.of(masks).on(logits.device).forbidden(logits.shape[1]), -torch.inf)

    def append(self, draft: Draft, token: int, log_prob: float, entropy: float) -> None:
        """Add a token that has been drawn, and see whether it is the last."""
        require(not math.isnan(entropy), "The model's logits are not finite. Lower model.lr.")
        draft.ids.append(token)
        draft.log_probs.append(log_prob)
        draft.entropy += entropy
        has_ended = self.rules.ends(draft.ids)
        is_dead_end = draft.cursor is not None and draft.cursor.is_dead_end
        draft.stopped = has_ended and not is_dead_end
        draft.is_finished = has_ended or is_dead_end or len(draft.ids) >= draft.limit
        if draft.cursor is not None and not draft.is_finished:
            draft.cursor.advance(token)


def on_device(points: Array, device: torch.device) -> Tensor:
    """Send uniform numbers to a device, as precisely as it can hold them."""
    return torch.tensor(points, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
