"""The one episode loop. Episodes take their turns together, so no draw depends on which tool finishes first."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.time_limits import in_a_thread

from .episode import Episode
from .user_code.guard import restoring_the_process

Sample = Callable[[Sequence[Request]], list[Answer]]


def start(episodes: Sequence[Episode], seeds: Sequence[int], *, parallel: bool) -> None:
    """Reset every episode's environment, and tokenise the prompts."""
    _run_all([partial(episode.reset, seed) for episode, seed in zip(episodes, seeds, strict=True)], parallel=parallel)
    for episode in episodes:
        episode.open()


def play(episodes: Sequence[Episode], seeds: Sequence[int | None], sample: Sample, *, parallel: bool) -> float:
    """Play episodes to their ends, greedily where a seed is None. Returns the seconds spent waiting for the world."""
    waited = 0.0
    live = [(episode, seed) for episode, seed in zip(episodes, seeds, strict=True) if episode.ending is None]
    while live:
        requests = [Request(episode.history.ids, _turn_seed(seed, len(episode.turns))) for episode, seed in live]
        for (episode, _), answer in zip(live, sample(requests), strict=True):
            episode.add_answer(answer)
        begun = time.perf_counter()
        _run_all([episode.act for episode, _ in live], parallel=parallel)
        waited += time.perf_counter() - begun
        for episode, _ in live:
            episode.advance()
        live = [(episode, seed) for episode, seed in live if episode.ending is None]
    return waited


def _turn_seed(seed: int | None, turn: int) -> int | None:
    return seed if seed is None or turn == 0 else derive_seed(seed, turn)


def _run_all(jobs: Sequence[Callable[[], None]], *, parallel: bool) -> None:
    """Run jobs that each keep to their own time limits."""
    with restoring_the_process():
        if parallel:
            for call in [in_a_thread(job) for job in jobs]:
                call.result()
        else:
            for job in jobs:
                job()
