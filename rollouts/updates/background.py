"""Draw an update's groups in a thread, while an earlier update trains."""

import threading
from contextlib import nullcontext
from functools import partial
from typing import cast

import torch

from litpolicy.rollouts.samples import Draw
from litpolicy.runtime.time_limits import in_a_thread

from .drawing import GroupDrawer, UpdateRequest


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
