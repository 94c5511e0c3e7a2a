"""Call code that may hang or exit, and get its result or an ordinary exception within a time limit.

`in_this_thread`, `in_a_thread`, `on_the_loop` and `Worker.start` differ in where they start a call. Each returns a
`TimedCall`, whose `result` waits for it. Wherever a call returns an awaitable, the one event loop awaits it. Every
call runs on its caller's GPU.
"""

import asyncio
import ctypes
import inspect
import math
import signal
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from litpolicy.errors import Stopped, brief

from .storage.redaction import redacted_message

START_SECONDS = 600  # for a constructor, which may start a container
_REPEAT_SECONDS = 0.2  # between interruptions of a call that is past its deadline
_Function = Callable[[], object]
T = TypeVar("T")


class TimeLimitError(Exception):
    """A call gave no result within its time limit."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it took longer than {seconds:g} seconds")


class ExitError(Exception):
    """Stands for a `SystemExit` or its like, which nothing that handles failures would catch."""


class _Interrupt(BaseException):
    """Unwinds a call that is past its deadline. It is no `Exception`, so that the call's own handlers let it pass."""


def as_failure(error: BaseException) -> Exception:
    """Turn what a user's code raised into an ordinary exception. A real request to stop is raised again."""
    if isinstance(error, Exception):
        return error
    ctrl_c_raises = _is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if isinstance(error, Stopped | _Interrupt) or (isinstance(error, KeyboardInterrupt) and ctrl_c_raises):
        raise error
    failure = ExitError(brief(redacted_message(repr(error)), 80)).with_traceback(error.__traceback__)
    failure.__cause__ = error
    return failure


class TimedCall:
    """A call that has been started, and its deadline.

    Attributes:
        future: Is done once the call has returned or raised, and cancelled once it is given up. It serves to wait for
            the first of several calls. Only `result` enforces the deadline.
    """

    def __init__(self, seconds: float, thread: "_Thread | None" = None) -> None:
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds
        self.future: Future[object] = Future()
        self._thread = thread  # for as long as the call occupies it

    @property
    def is_given_up(self) -> bool:
        """Whether `result` has found it past its deadline."""
        return self.future.cancelled()

    def wait(self) -> None:
        """Block until the call ends or its deadline passes."""
        with suppress(TimeoutError, CancelledError):
            self.future.exception(None if self.seconds == math.inf else max(0, self.deadline - time.monotonic()))

    def result(self) -> object:
        """Return what the call returns, or raise what it does. At the deadline, stop it and raise `TimeLimitError`."""
        self.wait()
        if not self.stop():
            return self.future.result()
        raise TimeLimitError(self.seconds)

    def stop(self) -> bool:
        """Give the call up and interrupt it, unless it has ended. Returns whether it is given up."""
        if not self.future.cancel():
            return False
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.interrupt()
        return True

    def run(self, function: _Function) -> None:
        """Make the call in the current thread."""
        with self._keeping_failures():
            try:
                result = function()
            finally:
                self._thread = None
            if inspect.isawaitable(result):
                task = asyncio.run_coroutine_threadsafe(_awaited(result, _current_gpu()), _event_loop())
                task.add_done_callback(self._finish_with)
                self.future.add_done_callback(lambda _: task.cancel())
            else:
                self.future.set_result(result)

    def _finish_with(self, task: Future[object]) -> None:
        with self._keeping_failures():
            self.future.set_result(task.result())

    @contextmanager
    def _keeping_failures(self) -> Iterator[None]:
        """Give the future whatever is raised. One that has been given up takes neither that nor a result."""
        try:
            yield
        except BaseException as error:
            with suppress(InvalidStateError):
                self.future.set_exception(as_failure(error))


def in_this_thread(function: _Function, seconds: float) -> TimedCall:
    """Call a function here, where it may use signals and the thread's connections, and block while it runs.

    Only the main thread can be interrupted, so any other waits for a new thread. Without a limit no timer is set, and
    that of an enclosing call still holds.
    """
    if seconds < math.inf and not (_is_main_thread() and hasattr(signal, "setitimer")):
        call = in_a_thread(function, seconds)
        call.wait()
        return call
    call = TimedCall(seconds)
    if seconds == math.inf:
        call.run(function)
    else:
        with suppress(_Interrupt), _interrupted_at(call.deadline):
            call.run(function)
    return call


def in_a_thread(function: _Function, seconds: float = math.inf) -> TimedCall:
    """Start a function in a new thread."""
    return _Thread().start(function, seconds)


def on_the_loop(function: _Function, seconds: float) -> TimedCall:
    """Start an async function on the event loop."""
    call = TimedCall(seconds)
    call.run(function)
    return call


class Worker:
    """Runs one object's calls one after another in the same thread, since a connection often works in only one.

    Args:
        seconds: The time limit of a call that is given none of its own.
        own_thread: Otherwise calls run in the caller's thread.
    """

    def __init__(self, seconds: float, *, own_thread: bool) -> None:
        self.seconds = seconds
        self._own_thread = own_thread
        self._thread: _Thread | None = None
        self._latest: Future[object] | None = None
        self._has_given_up = False

    @property
    def has_hung(self) -> bool:
        """Whether a call may still be running: one was given up, or the latest has not ended."""
        latest = self._latest
        return self._has_given_up or (latest is not None and (latest.cancelled() or not latest.done()))

    def start(self, function: _Function, seconds: float | None = None) -> TimedCall:
        """Start a call, once the previous one's result has been taken. `seconds` may be infinite."""
        self._has_given_up = self.has_hung
        if self._own_thread:
            if self._thread is None or self._thread.is_interrupted:
                self._thread = _Thread()
            call = self._thread.start(function, seconds or self.seconds)
        else:
            call = in_this_thread(function, seconds or self.seconds)
        self._latest = call.future
        return call

    def run(self, function: _Function, seconds: float | None = None) -> object:
        """Start a call, and wait for its result."""
        return self.start(function, seconds).result()

    def construct(self, make: _Function) -> object:
        """Make an instance in the thread that will run its code. That may take longer than a call."""
        return self.run(make, max(self.seconds, START_SECONDS))


_Jobs = SimpleQueue[tuple[TimedCall, _Function] | None]


class _Thread:
    """A daemon thread that ends with this object. An executor's would keep the process alive if a call hangs."""

    def __init__(self) -> None:
        self.is_interrupted = False
        self._jobs = _Jobs()
        self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None)

    def start(self, function: _Function, seconds: float) -> TimedCall:
        call = TimedCall(seconds, self)
        self._jobs.put((call, partial(_on_gpu, _current_gpu(), function)))
        return call

    def interrupt(self) -> None:
        """End the thread as soon as it runs Python. An endless loop would slow the rest of the run."""
        self.is_interrupted = True
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(_Interrupt)
        )


def _serve(jobs: _Jobs) -> None:
    with suppress(_Interrupt):
        for call, function in iter(jobs.get, None):
            call.run(function)
            del call, function  # they may hold the `_Thread`, whose end is what ends this loop


def _current_gpu() -> int | None:
    """Return this thread's GPU, if the process uses any. Each thread has its own setting, which starts at GPU 0."""
    cuda = sys.modules.get("torch.cuda")
    return cuda.current_device() if cuda is not None and cuda.is_initialized() else None


def _use_gpu(gpu: int | None) -> None:
    if gpu is not None:
        sys.modules["torch.cuda"].set_device(gpu)


def _on_gpu(gpu: int | None, function: Callable[[], T]) -> T:
    _use_gpu(gpu)
    return function()


class _LoopExecutor(ThreadPoolExecutor):
    """Runs what a user's coroutine hands to `asyncio.to_thread`, on the coroutine's GPU."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        return super().submit(_on_gpu, _current_gpu(), partial(function, *arguments, **options))


async def _awaited(awaitable: Awaitable[object], gpu: int | None) -> object:
    try:
        _use_gpu(gpu)
        return await awaitable
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        failure = as_failure(error)
    raise failure


@cache
def _start_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_LoopExecutor())

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task of the user's, whose awaiter gets it too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


_LOOP_LOCK = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the one event loop. Async clients belong to the loop that they were first used on."""
    with _LOOP_LOCK:  # `cache` alone lets threads that arrive together start one each
        return _start_event_loop()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    """Raise `_Interrupt` in the main thread at a deadline. SIGALRM is left to the call, since many set their own.

    A thread signals a call that is waiting. It cannot run while a regular expression holds the interpreter's lock, so
    the kernel's CPU timer sends the same signal.
    """
    done = threading.Event()
    main = threading.get_ident()
    seconds = max(deadline - time.monotonic(), 1e-3)

    def interrupt(*_: object) -> None:
        if not done.is_set() and time.monotonic() >= deadline:
            raise _Interrupt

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
