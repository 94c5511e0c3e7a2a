"""Run other people's code, and come back within a time limit."""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache

from .guard import as_failure

_REPEAT_SECONDS = 0.2


class Overdue(BaseException):
    """Breaks off a call at its deadline. It is no `Exception`, so that a reward's own handler does not swallow it."""


def in_this_thread(call: Callable[[], object], deadline: float) -> Future[object]:
    """Call a function here, where it may use signals and its connections. Past the deadline the future stays open."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        return in_a_thread(call)
    future: Future[object] = Future()
    try:
        with _interrupted_at(deadline):
            settle(future, call)
    except Overdue:
        pass
    return future


def in_a_thread(call: Callable[[], object]) -> Future[object]:
    """Call a function in a daemon thread. An executor's would keep the process alive if the call hangs."""
    future: Future[object] = Future()
    threading.Thread(target=settle, args=(future, call), daemon=True).start()
    return future


def on_the_loop(call: Callable[[], Awaitable[object]]) -> Future[object]:
    """Start an async function. Cancelling the future cancels it."""

    async def run() -> object:
        try:
            return await call()
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            failure = as_failure(error)
        raise failure

    return asyncio.run_coroutine_threadsafe(run(), _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Start the run's one event loop. Async clients belong to the loop that they were first used on."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a reward's own task, whose awaiter gets it too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def settle(future: Future[object], call: Callable[[], object]) -> None:
    """Call a function, and give a future its result or its failure."""
    future.set_running_or_notify_cancel()
    try:
        result = call()
        if inspect.isawaitable(result):  # an async function behind a plain wrapper
            pending = result
            result = on_the_loop(lambda: pending).result()
        future.set_result(list(result) if isinstance(result, Iterator) else result)
    except Overdue:
        raise
    except BaseException as error:
        future.set_exception(as_failure(error))


@contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    """Raise `Overdue` in the main thread at a deadline. SIGALRM is left to the reward, since many set their own.

    A thread signals a call that is waiting. It cannot run while a regular expression holds the interpreter's lock, so
    the kernel's CPU timer sends the same signal.
    """
    done = threading.Event()
    main = threading.get_ident()
    seconds = max(deadline - time.monotonic(), 1e-3)

    def interrupt(*_: object) -> None:
        if not done.is_set() and time.monotonic() >= deadline:
            raise Overdue

    def watch() -> None:
        while not done.wait(max(deadline - time.monotonic(), _REPEAT_SECONDS)):
            signal.pthread_kill(main, signal.SIGVTALRM)

    signal.signal(signal.SIGVTALRM, interrupt)  # it stays, since a signal may still be on its way at the end
    threading.Thread(target=watch, daemon=True).start()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
