"""Which sampler writes a run's answers, with which weights, and when."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from litpolicy.errors import require
from litpolicy.lm.model import LanguageModel
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.samplers.local import LocalSampler
from litpolicy.rollouts.samplers.protocol import Sampler, Snapshot
from litpolicy.rollouts.samplers.vllm.probe import probe_log_probs
from litpolicy.rollouts.samplers.vllm.sampler import ServerSampler
from litpolicy.rollouts.samples import Draw

from .background import BackgroundDraw
from .drawing import GroupDrawer, UpdateRequest
from .snapshots import Snapshots

MAX_STALENESS = 16
STOP_SECONDS = 5  # that a run which is ending gives its draws to unwind


@dataclass(frozen=True)
class ScheduleSettings:
    """Each is the key of the same name under `model`."""

    vllm_url: Sequence[str] = ()
    vllm_timeout: float = 120.0
    max_staleness: int = 0

    def __post_init__(self) -> None:
        require(0 < self.vllm_timeout < math.inf, "model.vllm_timeout must be above 0.")
        require(0 <= self.max_staleness <= MAX_STALENESS, f"model.max_staleness must be from 0 to {MAX_STALENESS}.")

    @property
    def can_differ(self) -> bool:
        """Whether the answers come from other weights or another program than the trainer's."""
        return bool(self.vllm_url or self.max_staleness)


class RolloutSchedule:
    """Lends collectors the run's sampler. All processes call each method together, from their main thread.

    Args:
        precision: Makes the context that the model runs in, such as that of autocast.

    Attributes:
        servers: What writes the answers, if `vllm_url` names any.
        overlaps: Whether later updates are drawn in the background in this stage.
    """

    def __init__(
        self,
        lm: LanguageModel,
        settings: ScheduleSettings,
        precision: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.settings = settings
        self.snapshots = Snapshots(lm, settings.max_staleness, self._probe)
        self.servers: ServerSampler | None = None
        self._lm = lm
        self._precision = precision
        self.overlaps = False
        self._replica: LanguageModel | None = None
        self._pending: list[BackgroundDraw] = []
        self._trainer_turn: threading.RLock | None = None  # which the trainer holds, except while it waits

    def open(self, folder: Path, *, is_training: bool) -> None:
        """Begin a stage. Weights reach any servers through `folder`."""
        self.overlaps = is_training and self.settings.max_staleness > 0
        self.snapshots.restore({})
        if self.settings.vllm_url:
            self.servers = ServerSampler(self.settings.vllm_url, self._lm, folder, self.settings.vllm_timeout)

    def close(self) -> None:
        """End a stage, whatever has happened in it."""
        for draw in reversed(self._pending):
            draw.stop()
        deadline = time.monotonic() + STOP_SECONDS
        with self._waiting():
            for draw in self._pending:
                draw.has_ended.wait(max(0, deadline - time.monotonic()))
        if self._trainer_turn is not None:
            self._trainer_turn.release()
        self._pending = []
        self._replica = None
        self._trainer_turn = None
        self.overlaps = False
        if self.servers is not None:
            self.servers.close()

    def draw(self, drawer: GroupDrawer, requests: Sequence[UpdateRequest]) -> list[Draw]:
        """Return all processes' draws for the first request, and start on the others, which are of later updates."""
        wanted = requests[0]
        if not self.overlaps:
            with self.with_current_weights(drawer.collector, wanted.update) as collector:
                return replace(drawer, collector=collector).for_update(wanted)
        with drawer.collector.seconds.timing("sync"):
            self.snapshots.keep(wanted.update)
        for request in requests:
            if all(request != draw.request for draw in self._pending):
                self._start(drawer, request)
        own = next(draw for draw in self._pending if draw.request == wanted)
        with self._waiting():
            own.has_ended.wait()
        self._forget_up_to(own)
        drawer.collector.seconds.add(own.drawer.collector.seconds)
        self._report_disabled_paths()
        return drawer.joined(own.result)

    @contextmanager
    def with_current_weights(self, collector: Collector, update: int) -> Iterator[Collector]:
        """Yield a collector that writes with the model as it is now. Draws that are under way end first."""
        self._finish_draws()
        sampler = self._sampler()
        if sampler is None:
            with self._lm.whole():
                lent = collector.using(collector.sampler, Snapshot(update))
                yield lent
        else:
            with collector.seconds.timing("sync"):
                lent = collector.using(sampler, self.snapshots.current(update))
            yield lent
        collector.seconds.add(lent.seconds)

    def as_writer_of(self, update: int) -> AbstractContextManager[None]:
        """Give the model the weights that have written the current update, for a while."""
        return self.snapshots.loaded(self.snapshots.writer_of(update).tensors) if self.overlaps else nullcontext()

    def _finish_draws(self) -> None:
        """Wait for the draws that are under way. Any failure of theirs is raised when their update comes."""
        with self._waiting():
            for draw in self._pending:
                draw.has_ended.wait()

    def _sampler(self) -> Sampler | None:
        """Return a sampler that has weights of its own, unless the model in training is to write."""
        if self.servers is not None or not self.overlaps:
            return self.servers
        if self._replica is None:
            self._replica = self._lm.replica()
            self._trainer_turn = threading.RLock()
            self._trainer_turn.acquire()
            self._replica.engine.static_cache.graphs.exclusive = self._trainer_turn
        return LocalSampler(self._replica, self._precision)

    def _start(self, drawer: GroupDrawer, request: UpdateRequest) -> None:
        sampler = self._sampler()
        assert sampler is not None
        collector = drawer.collector.using(sampler, self.snapshots.writer_of(request.update))
        previous = self._pending[-1] if self._pending else None
        device = self._lm.engine.device
        self._pending.append(BackgroundDraw(replace(drawer, collector=collector), request, previous, device))

    def _forget_up_to(self, own: BackgroundDraw) -> None:
        later = [
            draw for draw in self._pending if draw.request.update > own.request.update or not draw.has_ended.is_set()
        ]
        if len(later) < len(self._pending) - 1:
            self._lm.warnings.add(
                "model.max_staleness gains nothing: the algorithm asks `roll_out` for other groups than those of the "
                "loader's batches, which were sampled ahead."
            )
        self._pending = later

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Let the replica have the device to itself, as capturing a CUDA graph requires."""
        turn = self._trainer_turn
        if turn is not None:
            turn.release()
        try:
            yield
        finally:
            if turn is not None:
                turn.acquire()

    def _report_disabled_paths(self) -> None:
        for warning in [] if self._replica is None else list(self._replica.engine.disabled.values()):
            self._lm.warnings.add(warning)

    def _probe(self) -> Sequence[float]:
        with self._precision():
            return () if self.servers is None else probe_log_probs(self._lm)
