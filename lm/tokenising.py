"""From text and conversations to tokens, with exactly the prompt ids that inference will see."""

import hashlib
import re
from dataclasses import dataclass, field
from datetime import date
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Array, Json

from .packing import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = list[Json]


@dataclass(frozen=True)
class Example:
    """A prompt, perhaps a completion, and any other columns. Plain text has a completion and no prompt."""

    prompt: str | Messages | None
    completion: str | Messages | None = None
    tools: list[Json] | None = None
    learn_prompt_turns: bool = False  # whether assistant turns within the prompt are demonstrations too
    plain_prompt: str | None = None  # stands in for a message prompt where the tokenizer has no template
    columns: Json = field(default_factory=dict)

    @property
    def asked(self) -> str | Messages | None:
        """What the model is to go on from: the prompt, or for plain text the text itself."""
        return self.completion if self.prompt is None else self.prompt


def is_demonstration(message: Json) -> bool:
    """Whether a turn is one to learn: the assistant's, unless it has OpenAI's `weight` of 0."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


@cache
def with_date(template: str, day: date) -> str:
    """Make a chat template's `strftime_now` give the start of a day. A function cannot be passed to it."""
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuUwWxXyYzZ]", template)))
    filters = "".join(f" | replace('{code}', {day.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"


class Tokeniser:
    """A tokenizer, its chat template and its stop tokens.

    Args:
        day: What a template that prints today's date is told. Unset: today.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stop_token_ids: list[int], day: date | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self._own_stops = stop_token_ids
        self.day = day or date.today()

    @property
    def prints_the_date(self) -> bool:
        """Whether the template asks for the day."""
        return "strftime_now" in str(self.tokenizer.chat_template)

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The model's own, and the token that ends a turn in its template, which a base model's config omits."""
        return list(dict.fromkeys([*self._own_stops, *self._turn_end]))

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the tokens of some text might."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(self.tokenizer.get_vocab().items()))
        day = self.day if self.prints_the_date else None
        parts = rules, self.tokenizer.chat_template, self._own_stops, self._start, day
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def decode(self, ids: list[int] | Array, *, special: bool = True) -> str:
        """Return the text of some tokens, with or without the special ones."""
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode([int(token) for token in ids], **options))

    def prompt(self, example: Example) -> list[int]:
        """Return the ids from which the model is to go on."""
        prompt = self._prompt_of(example)
        if isinstance(prompt, list):
            return self._encode(self._render(prompt, example.tools, answer_next=True))
        return self._encode_plain(str(example.completion) if prompt is None else prompt)

    def demonstration(self, example: Example) -> list[Tokens]:
        """Return the sequences to learn from: one, unless the template rewrites earlier turns."""
        prompt = self._prompt_of(example)
        completion = example.completion
        if not isinstance(prompt, list):
            text = completion[0]["content"] if isinstance(completion, list) else completion or ""
            start = self._encode_plain(prompt or "")
            answer = self._continuation(start, self._encode_plain((prompt or "") + text), text)
            return [Tokens.of(start, self._stopped(answer))]
        assert not isinstance(completion, str)
        messages = prompt + (completion or [])
        sequences: list[Tokens] = []
        for turn in range(1 if example.learn_prompt_turns else len(prompt), len(messages)):
            if is_demonstration(messages[turn]):
                # Each turn is learned in the context that the model would have had when writing it.
                tokens = self._turn(messages[: turn + 1], example.tools)
                earlier = sequences[-1].ids if sequences else None
                if earlier is not None and np.array_equal(earlier, tokens.ids[: len(earlier)]):
                    tokens.is_target[: len(earlier)] |= sequences.pop().is_target
                sequences.append(tokens)
        return sequences

    def _prompt_of(self, example: Example) -> str | Messages | None:
        return example.plain_prompt if example.plain_prompt and not self.tokenizer.chat_template else example.prompt

    def _turn(self, messages: Messages, tools: list[Json] | None) -> Tokens:
        before = self._render(messages[:-1], tools, answer_next=True)
        whole = self._render(messages, tools)
        require(
            whole.startswith(before),
            "the chat template opens an answer in one way for training and in another for inference, so the answer "
            "cannot be located. Give a consistent template with model.chat_template.",
        )
        prompt = self._encode(before)
        answer = self._continuation(prompt, self._encode(whole), whole[len(before) :])
        ends = [index for index, token in enumerate(answer) if token in self._turn_end]
        if not ends:  # a tool call may end in another stop token
            ends = [index for index, token in enumerate(answer) if token in self._own_stops]
        # Whatever the template puts after the token that ends the turn is never generated.
        return Tokens.of(prompt, answer[: ends[-1] + 1] if ends else self._stopped(answer))

    def _continuation(self, prompt: list[int], whole: list[int], text: str) -> list[int]:
        """Tokenise `text` after a prompt that must keep its own, even where the two would merge."""
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        alone = self._encode(text)
        if self.decode(prompt + alone) != self.decode(whole):  # SentencePiece opens a text with a space
            for anchor in ("\n", "§"):
                before = self._encode(anchor)
                anchored = self._encode(anchor + text)
                if anchored[: len(before)] == before:
                    return anchored[len(before) :]
        return alone

    def _stopped(self, ids: list[int]) -> list[int]:
        require(self._own_stops, "the tokenizer has no end-of-text token, so the model could never learn to stop.")
        return ids if ids and ids[-1] in self.stop_token_ids else [*ids, self._own_stops[0]]

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._encode(text)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before a plain text, such as BOS. A template writes its own."""
        marked: list[int] = self.tokenizer("a")["input_ids"]
        return marked[: marked.index(self._encode("a")[0])]

    @cached_property
    def _turn_end(self) -> list[int]:
        marker = "ANSWER"
        try:
            text = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": marker}], None)
        except UsageError:
            return []
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return [token for token in self._encode(text.rpartition(marker)[2]) if token in special][:1]

    def _render(self, messages: Messages, tools: list[Json] | None, *, answer_next: bool = False) -> str:
        require(
            self.tokenizer.chat_template,
            "this is a conversation, but the model's tokenizer has no chat template. Use an instruct model, or give a "
            "Jinja file with model.chat_template.",
        )
        try:
            options: Json = {"tools": tools, "add_generation_prompt": answer_next, "tokenize": False}
            template = with_date(self.tokenizer.get_chat_template(tools=tools), self.day)
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"the model's chat template rejects this conversation: {brief(error)}") from error
