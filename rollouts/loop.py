"""The one episode loop. Episodes take their turns together, so no draw depends on which tool finishes first."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.time_limits import in_a_thread

from .episode import Episode
from .samplers.protocol import Sampler
from .user_code.guard import restoring_the_process


def start(episodes: Sequence[Episode], seeds: Sequence[int], tokeniser: Tokeniser, *, parallel: bool) -> float:
    """Reset every episode's environment, and tokenise the prompts. Returns the seconds spent waiting for the world."""
    resets = [partial(episode.reset, seed) for episode, seed in zip(episodes, seeds, strict=True)]
    waited = _run_all(resets, parallel=parallel)
    for _, alike in groupby(episodes, lambda episode: id(episode.example)):  # a group shares its row
        first, *others = alike
        prompt = tokeniser.prompt(first.example)
        for episode in (first, *others):
            episode.open(prompt)
    return waited


def play(episodes: Sequence[Episode], seeds: Sequence[int | None], sampler: Sampler, *, parallel: bool) -> float:
    """Play episodes to their ends, greedily where a seed is None. Returns the seconds spent waiting for the world."""
    waited = 0.0
    while live := {number: episode for number, episode in enumerate(episodes) if episode.ending is None}:
        requests = {
            number: Request(episode.next_prompt, _turn_seed(seeds[number], len(episode.turns)))
            for number, episode in live.items()
        }
        sampler.submit(requests)
        answers: dict[int, Answer] = {}
        while len(answers) < len(requests):
            answers |= sampler.results()
        for number, episode in live.items():
            episode.add_answer(answers[number])
        waited += _run_all([episode.act for episode in live.values()], parallel=parallel)
        for episode in live.values():
            episode.add_observations()
    return waited


def _turn_seed(seed: int | None, turn: int) -> int | None:
    return seed if seed is None or turn == 0 else derive_seed(seed, turn)


def _run_all(jobs: Sequence[Callable[[], None]], *, parallel: bool) -> float:
    """Run jobs that each keep to their own time limits, and return the seconds that this took."""
    begun = time.perf_counter()
    with restoring_the_process():
        if parallel:
            for call in [in_a_thread(job) for job in jobs]:
                call.result()
        else:
            for job in jobs:
                job()
    return time.perf_counter() - begun
