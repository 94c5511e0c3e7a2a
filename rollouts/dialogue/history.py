"""The tokens of an episode so far. What the model sampled keeps its ids, and is never tokenised again."""

from dataclasses import replace
from typing import NamedTuple

from litpolicy.errors import UsageError
from litpolicy.lm.chat.turns import write_turn
from litpolicy.lm.pictures.picture import defused
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.types import Json, Messages


class _RenderedPrefix(NamedTuple):
    """A text that the template has rendered, up to the end of a turn of the model's, and the ids that stand for it."""

    text: str
    ids: list[int]


class History:
    """The prompt of an episode's next turn.

    Where a template renders a longer conversation by appending, so do the ids. Where it rewrites an earlier turn, as
    Qwen3's drops reasoning, the ids fork from the last turn that is unchanged.

    Args:
        prompt: The example's tokens.

    Attributes:
        ids: The tokens from which the model is to go on.
    """

    def __init__(self, tokeniser: Tokeniser, example: Example, prompt: list[int]) -> None:
        self._tokeniser = tokeniser
        self._example = example
        self.is_chat = tokeniser.is_chat(example)
        self.ids = prompt
        self._messages: Messages = []
        self._text = ""
        self._prefixes: list[_RenderedPrefix] = []
        if self.is_chat:
            assert isinstance(example.prompt, list)
            self._messages = example.prompt
            self._text = self._render(self._messages)
        asked = example.asked
        self._is_rendered = isinstance(asked, str) and tokeniser.template.controls.are_spelled_in(asked)

    def extend(self, answer: Answer, message: Json, observations: Messages) -> None:
        """Add a turn, as sampled and as parsed, and its observations. A template's refusal is a `UsageError`."""
        if not self.is_chat:
            written = self.ids + answer.ids
            self.ids = written + self._tokeniser.encode_after(written, "".join(map(self._appended, observations)))
            return
        messages, text = self._with_turn(answer, message, observations)
        self._remember_turn(answer, messages[len(self._messages)], text)
        self._prefixes = [prefix for prefix in self._prefixes if text.startswith(prefix.text)]
        if self._prefixes:
            start = self._prefixes[-1]
            self.ids = start.ids + self._tokeniser.encode_after(start.ids, text[len(start.text) :])
        else:
            self.ids = self._tokeniser.prompt(replace(self._example, prompt=messages))
        self._messages = messages
        self._text = text

    def _appended(self, observation: Json) -> str:
        """Write an observation that follows a string prompt.

        Where that prompt is a chat that was rendered beforehand, the environment has to mark its own turns up too.
        """
        if not self._is_rendered or observation["role"] == "tool":
            observation = self._tokeniser.template.controls.quoted_message(observation)
        return self._tokeniser.template.framed(observation["content"])

    def _with_turn(self, answer: Answer, message: Json, observations: Messages) -> tuple[Messages, str]:
        """Render the longer conversation. Some templates refuse two calls in a turn, or a result without a call."""
        messages = [*self._messages, message, *observations]
        try:
            return messages, self._render(messages)
        except UsageError:
            said = "\n".join(observation["content"] for observation in observations)
            plain = [{"role": "assistant", "content": defused(answer.plain_text)}, {"role": "user", "content": said}]
            messages = [*self._messages, *plain]
            return messages, self._render(messages)

    def _remember_turn(self, answer: Answer, message: Json, text: str) -> None:
        """Let a turn's sampled ids stand for it in a text that shows it as sampled, or with other spacing alone."""
        stops = self._tokeniser.stop_token_ids
        ids = answer.ids[:-1] if answer.ids[-1] in stops else answer.ids  # the template writes the turn's end
        sampled = self._text + defused(self._tokeniser.quoted(self._tokeniser.decode(ids), ids))
        is_unchanged = text.startswith(sampled) and self._is_followed_by_an_end(text[len(sampled) :])
        shown = sampled if is_unchanged else self._as_the_template_writes(message)
        if shown is not None:
            self._prefixes.append(_RenderedPrefix(shown, self.ids + ids))

    def _is_followed_by_an_end(self, rest: str) -> bool:
        """Whether nothing more of the turn comes, such as the closing tag of a call that was cut off."""
        return rest.lstrip().startswith(self._end_markers)

    def _as_the_template_writes(self, message: Json) -> str | None:
        """Render the history with a turn, in the form that is trained, up to the marker that ends the turn."""
        try:
            written = write_turn(self._tokeniser.template, self._messages, message, self._example.context)
        except UsageError:
            return None
        end = max(written.text.rfind(marker) for marker in self._end_markers)
        return written.prompt + (written.text if end < 0 else written.text[:end])

    @property
    def _end_markers(self) -> tuple[str, ...]:
        return tuple(self._tokeniser.decode([token]) for token in self._tokeniser.stop_token_ids) or ("\n",)

    def _render(self, messages: Messages) -> str:
        return self._tokeniser.template.render(messages, self._example.context, answer_next=True)
