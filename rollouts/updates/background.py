"""Draw the groups of later updates in threads, while an earlier update trains."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import cast

import torch

from litpolicy.rollouts.samples import Draw
from litpolicy.rollouts.user_code.guard import restoring_the_process
from litpolicy.runtime.time_limits import in_a_thread

from .drawing import GroupDrawer, UpdateRequest

STOP_SECONDS = 5  # that a run which is ending gives its draws to unwind


class BackgroundDraw:
    """Starts at once. It gets the sampler after the draw before it, and later the rewards, so neither is shared.

    One update's rewards thus run beside the next one's sampling, and each sees the updates in their order.

    Args:
        device: The one that this process works on.
    """

    def __init__(
        self, drawer: GroupDrawer, request: UpdateRequest, previous: "BackgroundDraw | None", device: torch.device
    ) -> None:
        self.drawer = drawer
        self.request = request
        self.has_sampled = threading.Event()
        self.has_ended = threading.Event()
        self._call = in_a_thread(partial(self._run, previous, device))

    def result(self) -> list[Draw]:
        """Wait for this process's draws, or raise what has kept them from being drawn."""
        return cast(list[Draw], self._call.result())

    def stop(self) -> None:
        """Break it off as soon as it runs any Python."""
        self._call.stop()

    def _run(self, previous: "BackgroundDraw | None", device: torch.device) -> list[Draw]:
        def before_rewards() -> None:
            if not self.request.resamples:  # or else the rewards decide whether there is more to sample
                self.has_sampled.set()
            if previous is not None:
                previous.has_ended.wait()

        try:
            if previous is not None:
                previous.has_sampled.wait()
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                return self.drawer.own_draws(self.request, before_rewards)
        finally:
            self.has_sampled.set()
            self.has_ended.set()


class BackgroundDraws:
    """The draws that are under way. The trainer's thread makes this and calls it; only `alone` is for the others.

    Attributes:
        rewards_turn: Is held by whoever calls the rewards.
    """

    def __init__(self, device: torch.device) -> None:
        self.rewards_turn = threading.Lock()
        self._device = device
        self._pending: list[BackgroundDraw] = []
        self._restoring: ExitStack | None = None  # open while any draw may run
        self._trainer_turn = threading.RLock()  # which the trainer holds, except while it waits
        self._trainer_turn.acquire()

    def __contains__(self, request: UpdateRequest) -> bool:
        return any(draw.request == request for draw in self._pending)

    def start(self, drawer: GroupDrawer, request: UpdateRequest) -> None:
        """Start a draw, after all the others."""
        if self._restoring is None:
            self._restoring = ExitStack()
            self._restoring.enter_context(restoring_the_process())
        previous = self._pending[-1] if self._pending else None
        self._pending.append(BackgroundDraw(drawer, request, previous, self._device))

    def take(self, request: UpdateRequest) -> tuple[BackgroundDraw, int]:
        """Wait for a draw to end. Returns it, and how many others nobody has asked for before their update was over."""
        own = next(draw for draw in self._pending if draw.request == request)
        with self._waiting():
            own.has_ended.wait()
        past = [draw for draw in self._pending if draw.request.update <= request.update and draw.has_ended.is_set()]
        self._pending = [draw for draw in self._pending if draw not in past]
        return own, len(past) - 1

    def finish(self, seconds: float | None = None) -> None:
        """Wait for all draws to end. A draw's failure is raised only once it is taken."""
        deadline = time.monotonic() + (seconds or 0)
        with self._waiting():
            for draw in self._pending:
                draw.has_ended.wait(seconds and max(0, deadline - time.monotonic()))
        if self._restoring is not None:
            self._restoring.close()
            self._restoring = None

    def stop(self) -> None:
        """Break all draws off, for good."""
        for draw in reversed(self._pending):
            draw.stop()
        self.finish(STOP_SECONDS)
        self._trainer_turn.release()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep the trainer and the rewards off the device for a while, as capturing a CUDA graph requires."""
        with self._trainer_turn, self.rewards_turn:
            yield

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._trainer_turn.release()
        try:
            yield
        finally:
            self._trainer_turn.acquire()
