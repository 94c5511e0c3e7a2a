"""Conversations, from each common layout into the messages that chat templates take."""

import json
import math
from collections.abc import Callable, Collection
from typing import Any

from litpolicy.data.readers.records import structured, unpadded
from litpolicy.errors import UsageError, brief, require
from litpolicy.lm.chat.reasoning import FIELDS as REASONING_FIELDS
from litpolicy.runtime.types import Json, Messages

from .marks import TURN_WEIGHTS, as_number, turn_weight
from .media import holds_media, is_media_part
from .tools import read_calls

SPEAKERS = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls"), "call"),  # a turn that holds only calls
}
SPEAKER_FIELDS = ("role", "from", "speaker")
_TEXTS = ("content", "value", "text", "parts")
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")


class MessageReader:
    """Reads the conversations of one row.

    Args:
        weight: The field that `data.columns.weight` names.
        ignored: Fields that say nothing about training.
        as_text_parts: Turns the pictures in a message's content into text.

    Attributes:
        unclear_marks: Fields of the assistant's turns that may or may not mean "do not train this".
        has_seen_weight_field: Whether a turn had the field that `weight` names.
    """

    def __init__(self, weight: str | None, ignored: Collection[str], as_text_parts: Callable[[Any], Any]) -> None:
        self._as_text_parts = as_text_parts
        self._weight_fields = [name for name in (weight, *TURN_WEIGHTS) if name and name not in ignored]
        self._mapped_weight = weight
        self._ignored = ignored
        self.has_seen_weight_field = False
        self.unclear_marks: list[str] = []

    def read(self, cell: object) -> Messages:
        """Read a list of turns, or one turn."""
        turns = structured(cell)
        turns = [structured(turn) for turn in turns] if isinstance(turns, list) else [turns]
        require(all(isinstance(turn, dict) for turn in turns), "messages must be a list of objects.")
        # No writer gives a user's turn `tool_calls`, but a table does: it pads every object with the others' keys.
        is_padded = any(turn.get("role") == "user" and turn.get("tool_calls", ()) is None for turn in turns)
        messages: Messages = []
        for turn in unpadded(turns, every_object=is_padded):
            self._add(messages, {key: value for key, value in turn.items() if value is not None})
        return messages

    def _add(self, messages: Messages, fields: Json) -> None:
        speaker = fields.pop("role", fields.pop("from", None)) or fields.pop("speaker", None)
        role = SPEAKERS.get(str(speaker).strip().lower())
        require(role, f"unknown role '{brief(speaker, 40)}'. Use system, user, assistant or tool.")
        content = self._as_text_parts(next((fields.pop(key) for key in _TEXTS if key in fields), ""))
        fields = self._with_weight({key: value for key, value in fields.items() if key not in self._ignored}, role)
        calls = read_calls(fields.pop("tool_calls", [])) + read_calls(fields.pop("function_call", []))
        if role == "call":
            _add_calls(messages, {**message("assistant", ""), **fields, "tool_calls": calls or read_calls(content)})
            return
        turn = {**message(str(role), ""), **fields}
        if role == "tool":
            turn["content"] = _result(content)
        elif isinstance(content, list):
            results = [part for part in content if _kind(part) == "tool_result"]
            messages += map(_result_message, results)
            if results and len(results) == len(content):
                return
            calls += [call for part in content if _kind(part) in _CALL_PARTS for call in read_calls(_call_in(part))]
            turn |= self._from_parts([part for part in content if _kind(part) not in ("tool_result", *_CALL_PARTS)])
            if role == "assistant":
                self._note_unclear(content)
        else:
            turn["content"] = text_of(content, "content")
        for name in REASONING_FIELDS:
            if isinstance(turn.get(name), list):
                turn[name] = text_of(turn[name], name)
        messages.append({**turn, "tool_calls": calls} if calls else turn)

    def _from_parts(self, parts: list[Any]) -> Json:
        thoughts = [part for part in parts if _kind(part) in _REASONING_PARTS]
        found = {"content": text_of([part for part in parts if part not in thoughts], "content")}
        if thoughts:
            texts = [
                next((part[key] for key in (*_REASONING_PARTS, *_TEXTS) if part.get(key)), "") for part in thoughts
            ]
            found[REASONING_FIELDS[0]] = "".join(text_of(text, "thinking") for text in texts)
        return found

    def _with_weight(self, fields: Json, role: str | None) -> Json:
        """Turn any mark into `weight`. Only the assistant's turns are ever trained, so only theirs can be unclear."""
        self.has_seen_weight_field |= self._mapped_weight in fields
        weights = [turn_weight(name, fields.pop(name)) for name in self._weight_fields if name in fields]
        if "masked" in fields:
            weights.append(float(not turn_weight("masked", fields.pop("masked"))))
        if role in ("assistant", "call"):
            self._note_unclear([fields])
        return {**fields, "weight": math.prod(weights)} if weights else fields

    def _note_unclear(self, objects: list[Any]) -> None:
        for fields in objects:
            for name, value in fields.items() if isinstance(fields, dict) else ():
                is_text = name in (*_TEXTS, *_REASONING_PARTS, *REASONING_FIELDS, "id", "name")
                may_be_mark = as_number(value) == 0 or name == "mask"  # to some a mask hides, to others it selects
                may_be_mark |= name in self._weight_fields and as_number(value) not in (None, 1)  # of a part of a turn
                if may_be_mark and not is_text and name not in (*self._ignored, *self.unclear_marks):
                    self.unclear_marks.append(name)


def message(role: str, content: str) -> Json:
    """Make a message of plain text."""
    return {"role": role, "content": content}


def is_conversation(cell: object) -> bool:
    """Whether a cell is a turn or a list of turns, or the JSON of that. Any other JSON is text to learn."""
    value = structured(cell)
    if isinstance(cell, dict):
        value = [cell]
    if not (isinstance(value, list) and value):
        return False
    may_be_text = isinstance(cell, str)
    return all(_is_turn(turn) or (has_speaker(turn) and not may_be_text) for turn in map(structured, value))


def has_speaker(turn: object) -> bool:
    """Whether an object is a turn for certain, since it has a known speaker and something that was said."""
    if not isinstance(turn, dict):
        return False
    is_known = any(str(turn.get(key)).strip().lower() in SPEAKERS for key in SPEAKER_FIELDS)
    return is_known and any(key in turn for key in (*_TEXTS, "tool_calls"))


def text_of(value: Any, name: str) -> str:
    """Read a cell or a message's content as text."""
    if isinstance(value, list) and all(_text_in(part) is not None for part in value):
        return "".join(str(_text_in(part)) for part in value)
    if isinstance(value, dict | list | bytes):
        raise UsageError(f"'{name}' must be text, not {brief(value, 60)}")
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _is_turn(turn: object) -> bool:
    if not isinstance(turn, dict):
        return False
    return {"from", "value"} <= set(turn) or ("role" in turn and bool({"content", "tool_calls"} & set(turn)))


def _kind(part: object) -> object:
    return part.get("type") if isinstance(part, dict) else None


def _text_in(part: object) -> str | None:
    """Return the text of a part, or None if it is something else, such as sound."""
    if not isinstance(part, dict) or is_media_part(part) or any(holds_media(*field) for field in part.items()):
        return None
    keys = ("text", "value", "content") if str(_kind(part)).endswith("text") else ("text",)
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def _call_in(part: Json) -> object:
    return part if "name" in part or "function" in part else next((part[key] for key in _TEXTS if key in part), part)


def _result(content: object) -> str:
    """Read a tool's result, which may be any JSON."""
    has_media = isinstance(content, list) and any(map(is_media_part, content))
    require(not has_media, "a tool's result has sound or video, but must be text or pictures.")
    is_parts = isinstance(content, list) and content and all(_text_in(part) is not None for part in content)
    if isinstance(content, dict | list) and not is_parts:
        return json.dumps(content, ensure_ascii=False, default=str)
    return text_of(content, "content")


def _result_message(part: Json) -> Json:
    result = message("tool", _result(part.get("content", "")))
    return {**result, "tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else result


def _add_calls(messages: Messages, turn: Json) -> None:
    """Join calls to the assistant's turn that they follow: some layouts give each call a message of its own."""
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and last.get("weight", 1) == turn.get("weight", 1):
        messages[-1] = {**turn, **last, "tool_calls": [*last.get("tool_calls", ()), *turn["tool_calls"]]}
    else:
        messages.append(turn)
