"""Share the work among servers, and keep each one supplied with the latest weights, whatever befalls it."""

import asyncio
import itertools
import resource
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from litpolicy.errors import RunError, UsageError, require
from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.runtime.machine.connection import ServerError, SilenceError, UnsuitableError
from litpolicy.runtime.messages import Warnings, log

from .completions import AnswerWriter
from .server import Server, SharedWeights

MAX_IN_FLIGHT = 256  # on one server: as many as vLLM runs at once
SPARE_FILES = 512  # for all else that this process opens
LAGGARD_SHARE = 0.25  # of the time limit: how long one server may hold up work that another could do


@dataclass(eq=False)
class _Member:
    """A server with its standing in the pool."""

    server: Server
    slots: asyncio.Semaphore
    fault: ServerError | None = None  # why it gets no work, until it has been checked again
    last_fault: ServerError | None = None
    retries: int = 0  # since its last answer
    is_due: asyncio.Event = field(default_factory=asyncio.Event)  # for a sync


class ServerPool:
    """Gives work only to servers that hold the latest weights. One that fails is tried again in the background.

    Args:
        command: The line that starts a server that suits.
        seconds: How long work may wait for a server.
    """

    def __init__(self, servers: Sequence[Server], command: str, seconds: float, warnings: Warnings) -> None:
        in_flight = _sockets_for_each(len(servers))
        self._members = [_Member(server, asyncio.Semaphore(in_flight)) for server in servers]
        self._command = command
        self._seconds = seconds
        self._warnings = warnings
        self._weights: SharedWeights | None = None
        self._changed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._has_started = False  # whether any server has ever been ready
        self._warned: set[_Member] = set()
        self._homes: dict[Hashable, _Member] = {}
        self._groups = Counter[_Member]()

    async def check(self) -> None:
        """Wait for one server to come up. Refuse the run if any that is up does not suit."""
        inspected: set[_Member] = set()

        async def inspect(member: _Member) -> None:
            while not isinstance(member.fault, UnsuitableError):
                try:
                    await member.server.inspect()
                except ServerError as error:
                    if not inspected and not any(other.fault for other in self._members):
                        log.info(f"{member.server.url} {error}. Waiting up to {self._seconds:g} s for a vLLM server.")
                    self._note_fault(member, error)
                    await self._back_off(member)
                else:
                    member.fault = None
                    inspected.add(member)
                    self._changed.set()
                    return

        for member in self._members:
            self._in_background(inspect(member))
        await self._wait_for_all(inspected.__contains__, UsageError)
        urls: dict[str, str] = {}
        for server in (member.server for member in self._members if member in inspected):
            assert server.facts is not None
            first = urls.setdefault(server.facts.instance, server.url)
            require(first == server.url, f"model.vllm_url names one server twice, as {first} and as {server.url}.")

    async def sync(self, weights: SharedWeights) -> None:
        """Bring new weights to all servers. The first time, one that does not suit stops the run."""
        self._weights = weights
        if not self._tasks:
            for member in self._members:
                self._in_background(self._keep(member))
                self._in_background(member.server.watch_progress())
        for member in self._members:
            if isinstance(member.fault, UnsuitableError):  # it may have been replaced
                member.fault = None
            member.is_due.set()
        await self._wait_for_all(self._is_ready, RunError)
        self._has_started = True
        for member in self._members:
            if member.fault is not None:
                self._warn(member)

    async def answer(self, request: Request, group: Hashable, writer: AnswerWriter) -> Answer:
        """Have the server of its group write an answer, or any other if that one fails."""
        first_failure = None
        for attempt in itertools.count():
            member = await self._take_slot(group)
            try:
                answer = await member.server.answer(request, writer, self._patience(member, attempt))
            except ServerError as error:
                self._note_fault(member, error)
                first_failure = first_failure or time.monotonic()
                if attempt >= len(self._members) and time.monotonic() - first_failure > self._seconds:
                    break
            else:
                member.retries = 0
                return answer
            finally:
                member.slots.release()
        raise self._failure(RunError)

    async def forget_groups(self) -> None:
        """Spread the next groups anew."""
        self._homes.clear()
        self._groups.clear()

    async def release(self) -> None:
        """Remove our weights from the servers. The loop's other tasks must have been cancelled."""
        goodbyes = (one.server.release(is_silent=isinstance(one.fault, SilenceError)) for one in self._members)
        await asyncio.gather(*goodbyes, return_exceptions=True)

    # Who gets the work

    def _is_ready(self, member: _Member) -> bool:
        return member.fault is None and member.server.weights is self._weights

    async def _take_slot(self, group: Hashable) -> _Member:
        while True:
            await self._wait_for_one(self._is_ready, RunError)
            member = self._homes.get(group)
            if member is None or not self._is_ready(member):
                member = self._homes[group] = min(filter(self._is_ready, self._members), key=self._groups.__getitem__)
                self._groups[member] += 1
            await member.slots.acquire()
            if self._is_ready(member):
                return member
            member.slots.release()

    def _patience(self, member: _Member, attempt: int) -> Callable[[], float]:
        """Make what says how long a request waits for a silent server. It moves on early only once."""

        def seconds() -> float:
            can_move = attempt == 0 and any(other is not member and self._is_ready(other) for other in self._members)
            return self._seconds * (LAGGARD_SHARE if can_move else 1)

        return seconds

    # Waiting

    def _in_background(self, job: Coroutine[object, object, None]) -> None:
        self._tasks.append(asyncio.create_task(job))
        self._tasks[-1].add_done_callback(lambda _: self._changed.set())

    async def _wait_for_all(self, is_good: Callable[[_Member], bool], kind: type[Exception]) -> None:
        """Wait for one server, and then a little for those that are not known to be failing."""
        await self._wait_for_one(is_good, kind)
        await self._until(lambda: all(is_good(one) or one.fault for one in self._members), LAGGARD_SHARE)
        for member in self._members:
            if not is_good(member) and member.fault is None:
                self._note_fault(member, SilenceError("lags behind the others"))
        await self._wait_for_one(is_good, kind)

    async def _wait_for_one(self, is_good: Callable[[_Member], bool], kind: type[Exception]) -> None:
        def is_hopeless() -> bool:
            unsuitable = (isinstance(member.fault, UnsuitableError) for member in self._members)
            return all(unsuitable) if self._has_started else any(unsuitable)

        await self._until(lambda: is_hopeless() or any(map(is_good, self._members)), 1)
        if is_hopeless() or not any(map(is_good, self._members)):
            raise self._failure(UsageError if is_hopeless() else kind)

    async def _until(self, condition: Callable[[], bool], share: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(share * self._seconds):
                while not condition():
                    for task in self._tasks:
                        if task.done():
                            task.result()  # a fault of our own is not to pass for a silent server
                    self._changed.clear()
                    await self._changed.wait()

    # Failures

    async def _keep(self, member: _Member) -> None:
        """Sync a server whenever there are new weights, and after each failure."""
        while True:
            await member.is_due.wait()
            if member.fault is not None:
                await self._back_off(member)
            member.is_due.clear()
            known_fault = member.fault
            assert self._weights is not None
            try:
                await member.server.sync(self._weights)
            except ServerError as error:
                self._note_fault(member, error)
            else:
                if member.fault is known_fault and not isinstance(known_fault, UnsuitableError):
                    member.fault = None
                self._changed.set()

    async def _back_off(self, member: _Member) -> None:
        member.retries += 1
        await asyncio.sleep(min(0.01 * 2.0 ** min(member.retries, 8), self._seconds / 10))

    def _note_fault(self, member: _Member, error: ServerError) -> None:
        member.fault = member.last_fault = error
        if not isinstance(error, UnsuitableError):
            member.is_due.set()
        if self._has_started:
            self._warn(member)
        self._changed.set()

    def _warn(self, member: _Member) -> None:
        if member not in self._warned:
            self._warned.add(member)
            self._warnings.add(
                f"The vLLM server {member.server.url} {member.fault}. It gets no work until it recovers."
            )

    def _failure(self, kind: type[Exception]) -> Exception:
        """Make the error that names each server's cause."""
        unsuitable = [member for member in self._members if isinstance(member.fault, UnsuitableError)]
        urls: dict[str, list[str]] = {}
        for member in unsuitable if unsuitable and not self._has_started else self._members:
            cause = str(member.last_fault or f"did not answer within {self._seconds:g} seconds")
            urls.setdefault(cause, []).append(member.server.url)
        causes = "; ".join(f"{', '.join(named)} {cause}" for cause, named in urls.items())
        if unsuitable and kind is UsageError:
            return kind(f"model.vllm_url: {causes}.\nA server that suits, on a private port: {self._command}")
        return kind(
            f"No vLLM server worked within model.vllm_timeout={self._seconds:g} seconds: {causes}.\n"
            f"--model.vllm_url null samples without servers. To start one: {self._command}"
        )


def _sockets_for_each(servers: int) -> int:
    """Return how many requests each server may have open. Raises this process's limit on files as far as they need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = servers * MAX_IN_FLIGHT + SPARE_FILES
    if 0 <= soft < wanted:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return max(1, min(MAX_IN_FLIGHT, max(soft - SPARE_FILES, soft // 2) // servers))
    return MAX_IN_FLIGHT
