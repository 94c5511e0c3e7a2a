"""The sampler that writes on vLLM servers."""

import asyncio
import math
import threading
import weakref
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeVar

from litpolicy.errors import require
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.pictures.picture import FIRST_PICTURE_TOKEN
from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.rollouts.samplers.protocol import NO_PICTURES, Decoding, Snapshot

from .completions import AnswerWriter
from .connection import server_address
from .files import WeightFiles
from .pool import ServerPool
from .requirements import Requirements, require_adapter_on_modules
from .server import Server, SharedWeights, vocabulary_size

T = TypeVar("T")
RESULT_SECONDS = 0.01


@dataclass
class _Session:
    """The requests of one session."""

    writer: AnswerWriter
    in_turns: bool
    open: dict[futures.Future[Answer], int] = field(default_factory=dict)
    finished: SimpleQueue[futures.Future[Answer]] = field(default_factory=SimpleQueue)
    groups: dict[tuple[int, ...], int] = field(default_factory=dict)  # by their opening prompts
    group_of: dict[int, int] = field(default_factory=dict)  # by an episode's number


class ServerSampler:
    """Writes on one or several stock vLLM servers. It never runs or changes the model in this process.

    An answer's log-probabilities are those that the server drew from: renormalised under top-k and top-p, and without
    the temperature in a greedy answer. Its entropy is estimated from them.

    Args:
        urls: Where the servers are.
        lm: The model that they serve. Its weights need not be loaded yet.
        folder: Where the weights are handed over. It is this sampler's alone, and all servers must see it.
        seconds: How long failing or silent servers are waited for.
    """

    def __init__(self, urls: Sequence[str], lm: LanguageModel, folder: Path, seconds: float) -> None:
        self._addresses = [server_address(url) for url in urls]
        require(self._addresses, "model.vllm_url is an empty list. Name a server, or set it to null.")
        named = [address.url for address in self._addresses]
        for url in named:
            require(named.count(url) == 1, f"model.vllm_url names {url} twice.")
        require(0 < seconds < math.inf, "model.vllm_timeout must be above 0, and finite.")
        self._lm = lm
        self._folder = folder
        self._seconds = seconds
        self._longest = 0
        self._running: _RunningPool | None = None
        self._taken: weakref.ref[Snapshot] | None = None  # weak, since its tensors may fill a device
        self._update = 0
        self._session: _Session | None = None

    def check(self, longest: int = 0) -> None:
        """Refuse a model that vLLM cannot hold, and servers that do not suit it. Nothing on them is changed.

        Args:
            longest: The most tokens in a prompt with its answer, if that is known.
        """
        self._longest = longest
        require_adapter_on_modules(self._lm)
        running = self._start()
        try:
            running.run(running.pool.check())
        finally:
            running.close()
        _ = self._files  # here, where no other thread is computing

    def take_weights(self, weights: Snapshot) -> None:
        """Write the weights to the shared folder, have the servers load them, and check each against the probe."""
        if self._taken is not None and self._taken() is weights:
            return
        assert weights.tensors, "a server needs the weights themselves"
        require(all(map(math.isfinite, weights.probe)), "The model's logits are not finite. Lower model.lr.")
        self._taken = None
        files = self._files
        running = self._running = self._running or self._start()
        running.run(running.pool.sync(SharedWeights(files.write(weights.tensors, weights.update), weights.probe)))
        self._taken = weakref.ref(weights)
        self._update = weights.update

    @contextmanager
    def session(self, decoding: Decoding) -> Iterator[None]:
        """Get ready for some requests. The servers stop writing those that are still open when the block ends."""
        rules = self._lm.answer_rules(decoding.stops, decoding.max_tokens)
        writer = AnswerWriter(rules, decoding.sampling, vocabulary_size(self._lm))
        session = self._session = _Session(writer, decoding.in_turns)
        if self._running is not None:
            self._running.run(self._running.pool.forget_groups())
        try:
            yield
        finally:
            self._session = None
            for future in session.open:
                future.cancel()

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Send requests. Those with one prompt go to one server, and so do the later turns under their numbers."""
        session, running = self._session, self._running
        assert session is not None, "answers are written within a session"
        are_text = all(max(request.prompt, default=0) < FIRST_PICTURE_TOKEN for request in requests.values())
        require(are_text, NO_PICTURES.format("an episode" if session.in_turns else "a row"))
        assert running is not None, "the weights come first"
        assert self._taken is not None, "the latest weights have not reached the servers"
        for number, request in requests.items():
            if number not in session.group_of or not session.in_turns:
                session.group_of[number] = session.groups.setdefault(tuple(request.prompt), len(session.groups))
            future = running.start(running.pool.answer(request, session.group_of[number], session.writer))
            session.open[future] = number
            future.add_done_callback(session.finished.put)

    def results(self) -> dict[int, Answer]:
        """Wait for a moment, and hand over the answers that have come. Raises if no server is left."""
        session = self._session
        assert session is not None, "answers are written within a session"
        try:
            finished = [session.finished.get(timeout=RESULT_SECONDS)]
        except Empty:
            return {}
        finished += [session.finished.get() for _ in range(session.finished.qsize())]
        return {session.open.pop(future): replace(future.result(), update=self._update) for future in finished}

    def close(self) -> None:
        """Leave the servers as they were started, and delete the shared folder."""
        running, self._running, self._taken = self._running, None, None
        if running is not None:
            try:
                running.close()
            finally:
                self._files.delete()

    @cached_property
    def _files(self) -> WeightFiles:
        return WeightFiles(self._lm, self._folder)

    def _start(self) -> "_RunningPool":
        needs = Requirements(self._lm, self._longest)
        servers = [Server(address, self._lm, needs, self._folder, self._seconds) for address in self._addresses]
        return _RunningPool(ServerPool(servers, needs.command, self._seconds, self._lm.warnings))


class _RunningPool:
    """A pool on an event loop of its own. On the loop of the rewards and tools, one that blocks would stall it."""

    def __init__(self, pool: ServerPool) -> None:
        self.pool = pool
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True)
        self._thread.start()

    def start(self, job: Coroutine[object, object, T]) -> futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def run(self, job: Coroutine[object, object, T]) -> T:
        future = self.start(job)
        try:
            return future.result()
        finally:
            future.cancel()  # after a signal

    def close(self) -> None:
        try:
            self.run(self._close())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _close(self) -> None:
        while others := asyncio.all_tasks() - {asyncio.current_task()}:  # one that is connecting may miss a cancel
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=0.1)
        await self.pool.release()
        await self._loop.shutdown_asyncgens()
