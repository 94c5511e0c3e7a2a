"""Read tool calls out of what a model wrote, in the form that its chat template shows them."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.types import Json

from .reasoning import QUESTION
from .template import CALLING, TOOL, ChatTemplate, Context
from .turns import write_turn

_PROBED_CALL = ("FUNCTION", {"key": "ARGUMENT"})
_NAME = re.compile(r"\s*([\w.-]+)")
_BARE_CALL = re.compile(r"""\s*(?:<\|python_tag\|>\s*)?(?=\[?\s*\{\s*"(?:name|type": ?"function)")""")
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class CallError(Exception):
    """A turn starts a call that cannot be read. The message is for the model."""


class Call(NamedTuple):
    """A tool's name, and the arguments that the model gave it."""

    name: str
    arguments: Json


@dataclass(frozen=True)
class CallFormat:
    """Each call starts with `opening`. A subclass reads what follows."""

    opening: str

    def split(self, text: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """Return the text before the first call, and the calls. Raises `CallError` if any is malformed."""
        content, *bodies = text.split(self.opening)
        return content, [call for body in bodies for call in self.read(body, tools)]

    def read(self, body: str, tools: Sequence[Json]) -> list[Call]:
        """Read what lies between one opening and the next."""
        raise NotImplementedError


class JsonCalls(CallFormat):
    """`<tool_call>{"name": …, "arguments": {…}}</tool_call>` and its like, as in Qwen2.5, Qwen3 and Mistral."""

    def split(self, text: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """Go from one JSON value to the next opening, since an argument may quote the opening."""
        content, found, rest = text.partition(self.opening)
        calls = []
        while found:
            value, rest = _json_at_start(rest)
            calls += _calls_in(value)
            _, found, rest = rest.partition(self.opening)
        return content, calls


class BareCalls(CallFormat):
    """A turn that is nothing but `{"name": …, "parameters": {…}}`, as in Llama 3."""

    def split(self, text: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """Take any other text, other JSON too, for an answer."""
        start = _BARE_CALL.match(text)
        if start is None:
            return text, []
        calls = []
        while start is not None:
            value, text = _json_at_start(text[start.end() :])
            calls += _calls_in(value)
            text = text.lstrip(";, \n")
            start = _BARE_CALL.match(text)
        return "", calls


class NamedCalls(CallFormat):
    """The tool's name, some markers, and the arguments as JSON, as in gpt-oss and DeepSeek."""

    def read(self, body: str, tools: Sequence[Json]) -> list[Call]:
        """Read a name, and the first object after it."""
        arguments, _ = _json_at_start(body[max(body.find("{"), 0) :])
        return [checked_call(_name_at_start(body), arguments)]


@dataclass(frozen=True)
class TaggedCalls(CallFormat):
    """The tool's name, and each argument as text between tags, as in Qwen3.5 and GLM."""

    argument_opening: str
    argument: str  # a pattern for a name and a value
    closing: str

    def read(self, body: str, tools: Sequence[Json]) -> list[Call]:
        """Read the arguments, each as the type that its tool's schema gives it."""
        name = _name_at_start(body)
        pairs = re.findall(self.argument, body, re.DOTALL)
        if self.closing not in body or len(pairs) != body.count(self.argument_opening):
            raise CallError("a tag is not closed")
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        declared = functions.get(name, {}).get("parameters", {}).get("properties", {})
        return [Call(name, {key: _typed(text, declared.get(key, {})) for key, text in pairs})]

    def split(self, text: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """Leave the tag that surrounds the calls out of the text."""
        content, calls = super().split(text, tools)
        if "<tool_call>" in content and not calls:
            raise CallError(f"it has no {self.opening}")
        return content.rstrip().removesuffix("<tool_call>") if calls else content, calls


def find_call_format(template: ChatTemplate) -> CallFormat | None:
    """Find the format that reads back a call as the template writes it."""
    try:
        text = write_turn(template, [QUESTION], CALLING, Context([TOOL])).text
    except UsageError:
        return None
    text = text.rpartition(template.reasoning.end)[2]
    for form in _candidates(text):
        try:
            if form.split(text, [TOOL])[1] == [_PROBED_CALL]:
                return form
        except CallError:
            continue
    return None


def checked_call(name: object, arguments: object) -> Call:
    """Require a name and an object of arguments, which some models write as a string of JSON."""
    if isinstance(arguments, str):
        arguments, _ = _json_at_start(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise CallError("it needs a name, and an object of arguments")
    return Call(name, arguments)


def _candidates(text: str) -> Iterator[CallFormat]:
    before_name = text.partition(_PROBED_CALL[0])[0]
    before_json = _MARKER.findall(text.partition("{")[0])
    yield TaggedCalls("<function=", "<parameter=", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", "</function>")
    yield TaggedCalls(
        "<tool_call>", "<arg_key>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", "</tool_call>"
    )
    yield JsonCalls(before_json[-1]) if before_json else BareCalls("")
    yield NamedCalls("to=functions.")
    markers = _MARKER.findall(before_name)
    if markers:
        yield NamedCalls(markers[-1])


def _json_at_start(text: str) -> tuple[object, str]:
    """Return the JSON value that a text starts with, and the text after it."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        json.dumps(value, ensure_ascii=False).encode()  # an escape may be half of a character
    except (ValueError, RecursionError) as error:
        raise CallError(f"it is not valid JSON ({brief(error, 80)})") from None
    return value, text[end:]


def _calls_in(value: object) -> list[Call]:
    calls = []
    for item in value if isinstance(value, list) and value else [value]:
        fields = item if isinstance(item, dict) else {}
        name = fields.get("name", fields.get("tool_name"))
        calls.append(checked_call(name, fields.get("arguments", fields.get("parameters", {}))))
    return calls


def _name_at_start(body: str) -> str:
    found = _NAME.match(body)
    if found is None:
        raise CallError("it names no tool")
    return found[1]


def _typed(text: str, schema: Json) -> object:
    """Read an argument that is written as plain text. Only the schema can tell "7" from 7."""
    kinds = schema.get("type", "string")
    if "string" in kinds:
        return text
    for read in (json.loads, ast.literal_eval):  # some templates print values as Python does
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(read(text.strip()), ensure_ascii=False).encode())
    return text
