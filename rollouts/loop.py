"""The one episode loop. An episode goes on as soon as its own tools return, and its draws depend on its seed alone."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby

from litpolicy.lm.sampling.requests import Request
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.time_limits import TimedCall, in_a_thread

from .episode import Episode
from .samplers.protocol import Sampler
from .user_code.guard import restoring_the_process

GRACE_SECONDS = 0.02  # for which tools are waited for, so that quick ones give the same batches in every run


def start(episodes: Sequence[Episode], seeds: Sequence[int], tokeniser: Tokeniser, *, parallel: bool) -> float:
    """Reset every episode's environment, and tokenise the prompts. Returns the seconds spent waiting for the world."""
    resets = [partial(episode.reset, seed) for episode, seed in zip(episodes, seeds, strict=True)]
    with closing(_UserJobs(parallel=parallel)) as jobs:
        jobs.add(dict(enumerate(resets)))
        jobs.finish_all()
    for _, alike in groupby(episodes, lambda episode: id(episode.example)):  # a group shares its row
        first, *others = alike
        prompt = tokeniser.prompt(first.example)
        for episode in (first, *others):
            episode.open(prompt)
    return jobs.seconds_waited


def play(episodes: Sequence[Episode], seeds: Sequence[int | None], sampler: Sampler, *, parallel: bool) -> float:
    """Play episodes to their ends, greedily where a seed is None.

    Returns the seconds in which no request was open, and it only waited for the world.
    """
    ready = list(range(len(episodes)))
    writing: set[int] = set()
    with closing(_UserJobs(parallel=parallel)) as jobs:
        while True:
            requests = {n: _next_request(episodes[n], seeds[n]) for n in ready if episodes[n].ending is None}
            if requests:
                sampler.submit(requests)
                writing.update(requests)
            if not writing and not jobs.unfinished:
                return jobs.seconds_waited
            answers = sampler.results() if writing else {}
            writing.difference_update(answers)
            for number, answer in answers.items():
                episodes[number].add_answer(answer)
            jobs.add({number: episodes[number].act for number in answers})
            ready = jobs.take_finished() if writing else jobs.finish_some()
            for number in ready:
                episodes[number].add_observations()


def _next_request(episode: Episode, seed: int | None) -> Request:
    turn = len(episode.turns)
    return Request(episode.next_prompt, seed if seed is None or turn == 0 else derive_seed(seed, turn))


class _UserJobs:
    """Runs the users' code, at most one job for each episode. Each job keeps to its own time limits.

    Args:
        parallel: Whether each job starts at once, in a thread. Otherwise they run here when there is nothing else to
            do, in the order of the episodes, so that code which shares state sees the same calls with any sampler.

    Attributes:
        seconds_waited: In `finish_some` and `finish_all`.
    """

    def __init__(self, *, parallel: bool) -> None:
        self.seconds_waited = 0.0
        self._parallel = parallel
        self._queued: dict[int, Callable[[], None]] = {}
        self._running: dict[int, TimedCall] = {}
        self._are_quick = True  # until one outlasts its grace. Timing then decides the batches in any case.
        self._restoring = ExitStack()  # open while any job runs

    @property
    def unfinished(self) -> int:
        """How many jobs have been added and not yet returned as finished."""
        return len(self._queued) + len(self._running)

    def add(self, jobs: Mapping[int, Callable[[], None]]) -> None:
        """Take jobs, by the numbers of their episodes."""
        self._queued.update(jobs)

    def take_finished(self) -> list[int]:
        """Return the numbers of any jobs that have ended, waiting no longer than the grace."""
        if not self._parallel:
            return []
        self._start()
        return self._collect(GRACE_SECONDS if self._are_quick else 0)

    def finish_some(self) -> list[int]:
        """Wait for a job to end, and give the others their grace. Returns the numbers of those that have ended."""
        if not self._parallel:
            return self.finish_all()
        begun = time.perf_counter()
        self._start()
        wait([call.future for call in self._running.values()], return_when=FIRST_COMPLETED)
        finished = self._collect(GRACE_SECONDS)
        self.seconds_waited += time.perf_counter() - begun
        return finished

    def finish_all(self) -> list[int]:
        """Wait for every job, and return their numbers."""
        begun = time.perf_counter()
        numbers = sorted([*self._queued, *self._running])
        self._start()
        for number in sorted(self._running):
            self._running.pop(number).result()
        self.close()
        self.seconds_waited += time.perf_counter() - begun
        return numbers

    def close(self) -> None:
        """Undo what the jobs have changed in the process. Any that still run are left to their time limits."""
        self._restoring.close()

    def _start(self) -> None:
        if self._queued and not self._running:
            self._restoring.enter_context(restoring_the_process())
        for number in sorted(self._queued):
            job = self._queued.pop(number)
            if self._parallel:
                self._running[number] = in_a_thread(job)
            else:
                job()

    def _collect(self, seconds: float) -> list[int]:
        """Wait so long for all the jobs, and raise what any has raised."""
        done, late = wait([call.future for call in self._running.values()], seconds)
        finished = sorted(number for number, call in self._running.items() if call.future in done)
        for number in finished:
            self._running.pop(number).result()
        if late:
            self._are_quick = False
        else:
            self.close()
        return finished
