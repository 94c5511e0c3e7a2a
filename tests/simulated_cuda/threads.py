"""Other threads follow CUDA's rules too, but take turns: while an operation runs, its tensors look like the CPU's.

The main thread has the turn from the start. Another gets it within `torch.cuda.device`, whenever its holder waits for
an event.
"""

import sys
import threading
from contextlib import contextmanager

import torch

from .operations import CudaRules

_turn = threading.Lock()
_own = threading.local()


def install():
    wait, run = threading.Event.wait, threading.Thread.run

    def wait_without_the_turn(event, timeout=None):
        is_starting_a_thread = sys._getframe(1).f_globals is vars(threading)
        if is_starting_a_thread or not _has_turn():
            return wait(event, timeout)
        _turn.release()
        try:
            return wait(event, timeout)
        finally:
            _turn.acquire()

    def run_by_the_rules(thread):
        follow_the_rules()
        run(thread)

    threading.Event.wait = wait_without_the_turn
    threading.Thread.run = run_by_the_rules
    follow_the_rules()
    _turn.acquire()
    _own.has_turn = True


def follow_the_rules():
    """Torch keeps all three settings for each thread."""
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(device=...) is a copy that can be seen
    torch.autograd.set_multithreading_enabled(False)
    CudaRules().__enter__()


@contextmanager
def on_the_device(device):
    if _has_turn():
        yield
        return
    with _turn:
        _own.has_turn = True
        try:
            yield
        finally:
            _own.has_turn = False


def _has_turn():
    return getattr(_own, "has_turn", False)
