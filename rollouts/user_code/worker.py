"""Call one object's code in a thread of its own, since a connection or a client often works in one thread only."""

import ctypes
import inspect
import math
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import cast

from . import waiting

START_SECONDS = 600  # for a constructor, which may start a container
_Job = tuple[Future[object], Callable[[], object]]


class OverdueError(Exception):
    """A call did not return in time."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it took longer than {seconds:g} seconds")


class Worker:
    """Runs calls one after another, each within a time limit. An async one runs on the run's event loop.

    Args:
        own_thread: Otherwise calls run in the caller's thread.

    Attributes:
        has_hung: Whether a call was given up, and may still be running.
    """

    def __init__(self, seconds: float, *, own_thread: bool) -> None:
        self.seconds = seconds
        self.has_hung = False
        self._own_thread = own_thread
        self._thread: _Thread | None = None

    def run(self, call: Callable[[], object], seconds: float | None = None) -> object:
        """Return a call's result, or raise what it raises, or `OverdueError`. `seconds` may be infinite."""
        seconds = seconds or self.seconds
        deadline = time.monotonic() + seconds
        future = self._start(lambda: (call(),), deadline)  # in a tuple, a coroutine comes back unawaited
        if not self._finishes(future, deadline):
            if self._thread is not None:
                self._thread.break_off()
                self._thread = None
            raise OverdueError(seconds)
        (result,) = cast(tuple[object], future.result())
        if not inspect.isawaitable(result):
            return result
        future = waiting.on_the_loop(lambda: result)
        if not self._finishes(future, deadline):
            future.cancel()
            raise OverdueError(seconds)
        return future.result()

    def construct(self, make: Callable[[], object]) -> object:
        """Make an instance in the thread that will run its code. That may take longer than a call."""
        return self.run(make, max(self.seconds, START_SECONDS))

    def _start(self, call: Callable[[], object], deadline: float) -> Future[object]:
        if self._own_thread:
            self._thread = self._thread or _Thread()
            return self._thread.submit(call)
        if deadline < math.inf:
            return waiting.in_this_thread(call, deadline)
        future: Future[object] = Future()
        waiting.settle(future, call)  # and the timer stays with the caller
        return future

    def _finishes(self, future: Future[object], deadline: float) -> bool:
        try:
            wait([future], None if deadline == math.inf else max(0, deadline - time.monotonic()))
        finally:  # the caller's own time limit may break off the wait
            is_done = future.done()
            self.has_hung = self.has_hung or not is_done
        return is_done


class _Thread:
    """A daemon thread that ends with this object."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, call: Callable[[], object]) -> Future[object]:
        future: Future[object] = Future()
        self._jobs.put((future, call))
        return future

    def break_off(self) -> None:
        """Raise in the thread as soon as it runs Python. An endless loop would slow the rest of the run."""
        thread = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(waiting.Overdue))


def _serve(jobs: "SimpleQueue[_Job | None]") -> None:
    with suppress(waiting.Overdue):
        for future, call in iter(jobs.get, None):
            waiting.settle(future, call)
            del future, call  # they may hold the worker, whose end is what ends this thread
