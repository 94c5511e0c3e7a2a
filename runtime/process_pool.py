"""Run a script on untrusted input in processes of its own, which can be killed whatever they are doing."""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from .types import Json

START_SECONDS = 60


class _Worker:
    """A Python process that ends with this object."""

    def __init__(self, arguments: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen([sys.executable, *arguments], stdin=pipe, stdout=pipe, stderr=quiet, text=True)
        self.close = weakref.finalize(self, _end, self.process)

    def send(self, request: object, seconds: float) -> Json | None:
        """Return the reply to a request. A process that gives none in time, or whose caller is interrupted, ends."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        killer = threading.Timer(seconds, self.process.kill)
        killer.daemon = True
        killer.start()
        line = ""
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
        finally:
            killer.cancel()
            if not line.endswith("\n"):
                self.close()
        return dict(json.loads(line)) if line.endswith("\n") else None


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.communicate()


class ProcessPool:
    """Processes that read a JSON request from each line, and answer on one. Each calling thread gets its own.

    Args:
        arguments: Python's, ending with the script.
        first_request: What a new process is sent first, so that starting up never counts against a time limit.
    """

    def __init__(self, arguments: Sequence[str], first_request: object) -> None:
        self._arguments = arguments
        self._first_request = first_request
        self._idle: SimpleQueue[_Worker] = SimpleQueue()

    def send(self, request: object, seconds: float) -> Json | None:
        """Return the reply to a request, or None if its process died or took too long."""
        worker = self._take()
        reply = worker.send(request, seconds)
        if reply is not None:
            self._idle.put(worker)
        return reply

    def _take(self) -> _Worker:
        """Take an idle worker that is still alive, or else start one."""
        try:
            idle = self._idle.get_nowait()
        except Empty:
            return self._start()
        return idle if idle.process.poll() is None else self._start()

    def _start(self) -> _Worker:
        worker = _Worker(self._arguments)
        if worker.send(self._first_request, START_SECONDS) is None:
            raise RuntimeError(f"This did not start: python {' '.join(self._arguments)}")
        return worker
