"""Read tool calls out of a turn with transformers' `parse_response`, for a model that has no response template.

Each form of call is a response template, and a model gets the one that reads back what its chat template writes. The
library by itself refuses JSON with a line break in a string, leaves a list in Python's notation as text, and passes
over a tag that is not closed. `CallFormat` makes up for those.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.types import Json

from .reasoning import QUESTION
from .template import CALLING, TOOL, ChatTemplate, Context
from .turns import write_turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_DEPTH = 100  # of an argument's lists and objects. Copying and rendering them recurses.
_PROBED_CALL = ("FUNCTION", {"key": "ARGUMENT"})
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_NAME = r"\s*+(?P<name>[\w.-]*+)"
_BARE_OPENING = r"""\s*+(?:<\|python_tag\|>\s*+)?(?=\[?\s*+\{\s*+"(?:name|type": ?"function)")"""
_NEXT_BARE_CALL = re.compile(rf"[;, \n]*+{_BARE_OPENING}")
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}  # what is not strict JSON comes back as text
_WHOLE = {"transform": {"calls": "{content}"}}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}


class CallError(Exception):
    """A turn starts a call that cannot be read. The message is for the model."""


class Call(NamedTuple):
    """A tool's name, and the arguments that the model gave it."""

    name: str
    arguments: Json


# The forms, each as the field `tool_calls` of a response template. A call runs up to the next one's opening.


def _json_calls(opening: str) -> Json:
    """`<tool_call>{"name": …, "arguments": {…}}</tool_call>` and its like, as in Qwen2.5, Qwen3 and Mistral."""
    return {"open": opening, "close_pattern": _end_of_json(opening), **_JSON, **_WHOLE}


def _bare_calls() -> Json:
    """A turn that is nothing but `{"name": …, "parameters": {…}}`, as in Llama 3. Other JSON is an answer."""
    return {"open_pattern": rf"\A{_BARE_OPENING}", **_JSON, **_WHOLE}


def _named_calls(opening: str) -> Json:
    """The tool's name, some markers, and the arguments as JSON, as in gpt-oss and DeepSeek."""
    markers = rf"(?:(?!{re.escape(opening)})[^{{])*+"
    start = re.escape(opening) + _NAME + markers
    return {"open_pattern": start, "close_pattern": _end_of_json(opening), **_JSON, **_NAMED}


def _tagged_calls(opening: str, closing: str, key_opening: str, key: str, value_closing: str) -> Json:
    """The tool's name, and each argument as text between tags, as in Qwen3.5 and GLM.

    All five are patterns. A call that is not closed, or has an argument that is not, gets an argument without a key.
    """
    argument = rf"{key_opening}{key}(?P<value>(?:(?!{key_opening}).)*?){value_closing}"
    keyless = "(?P<key>)(?P<value>)"
    tag = rf"\A(?!.*{closing}){keyless}|{argument}|{key_opening}{keyless}"
    tags = {"content": "xml-inline", "content_args": {"tag_pattern": tag}}
    return {"open_pattern": opening + _NAME, "close_pattern": f"(?={opening})", **tags, **_NAMED}


_FUNCTION_TAGS = _tagged_calls(
    "<function=", "</function>", "<parameter=", r"(?P<key>[^<>\n]++)>\n?", r"\n?</parameter>"
)
_ARGUMENT_TAGS = _tagged_calls(
    "<tool_call>", "</tool_call>", "<arg_key>", r"(?P<key>[^<]++)</arg_key>\s*+<arg_value>", "</arg_value>"
)


def _end_of_json(opening: str) -> str:
    """Make a pattern for what lies between some JSON and the next call. A marker within a string is only quoted."""
    string = r'"(?<=[{\[,:]\s*")(?:[^"\\]++|\\.)*+"?'
    return rf"{string}(*SKIP)(*FAIL)|(?={re.escape(opening)})|<.*?(?={re.escape(opening)}|\Z)"


@dataclass(frozen=True)
class CallFormat:
    """The form in which one model writes its calls.

    Attributes:
        field: The field `tool_calls` of a response template.
    """

    tokenizer: "PreTrainedTokenizerBase"
    field: Json

    def split(self, text: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """Return the text before the first call, and the calls. Raises `CallError` if any is malformed."""
        if self.field["content"] == "json":
            content, entries = self._parse(text, None)  # JSON has types of its own
            return content, [call for entry in entries for call in _calls_of(entry)]
        content, entries = self._parse(text, [*tools])
        if entries:  # Qwen puts one more tag around each call
            content = content.rstrip().removesuffix("<tool_call>")
        elif "<tool_call>" in content:
            raise CallError("it has no <function=")
        return content, [_tagged_call(entry["function"], tools) for entry in entries]

    def _parse(self, text: str, tools: list[Any] | None) -> tuple[str, list[Json]]:
        fields = {"content": {"content_args": {"strip": False}}, "tool_calls": {**self.field, "repeats": True}}
        response_template = {"start_anchor_pattern": r"\A", "fields": fields}
        try:
            parsed: Any = self.tokenizer.parse_response(text, response_template, prefix="", tools=tools)
        except (ValueError, RecursionError) as error:
            raise _not_json(error) from None
        entries = parsed.get("tool_calls", [])
        if any("function" in entry and not entry["function"]["name"] for entry in entries):
            raise CallError("it names no tool")
        return parsed.get("content", ""), entries


def find_call_format(template: ChatTemplate) -> CallFormat | None:
    """Find the format that reads back a call as the template writes it."""
    try:
        text = write_turn(template, [QUESTION], CALLING, Context([TOOL])).text
    except UsageError:
        return None
    text = text.rpartition(template.reasoning.end)[2]
    for form in _candidates(template.tokenizer, text):
        with suppress(CallError):
            if form.split(text, [TOOL])[1] == [_PROBED_CALL]:
                return form
    return None


def _candidates(tokenizer: "PreTrainedTokenizerBase", text: str) -> Iterator[CallFormat]:
    """List the formats that a written call may be in, with the markers that it shows."""
    before_json = _MARKER.findall(text.partition("{")[0])
    before_name = _MARKER.findall(text.partition(_PROBED_CALL[0])[0])
    yield CallFormat(tokenizer, _FUNCTION_TAGS)
    yield CallFormat(tokenizer, _ARGUMENT_TAGS)
    yield CallFormat(tokenizer, _json_calls(before_json[-1]) if before_json else _bare_calls())
    for opening in ("to=functions.", *before_name[-1:]):
        yield CallFormat(tokenizer, _named_calls(opening))


def checked_call(name: object, arguments: object) -> Call:
    """Require a name and an object of arguments, which some models write as a string of JSON."""
    if isinstance(arguments, str):
        arguments, _ = _lenient_json(arguments.lstrip(), 0)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise CallError("it needs a name, and an object of arguments")
    if _is_deeper(arguments, MAX_DEPTH):
        raise CallError(f"its arguments are nested more than {MAX_DEPTH} deep")
    try:
        json.dumps([name, arguments], ensure_ascii=False).encode()
    except ValueError as error:  # an escape may be half of a character
        raise _not_json(error) from None
    return Call(name, arguments)


def _is_deeper(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(depth == 0 or _is_deeper(item, depth - 1) for item in items)


def _calls_of(entry: Json) -> Iterator[Call]:
    """Read what the library made of some JSON: a named call, a whole one, a list of those, or text it cannot parse."""
    if "function" in entry:
        yield checked_call(**entry["function"])
        return
    parsed = entry["calls"]
    for value in _lenient_values(parsed.lstrip()) if isinstance(parsed, str) else [parsed]:
        for item in value if isinstance(value, list) and value else [value]:
            fields = item if isinstance(item, dict) else {}
            name = fields.get("name", fields.get("tool_name"))
            yield checked_call(name, fields.get("arguments", fields.get("parameters", {})))


def _lenient_values(text: str) -> Iterator[object]:
    """Read the JSON value that a text starts with, and each further call that follows at once."""
    value, end = _lenient_json(text, 0)
    yield value
    while following := _NEXT_BARE_CALL.match(text, end):
        value, end = _lenient_json(text, following.end())
        yield value


def _lenient_json(text: str, start: int) -> tuple[object, int]:
    """Return the JSON value at a place and its end. Its strings may hold line breaks, and any text may follow it."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from None


def _not_json(error: Exception) -> CallError:
    return CallError(f"it is not valid JSON ({brief(error, 80)})")


def _tagged_call(function: Json, tools: Sequence[Json]) -> Call:
    """Check a call's tags, and read the arguments that are still text although the tool's schema wants none."""
    if "" in function["arguments"]:
        raise CallError("a tag is not closed")
    schemas = {tool["function"]["name"]: tool["function"] for tool in tools}
    declared = schemas.get(function["name"], {}).get("parameters", {}).get("properties", {})
    arguments = dict(function["arguments"])
    for key, value in arguments.items():
        if isinstance(value, str) and "string" not in declared.get(key, {}).get("type", "string"):
            arguments[key] = _literal(value)
    return checked_call(function["name"], arguments)


def _literal(text: str) -> object:
    for read in (json.loads, ast.literal_eval):  # some templates print values as Python does
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(read(text.strip())))
    return text
