"""Answer prompts greedily or by sampling. `predict`, `generate` and `chat` all write through this."""

import math
from collections.abc import Mapping
from dataclasses import replace

from litpolicy.errors import brief, require
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.monitoring.failures import warn_of_faults
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.seeds import derive_seed

MAX_SAMPLES = 10_000


def check_samples(samples: int | None) -> None:
    """Refuse a number of sampled answers that is out of range."""
    require(
        samples is None or (isinstance(samples, int) and 1 <= samples <= MAX_SAMPLES),
        f"samples must be a whole number from 1 to {MAX_SAMPLES:,}, not {brief(samples, 40)}.",
    )


def at_temperature(sampling: Sampling, temperature: float) -> Sampling:
    """Change the temperature of a run's sampling, and keep its top-k and top-p."""
    require(0 < temperature < math.inf, "temperature must be above 0. For the greedy answer, leave it out.")
    return replace(sampling, temperature=temperature)


def write_answers(
    collector: Collector, examples: Mapping[int, Example | None], samples: int | None, warnings: Warnings
) -> dict[int, list[Answer | None]]:
    """Write some sampled answers to each numbered prompt, or else the greedy one.

    A sample's draws depend on the collector's seed, its prompt's number and its own, and on nothing else. An answer is
    None where there is no prompt, or where the prompt leaves no room.
    """
    present = {number: example for number, example in examples.items() if example is not None}
    seed = collector.settings.seed
    seeds: list[list[int | None]] = [
        [None] if samples is None else [derive_seed(seed, "predict", number, sample) for sample in range(samples)]
        for number in present
    ]
    answers: dict[int, list[Answer | None]] = {number: [None] * (samples or 1) for number in examples}
    for number, group in zip(present, collector.answer(list(present.values()), seeds), strict=True):
        answers[number] = [answer if answer.ids or answer.episode else None for answer in group]
        warn_of_faults(answers[number], warnings)
    return answers
