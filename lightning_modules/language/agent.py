"""Have an algorithm's model play episodes: in training, in evaluation and in `predict`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import UsageError, require
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer, Stops
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts import loop
from litpolicy.rollouts.agents.world import AgentSettings, World
from litpolicy.rollouts.dialogue.replies import ReplyReader
from litpolicy.rollouts.episode import NO_PROMPT, Episode
from litpolicy.rollouts.rewards.runner import Completion
from litpolicy.rollouts.user_code.guard import what_happened
from litpolicy.rollouts.user_code.importing import Importer
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.seeds import derive_seed

FAILED_STARTS = 3  # rows, before any has started, that show an environment to be broken


@dataclass(frozen=True)
class Start:
    """One episode to play."""

    example: Example
    seed: int | None  # of its draws; None means greedy
    reset_seed: int  # for an environment that asks for one. A group's episodes share it.


class Agent:
    """A language model in a world of tools and environments.

    Args:
        context: The most tokens in an episode.

    Attributes:
        waited: The seconds that the latest `playing` spent on tools and environments.
    """

    def __init__(self, lm: LanguageModel, world: World, context: int) -> None:
        self.lm = lm
        self.world = world
        self.context = context
        self.waited = 0.0
        self._has_started_one = False
        self._failed_starts = 0
        if world.has_tools:
            ReplyReader(lm.tokeniser).require_tools()

    @contextmanager
    def playing(self, starts: Sequence[Start], stops: Stops, sampling: Sampling) -> Iterator[list[Completion]]:
        """Play episodes. Their environments stay as the episodes left them until the block ends."""
        reader = ReplyReader(self.lm.tokeniser)
        games = [Episode(self.world, reader, start.example, self.context) for start in starts]
        parallel = self.world.settings.parallel_tools
        try:
            begun = time.perf_counter()
            loop.start(games, [start.reset_seed for start in starts], parallel=parallel)
            self.waited = time.perf_counter() - begun
            self._require_a_start(games, len({start.reset_seed for start in starts}))
            with self.lm.taking_turns(stops, sampling, self.context) as sample:
                self.waited += loop.play(games, [start.seed for start in starts], sample, parallel=parallel)
            yield [_completion(game) for game in games]
        finally:
            self.world.take_back()

    def play_greedily(self, examples: Sequence[Example | None], stops: Stops, seed: int) -> list[Answer | None]:
        """Play one episode for each row, without rewards."""
        starts = [Start(example, None, reset_seed(seed, example)) for example in examples if example is not None]
        with self.playing(starts, stops, Sampling()) as completions:
            answers = [completion.answer for completion in completions]
        warn_of_faults(answers, self.lm.warnings)
        played = iter(answers)
        return [None if example is None else next(played) for example in examples]

    def _require_a_start(self, games: Sequence[Episode], groups: int) -> None:
        """Stop where nothing can be played from the outset. Later, an episode that cannot start is only counted."""
        self._has_started_one = self._has_started_one or any(game.ending is None for game in games)
        self._failed_starts += groups
        if self._has_started_one or self._failed_starts < FAILED_STARTS:
            return
        error = games[0].error
        if error is not None:
            raise UsageError(f"No episode can start, since {games[0].failed_code} fails: {what_happened(error)}.")
        require(not games[0].faults, f"No episode can start. {NO_PROMPT}")
        raise UsageError(
            f"No episode can start: with what reset returns, the prompts fill data.max_length={self.context} tokens."
        )


def find_agent(settings: AgentSettings, lm: LanguageModel, data: TextRows, importer: Importer) -> Agent | None:
    """Make the agent that the settings or the task ask for. Without tools or an environment, there is none."""
    own = data.environment_factory()
    if own is not None:
        require(not settings.has_environment, f"{type(data).__name__} brings its own environment. Unset the model's.")
        settings = replace(settings, environment_factory=own, max_turns=settings.max_turns or data.max_turns)
    if not settings.tools and not settings.has_environment:
        if settings.max_turns is not None:
            lm.warnings.add("model.max_turns has no effect without tools or an environment.")
        return None
    return Agent(lm, World(settings, importer), data.length_limit(lm.source.max_positions).tokens)


def reset_seed(seed: int, example: Example) -> int:
    """Seed a row's environment, the same at every evaluation."""
    return derive_seed(seed, "reset", repr(example.columns))


def _completion(game: Episode) -> Completion:
    environment = None if game.instance is None else game.instance.environment
    return Completion(game.example, game.prompt, game.answer(), environment=environment)


def warn_of_faults(answers: Iterable[Answer], warnings: Warnings) -> None:
    """Warn once for each way in which each tool fails, and once of each limit that has cost the model something."""
    for episode in filter(None, (answer.episode for answer in answers)):
        for fault in episode.faults:
            if not any(warning.startswith(fault.partition(" at ")[0]) for warning in warnings):
                warnings.add(f"{fault} The run goes on, and counts these in failed_calls or ended/error.")
        if episode.metrics["cut_observations"]:
            warnings.add("Some observations are cut to model.max_observation_length characters (cut_observations).")
        if episode.ending == "context":
            warnings.add(
                "Some episodes fill data.max_length tokens (ended/context), and rank below those that finish. Raise "
                "that, or set model.max_turns."
            )
