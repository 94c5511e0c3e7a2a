"""Recognise the usual shapes of a text row."""

import json
from dataclasses import replace
from typing import Any

from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.records import structured
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.tokenising import Example, Messages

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
SPEAKERS = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def to_example(row: dict[str, Any], mapping: dict[str, str], system_prompt: str | None) -> Example:
    """A chat, prompt/completion, query, text, ShareGPT or Alpaca row, in one form."""
    cells = {column_key(name): value for name, value in row.items()}
    if (
        isinstance(cells.get("instances"), list)
        and len(cells["instances"]) == 1
        and isinstance(cells["instances"][0], dict)
    ):
        cells |= cells["instances"][0]  # Self-Instruct's form of an Alpaca row
    found = {role: cells.get(column_key(name)) for role, name in mapping.items()}
    # A mapped column settles the row's shape, whatever else the row has.
    shapes = ("messages", "prompt", "instruction", "text")
    ignored = {*mapping, *(shapes if set(shapes) & set(mapping) else ())}
    free = {name: value for name, value in cells.items() if name not in map(column_key, mapping.values())}
    for role, names in ROLES.items():
        if role not in ignored:
            found[role] = next((free[name] for name in names if free.get(name) is not None), None)
    # Only these must be there: a file to predict on has no completion, and a JSON row may leave out what is optional.
    missing = [name for role, name in mapping.items() if role in shapes and column_key(name) not in cells]
    require(not missing, f"data.columns names {listing(missing)}, but it has: {listing(row)}.")

    tools = structured(found["tools"]) or None
    require(tools is None or isinstance(tools, list), "'tools' must be a list.")
    system = system_prompt if system_prompt is not None else _text(found["system"], "system") or None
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
        known = {name for role in shapes for name in ROLES[role]} | {
            column_key(mapping[role]) for role in shapes if role in mapping
        }
        require(
            known & set(cells),
            f"no messages, prompt, instruction or text column. It has: {listing(row)}. Map them, as in "
            "--data.columns.prompt question --data.columns.completion answer.",
        )
        return Example("", columns=row)
    return replace(
        example, prompt=_instructed(example.prompt, system, system_prompt is not None), tools=tools, columns=row
    )


def _instructed(prompt: Any, system: str | None, overrides: bool) -> str | Messages:
    """An empty `data.system_prompt` removes the rows' own."""
    if system is None or not prompt:
        return prompt  # type: ignore[no-any-return]
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}" if system else prompt
    has_own = prompt[0]["role"] == "system"
    if has_own and not overrides:
        return list(prompt)
    return [*([{"role": "system", "content": system}] if system else []), *prompt[has_own:]]


def _conversation(messages: Messages) -> Example:
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return Example(messages[:-1], messages[-1:], learn_prompt_turns=True)
    return Example(messages, learn_prompt_turns=True)


def _alpaca(found: dict[str, Any], system: str | None) -> Example:
    request = "\n\n".join(filter(str.strip, (_text(found[role], role) for role in ("instruction", "input"))))
    if not request:
        return Example("")
    history = structured(found["history"]) or []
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
    """A string is a conversation only if it is the JSON of one; any other JSON is text to learn."""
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
            role, content, turn["tool_calls"] = "assistant", "", [{"type": "function", "function": structured(content)}]
        require(role in SPEAKERS, f"unknown role '{brief(speaker, 40)}'. Use system, user, assistant or tool.")
        if "tool_calls" in turn:
            turn["tool_calls"] = _tool_calls(structured(turn["tool_calls"]))
        if SPEAKERS[role] == "tool" and isinstance(content, dict | list) and not _is_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        messages.append({**_message(SPEAKERS[role], _text(content, "content")), **turn})
    return messages


def _tool_calls(calls: Any) -> list[Any]:
    """OpenAI stores arguments as JSON text; chat templates expect an object, and would quote it twice."""
    require(
        isinstance(calls, list) and all(isinstance(call, dict) for call in calls),
        "tool_calls must be a list of objects.",
    )
    for function in (call.get("function", call) for call in calls):
        require(isinstance(function, dict), "a tool call must be an object with a name and arguments.")
        function["arguments"] = structured(function.get("arguments", {}))
    return list(calls)


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _is_parts(value: Any) -> bool:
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
