"""Call one object's code in a thread of its own, since a connection or a client often works in one thread only."""

import ctypes
import inspect
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import cast

from . import waiting

_Job = tuple[Future[object], Callable[[], object]]


class OverdueError(Exception):
    """A call did not return in time."""


class Lane:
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
        self._worker: _Worker | None = None

    def run(self, call: Callable[[], object], seconds: float | None = None) -> object:
        """Return a call's result, or raise what it raises, or `OverdueError`."""
        seconds = seconds or self.seconds
        deadline = time.monotonic() + seconds

        def boxed() -> tuple[object]:
            return (call(),)  # so that a coroutine comes back unawaited, and can be cancelled

        if self._own_thread:
            self._worker = self._worker or _Worker()
            future = self._worker.submit(boxed)
        else:
            future = waiting.in_this_thread(boxed, deadline)
        if not _is_done(future, deadline):
            if self._worker is not None:
                self._worker.break_off()
                self._worker = None
            raise self._overdue(seconds)
        (result,) = cast(tuple[object], future.result())
        if not inspect.isawaitable(result):
            return result
        future = waiting.on_the_loop(lambda: result)
        if not _is_done(future, deadline):
            future.cancel()
            raise self._overdue(seconds)
        return future.result()

    def _overdue(self, seconds: float) -> OverdueError:
        self.has_hung = True
        return OverdueError(f"it took longer than {seconds:g} seconds")


def _is_done(future: Future[object], deadline: float) -> bool:
    return bool(wait([future], max(0, deadline - time.monotonic())).done)


class _Worker:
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
            del future, call  # they may hold the lane, whose end is what ends this thread
