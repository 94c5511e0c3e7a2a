"""Continuous batching: which requests are decoded together, and when others join them.

Nothing here looks at a clock, so the same requests, submitted at the same rounds, give the same batches.
"""

from bisect import bisect_right
from collections.abc import Mapping
from functools import partial
from itertools import islice

import torch

from litpolicy.lm.packing import shared_length

from .decoders.base import Decoder
from .decoders.generating import generate
from .drafts import Draft, TokenChooser
from .requests import Request

ADMISSION_ROUNDS = 3  # about what it costs to run any prompts at all. A round is one call of a decoder's `advance`.
LONGEST_WAIT = 16  # rounds that a request with room waits for others to be admitted with


class Scheduler:
    """A request waits, is admitted by running its prompt, gets a row as soon as one is free, and is decoded there.

    All waiting requests with one prompt are admitted together, even if only one has a row yet, so a prompt runs once.

    Args:
        most_rows: How many answers may be decoded at once, if their keys and values fit.

    Attributes:
        admitted: The unfinished drafts, by their requests' numbers. The first have rows, and the others wait for one.
    """

    def __init__(self, decoder: Decoder, chooser: TokenChooser, most_rows: int) -> None:
        self.decoder = decoder
        self.chooser = chooser
        self.most_rows = most_rows
        self.admitted: dict[int, Draft] = {}
        self._waiting: dict[tuple[int, ...], dict[int, Request]] = {}  # by their prompt
        self._for_generate: dict[int, dict[int, Request]] = {}  # by their prompt's length
        self._paused: dict[int, list[int]] = {}  # the tokens of finished turns, which a next turn may go on from
        self._rows = 0
        self._rounds_waited = 0

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Queue requests. Sorting puts those that share their opening side by side."""
        engine = self.decoder.engine
        for number, request in sorted(requests.items(), key=lambda item: item[1].prompt):
            self._paused.pop(number, None)
            if engine.can_decode(request.prompt, self.chooser.rules.limit(request)):
                self._waiting.setdefault(tuple(request.prompt), {})[number] = request
            else:
                self._for_generate.setdefault(len(request.prompt), {})[number] = request

    def advance(self) -> dict[int, Draft]:
        """Admit some requests or else decode a round, and return the drafts that this has finished."""
        if not (self.admitted or self._waiting):
            return self._generate()
        with torch.inference_mode():  # a tenth less time for each small operation
            prompts, rows, stem = self._admissible()
            if prompts and self._rounds_waited >= self._patience(rows - len(self.admitted), stem):
                self._admit(prompts, rows)
            else:
                self._rounds_waited += bool(prompts)
                self.decoder.advance(list(islice(self.admitted.values(), self._rows)), self.chooser)
            finished = {number: draft for number, draft in self.admitted.items() if draft.is_finished}
            for number, draft in finished.items():
                del self.admitted[number]
                self._remember(number, draft)
        return finished

    def _admissible(self) -> tuple[list[tuple[int, ...]], int, int]:
        """Find the next prompts that there is room for. Also returns the rows that would fit, and the stem's length."""
        rows = len(self.admitted)
        if not self._waiting or rows >= self.most_rows:
            return [], rows, 0
        decoder = self.decoder
        held = decoder.prompts_in_use()
        first = min(held or [next(iter(self._waiting))])
        stem = shared_length(first, max(held, default=first))
        longest = max(map(len, held), default=0)
        chosen: list[tuple[int, ...]] = []
        for prompt, requests in self._waiting.items():
            shared = min(stem, shared_length(first, prompt))
            longest = max(longest, len(prompt))
            size = partial(decoder.size, prompts=len(held) + len(chosen) + 1, stem=shared, longest=longest)
            wanted = range(rows + 1, min(rows + len(requests), self.most_rows) + 1)
            fitting = bisect_right(wanted, decoder.capacity, key=size)
            if not fitting and rows:  # a request that is alone gets a row, whatever its size
                break
            chosen.append(prompt)
            rows += max(1, fitting)
            stem = shared
            if fitting < len(requests):
                break
        return chosen, rows, stem

    def _patience(self, joining: int, stem: int) -> float:
        """Count the rounds after which free rows have lost as much work as an admission costs the busy ones."""
        if not self.admitted:
            return 0
        repeats_stem = self.decoder.engine.state_bytes and self.decoder.history is None  # its states are not kept
        repeated = stem if repeats_stem else 0
        return min(ADMISSION_ROUNDS * len(self.admitted) // joining, LONGEST_WAIT) + repeated / joining

    def _admit(self, prompts: list[tuple[int, ...]], rows: int) -> None:
        requests = {number: request for prompt in prompts for number, request in self._waiting.pop(prompt).items()}
        drafts = {number: self.chooser.start(request) for number, request in requests.items()}
        self.admitted |= drafts
        if self.decoder.history is not None:
            self.decoder.history.make_room(
                prompts,
                sum(draft.limit for draft in self.admitted.values()),
                needed=[*self.decoder.prompts_in_use(), *self._waiting],
                wanted=reversed(self._paused.values()),
            )
        self.chooser.choose(*self.decoder.admit(list(drafts.values()), rows))
        self._rows = rows
        self._rounds_waited = 0

    def _remember(self, number: int, draft: Draft) -> None:
        """Add a finished answer to the history, before its row is reused. Its last token has not been fed."""
        if self.decoder.history is None:
            return
        self._paused[number] = [*draft.prompt, *draft.ids]
        if draft.column:
            kept = self.decoder.written(draft), self.decoder.states_of(draft)
            self.decoder.history.add_answer(draft.prompt, draft.ids[:-1], *kept)

    def _generate(self) -> dict[int, Draft]:
        """Write one batch of the requests that our decoders cannot serve."""
        self.decoder.close()
        length = min(self._for_generate)
        requests = self._for_generate[length]
        rows = max(1, min(self.most_rows, self.decoder.capacity // (length + self.chooser.rules.stops.max_new_tokens)))
        drafts = {number: self.chooser.start(requests.pop(number)) for number in list(islice(requests, rows))}
        if not requests:
            del self._for_generate[length]
        generate(self.decoder.engine, list(drafts.values()), self.chooser)
        return drafts
