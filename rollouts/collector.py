"""Play an episode for each prompt and seed, and have it rewarded. A plain answer is an episode of one turn."""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import torch

from litpolicy.errors import UsageError, require
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer, Stops
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.metrics import Timings
from litpolicy.runtime.seeds import derive_seed

from . import loop
from .agents.world import AgentSettings, World
from .dialogue.replies import ReplyReader
from .episode import NO_PROMPT, Episode
from .rewards.finding import find_rewards
from .rewards.models import ModelReward
from .rewards.runner import Completion, RewardResult, RewardRunner
from .rewards.signature import NamedReward, Reward
from .samplers.protocol import Decoding, Sampler, Snapshot
from .samples import Group, Sample
from .user_code.guard import what_happened

T = TypeVar("T")
Seeds = Sequence[Sequence[int | None]]  # for each prompt, one for each of its episodes. None means greedy.


@dataclass(frozen=True)
class CollectorSettings:
    """How a collector's episodes are written.

    Attributes:
        max_new_tokens: The most tokens in an answer, or in one turn of an episode.
        stop_token_ids: Tokens that end a turn. Unset: the tokeniser's.
        stop_strings: Strings that end a turn.
        sampling: The temperature, top-k and top-p.
        max_length: The most tokens in a whole episode. Unset: the model's limit.
        seed: Seeds the environments of greedy episodes.
        reward_device: Where a reward that is a model runs.
    """

    max_new_tokens: int = 256
    stop_token_ids: Sequence[int] | None = None
    stop_strings: Sequence[str] = ()
    sampling: Sampling = field(default_factory=Sampling)
    max_length: int | None = None
    seed: int = 0
    reward_device: torch.device = field(default_factory=lambda: torch.device("cpu"))


class Collector:
    """Turns prompts into rewarded samples.

    Args:
        sampler: Writes each turn.
        tokeniser: That of the sampler's model.
        rewards: Functions in TRL's signature, to which an environment's own reward is added, or a runner that has all.
        world: The tools and environments. Without any, every episode ends after its first turn.

    Attributes:
        stops: Where a turn ends.
        seconds: The time spent so far on `sampling`, on `tools`, on the `reward` and on the `sync` of weights.
    """

    def __init__(
        self,
        sampler: Sampler,
        tokeniser: Tokeniser,
        rewards: Sequence[Reward] | RewardRunner = (),
        world: World | None = None,
        settings: CollectorSettings | None = None,
    ) -> None:
        self.sampler = sampler
        self.tokeniser = tokeniser
        self.world = world or World(AgentSettings())
        if not isinstance(rewards, RewardRunner):
            rewards = RewardRunner(find_rewards(rewards, extra=self.world.rewards()))
        self.rewards = rewards
        self.settings = settings = settings or CollectorSettings()
        stop_ids = tokeniser.stop_token_ids if settings.stop_token_ids is None else settings.stop_token_ids
        self.stops = Stops(settings.max_new_tokens, list(stop_ids), list(settings.stop_strings))
        self.seconds = Timings()
        self._weights: Snapshot | None = None
        self._rewards_turn: AbstractContextManager[object] = nullcontext()
        self._reader = ReplyReader(tokeniser)
        self._max_length = settings.max_length or tokeniser.max_positions
        if self.world.has_tools:
            self._reader.require_tools()

    def using(
        self, sampler: Sampler, weights: Snapshot, rewards_turn: AbstractContextManager[object] | None = None
    ) -> "Collector":
        """Return a collector with this world and these rewards, which gives a sampler some weights to write with.

        `rewards_turn` is held while the rewards run, where collectors work in several threads.
        """
        other = copy.copy(self)
        other.sampler = sampler
        other.seconds = Timings()
        other._weights = weights
        other._rewards_turn = rewards_turn or nullcontext()
        return other

    def collect(
        self,
        examples: Sequence[Example],
        seeds: Seeds,
        trainer_state: object = None,
        before_rewards: Callable[[], None] | None = None,
    ) -> list[Group]:
        """Return a group of samples for each prompt. An episode that could not start has no tokens, and no reward.

        `trainer_state` goes to the rewards that ask for it. `before_rewards` is called once the sampler is free.
        """
        if not examples:
            return []
        with self._playing(examples, seeds, self.stops) as episodes:
            completions = [self._completion(one.example, one.prompt, one.answer(), one.environment) for one in episodes]
            if before_rewards is not None:
                before_rewards()
            with self._rewarding():
                results = iter(self.rewards([one for one in completions if one.answer.log_probs], trainer_state))
        samples = [
            _sample(episode.prompt, one, next(results) if one.answer.log_probs else RewardResult())
            for episode, one in zip(episodes, completions, strict=True)
        ]
        return _grouped(samples, seeds)

    def answer(
        self, examples: Sequence[Example], seeds: Seeds, max_new_tokens: int | None = None
    ) -> list[list[Answer]]:
        """Play the same episodes without their rewards, perhaps with shorter turns."""
        if not examples:
            return []
        stops = replace(self.stops, max_new_tokens=min(self.stops.max_new_tokens, max_new_tokens or sys.maxsize))
        with self._playing(examples, seeds, stops) as episodes:
            return _grouped([episode.answer() for episode in episodes], seeds)

    def answer_greedily(
        self, examples: Sequence[Example | None], max_new_tokens: int | None = None
    ) -> list[Answer | None]:
        """Answer each row once. One without a prompt, or whose prompt leaves no room, has no answer."""
        present = [example for example in examples if example is not None]
        played = (answer for (answer,) in self.answer(present, [[None]] * len(present), max_new_tokens))
        answers = [None if example is None else next(played) for example in examples]
        return [answer if answer and (answer.ids or answer.episode) else None for answer in answers]

    def rewards_in_place_of(
        self, reward: NamedReward, samples: Sequence[Sample], answer: Answer, trainer_state: object
    ) -> list[bool]:
        """Tell for each sample whether a reward would give a number to another answer to its prompt."""
        swapped = [self._completion(one.example, one.prompt, answer) for one in samples if one.example]
        if not swapped:
            return []
        with self._rewarding():
            return self.rewards.gives_numbers(reward, swapped, trainer_state)

    def load_reward_models(self) -> None:
        """Load the rewards that are models now, and not at their first call."""
        for reward in self.rewards.rewards:
            if isinstance(reward.function, ModelReward):
                reward.function.load(self.settings.reward_device)
                reward.function.day = self.tokeniser.day

    @contextmanager
    def _playing(self, examples: Sequence[Example], seeds: Seeds, stops: Stops) -> Iterator[list[Episode]]:
        """Play episodes to their ends. Their environments stay as the episodes left them until the block ends."""
        if self._weights is not None:
            with self.seconds.timing("sync"):
                self.sampler.take_weights(self._weights)
        begun = time.perf_counter()
        world = self.world
        episodes = []
        reset_seeds = []  # a group's episodes share theirs, and a held-out row has the same at every evaluation
        for example, own_seeds in zip(examples, seeds, strict=True):
            episodes += [Episode(world, self._reader, example, self._max_length or math.inf) for _ in own_seeds]
            reset_seeds += [derive_seed(own_seeds[0] or self.settings.seed, "reset", repr(example.columns))] * len(
                own_seeds
            )
        parallel = world.settings.parallel_tools and not world.is_empty
        decoding = Decoding(stops, self.settings.sampling, self._max_length, in_turns=not world.is_empty)
        try:
            waited = loop.start(episodes, reset_seeds, self.tokeniser, parallel=parallel)
            self._require_a_start(episodes, len(set(reset_seeds)))
            with self.sampler.session(decoding):
                waited += loop.play(episodes, [seed for own in seeds for seed in own], self.sampler, parallel=parallel)
            self.seconds["tools"] += waited
            self.seconds["sampling"] += time.perf_counter() - begun - waited
            yield episodes
        finally:
            world.take_back([episode.instance for episode in episodes if episode.instance])

    def _require_a_start(self, episodes: Sequence[Episode], groups: int) -> None:
        """Stop where nothing can be played from the outset. Later, an episode that cannot start is only counted."""
        has_started = any(episode.ending is None for episode in episodes)
        if self.world.is_empty or not self.world.never_starts(groups, has_started=has_started):
            return
        first = episodes[0]
        if first.error is not None:
            raise UsageError(f"No episode can start, since {first.failed_code} fails: {what_happened(first.error)}.")
        require(not first.faults, f"No episode can start. {NO_PROMPT}")
        raise UsageError(
            f"No episode can start: with what reset returns, the prompts fill "
            f"data.max_length={self._max_length} tokens."
        )

    def _completion(
        self, example: Example, prompt: list[int], answer: Answer, environment: object = None
    ) -> Completion:
        message = None
        if isinstance(example.prompt, list) and answer.episode is None:
            message = self.tokeniser.parsed_message(prompt, answer.ids, example.tools)
        return Completion(example, self.tokeniser.stock_ids(prompt), answer, message, environment)

    @contextmanager
    def _rewarding(self) -> Iterator[None]:
        """Get the rewards ready, and time the block."""
        with self._rewards_turn:
            self.load_reward_models()
            with self.seconds.timing("reward"):
                yield


def _sample(prompt: list[int], completion: Completion, reward: RewardResult) -> Sample:
    answer = completion.answer
    sequences = [Tokens.of(prompt, answer.ids)] if answer.episode is None else answer.episode.sequences
    return Sample(sequences, answer.log_probs, answer, reward, completion.example)


def _grouped(items: Sequence[T], seeds: Seeds) -> list[list[T]]:
    remaining = iter(items)
    return [list(islice(remaining, len(own))) for own in seeds]
