"""Tool calls and lists of tools, from each common layout into the one that chat templates take."""

from typing import Any

from litpolicy.datamodules.readers.records import structured
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Json

_ARGUMENTS = ("arguments", "parameters", "args", "input")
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
    arguments = structured(given) if given != "" else {}  # OpenAI stores text, which a template would quote twice
    if call.get("function"):
        others = {key: value for key, value in function.items() if key == "arguments" or key not in _ARGUMENTS}
        return {**call, "type": call.get("type") or "function", "function": {**others, "arguments": arguments}}
    identity = call.get("call_id") or call.get("id")
    wrapped = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": identity, **wrapped} if identity else wrapped
