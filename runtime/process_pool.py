"""Call a function on untrusted input in processes of its own, which can be killed whatever they are doing."""

import json
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from . import pool_server
from .time_limits import TimeLimitError, Worker

START_SECONDS = 60


class _Process:
    """A Python process that ends with this object."""

    def __init__(self, arguments: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen([sys.executable, *arguments], stdin=pipe, stdout=pipe, stderr=quiet, text=True)
        self._close = weakref.finalize(self, _end, self._process)
        self._worker = Worker(START_SECONDS, own_thread=True)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exchange(self, request: str, seconds: float) -> str:
        """Write a text, and read a line. A process that gives none in time, or whose caller is interrupted, ends."""
        line = ""
        try:
            line = str(self._worker.run(partial(_write_and_read, self._process, request), seconds))
        finally:
            if not line.endswith("\n"):
                self._close()
        if not line.endswith("\n"):
            raise TimeLimitError(seconds)
        return line


def _write_and_read(process: "subprocess.Popen[str]", request: str) -> str:
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(BrokenPipeError):  # it has died, and so has no line to read either
        print(request, end="", file=process.stdin, flush=True)
    return process.stdout.readline()


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()


class ProcessPool:
    """Processes that each run the function `answer` of a script. Threads that call at the same time get one each.

    Arguments and results travel as JSON, where bytes arrive as a list that holds their hexadecimal digits. A script
    may have a function `prepare`, which runs once in each process, outside the time limit of any call.

    Args:
        script: The path of a Python file.
        options: For the interpreter, beside `-P`.
    """

    def __init__(self, script: str, options: Sequence[str] = ()) -> None:
        self._arguments = ["-P", *options, pool_server.__file__, script]
        self._idle: SimpleQueue[_Process] = SimpleQueue()

    def call(self, *arguments: object, seconds: float) -> Any:
        """Return what `answer` makes of some arguments.

        Raises `TimeLimitError` if there is no result in time. So it does if the process dies, as at a limit of its own.
        """
        process = self._take()
        line = process.exchange(json.dumps(arguments) + "\n", seconds)
        self._idle.put(process)
        return json.loads(line)

    def _take(self) -> _Process:
        """Take an idle process that is still alive, or else start one."""
        try:
            idle = self._idle.get_nowait()
        except Empty:
            return self._start()
        return idle if idle.is_alive else self._start()

    def _start(self) -> _Process:
        process = _Process(self._arguments)
        try:
            process.exchange("", START_SECONDS)  # it prints an empty line once it is ready
        except TimeLimitError:
            raise RuntimeError(f"This did not start: python {' '.join(self._arguments)}") from None
        return process
