"""Render conversations with a model's chat template, each message in the form that this template takes."""

import json
import re
from dataclasses import dataclass, field
from datetime import date
from functools import cache, cached_property
from typing import TYPE_CHECKING

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.pictures.messages import is_marked
from litpolicy.lm.pictures.picture import Picture, as_parts, has_marks, pictures_in, split_at_marks
from litpolicy.lm.pictures.processor import PictureProcessor
from litpolicy.runtime.types import Json, Messages

from .controls import ControlTokens
from .reasoning import ANSWER, FIELDS, QUESTION, THINKING_ON, ReasoningFormat, find_format

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CALL_ID = "call00001"  # some templates insist on nine letters and digits
CALL = {"id": CALL_ID, "type": "function", "function": {"name": "FUNCTION", "arguments": {"key": "ARGUMENT"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": CALL_ID, "name": "FUNCTION"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}, "required": ["key"]}
TOOL = {"type": "function", "function": {"name": "TOOL_NAME", "description": "A", "parameters": _PARAMETERS}}
# These steer `apply_chat_template` itself. A row must not be able to swap the template, for one.
_NOT_VARIABLES = (
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "conversations",
    "max_length",
    "messages",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "self",
    "tokenize",
    "tokenizer_kwargs",
    "tools",
    "truncation",
)


@dataclass(frozen=True)
class Context:
    """What a row gives the template beside its messages."""

    tools: list[Json] | None = None
    variables: Json = field(default_factory=dict)  # they win over the run's


def check_variables(variables: Json, name: str) -> None:
    """Refuse keys that are not variables of a template."""
    reserved = sorted(set(variables) & set(_NOT_VARIABLES))
    require(not reserved, f"{name} is for the template's own variables, and cannot set {listing(reserved)}.")


def with_plain_values(variables: Json) -> Json:
    """Read `true`, `false`, `null` and whole numbers, which a flag for a single variable gives as text."""
    plain = re.compile(r"true|false|null|0|-?[1-9][0-9]{0,17}", re.IGNORECASE)
    return {
        name: json.loads(value.lower()) if isinstance(value, str) and plain.fullmatch(value) else value
        for name, value in variables.items()
    }


@cache
def with_date(template: str, day: date) -> str:
    """Make a chat template's `strftime_now` give the start of a day. A function cannot be passed to it."""
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuUwWxXyYzZ]", template)))
    filters = "".join(f" | replace('{code}', {day.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"


class ChatTemplate:
    """A tokenizer's chat template, with the run's date and variables. What it needs is found by trying it."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", day: date, variables: Json, pictures: PictureProcessor
    ) -> None:
        self.tokenizer = tokenizer
        self.pictures = pictures
        self._takes_parts_from: dict[str, bool] = {}
        self.day = day
        self.variables = variables
        self.source = str(tokenizer.chat_template or "")

    def mentions(self, name: str) -> bool:
        """Whether the template could read a variable or a field of this name."""
        return name in self._words

    @cached_property
    def reasoning(self) -> ReasoningFormat:
        """How the model sets its reasoning apart."""
        return find_format(self._probe, self.source)

    @cached_property
    def controls(self) -> ControlTokens:
        """The tokens that only the template may write."""
        plain_chat = self._probe([QUESTION, ANSWER, QUESTION], False, {})
        return ControlTokens(self.tokenizer, self.source, plain_chat, self.reasoning)

    def render(self, messages: Messages, context: Context, *, answer_next: bool = False) -> str:
        """Render a conversation, with the generation prompt if an answer is to follow.

        Wherever the messages or their context spell a control token, the result has its stand-in. A picture's mark is
        where the template puts that picture.
        """
        require(
            self.source,
            "this is a conversation, but the model's tokenizer has no chat template. Use an instruct model, or give a "
            "Jinja file with model.chat_template.",
        )
        controls = self.controls
        if controls.may_be_in((messages, context.tools, context.variables)):
            messages = [controls.quoted_message(message) for message in messages]
            context = Context(controls.quoted(context.tools), controls.quoted(context.variables))
        fitted = [self._fitted(message) for message in messages]
        try:
            text = self._apply(fitted, answer_next, context)
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"the model's chat template rejects this conversation: {brief(error)}") from error
        with_pictures = [message for message in messages if is_marked(message.get("content"))]
        return self._with_marks(text, with_pictures) if with_pictures else text

    def framed(self, text: str) -> str:
        """Prepare the pictures of a text that no template will frame."""
        if not has_marks(text):
            return text
        require(
            self.pictures.placeholder not in text,
            f"its text has the model's own {self.pictures.placeholder}. Write <image> where a picture belongs.",
        )
        parts = split_at_marks(text)
        return "".join(self.pictures.framed(part.mark) if isinstance(part, Picture) else part for part in parts)

    def try_render(self, messages: Messages, context: Context) -> str:
        """Render a conversation, or return "" if the template rejects it."""
        try:
            return self.render(messages, context)
        except UsageError:
            return ""

    def _apply(self, messages: Messages, answer_next: bool, context: Context) -> str:
        template = with_date(self.tokenizer.get_chat_template(tools=context.tools), self.day)
        options: Json = {"tools": context.tools, "add_generation_prompt": answer_next, "tokenize": False}
        options |= self.variables | context.variables
        return str(self.tokenizer.apply_chat_template(messages, chat_template=template, **options))

    # Messages in the template's own form

    def _fitted(self, message: Json) -> Json:
        if message["role"] == "assistant":
            message = self._with_reasoning(message)
        if message.get("tool_calls") and self._needs_text_arguments:
            message = _with_text_arguments(message)
        if is_marked(message.get("content")):
            if self._takes_picture_parts(message["role"]):
                return {**message, "content": as_parts(message["content"])}
            message = {**message, "content": self.framed(message["content"])}
        return _as_parts(message) if self._needs_parts else message

    def _with_marks(self, text: str, messages: Messages) -> str:
        """Put each picture's mark in place of the placeholder that the template has written for it."""
        as_given = [
            (self._takes_picture_parts(message["role"]), pictures_in(message["content"])) for message in messages
        ]
        marks = [picture.mark for is_part, pictures in as_given if is_part for picture in pictures]
        first, *rest = text.split(self.pictures.placeholder)
        text = first + "".join(mark + following for mark, following in zip(marks, rest, strict=False))
        require(
            len(rest) == len(marks) and len(pictures_in(text)) == sum(len(pictures) for _, pictures in as_given),
            "the model's chat template does not show each of these pictures once. model.chat_template can name one "
            "that does.",
        )
        return text

    def _with_reasoning(self, turn: Json) -> Json:
        """Put a turn's reasoning where the template looks for it."""
        name = self.reasoning.field
        has_field = any(isinstance(turn.get(known), str) and turn[known] for known in FIELDS)
        if not has_field and (name is None or self._reads_reasoning_in_text):
            return turn
        reasoning, bare = self.reasoning.part(turn)
        if reasoning or bare["content"] != turn["content"]:
            return {**bare, name or FIELDS[0]: reasoning}
        return turn

    # What the template needs

    def _probe(self, messages: Messages, answer_next: bool, variables: Json) -> str:
        if self._needs_parts:
            messages = [_as_parts(message) for message in messages]
        return self._attempt(messages, answer_next, variables)

    def _attempt(self, messages: Messages, answer_next: bool, variables: Json) -> str:
        has_calls = any("tool_calls" in message for message in messages)
        try:
            return self._apply(messages, answer_next, Context([TOOL] if has_calls else None, variables))
        except Exception:
            return ""

    def _takes_picture_parts(self, role: str) -> bool:
        """Whether the template places a picture in such a message. If not, it is written into the message's text."""
        if role not in self._takes_parts_from:
            placeholder = self.pictures.placeholder
            shown = {**(RESULT if role == "tool" else {}), "role": role, "content": [{"type": "image"}]}
            others = [_as_parts(other) if self._needs_parts else other for other in (QUESTION, CALLING)]
            chat = {"tool": [*others, shown], "system": [shown, others[0]]}.get(role, [shown])
            self._takes_parts_from[role] = self._attempt(chat, True, {}).count(placeholder) == 1
        return self._takes_parts_from[role]

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source))

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether text must come as a list of parts, as it must for some models that also take images."""
        text = QUESTION["content"]
        return text not in self._attempt([QUESTION], True, {}) and text in self._attempt(
            [_as_parts(QUESTION)], True, {}
        )

    @cached_property
    def _needs_text_arguments(self) -> bool:
        """Whether a call's arguments must come as JSON text, as they must for DeepSeek."""
        if "ARGUMENT" in self._probe([QUESTION, CALLING], False, {}):
            return False
        return "ARGUMENT" in self._probe([QUESTION, _with_text_arguments(CALLING)], False, {})

    @cached_property
    def _reads_reasoning_in_text(self) -> bool:
        """Whether reasoning that is written into a turn's text comes out once, and not after an empty block."""
        form = self.reasoning
        turn = {**ANSWER, "content": f"{form.opening}REASONING{form.closing}ANSWER"}
        written = self._probe([QUESTION, turn], False, THINKING_ON).partition(QUESTION["content"])[2]
        return written.count(form.end) == 1 and "REASONING" in written


def _as_parts(message: Json) -> Json:
    return {**message, "content": [{"type": "text", "text": message["content"] or ""}]}


def _with_text_arguments(turn: Json) -> Json:
    calls = []
    for call in turn["tool_calls"]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": text}})
    return {**turn, "tool_calls": calls}
