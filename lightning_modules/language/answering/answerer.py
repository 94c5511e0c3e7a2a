"""Answer prompts that are no rows of any data: those of `generate` and of `chat`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from litpolicy.data.text.sources import at_place
from litpolicy.errors import UsageError, require
from litpolicy.lm.engine import evaluating
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.sampling.requests import Answer
from litpolicy.rollouts.agents.world import World
from litpolicy.rollouts.collector import Collector, CollectorSettings
from litpolicy.rollouts.samplers.protocol import Sampler
from litpolicy.runtime.types import Messages

from .answers import at_temperature, check_samples, write_answers
from .prompting import Prompting

NEEDS_ROWS = "This run's episodes are played in an environment, which starts from a row of data. Use predict."


class NoRoomError(UsageError):
    """A prompt fills the model's context."""


@dataclass(frozen=True)
class Answerer:
    """Writes with a loaded model, under a run's settings and with its tools."""

    lm: LanguageModel
    sampler: Sampler
    world: World
    settings: CollectorSettings
    prompting: Prompting

    def __post_init__(self) -> None:
        require(not self.world.pools and not self.prompting.has_environment, NEEDS_ROWS)

    @property
    def takes_chats(self) -> bool:
        """Whether the model was trained on conversations, and not on plain prompts."""
        return self.prompting.takes_chats(self.lm.tokeniser)

    def changed(
        self, *, temperature: float | None = None, max_new_tokens: int | None = None, seed: int | None = None
    ) -> "Answerer":
        """Return an answerer that has those of these settings which are given."""
        settings = self.settings
        if temperature is not None:
            settings = replace(settings, sampling=at_temperature(settings.sampling, temperature))
        if max_new_tokens is not None:
            require(max_new_tokens >= 1, "max_new_tokens must be at least 1.")
            if self.lm.grammar is not None:
                self.lm.grammar.require_room(max_new_tokens)
            settings = replace(settings, max_new_tokens=max_new_tokens)
        return replace(self, settings=settings if seed is None else replace(settings, seed=seed))

    def answer(self, prompts: Sequence[str | Messages], samples: int | None) -> list[list[Answer]]:
        """Write some sampled answers to each prompt, or else the greedy one. All processes call this together."""
        check_samples(samples)
        lm = self.lm
        limit = self.settings.max_length or lm.tokeniser.max_positions
        examples = {}
        for number, prompt in enumerate(prompts):
            name = "The prompt" if len(prompts) == 1 else f"Prompt {number}"
            with at_place(name):
                examples[number] = self.prompting.example(prompt, lm.tokeniser)
                length = len(lm.tokeniser.prompt(self.world.schemas.shown_in(examples[number])))
            if limit is not None and length >= limit:
                raise NoRoomError(f"{name} fills the context of {limit:,} tokens, and leaves no room for an answer.")
        collector = Collector(self.sampler, lm.tokeniser, (), self.world, self.settings)
        with lm.whole(), evaluating(lm.network), torch.no_grad():
            answers = write_answers(collector, examples, samples, lm.warnings)
        lm.engine.plain()  # the user may call the model next
        return [[answer or Answer("", "", stopped=False) for answer in group] for group in answers.values()]

    def as_messages(self, answer: Answer) -> Messages:
        """Turn an answer into what it adds to a conversation."""
        if answer.episode is not None:
            return answer.episode.messages
        is_native = self.lm.tokeniser.template.reasoning.is_native  # such a template leaves earlier reasoning out
        return [{"role": "assistant", "content": answer.final_answer if is_native else answer.plain_text}]
