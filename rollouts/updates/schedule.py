"""Which sampler writes a run's answers, with which weights, and when."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from litpolicy.errors import require
from litpolicy.lm.model import LanguageModel
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.samplers.local import LocalSampler
from litpolicy.rollouts.samplers.protocol import Sampler, Snapshot
from litpolicy.rollouts.samplers.vllm.probe import probe_log_probs
from litpolicy.rollouts.samples import Draw

from .background import BackgroundDraws
from .drawing import GroupDrawer, UpdateRequest
from .snapshots import Snapshots

if TYPE_CHECKING:
    from litpolicy.rollouts.samplers.vllm.sampler import ServerSampler

MAX_STALENESS = 16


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
        self._background: BackgroundDraws | None = None

    def open(self, folder: Path, *, is_training: bool) -> None:
        """Begin a stage. Weights reach any servers through `folder`."""
        self.overlaps = is_training and self.settings.max_staleness > 0
        self.snapshots.restore({})
        if self.settings.vllm_url:
            from litpolicy.rollouts.samplers.vllm.sampler import ServerSampler  # it needs Unix, as vLLM does

            self.servers = ServerSampler(self.settings.vllm_url, self._lm, folder, self.settings.vllm_timeout)

    def close(self) -> None:
        """End a stage, whatever has happened in it."""
        background, servers = self._background, self.servers
        self._background = self._replica = self.servers = None
        self.overlaps = False
        try:
            if background is not None:
                background.stop()
        finally:
            if servers is not None:
                servers.close()

    def draw(self, drawer: GroupDrawer, requests: Sequence[UpdateRequest]) -> list[Draw]:
        """Return all processes' draws for the first request, and start on the others, which are of later updates."""
        wanted = requests[0]
        collector = drawer.collector
        if not self.overlaps:
            with self.with_current_weights(collector, wanted.update) as lent:
                return replace(drawer, collector=lent).for_update(wanted)
        with collector.seconds.timing("sync"):
            self.snapshots.keep(wanted.update)
        if self._background is None:
            if drawer.processes.takes_work:  # loading changes settings that all threads share
                collector.load_reward_models()
            self._background = BackgroundDraws(self._lm.engine.device)
        sampler = self._own_sampler()
        if self._replica is not None:
            self._replica.engine.static_cache.graphs.exclusive = self._background.alone
        for request in requests:
            if request not in self._background:
                lent = collector.using(sampler, self.snapshots.writer_of(request.update), self._background.rewards_turn)
                self._background.start(replace(drawer, collector=lent), request)
        own, unused = self._background.take(wanted)
        collector.seconds.add(own.drawer.collector.seconds)
        self._warn(has_unused=unused > 0)
        return own.drawer.joined(own.result)

    @contextmanager
    def with_current_weights(self, collector: Collector, update: int) -> Iterator[Collector]:
        """Yield a collector that writes with the model as it is now. Draws that are under way end first."""
        if self._background is not None:
            self._background.finish()
        if self.servers is None and not self.overlaps:
            with self._lm.whole():
                lent = collector.using(collector.sampler, Snapshot(update))
                yield lent
        else:
            with collector.seconds.timing("sync"):
                lent = collector.using(self._own_sampler(), self.snapshots.current(update))
            yield lent
        collector.seconds.add(lent.seconds)

    def as_writer_of(self, update: int) -> AbstractContextManager[None]:
        """Give the model the weights that have written the current update, for a while."""
        return self.snapshots.loaded(self.snapshots.writer_of(update).tensors) if self.overlaps else nullcontext()

    def _own_sampler(self) -> Sampler:
        """Return a sampler that has weights of its own: the servers, or one on a replica of the model."""
        if self.servers is not None:
            return self.servers
        if self._replica is None:
            self._replica = self._lm.replica()
        return LocalSampler(self._replica, self._precision)

    def _warn(self, *, has_unused: bool) -> None:
        for warning in [] if self._replica is None else list(self._replica.engine.disabled.values()):
            self._lm.warnings.add(warning)
        if has_unused:
            self._lm.warnings.add(
                "model.max_staleness gains nothing: the algorithm asks `roll_out` for other groups than those of the "
                "loader's batches, which were sampled ahead."
            )

    def _probe(self) -> Sequence[float]:
        with self._precision():
            return () if self.servers is None else probe_log_probs(self._lm)
