"""Recognise the usual shapes of a text row."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.records import structured, unpadded
from litpolicy.errors import listing, require
from litpolicy.lm.chat.template import check_variables
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Json, Messages

from .messages import MessageReader, is_conversation, message, text_of
from .tools import read_tools, without_undeclared_nulls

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
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "label": ("label", "kto_tag"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "weight": (),  # a field of a turn
}
SHAPES = ("messages", "prompt", "instruction", "text")  # the roles that decide how a row is read


class RowReader:
    """Turns a chat, prompt/completion, query, text, preference, ShareGPT or Alpaca row into one form.

    Attributes:
        read: The columns that have been looked at, as `column_key` spells them.
    """

    def __init__(self, row: Json, mapping: dict[str, str], ignored: Collection[str] = ()) -> None:
        self._row = row
        self._mapping = mapping
        self.read = set(map(column_key, ignored))
        self._cells = {name: cell for name, cell in self._all_cells().items() if name not in self.read}
        self._columns = self._find_columns()
        self._turns = MessageReader(mapping.get("weight"), ignored)

    def cell(self, role: str) -> Any:
        """Return the cell that has a role, or None, and count its column as read."""
        name = self._columns.get(role)
        if name is not None:
            self.read.add(name)
        return self.peek(role)

    def peek(self, role: str) -> Any:
        """Return the cell that has a role, or None."""
        return self._cells.get(self._columns.get(role, ""))

    def example(self, system_prompt: str | None) -> Example:
        """Read the row."""
        self._require_mapped_shapes()
        if self.peek("messages"):
            example = self._chat()
        elif self.peek("instruction") is not None:
            example = self._alpaca(system_prompt)
        elif self.peek("prompt") is not None:
            example = self._pair()
        elif self.peek("text") is not None:
            return self._plain_text("text", system_prompt)
        elif is_conversation(self.peek("chosen")):
            example = last_turn_only(self._turns.read(self.cell("chosen")))
        elif self.peek("chosen") and self.peek("rejected") and not self._has_other_text():
            return self._plain_text("chosen", system_prompt)
        else:
            self._require_a_shape()
            return Example("", columns=self._row)
        tools = read_tools(unpadded(self.cell("tools")))
        return replace(
            example,
            prompt=_unpadded_calls(self._with_system(example.prompt, system_prompt), tools),
            completion=_unpadded_calls(example.completion, tools),
            tools=tools,
            columns=self._row,
            template_variables=self._template_variables(),
            unclear_marks=self._turns.unclear_marks,
        )

    def start(self, system_prompt: str | None) -> Example:
        """Read a row that an environment is reset with. Without a prompt, it has an empty one for `reset` to fill."""
        has_prompt = any(self.peek(role) is not None for role in SHAPES) or set(self._mapping) & set(SHAPES)
        example = self.example(system_prompt) if has_prompt else Example(None)
        if has_prompt and (example.asked or self.peek("prompt") is not None):
            return replace(example, columns=self._row)
        prompt = self._with_system([message("user", "")], system_prompt)
        return Example(prompt, plain_prompt="", columns=self._row, template_variables=self._template_variables())

    # Columns

    def _all_cells(self) -> Json:
        cells = {column_key(name): value for name, value in self._row.items()}
        instances = cells.get("instances")
        if isinstance(instances, list) and len(instances) == 1 and isinstance(instances[0], dict):
            cells.update(instances[0])  # Self-Instruct's form of an Alpaca row
            self.read.add("instances")
            del cells["instances"]
        return cells

    def _find_columns(self) -> dict[str, str]:
        """Find the column of each role: as mapped, or else by name. A mapped column settles the row's shape."""
        columns = {role: column_key(name) for role, name in self._mapping.items() if role != "weight"}
        settled = set(columns)
        if settled & set(SHAPES):
            settled.update(SHAPES)
        free = {name for name, cell in self._cells.items() if cell is not None and name not in columns.values()}
        for role, names in ROLES.items():
            found = next((name for name in names if name in free), None)
            if role not in settled and found is not None:
                columns[role] = found
        if not set(columns) & {*SHAPES, "chosen"}:
            chats = [name for name in free if is_conversation(self._cells[name])]
            if len(chats) == 1:
                columns["messages"] = chats[0]
        return columns

    def _has_other_text(self) -> bool:
        """Whether a column without a role holds text, which may well be the prompt."""
        others = [cell for name, cell in self._cells.items() if name not in self._columns.values()]
        return any(isinstance(cell, str) and " " in cell.strip() for cell in others)

    def _require_mapped_shapes(self) -> None:
        """Only these must be there: a file to predict on has no completion, and a row may omit what is optional."""
        named = [name for role, name in self._mapping.items() if role in SHAPES]
        missing = [name for name in named if column_key(name) not in self._cells]
        require(not missing, f"data.columns names {listing(missing)}, but it has: {listing(self._row)}.")

    def _require_a_shape(self) -> None:
        """Tell a row whose text is empty from a file that has no column for it."""
        known = {name for role in SHAPES for name in ROLES[role]}
        known.update(column_key(self._mapping[role]) for role in SHAPES if role in self._mapping)
        require(
            known & set(self._cells),
            f"no messages, prompt, instruction or text column. It has: {listing(self._row)}. Map them, as in "
            "--data.columns.prompt question --data.columns.completion answer.",
        )

    # Shapes

    def _chat(self) -> Example:
        messages = self._turns.read(self.cell("messages"))
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            return Example(messages[:-1], messages[-1:], learn_prompt_turns=True)
        if self.peek("chosen") is None:
            return Example(messages, learn_prompt_turns=True)
        return self._answered(messages, self.cell("chosen"))

    def _alpaca(self, system_prompt: str | None) -> Example:
        request = "\n\n".join(filter(str.strip, (text_of(self.cell(role), role) for role in ("instruction", "input"))))
        if not request:
            return Example("")
        history: Any = structured(self.cell("history")) or []
        require(
            all(isinstance(pair, list) and len(pair) == 2 for pair in history),
            "'history' must list [question, answer] pairs.",
        )
        turns = [
            message(role, text_of(text, "history"))
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        system = text_of(self.cell("system"), "system") if system_prompt is None else system_prompt
        plain = "\n\n".join(filter(None, (system, f"### Instruction:\n{request}", "### Response:\n")))
        prompt = [*turns, message("user", request)]
        if self.peek("completion") is None:
            example = self._answered(prompt, self.cell("chosen"))
        else:
            answer = message("assistant", text_of(self.cell("completion"), "output"))
            example = Example(prompt, [answer], learn_prompt_turns=True)
        return replace(example, plain_prompt=None if turns else plain)

    def _pair(self) -> Example:
        prompt = self.cell("prompt")
        completion = self.cell("chosen" if self.peek("completion") is None else "completion")
        if holds_turns(prompt):
            return self._answered(self._turns.read(prompt), completion)
        if holds_turns(completion):
            return self._answered([message("user", text_of(prompt, "prompt"))], completion)
        return Example(text_of(prompt, "prompt"), None if completion is None else text_of(completion, "completion"))

    def _answered(self, prompt: Messages, completion: object) -> Example:
        if completion is None:
            return Example(prompt)
        if not holds_turns(completion):
            return Example(prompt, [message("assistant", text_of(completion, "completion"))])
        turns = self._turns.read(completion)
        if turns and turns[0]["role"] in ("system", "user") and prompt[-1:] and prompt[-1] in turns:
            end = turns.index(prompt[-1]) + 1  # it repeats the prompt, and may have more of it
            return Example(prompt if len(prompt) > end else turns[:end], turns[end:])
        return Example(prompt, turns)

    def _plain_text(self, role: str, system_prompt: str | None) -> Example:
        require(not system_prompt, "data.system_prompt does not apply to plain text, which has no prompt.")
        return Example(None, text_of(self.cell(role), role), columns=self._row)

    # What any shape may have

    def _with_system(self, prompt: str | Messages | None, system_prompt: str | None) -> str | Messages | None:
        """Put a system message before a prompt. An empty `data.system_prompt` removes the row's own."""
        has_own = isinstance(prompt, list) and bool(prompt) and prompt[0]["role"] == "system"
        if not prompt or (has_own and system_prompt is None):
            return prompt
        system = text_of(self.cell("system"), "system") if system_prompt is None else system_prompt
        if isinstance(prompt, str):
            return f"{system}\n\n{prompt}" if system else prompt
        rest = prompt[1:] if has_own else prompt
        return [message("system", system), *rest] if system else rest

    def _template_variables(self) -> Json:
        variables = structured(unpadded(self.cell("chat_template_kwargs"))) or {}
        require(isinstance(variables, dict), "'chat_template_kwargs' must be an object.")
        check_variables(variables, "'chat_template_kwargs'")
        return {name: value for name, value in variables.items() if value is not None}


def holds_turns(cell: object) -> bool:
    """Whether a cell is to be read as messages."""
    return isinstance(cell, list) or is_conversation(cell)


def last_turn_only(messages: Messages) -> Example:
    """Part a whole exchange into its prompt and its last answer."""
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return Example(messages[:-1], messages[-1:])
    require(
        messages[0]["role"] != "assistant", "'chosen' has no prompt. Name its column with data.columns.instruction."
    )
    return Example(messages)


def _unpadded_calls(text: str | Messages | None, tools: list[Json] | None) -> str | Messages | None:
    if not isinstance(text, list) or not tools:
        return text
    return [
        {**turn, "tool_calls": without_undeclared_nulls(turn["tool_calls"], tools)} if "tool_calls" in turn else turn
        for turn in text
    ]
