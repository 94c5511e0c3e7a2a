"""What a chat template leaves out of a conversation, found by rendering one of the same shape with marked parts."""

from functools import lru_cache
from typing import NamedTuple

from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json, Messages

from .reasoning import FIELDS, QUESTION
from .template import CALL, TOOL, ChatTemplate, Context

OTHER_TEMPLATE = "model.chat_template can name a template that does."
_BOOKKEEPING = ("role", "content", "tool_calls", "tool_call_id", "weight", *FIELDS)
_MESSAGES = {"system": "system message", "user": "user message", "assistant": "earlier turn", "tool": "tool result"}


class _Shape(NamedTuple):
    """A message without its words."""

    role: str
    has_text: bool
    calls: int


def left_out_of_prompt(template: ChatTemplate, messages: Messages, context: Context) -> list[Remark]:
    """List the parts of a prompt that the model never sees."""
    remarks = list(_left_out(template, tuple(map(_shape, messages)), bool(context.tools)))
    for name in context.variables:
        if not template.mentions(name):
            remarks.append(Remark(f"the model's chat template does not read their chat_template_kwargs.{name}"))
    return remarks


def unread_fields(template: ChatTemplate, messages: Messages) -> list[str]:
    """Name the fields of messages that neither we nor the template read."""
    names = dict.fromkeys(
        name for message in messages for name in message if name != "name" or message["role"] != "tool"
    )
    return [f"{name} (of a turn)" for name in names if name not in _BOOKKEEPING and not template.mentions(name)]


def shown_calls(template: ChatTemplate, turn: Json) -> int:
    """Count the tool calls of a turn that the template writes."""
    shape = _shape(turn)
    text = _alone(template, shape)
    if not text:  # it is rejected, and rendering the real one will say why
        return shape.calls
    return sum(_call_name(0, number) in text for number in range(shape.calls))


def shows_text(template: ChatTemplate, turn: Json) -> bool:
    """Whether the template writes a turn's text, which some leave out beside tool calls."""
    shape = _shape(turn)
    text = _alone(template, shape)
    return not shape.has_text or not text or _text(0) in text


def _shape(message: Json) -> _Shape:
    return _Shape(message["role"], bool(message["content"].strip()), len(message.get("tool_calls") or ()))


@lru_cache(maxsize=64)
def _alone(template: ChatTemplate, turn: _Shape) -> str:
    return template.try_render([QUESTION, *_marked((turn,))], Context([TOOL] if turn.calls else None))


@lru_cache(maxsize=1024)
def _left_out(template: ChatTemplate, shapes: tuple[_Shape, ...], has_tools: bool) -> tuple[Remark, ...]:
    text = template.try_render(_marked(shapes), Context([TOOL] if has_tools else None))
    if not text:
        return ()
    parts = []
    if has_tools and "TOOL_NAME" not in text:
        parts.append("list of tools")
    for index, shape in enumerate(shapes):
        # Text beside a call is reasoning to some templates, which drop that from earlier turns by design.
        if shape.has_text and not shape.calls and _text(index) not in text:
            parts.append(_MESSAGES.get(shape.role, "message"))
        if any(_call_name(index, number) not in text for number in range(shape.calls)):
            parts.append("earlier tool call")
    return tuple(_not_shown(part) for part in dict.fromkeys(parts))


def _not_shown(part: str) -> Remark:
    article = "their" if part == "list of tools" else "every"
    return Remark(f"the model's chat template does not show {article} {part}", OTHER_TEMPLATE)


def _marked(shapes: tuple[_Shape, ...]) -> Messages:
    """Make a conversation of some shape, in which each text and each call can be told from all others."""
    messages = []
    unanswered: list[Json] = []
    for index, shape in enumerate(shapes):
        message: Json = {"role": shape.role, "content": _text(index) if shape.has_text else ""}
        if shape.calls:
            message["tool_calls"] = [_call(index, number) for number in range(shape.calls)]
            unanswered = list(message["tool_calls"])
        elif shape.role == "tool" and unanswered:
            call = unanswered.pop(0)
            message |= {"tool_call_id": call["id"], "name": "result"}
        messages.append(message)
    return messages


def _call(index: int, number: int) -> Json:
    function = {"name": "FUNCTION", "arguments": {"key": _call_name(index, number)}}
    return {**CALL, "id": f"c{index:04}{number:04}", "function": function}


def _text(index: int) -> str:
    return f"TEXT{index}X"


def _call_name(index: int, number: int) -> str:
    return f"CALL{index}N{number}X"
