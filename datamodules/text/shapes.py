"""Recognise the usual shapes of a text row."""

import json
from dataclasses import replace
from typing import Any

from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.records import structured
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.tokenising import Example, Messages
from litpolicy.runtime.types import Json

# For each role, the names that are tried in turn.
ROLES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "query"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response"),
    "text": ("text",),
    "system": ("system",),
    "history": ("history",),
    "tools": ("tools",),
}
SHAPES = ("messages", "prompt", "instruction", "text")  # the roles that decide how a row is read
SPEAKERS = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def to_example(row: Json, mapping: dict[str, str], system_prompt: str | None) -> Example:
    """Turn a chat, prompt/completion, query, text, ShareGPT or Alpaca row into one form."""
    cells = _cells(row)
    found = _find_roles(cells, mapping)
    # Only these must be there: a file to predict on has no completion, and a JSON row may leave out what is optional.
    missing = [name for role, name in mapping.items() if role in SHAPES and column_key(name) not in cells]
    require(not missing, f"data.columns names {listing(missing)}, but it has: {listing(row)}.")

    tools = structured(found["tools"]) or None
    if tools is not None and not isinstance(tools, list):
        raise UsageError("'tools' must be a list.")
    system = system_prompt
    if system is None:
        system = _text(found["system"], "system") or None
    if found.get("messages"):
        example = _conversation(_messages(structured(found["messages"])))
    elif found.get("instruction") is not None:
        example = _alpaca(found, system)
    elif found.get("prompt") is not None:
        example = _pair(found["prompt"], found["completion"])
    elif found.get("text") is not None:
        require(not system_prompt, "data.system_prompt does not apply to plain text, which has no prompt.")
        return Example(None, _text(found["text"], "text"), columns=row)
    else:
        _require_a_shape(row, cells, mapping)
        return Example("", columns=row)
    prompt = _with_system(example.prompt, system, overrides=system_prompt is not None)
    return replace(example, prompt=prompt, tools=tools, columns=row)


def _cells(row: Json) -> Json:
    cells = {column_key(name): value for name, value in row.items()}
    instances = cells.get("instances")
    if isinstance(instances, list) and len(instances) == 1 and isinstance(instances[0], dict):
        cells.update(instances[0])  # Self-Instruct's form of an Alpaca row
    return cells


def _find_roles(cells: Json, mapping: dict[str, str]) -> Json:
    """Find the cell of each role: as mapped, or else by name. A mapped column settles the row's shape."""
    found = {role: cells.get(column_key(name)) for role, name in mapping.items()}
    settled = set(mapping)
    if settled & set(SHAPES):
        settled.update(SHAPES)
    mapped = set(map(column_key, mapping.values()))
    for role, names in ROLES.items():
        if role not in settled:
            values = (cells.get(name) for name in names if name not in mapped)
            found[role] = next((value for value in values if value is not None), None)
    return found


def _require_a_shape(row: Json, cells: Json, mapping: dict[str, str]) -> None:
    """Tell a row whose text is empty from a file that has no column for it."""
    known = {name for role in SHAPES for name in ROLES[role]}
    known.update(column_key(mapping[role]) for role in SHAPES if role in mapping)
    require(
        known & set(cells),
        f"no messages, prompt, instruction or text column. It has: {listing(row)}. Map them, as in "
        "--data.columns.prompt question --data.columns.completion answer.",
    )


def _with_system(prompt: str | Messages | None, system: str | None, *, overrides: bool) -> str | Messages | None:
    """Put a system message before a prompt. An empty `data.system_prompt` removes the row's own."""
    if system is None or not prompt:
        return prompt
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}" if system else prompt
    if prompt[0]["role"] == "system":
        if not overrides:
            return prompt
        prompt = prompt[1:]
    return [_message("system", system), *prompt] if system else prompt


def _conversation(messages: Messages) -> Example:
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return Example(messages[:-1], messages[-1:], learn_prompt_turns=True)
    return Example(messages, learn_prompt_turns=True)


def _alpaca(found: Json, system: str | None) -> Example:
    request = "\n\n".join(filter(str.strip, (_text(found[role], role) for role in ("instruction", "input"))))
    if not request:
        return Example("")
    history: Any = structured(found["history"]) or []
    require(
        all(isinstance(pair, list) and len(pair) == 2 for pair in history),
        "'history' must list [question, answer] pairs.",
    )
    turns = [
        _message(role, _text(text, "history"))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    answer = None if found["completion"] is None else [_message("assistant", _text(found["completion"], "output"))]
    plain = None if turns else "\n\n".join(filter(None, (system, f"### Instruction:\n{request}", "### Response:\n")))
    return Example([*turns, _message("user", request)], answer, learn_prompt_turns=True, plain_prompt=plain)


def _pair(prompt: Any, completion: Any) -> Example:
    prompt = _messages_if_any(prompt)
    completion = _messages_if_any(completion)
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return Example(_text(prompt, "prompt"), None if completion is None else _text(completion, "completion"))
    if not isinstance(prompt, list):
        prompt = [_message("user", _text(prompt, "prompt"))]
    if completion is not None and not isinstance(completion, list):
        completion = [_message("assistant", _text(completion, "completion"))]
    return Example(prompt, completion)


def _messages_if_any(cell: Any) -> Any:
    """Read a cell as a conversation if it is one, or the JSON of one. Any other JSON is text to learn."""
    value = structured(cell)
    spoken = (
        isinstance(value, list) and value and all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in value)
    )
    return _messages(value) if isinstance(cell, list) or spoken else cell


def _messages(turns: Any) -> Messages:
    require(
        isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns), "messages must be a list of objects."
    )
    messages = []
    for turn in turns:
        turn = {key: value for key, value in turn.items() if value is not None}  # Parquet fills absent keys with null
        speaker = turn.pop("role", turn.pop("from", None))
        content = turn.pop("content", turn.pop("value", ""))
        role = str(speaker).strip().lower()
        if role == "function_call":  # ShareGPT's form of a tool call
            turn["tool_calls"] = [{"type": "function", "function": structured(content)}]
            role = "assistant"
            content = ""
        require(role in SPEAKERS, f"unknown role '{brief(speaker, 40)}'. Use system, user, assistant or tool.")
        if "tool_calls" in turn:
            turn["tool_calls"] = _tool_calls(structured(turn["tool_calls"]))
        if SPEAKERS[role] == "tool" and isinstance(content, dict | list) and not _is_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        messages.append({**_message(SPEAKERS[role], _text(content, "content")), **turn})
    return messages


def _tool_calls(calls: Any) -> list[Json]:
    """Check tool calls, and parse their arguments. OpenAI stores those as text, which a template would quote twice."""
    require(
        isinstance(calls, list) and all(isinstance(call, dict) for call in calls),
        "tool_calls must be a list of objects.",
    )
    for function in (call.get("function", call) for call in calls):
        require(isinstance(function, dict), "a tool call must be an object with a name and arguments.")
        function["arguments"] = structured(function.get("arguments", {}))
    return list(calls)


def _message(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _is_parts(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in value
    )


def _text(value: Any, name: str) -> str:
    if _is_parts(value):
        return "".join(part["text"] for part in value)
    if isinstance(value, dict | list | bytes):
        raise UsageError(f"'{name}' must be text, not {brief(value, 60)}")
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str)
