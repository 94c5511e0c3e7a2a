"""Tool calls and lists of tools, from each common layout into the one that chat templates take."""

import re
from collections.abc import Collection
from typing import Any

from litpolicy.data.readers.records import structured
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.types import Json, Messages

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_RESULTS = ("result", "results", "response", "output", "observation")
# Fields are compared in lower case and without underscores, so that toolCalls is tool_calls.
_CALLS_FIELD = re.compile(
    r"(?:tool|function|func|api|plugin)s?(?:call|use|invocation|args|argument|input)s?|actioninput"
)
_RESULTS_FIELD = re.compile(r"(?:tool|function)(?:call)?(?:result|output|response)s?")
_NAME_FIELD = re.compile(r"(?:tool|function|func|api|action|method)(?:name)?|name")
_ARGUMENTS_FIELD = re.compile(rf"(?:tool|function|api|action)?(?:{'|'.join(_ARGUMENTS)})")
_SPOKEN = ("role", "content", "tool_calls")
_NULL_IS_A_VALUE = ("default", "const")  # in a JSON schema; anywhere else a null only pads


def read_tools(cell: object) -> list[Json] | None:
    """Read a row's tools, each as `{"type": "function", "function": {…}}`."""
    tools = structured(cell)
    if not tools:
        return None
    if isinstance(tools, dict):
        tools = [tools]
    require(isinstance(tools, list), "'tools' must be a list.")
    return [_tool(structured(tool)) for tool in tools]


def read_calls(cell: object) -> list[Json]:
    """Read one tool call or a list of them, each as `{"type": "function", "function": {"name", "arguments"}}`."""
    calls = structured(cell)
    if calls == "":
        return []
    return [_call(structured(call)) for call in (calls if isinstance(calls, list) else [calls])]


def without_undeclared_nulls(calls: list[Json], tools: list[Json]) -> list[Json]:
    """Drop null arguments that their tool does not have. A file that was once a table is padded with them."""
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    cleaned = []
    for call in calls:
        function = call["function"]
        schema = schemas.get(str(function["name"]))
        arguments = function["arguments"]
        if isinstance(schema, dict) and isinstance(arguments, dict):
            declared = schema.get("properties") or {}
            arguments = {key: value for key, value in arguments.items() if value is not None or key in declared}
        cleaned.append({**call, "function": {**function, "arguments": arguments}})
    return cleaned


def require_no_lost_calls(messages: Messages, ignored: Collection[str]) -> None:
    """Refuse calls and results in fields that are not read. The model would learn to state results without calling."""
    for turn, following in zip(messages, [*messages[1:], {"role": None}], strict=False):
        if turn["role"] in ("system", "tool"):
            continue
        calls = turn.get("tool_calls") or ()
        fields = {name: value for name, value in turn.items() if name not in _SPOKEN and _is_filled(value)}
        if not calls:
            lost = [name for name, value in fields.items() if holds_calls(name, value) or _holds_results(name)]
            lost = lost or (_call_fields(fields) if turn["role"] == "assistant" else [])
        elif following["role"] != "tool":
            lost = [name for name in fields if _holds_results(name) and name != "tool_responses"]  # Gemma reads that
            lost += [name for call in calls for name in _RESULTS if _is_filled((call | call["function"]).get(name))]
        else:
            lost = []
        for name in lost:
            if name not in ignored:
                raise lost_calls_refusal(name)


def holds_calls(name: str, value: object) -> bool:
    """Whether a field or a column holds tool calls, by its name or by what is in it."""
    return is_named_for_calls(name, value) or _has_a_call(structured(value))


def is_named_for_calls(name: str, value: object) -> bool:
    """Whether a field or a column is filled, and has a name such as api_calls."""
    return bool(_CALLS_FIELD.fullmatch(_bare(name))) and _is_filled(value)


def lost_calls_refusal(name: str) -> UsageError:
    """Make the error for a field or a column whose calls or results are not read."""
    return UsageError(
        f"'{brief(name, 40)}' holds tool calls or results that the model would not be shown. Write calls as a turn's "
        "tool_calls and each result as a turn with the role tool, or list it in data.ignore."
    )


def _holds_results(name: str) -> bool:
    return bool(_RESULTS_FIELD.fullmatch(_bare(name)))


def _has_a_call(value: object) -> bool:
    if isinstance(value, list):
        return any(_has_a_call(structured(item)) for item in value)
    if not isinstance(value, dict):
        return False
    return bool(_call_fields(value)) or any(holds_calls(name, field) for name, field in value.items())


def _call_fields(fields: Json) -> list[str]:
    """Return the keys of the arguments, if an object has those and a name. A tool's schema has a description too."""
    has_name = any(_NAME_FIELD.fullmatch(_bare(key)) and isinstance(value, str) for key, value in fields.items())
    arguments = [key for key, value in fields.items() if _ARGUMENTS_FIELD.fullmatch(_bare(key)) and value is not None]
    return arguments if has_name and not {"description", "parameters"} <= set(fields) else []


def _bare(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _is_filled(value: object) -> bool:
    """Whether a value is text, a list or an object with something in it, and so no count or flag."""
    found = structured(value)
    if isinstance(found, str):
        return any(map(str.isalpha, found)) and found.strip().lower() not in ("none", "null", "auto", "true", "false")
    return isinstance(found, list | dict) and bool(found)


def _tool(tool: object) -> Json:
    if not isinstance(tool, dict):
        raise UsageError(f"a tool must be an object with a name and parameters, not {brief(tool, 60)}")
    schema: Json = _without_padding(tool)
    if "function" in schema:
        function = structured(schema["function"])
        return {**schema, "function": _function(function) if isinstance(function, dict) else function}
    if "name" not in schema:  # a provider's built-in tool
        return schema
    bare = {key: value for key, value in schema.items() if key != "type"}
    return {"type": "function", "function": _function(bare)}


def _function(function: Json) -> Json:
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if "parameters" in renamed:
        renamed["parameters"] = structured(renamed["parameters"])
    return renamed


def _without_padding(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_padding(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in _NULL_IS_A_VALUE}
    return {key: _without_padding(value) for key, value in kept.items()}


def _call(call: Any) -> Json:
    function = structured(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise UsageError(f"a tool call must be an object with a name and arguments, not {brief(call, 60)}")
    given = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), "")
    if not set(function) & set(_ARGUMENTS):
        unknown = [
            key for key, value in function.items() if key not in _RESULTS and isinstance(structured(value), dict)
        ]
        require(not unknown, f"a tool call has no arguments, but {listing(unknown)}. Rename that to arguments.")
    arguments = structured(given) if given != "" else {}  # OpenAI stores text, which a template would quote twice
    if call.get("function"):
        others = {key: value for key, value in function.items() if key == "arguments" or key not in _ARGUMENTS}
        return {**call, "type": call.get("type") or "function", "function": {**others, "arguments": arguments}}
    identity = call.get("call_id") or call.get("id")
    wrapped: Json = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    wrapped |= {key: call[key] for key in _RESULTS if key in call}  # for `require_no_lost_calls` to find
    return {"id": identity, **wrapped} if identity else wrapped
