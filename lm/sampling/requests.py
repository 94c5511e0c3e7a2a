"""What is asked of the sampler, and what comes back."""

from dataclasses import dataclass, field

from litpolicy.lm.packing import Tokens
from litpolicy.lm.pictures.picture import Picture
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.types import Messages, Metrics


@dataclass(frozen=True)
class Request:
    """One answer to write. Without a seed it is greedy."""

    prompt: list[int]
    seed: int | None = None


@dataclass(frozen=True)
class Stops:
    """Where an answer ends."""

    max_new_tokens: int
    token_ids: list[int]
    strings: list[str]

    def reached(self, ids: list[int], tokeniser: Tokeniser) -> bool:
        """Whether the newest token ends the answer."""
        if ids[-1] in self.token_ids:
            return True
        if not self.strings:
            return False
        # A token holds at least a byte. The margin covers the space that a decoder drops at the start.
        longest = max(len(string.encode()) for string in self.strings)
        tail = tokeniser.decode(ids[-longest - 4 :])
        return any(string in tail for string in self.strings)

    def text(self, ids: list[int], tokeniser: Tokeniser, *, special: bool) -> str:
        """Decode an answer: without its stop token, and up to the end of its stop string."""
        if ids and ids[-1] in self.token_ids:
            ids = ids[:-1]
        text = tokeniser.decode(ids, special=special)
        ends = [text.index(string) + len(string) for string in self.strings if string in text]
        text = text[: min(ends, default=None)]
        return text if special else tokeniser.without_ending(text)


@dataclass(frozen=True)
class Trajectory:
    """What an answer of many turns has beside its text. Only `prompt`, `sequences` and `marked` are not for users."""

    prompt: list[int]  # of the first turn
    added_text: str  # what an environment added to the row's prompt
    added_pictures: list[Picture]  # one for each picture in that
    sequences: list[Tokens]  # with the sampled tokens as targets: one sequence, and one more for each fork
    turn_lengths: list[int]  # the sampled tokens of each turn
    step_rewards: list[float]  # for each turn
    messages: Messages  # all that follows the prompt; one with a picture is a list of parts
    ending: str
    faults: list[str]  # what went wrong in a tool or the environment
    metrics: Metrics
    pictures: list[Picture]  # one for each picture in `messages`
    marked: str | Messages  # what follows the prompt, in the prompt's form and with marks, for a reward model


@dataclass(frozen=True)
class Answer:
    """What the model wrote. For an episode, `text` and `ids` are all that follows the prompt, observations too."""

    text: str
    plain_text: str  # without special tokens, as in a reward's `completions`
    stopped: bool  # by itself, not by running out of tokens
    ids: list[int] = field(default_factory=list)  # the stop token included; a picture has the model's own placeholders
    log_probs: list[float] = field(default_factory=list)  # at the temperature, before top-k and top-p
    entropy: float = 0.0  # summed over the tokens
    parts: tuple[str, str] | None = None  # the reasoning and what follows it, where the two are set apart
    episode: Trajectory | None = None  # None for an answer that had no tools and no environment
    update: int = 0  # how many updates the weights that wrote it had had; in an episode, those of its first turn

    @property
    def reasoning(self) -> str:
        """The reasoning without its markers, or ""."""
        return "" if self.parts is None else self.parts[0]

    @property
    def final_answer(self) -> str:
        """The plain text after any reasoning. It is empty if the answer ends within its reasoning."""
        return self.plain_text if self.parts is None else self.parts[1]
