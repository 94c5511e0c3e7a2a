"""From text and conversations to tokens, with exactly the prompt ids that inference will see."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING

from litpolicy.errors import require
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Array, Json
from litpolicy.runtime.types import Messages as Messages

from .chat.controls import any_of
from .chat.encoding import TextEncoder, within_a_text
from .chat.endings import Endings, find_endings, find_written_ending
from .chat.long_chats import TURNS_AT_ONCE, stitched_turns
from .chat.reasoning import THINK_TAGS
from .chat.template import ChatTemplate, Context
from .chat.tokenizer_state import tokenizer_state
from .chat.turns import WrittenTurn, write_turn
from .packing import Tokens, joined_turns
from .pictures.picture import FIRST_PICTURE_TOKEN, Picture, defused
from .pictures.processor import PictureProcessor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROMPT_TAIL = 32  # tokens enough to hold the marker that starts the reasoning


@dataclass(frozen=True)
class Example:
    """A prompt, perhaps a completion, and any other columns. Plain text has a completion and no prompt."""

    prompt: str | Messages | None
    completion: str | Messages | None = None
    tools: list[Json] | None = None
    learn_prompt_turns: bool = False  # whether assistant turns within the prompt are demonstrations too
    plain_prompt: str | None = None  # stands in for a message prompt where the tokenizer has no template
    columns: Json = field(default_factory=dict)
    template_variables: Json = field(default_factory=dict)  # the row's `chat_template_kwargs`
    is_bad: bool = False  # whether the completion is labelled as one not to imitate
    unclear_marks: list[str] = field(default_factory=list)  # fields that may mean that a turn is not to be trained
    answers: list[str | Messages] = field(default_factory=list)  # that are compared
    pairs: list[list[int]] = field(default_factory=list)  # each the index of a better answer, and of a worse one
    has_sides: bool = False  # whether the row calls its two answers chosen and rejected
    margin: float = 0.0  # by which a reward model is to score the better answer higher
    pictures: list[Picture] = field(default_factory=list)  # one for each mark in its texts, in order

    @property
    def context(self) -> Context:
        """What the chat template is given beside the messages."""
        return Context(self.tools, self.template_variables)

    @property
    def asked(self) -> str | Messages | None:
        """What the model is to go on from: the prompt, or for plain text the text itself."""
        return self.completion if self.prompt is None else self.prompt


def is_demonstration(message: Json) -> bool:
    """Whether a turn is one to learn: the assistant's, unless it has OpenAI's `weight` of 0."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


class Tokeniser:
    """A tokenizer, its chat template and its stop tokens.

    Args:
        day: What a template that prints today's date is told. Unset: today.
        template_variables: For the chat template. A row's own win.
        max_positions: The model's limit. A text far beyond it is tokenised only to some way past it. A method's
            `most` is a lower limit of the same kind.
        pictures: The model's processor. Unset, pictures are refused.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_token_ids: list[int],
        day: date | None = None,
        template_variables: Json | None = None,
        max_positions: int | None = None,
        pictures: PictureProcessor | None = None,
    ) -> None:
        self.pictures = pictures or PictureProcessor(tokenizer.name_or_path, None, tokenizer, {})
        self.max_positions = max_positions
        self.tokenizer = tokenizer
        self._own_stops = stop_token_ids
        self.day = day or date.today()
        self.template = ChatTemplate(tokenizer, self.day, template_variables or {}, self.pictures)

    @property
    def prints_the_date(self) -> bool:
        """Whether the template asks for the day."""
        return "strftime_now" in str(self.tokenizer.chat_template)

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The model's own, and the token that ends a turn in its template, which a base model's config omits."""
        stops = [*self._own_stops, self._endings.answer, self._endings.call]
        return [token for token in dict.fromkeys(stops) if token is not None]

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the tokens of some text might."""
        day = self.day if self.prints_the_date else None
        parts = tokenizer_state(self.tokenizer), self._own_stops, self._start, day, self.template.variables
        return hashlib.sha256(repr((parts, self.pictures.key)).encode()).hexdigest()

    def decode(self, ids: Sequence[int] | Array, *, special: bool = True) -> str:
        """Return the text of some tokens, with or without the special ones."""
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(self.stock_ids(ids), **options))

    def decode_briefly(self, ids: Sequence[int]) -> str:
        """Return the text of some tokens, with one placeholder for each run of a picture's."""
        pairs = pairwise([0, *ids])
        return self.decode([token for before, token in pairs if token < FIRST_PICTURE_TOKEN or token != before])

    def stock_ids(self, ids: Sequence[int] | Array) -> list[int]:
        """Return tokens as the model's own processor gives them, with one placeholder for all pictures."""
        return [int(token) if token < FIRST_PICTURE_TOKEN else self.pictures.token_id for token in ids]

    def quoted(self, text: str, ids: list[int]) -> str:
        """In the text of some tokens, put stand-ins for the control tokens that are only spelled there."""
        return self.template.controls.quoted_where_spelled(text, ids, self.decode)

    def prompt(self, example: Example, most: int | None = None) -> list[int]:
        """Return the ids from which the model is to go on."""
        prompt = self._prompt_of(example)
        if isinstance(prompt, list):
            return self._encode(self.template.render(prompt, example.context, answer_next=True), most)
        return self._encode_plain(str(example.completion) if prompt is None else prompt, most)

    def encode_after(self, ids: list[int], text: str) -> list[int]:
        """Tokenise a text that follows some tokens, which stay as they are."""
        if not text:
            return []
        tail = defused(self.quoted(self.decode(ids[-PROMPT_TAIL:]), ids[-PROMPT_TAIL:]))
        return self._continuation(self._encode(tail), self._encode(tail + text), text)

    def is_chat(self, example: Example) -> bool:
        """Whether a row goes through the chat template."""
        return isinstance(self._prompt_of(example), list)

    def demonstration(
        self, example: Example, remarks: list[Remark] | None = None, most: int | None = None
    ) -> list[Tokens]:
        """Return the sequences to learn from: one, unless the template rewrites earlier turns.

        Whatever is not trained as the row has it is added to `remarks`.
        """
        prompt = self._prompt_of(example)
        completion = example.completion
        if not isinstance(prompt, list):
            text = self._text_of(completion[0]) if isinstance(completion, list) else completion or ""
            start = self._encode_plain(prompt or "", most)
            answer = self._continuation(start, self._encode_plain((prompt or "") + text, most), text, most)
            return [Tokens.of(start, self._stopped(answer))]
        assert not isinstance(completion, str)
        messages = prompt + (completion or [])
        first = 1 if example.learn_prompt_turns else len(prompt)
        places = [place for place in range(first, len(messages)) if is_demonstration(messages[place])]
        remark_at = {}

        def write(exchange: Messages, place: int) -> Tokens:
            """Tokenise a turn in the context that the model would have had when writing it."""
            written = write_turn(self.template, exchange[:-1], exchange[-1], example.context)
            remark_at[place] = written.remark
            return self._turn(written, most, has_calls=bool(exchange[-1].get("tool_calls")))

        sequences = stitched_turns(messages, places, write) if len(places) > 2 * TURNS_AT_ONCE else None
        if sequences is None:
            sequences = joined_turns(write(messages[: place + 1], place) for place in places)
        if remarks is not None:
            remarks += filter(None, remark_at.values())
        return sequences

    def exchange(self, example: Example) -> list[int]:
        """Return the ids of a prompt and its completion as one finished text, which is what a classifier reads."""
        prompt = self._prompt_of(example)
        completion = example.completion or ""
        if isinstance(prompt, list):
            turns = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
            return self._encode(self.template.render(prompt + turns, example.context))
        text = completion if isinstance(completion, str) else self._text_of(completion[-1])
        ids = self._encode_plain((prompt or "") + text)
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def framed(self, text: str) -> list[int]:
        """Tokenise a plain text between all that the tokenizer puts around one, such as BERT's [CLS] and [SEP]."""
        end: list[int] = self.tokenizer("a")["input_ids"][len(self._start) + len(self._encode("a")) :]
        return self._start + self._encode(text) + end

    def parted(self, prompt: list[int], text: str) -> tuple[str, str] | None:
        """Part an answer's text, special tokens included, into its reasoning and the final answer, both without them.

        What the answer only spells stays, if the text is `quoted`.
        Returns None for an answer that has no reasoning and no markers of its format.
        """
        tail = self.decode(prompt[-PROMPT_TAIL:])
        form = self.template.reasoning
        parts = form.split(tail, text)
        if form.start != THINK_TAGS.start:  # its data may have taught it the commonest tags all the same
            reasoning, answer = parts or ("", text)
            if not reasoning and (THINK_TAGS.is_open(tail) or answer.lstrip().startswith(THINK_TAGS.start)):
                parts = THINK_TAGS.split(tail, answer)
        if parts is None:
            return None
        reasoning, answer = map(self.without_special_tokens, parts)
        return reasoning, self.without_ending(answer)

    def without_special_tokens(self, text: str) -> str:
        """Remove the special tokens from a decoded text, and write out its stand-ins."""
        return self.template.controls.unquoted(self._special_tokens.sub("", text))

    def without_ending(self, text: str) -> str:
        """Cut an answer at the marker that ends a turn, where that is no special token and so is left in the text."""
        ending = self._written_ending
        return text.partition(ending)[0].removesuffix(ending.rstrip()) if ending else text

    def parsed_message(self, prompt: list[int], answer: list[int], tools: list[Json] | None) -> Json | None:
        """Parse an answer with the tokenizer's own response template. None if it has none, or if that fails."""
        if getattr(self.tokenizer, "response_template", None) is None:
            return None
        try:
            parsed = self.tokenizer.parse_response(
                answer, prefix=self.stock_ids(prompt), tools=[*tools] if tools else None
            )
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        if not isinstance(parsed, dict):
            return None
        content = parsed.get("content") or ""
        return {**parsed, "content": self.without_ending(content.removesuffix(str(self.tokenizer.eos_token)))}

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return any_of([token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special])

    def _prompt_of(self, example: Example) -> str | Messages | None:
        is_plain = example.plain_prompt is not None and not self.tokenizer.chat_template
        return self.template.controls.quoted(example.plain_prompt) if is_plain else example.prompt

    def _text_of(self, message: Json) -> str:
        """Return the text of a message that goes through no template."""
        return self.template.controls.quoted(str(message["content"]))

    def _turn(self, written: WrittenTurn, most: int | None, *, has_calls: bool) -> Tokens:
        prompt = self._encode(written.prompt, most)
        answer = self._continuation(prompt, self._encode(written.prompt + written.text, most), written.text, most)
        ending = self._endings.call if has_calls else self._endings.answer
        ends = [index for index, token in enumerate(answer) if token == ending]
        if not ends:
            ends = [index for index, token in enumerate(answer) if token in self.stop_token_ids]
        if ends:  # whatever the template puts after the token that ends the turn is never generated
            return Tokens.of(prompt, answer[: ends[-1] + 1])
        return Tokens.of(prompt, self._stopped(answer) if ending is None else [*answer, ending])

    def _continuation(self, prompt: list[int], whole: list[int], text: str, most: int | None = None) -> list[int]:
        """Tokenise `text` after a prompt that must keep its own, even where the two would merge."""
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        alone = self._encode(text, most)
        if self.decode(prompt + alone) == self.decode(whole):
            return alone
        return within_a_text(partial(self._encode, most=most), text)

    def _stopped(self, ids: list[int]) -> list[int]:
        require(self._own_stops, "the tokenizer has no end-of-text token, so the model could never learn to stop.")
        return ids if ids and ids[-1] in self.stop_token_ids else [*ids, self._own_stops[0]]

    @cached_property
    def _encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.template.controls, self.pictures)

    def _encode(self, text: str, most: int | None = None) -> list[int]:
        return self._encoder(text, most or self.max_positions)

    def _encode_plain(self, text: str, most: int | None = None) -> list[int]:
        ids = self._encode(self.template.framed(text), most)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before a plain text, such as BOS. A template writes its own."""
        marked: list[int] = self.tokenizer("a")["input_ids"]
        return marked[: marked.index(self._encode("a")[0])]

    @cached_property
    def _endings(self) -> Endings:
        return find_endings(self.template, self._encode, self._own_stops)

    @cached_property
    def _written_ending(self) -> str:
        return find_written_ending(self.template, self._encode)
