"""Requests to stop: SIGTERM, SIGUSR1 and Ctrl-C, and SLURM's requeue."""

import os
import signal
import subprocess
import threading
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment  # type: ignore[attr-defined]

from litpolicy.errors import Stopped, brief
from litpolicy.runtime.internals.lightning_internals import cluster_of, forget_signal_handler
from litpolicy.runtime.messages import log


class StopSignals:
    """Handles signals. While `deferring`, one is noted for the training loop to act on; else it ends the process.

    Lightning's own handlers would break off a validation, talk to other processes from within a handler, and under
    SLURM write a checkpoint of their own that later runs load unasked.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.deferring = False
        self.received = 0
        cluster = cluster_of(trainer)
        slurm = cluster if isinstance(cluster, SLURMEnvironment) else None
        self._requeue_on = slurm.requeue_signal if slurm and slurm.auto_requeue else None
        if slurm is None and SLURMEnvironment.detect() and "SLURM_STEP_ID" not in os.environ:  # a job without srun
            self._requeue_on = signal.SIGUSR1
        numbers = (signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", None), self._requeue_on)
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.getsignal(number) for number in numbers if number and in_main_thread}

    def catch(self) -> None:
        """Take the signals over, again if Lightning has done so since."""
        for number in self._before:
            signal.signal(number, self._handle)

    def release(self) -> None:
        """Put the earlier handlers back."""
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
            forget_signal_handler(self.trainer, number)  # the one that Lightning found was ours

    def leave(self, number: int, *, together: bool = False) -> NoReturn:
        """Exit with the shell's status for that signal. SIGTERM never requeues: `scancel` sends it too."""
        self.deferring = True
        self.received = number  # should a reward swallow the exit, the next update stops
        if number == self._requeue_on and self.trainer.is_global_zero:
            _requeue()
        raise Stopped(number, together=together)

    def _handle(self, number: int, frame: object) -> None:
        if not self.deferring or number == self.received == signal.SIGINT:
            self.leave(number)
        if number == signal.SIGINT and self.trainer.is_global_zero:
            os.write(2, b"\nFinishing this update to save it. Press Ctrl-C again to stop at once.\n")
        self.received = self.received or number


def _requeue() -> None:
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
    log.info(f"Requeueing the SLURM job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(f"That failed ({brief(getattr(error, 'stderr', None) or error)}). Submit the job again.")
