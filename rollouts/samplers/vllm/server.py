"""One server: the weights that it is known to hold, the answers that it writes, and whether it makes progress."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.runtime.machine.connection import Address, ServerError, SilenceError, reading
from litpolicy.runtime.types import Json

from . import completions
from .completions import AnswerWriter
from .connection import VllmConnection
from .loading import AdapterLoader, ModelLoader, WeightLoader
from .probe import ProbeComparison
from .requirements import Requirements, ServerFacts, require_room

_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.*", re.MULTILINE)
LONGEST_ANSWER = 100  # time limits, after which an answer is lost, however busy other clients keep the server
GOODBYE_SECONDS = 3.0


@dataclass(frozen=True, eq=False)
class SharedWeights:
    """A snapshot in the shared folder, with the log-probabilities that it must give."""

    files: Path
    probe: Sequence[float]


class Server:
    """A vLLM server, used from one event loop.

    Attributes:
        facts: What it said of itself when it was last inspected.
        weights: What it has been proven to hold.
    """

    def __init__(
        self, address: Address, lm: LanguageModel, requirements: Requirements, folder: Path, seconds: float
    ) -> None:
        self.url = address.url
        self.facts: ServerFacts | None = None
        self.weights: SharedWeights | None = None
        self._lm = lm
        self._requirements = requirements
        self._seconds = seconds
        self._connection = VllmConnection(address, seconds)
        self._loader: WeightLoader = AdapterLoader(self._connection, folder)
        if lm.settings.lora is None:
            config = lm.source.weights.file("config.json")
            assert config is not None
            self._loader = ModelLoader(self._connection, folder, config.parent)
        self._comparison = ProbeComparison()
        self._label: str | None = None
        self._is_changed = False  # by us
        self._is_grammar_checked = False
        self._open_requests = 0
        self._progressed = 0.0  # when it last did

    async def inspect(self) -> ServerFacts:
        """Refuse it for anything that can be known without changing it."""
        self.facts = await self._requirements.inspect(self._connection)
        await self._loader.require_free()
        self._is_grammar_checked = False
        if not self.facts.takes_seeds:
            self._lm.warnings.add(
                f"The vLLM server {self.url} gets no seeds, so its draws do not repeat: on a CPU they would crash it. "
                "Start it with --no-enable-chunked-prefill to use them."
            )
        return self.facts

    async def sync(self, weights: SharedWeights) -> None:
        """Make sure that it holds these weights. One that has lost the last may be a new process, and is inspected."""
        facts = self.facts
        if facts is None or self._label is None or not await self._loader.holds(self._label):
            self.weights = self._label = None
            facts = await self.inspect()
        if self.weights is weights:
            return
        self.weights = self._label = None
        self._is_changed = True
        label = await self._loader.load(weights.files)
        complete = partial(self._complete, facts, label, timed=True)
        ids = self._requirements.probe_ids
        theirs = await completions.score(ids, complete)
        self._comparison.require_match(weights.probe, theirs, self._requirements.tolerance(facts))
        if self._lm.grammar is not None and not self._is_grammar_checked:
            await completions.require_same_masks(self._lm.grammar, ids[:2], vocabulary_size(self._lm), complete)
            self._is_grammar_checked = True
        self.weights, self._label = weights, label

    async def answer(self, request: Request, writer: AnswerWriter, patience: Callable[[], float]) -> Answer:
        """Write an answer, for as long as the server never goes `patience()` seconds without a token for anyone."""
        facts, label = self.facts, self._label
        assert facts is not None
        assert label is not None
        require_room(facts, len(request.prompt) + writer.rules.limit(request))
        begun = time.monotonic()
        writing = asyncio.create_task(writer.write(request, partial(self._complete, facts, label, timed=False)))
        self._open_requests += 1
        try:
            while not (await asyncio.wait([writing], timeout=self._tick))[0]:
                now = time.monotonic()
                if now - max(begun, self._progressed) > patience() or now - begun > LONGEST_ANSWER * self._seconds:
                    raise SilenceError(f"made no progress for {patience():g} seconds")
            answer = writing.result()
        finally:
            self._open_requests -= 1
            writing.cancel()  # vLLM stops writing when the connection closes
        self._progressed = time.monotonic()
        return answer

    async def watch_progress(self) -> None:
        """Keep noting when its counts of tokens change, since a long answer sends nothing until it ends."""
        counts = None
        while True:
            await asyncio.sleep(self._tick)
            if self._open_requests:
                with suppress(ServerError):
                    before, counts = counts, _TOKEN_COUNTERS.findall(await self._connection.text("/metrics"))
                    if before is not None and counts != before:
                        self._progressed = time.monotonic()

    async def release(self, *, is_silent: bool) -> None:
        """Remove what we have loaded, unless the server is gone, and hang up."""
        try:
            if self._is_changed and self.facts is not None and await self._is_alive():
                async with asyncio.timeout(GOODBYE_SECONDS if is_silent else self._seconds):
                    await self._loader.remove(self.facts)
        except (ServerError, TimeoutError) as error:
            cause = str(error) or "did not answer"
            self._lm.warnings.add(f"The vLLM server {self.url} {cause}. It may still hold our weights: restart it.")
        finally:
            await self._connection.aclose()

    @property
    def _tick(self) -> float:
        return min(1.0, self._seconds / 20)

    async def _is_alive(self) -> bool:
        try:
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self._connection.text("/health")
        except (ServerError, TimeoutError):
            return False
        return True

    async def _complete(self, facts: ServerFacts, label: str, body: Json, *, timed: bool) -> Any:
        name = self._loader.model_name(facts, label)
        body = body | {"model": name, "cache_salt": label}
        if not facts.takes_seeds:
            body.pop("seed", None)
        reply = await self._connection.ask(completions.PATH, body, timed=timed)
        with reading(completions.PATH):
            (choice,) = reply["choices"]
            if reply["model"] != name:
                raise ServerError("answered with another model")
        await self._loader.confirm(label)
        return choice


def vocabulary_size(lm: LanguageModel) -> int:
    """Count the tokens that a model can draw."""
    return int(lm.source.config.get_text_config().vocab_size)
