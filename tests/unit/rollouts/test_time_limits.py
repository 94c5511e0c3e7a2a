"""Calls within a time limit: here, in threads, on the event loop and in other processes."""

import asyncio
import os
import signal
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

import pytest

from litpolicy.runtime.process_pool import ProcessPool
from litpolicy.runtime.time_limits import ExitError, TimeLimitError, Worker, in_a_thread, in_this_thread


def in_a_worker(function, seconds):
    return Worker(seconds, own_thread=True).start(function)


def off_the_main_thread(function, seconds):
    return in_a_thread(lambda: in_this_thread(function, seconds)).result()


everywhere = pytest.mark.parametrize("start", [in_this_thread, in_a_thread, in_a_worker, off_the_main_thread])


@everywhere
def test_a_call_gives_its_result_or_an_ordinary_exception(start):
    assert start(lambda: 3, 30).result() == start(lambda: asyncio.sleep(0, 3), 30).result() == 3
    with pytest.raises(TimeoutError, match="its own"):
        start(lambda: _raise(TimeoutError("its own")), 30).result()
    with pytest.raises(ExitError, match=r"SystemExit\(4\)"):
        start(lambda: sys.exit(4), 30).result()


def _raise(error):
    raise error


@everywhere
@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_past_its_deadline_is_stopped(start, is_async):
    ended = threading.Event()

    def spin():
        try:
            while True:
                time.sleep(0.001)
        finally:
            ended.set()

    async def sleep():
        try:
            await asyncio.sleep(600)
        finally:
            ended.set()

    with pytest.raises(TimeLimitError, match=r"longer than 0\.2 seconds"):
        start(sleep if is_async else spin, 0.2).result()
    assert ended.wait(30)


def test_one_workers_result_is_taken_while_another_still_runs():
    release = threading.Event()
    slow, quick = in_a_worker(release.wait, 30), in_a_worker(lambda: "first", 30)
    assert wait([slow.future, quick.future], 30, FIRST_COMPLETED).done == {quick.future}
    assert quick.result() == "first"
    release.set()
    assert slow.result() is True


def test_a_worker_keeps_its_thread_until_a_call_hangs_in_it():
    worker = Worker(30, own_thread=True)
    first = worker.run(threading.current_thread)
    assert not worker.has_hung
    with pytest.raises(TimeLimitError):
        worker.run(lambda: asyncio.sleep(600), 0.2)
    assert worker.run(threading.current_thread) is first
    with pytest.raises(TimeLimitError):
        worker.run(lambda: time.sleep(1), 0.05)
    second = worker.run(threading.current_thread)
    assert second is not first
    assert worker.has_hung
    del worker
    second.join(30)
    assert not second.is_alive()


def test_a_pool_keeps_its_process_through_signals_and_replaces_one_that_hangs_or_dies():
    Path("script.py").write_text(
        "import os, time\n"
        "def prepare(): time.sleep(0.6)\n"
        "def answer(seconds): return os._exit(1) if seconds is None else time.sleep(seconds) or os.getpid()"
    )
    pool = ProcessPool("script.py", options=["-S"])
    process = pool.call(0, seconds=0.5)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(process, number)
    assert pool.call(0.05, seconds=30) == process
    with pytest.raises(TimeLimitError):
        pool.call(600, seconds=0.05)
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)
    with pytest.raises(TimeLimitError):
        pool.call(None, seconds=600)
    assert pool.call(0, seconds=30) != process


def test_a_script_that_cannot_start_is_no_time_limit():
    with pytest.raises(RuntimeError, match=r"did not start.*missing\.py"):
        ProcessPool("missing.py", options=["-S"]).call(seconds=30)
