"""How a model sets its reasoning apart from its answer, found by trying its chat template."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from litpolicy.runtime.types import Json, Messages

FIELDS = ("reasoning_content", "thinking", "reasoning")  # where a message may hold its reasoning
THINKING_ON = {"enable_thinking": True, "thinking": True}
QUESTION = {"role": "user", "content": "QUESTION"}
ANSWER = {"role": "assistant", "content": "ANSWER"}
_REASONING = "REASONING"
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")

# Renders messages, with or without a generation prompt, under some of the template's variables. "" if it fails.
Probe = Callable[[Messages, bool, Json], str]


@dataclass(frozen=True)
class ReasoningFormat:
    """A turn with reasoning is `opening`, the reasoning, `closing` and the answer.

    Attributes:
        answer_opening: What starts the answer even without reasoning, in a format of channels such as gpt-oss's.
        field: The field of a message from which the template writes the reasoning, if there is one.
        is_native: Whether the template knows this format. Otherwise it is only a habit of the data.
    """

    opening: str
    closing: str
    answer_opening: str = ""
    field: str | None = None
    is_native: bool = True

    @property
    def start(self) -> str:
        """The marker that starts the reasoning."""
        return self.opening.strip()

    @property
    def end(self) -> str:
        """The marker that ends it."""
        marker = _MARKER.search(self.closing)
        return self.closing.strip() if marker is None else marker[0]

    def is_open(self, prompt: str) -> bool:
        """Whether a prompt has started the reasoning for the model."""
        return prompt.rstrip().endswith(self.start)

    def is_closed(self, prompt: str) -> bool:
        """Whether a prompt has ended it, as it does where thinking is switched off."""
        return self.is_native and not self.answer_opening and prompt.rstrip().endswith(self.end)

    def split(self, prompt: str, text: str) -> tuple[str, str] | None:
        """Part a text into reasoning and answer. One that ends inside its reasoning has an empty answer.

        Returns None for a text that is not in this format.
        """
        opens = text.lstrip().startswith(self.start)
        is_inside = opens or self.is_open(prompt)
        if opens:
            text = text.lstrip().removeprefix(self.start)
        reasoning, closed, answer = text.partition(self.end)
        if self.answer_opening:
            _, found, answer = text.rpartition(self.answer_opening)
            if is_inside:
                return reasoning.strip(), answer if found else ""
            if found:
                return "", answer
            return ("", "") if self.start.startswith(text.lstrip()) else None
        if is_inside or (closed and self.is_native):
            return reasoning.strip(), answer.lstrip()
        return None

    def part(self, turn: Json) -> tuple[str, Json]:
        """Take a turn's reasoning out of its fields, or out of its text where that is in the model's own format."""
        reasoning = next((turn[name] for name in FIELDS if isinstance(turn.get(name), str) and turn[name]), "")
        bare = {key: value for key, value in turn.items() if key not in FIELDS}
        if not reasoning and self.is_native and not self.answer_opening:
            reasoning, bare["content"] = self.split("", turn["content"]) or ("", turn["content"])
        return reasoning, bare


THINK_TAGS = ReasoningFormat("<think>\n", "\n</think>\n\n")
# Some templates only strip reasoning from earlier turns, so that no rendering shows its format.
_NEVER_RENDERED = (THINK_TAGS, ReasoningFormat("<|channel>thought\n", "\n<channel|>"))


def find_format(probe: Probe, source: str) -> ReasoningFormat:
    """Find the format of the template that `probe` renders, and whose Jinja text is `source`."""
    for field in FIELDS:
        found = _rendered_format(probe, field)
        if found is not None:
            return found
    prompt = probe([QUESTION], True, THINKING_ON)
    for known in _NEVER_RENDERED:
        if known.end in source or known.is_open(prompt):
            return known
    return replace(THINK_TAGS, is_native=False)


def _rendered_format(probe: Probe, field: str) -> ReasoningFormat | None:
    prompt = probe([QUESTION], True, THINKING_ON)
    whole = probe([QUESTION, {**ANSWER, field: _REASONING}], False, THINKING_ON)
    before, _, after = whole.rpartition(_REASONING)
    closing, has_answer, _ = after.partition(ANSWER["content"])
    if not before or not has_answer:
        return None
    opening = before.removeprefix(prompt)
    if opening == before or not opening.strip():  # the prompt itself starts the reasoning
        starts = [marker.start() for marker in _MARKER.finditer(before)]
        opening = before[starts[-1] :] if starts else ""
    if not opening.strip() or not closing.strip():
        return None
    found = ReasoningFormat(opening, closing, field=field)
    rest = closing.partition(found.end)[2].strip()
    plain = probe([QUESTION, ANSWER], False, THINKING_ON).rpartition(ANSWER["content"])[0]
    without_reasoning = plain.removeprefix(prompt).strip()
    is_shared = without_reasoning and rest.endswith(without_reasoning)
    return replace(found, answer_opening=without_reasoning if is_shared else rest)
