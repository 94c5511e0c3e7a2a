"""The one episode loop. Episodes take their turns together, so no draw depends on which tool finishes first."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from litpolicy.lm.sampling.requests import Answer, Request
from litpolicy.runtime.seeds import derive_seed
from litpolicy.tasks.user_code import waiting
from litpolicy.tasks.user_code.guard import restoring_the_process

from .game import Game

Sample = Callable[[Sequence[Request]], list[Answer]]


def start(games: Sequence[Game], seeds: Sequence[int], *, parallel: bool) -> None:
    """Reset every game's environment, and tokenise the prompts."""
    _run_all([partial(game.reset, seed) for game, seed in zip(games, seeds, strict=True)], parallel=parallel)
    for game in games:
        game.open()


def play(games: Sequence[Game], seeds: Sequence[int | None], sample: Sample, *, parallel: bool) -> float:
    """Play games to their ends, greedily where a seed is None. Returns the seconds spent waiting for the world."""
    waited = 0.0
    live = [(game, seed) for game, seed in zip(games, seeds, strict=True) if game.ending is None]
    while live:
        requests = [Request(game.history.ids, _turn_seed(seed, len(game.turns))) for game, seed in live]
        for (game, _), answer in zip(live, sample(requests), strict=True):
            game.hear(answer)
        begun = time.perf_counter()
        _run_all([game.act for game, _ in live], parallel=parallel)
        waited += time.perf_counter() - begun
        for game, _ in live:
            game.advance()
        live = [(game, seed) for game, seed in live if game.ending is None]
    return waited


def _turn_seed(seed: int | None, turn: int) -> int | None:
    return seed if seed is None or turn == 0 else derive_seed(seed, turn)


def _run_all(jobs: Sequence[Callable[[], None]], *, parallel: bool) -> None:
    """Run jobs that each keep to their own time limits."""
    with restoring_the_process():
        if parallel:
            for future in [waiting.in_a_thread(job) for job in jobs]:
                future.result()
        else:
            for job in jobs:
                job()
