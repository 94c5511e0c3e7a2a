"""Recognise the usual shapes of a text row."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.records import structured, unpadded
from litpolicy.data.roles import ColumnError, RoleFinder
from litpolicy.errors import brief, require
from litpolicy.lm.chat.template import check_variables
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json, Messages

from .dotted import column_name, open_columns
from .media import holds_media, media_refusal
from .messages import MessageReader, is_conversation, message, text_of
from .pictures import RowPictures, holds_pictures, is_named_for_pictures, picture_column, without_pictures
from .survey import Survey, is_blank
from .tools import read_tools, without_undeclared_nulls
from .wrapped import all_wrap_one_reply, chat_in, is_broken_chat, is_broken_list, mostly_wrap_one_text, parsed, texts_in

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
    "weight": (),  # a field of a turn, or a column
    "answer": (),  # the gold answer, which only rewards get
    "images": (),  # found by both its name and its cells
}
_BESIDE_PICTURES = {"prompt": ("question", "problem"), "completion": ("answer", "caption")}  # further names
_NO_TEXT = " no text"  # the prompt of a row that has only its pictures. No column's key has a space.
SHAPES = ("messages", "prompt", "instruction", "text")  # the roles that decide how a row is read
RESPONSE_HEADING = "### Response:\n"  # ends an Alpaca prompt where there is no chat template
_BESIDE_MESSAGES = ("system", "tools", "chat_template_kwargs")  # the roles that may share a cell with the messages
_BROKEN = Remark("a cell starts as a conversation in JSON, but is cut off or malformed")
_BROKEN_LIST = Remark("a cell starts as a list in JSON, as the other rows' do, but is cut off or malformed")
_SEVERAL_TEXTS = Remark("a cell lists several texts, where the other rows have one", "Write such rows as messages.")
_UNWRAPPED = Remark("their text is taken from within the JSON of a cell")
_KEPT_AS_TEXT = Remark(
    "their answer is the JSON of a conversation that does not repeat the prompt, and is kept as text"
)


class RowReader:
    """Turns a chat, prompt/completion, query, text, preference, ShareGPT or Alpaca row into one form.

    Attributes:
        read: The columns that have been looked at, as `column_key` spells them.
        problem: Why the row is not to be used, once it is read.
        remarks: What else the account of the input is to count.
        gold: The cell of the role `answer` under that name, if the role is mapped.
        passed_over: What else the columns hold that dotted paths enter, by its path. These count as columns too.
        pictures: Those that the row gives. Its texts have references to them, which are not yet marks.
    """

    def __init__(
        self, row: Json, mapping: dict[str, str], ignored: Collection[str] = (), survey: Survey | None = None
    ) -> None:
        self.row = row
        self.ignored = ignored
        self.survey = survey or Survey()
        self.problem: Remark | None = None
        self.remarks: list[Remark] = []
        self._mapping = {role: column_name(name) for role, name in mapping.items()}
        self._paths = mapping
        self._as_written: Json = {}  # the cells that `_unwrap` has seen
        self._has_wrapped_prompt = False
        self._is_chat = False
        self._finder = RoleFinder(ROLES, _row_mapping(self._mapping))
        self.read = set(map(column_key, ignored))
        self.passed_over: Json = {}
        cells = self._all_cells()
        self._ignored_cells = {name: cells.pop(name) for name in map(column_key, ignored) if name in cells}
        self._cells = cells
        self.gold: Json = {}
        if name := self.mapped_column("answer"):
            self.read.add(name)
            self.gold["answer"] = cells.get(name)
        self._columns = self._find_columns()
        self.pictures = RowPictures(self.cell("images"), ignored, has_ignored_column=self.has_ignored_media())
        self._find_text_beside_pictures()
        self._turns = MessageReader(mapping.get("weight"), ignored, self.pictures.as_text_parts)

    def cell(self, role: str) -> Any:
        """Return the cell that has a role, or None, and count its column as read."""
        name = self._columns.get(role)
        if name is not None:
            self.read.add(name)
        return self.peek(role)

    def peek(self, role: str) -> Any:
        """Return the cell that has a role, or None."""
        return self._cells.get(self._columns.get(role, ""))

    def column_of(self, role: str) -> str | None:
        """Return the key of the column that has a role."""
        return self._columns.get(role)

    def mapped_column(self, role: str) -> str | None:
        """Return the key of the column that `data.columns` names for a role."""
        return column_key(self._mapping[role]) if role in self._mapping else None

    def other_cells(self) -> Json:
        """Return the cells that have no role, and are not ignored."""
        return {name: cell for name, cell in self._cells.items() if name not in self._columns.values()}

    def has_ignored_media(self) -> bool:
        """Whether `data.ignore` lists a cell that holds pictures, sound or video."""
        return any(holds_media(name, cell) for name, cell in self._ignored_cells.items())

    def columns_for_rewards(self) -> Json:
        """Return the row without its pictures, which must count by their content alone."""
        column = self._columns.get("images")
        cells = {name: cell for name, cell in self.row.items() if column_key(name) != column}
        return {name: without_pictures(cell) for name, cell in cells.items()} if self.pictures.given else cells

    def used_roles(self) -> set[str]:
        """Name the roles that had a part in reading the row."""
        columns = self._columns | {role: column_key(name) for role, name in self._mapping.items()}
        used = {role for role, name in columns.items() if name in self.read and name in self._cells}
        if not self._is_chat:
            used -= {"tools", "chat_template_kwargs"}
        return used | {"weight"} if self._turns.has_seen_weight_field else used

    def has_only_two_texts(self) -> bool:
        """Whether the row is just `chosen` and `rejected`, as strings that each hold the prompt and an answer."""
        self._unwrap_roles()
        if any(self.peek(role) is not None for role in SHAPES[1:]) or self.peek("messages"):
            return False
        has_both = self.peek("chosen") and self.peek("rejected")
        return bool(has_both) and not is_conversation(self.peek("chosen")) and not self._has_other_text()

    def example(self, system_prompt: str | None) -> Example:
        """Read the row."""
        # A file to predict on has no completion, and a row may omit what is optional, so only a shape must be there.
        for role in SHAPES:
            if role in self._mapping and self.mapped_column(role) not in self._cells:
                raise ColumnError(f"it lacks {brief(self._paths[role], 60)}, which data.columns.{role} names.")
        self._unwrap_roles()
        if self.peek("messages"):
            example = self._chat()
        elif self.peek("instruction") is not None:
            example = self._alpaca(system_prompt)
        elif self.peek("prompt") is not None:
            example = self._pair(system_prompt)
        elif self.peek("text") is not None:
            return self._plain_text("text", system_prompt)
        elif is_conversation(self.peek("chosen")):
            example = last_turn_only(self._turns.read(self.cell("chosen")))
        elif self.has_only_two_texts():
            return self._plain_text("chosen", system_prompt)
        else:
            self._require_a_shape()
            return Example("", columns=self.row)
        example = self._placed(example)
        self._is_chat = isinstance(example.prompt, list)
        tools = read_tools(unpadded(self.cell("tools")))
        return replace(
            example,
            prompt=_unpadded_calls(self._with_system(example.prompt, system_prompt), tools),
            completion=_unpadded_calls(example.completion, tools),
            tools=tools,
            columns=self.row,
            template_variables=self._template_variables(),
            unclear_marks=self._turns.unclear_marks,
        )

    def start(self, system_prompt: str | None) -> Example:
        """Read a row that an environment is reset with. Without a prompt, it has an empty one for `reset` to fill."""
        has_prompt = any(self.peek(role) is not None for role in SHAPES) or set(self._mapping) & set(SHAPES)
        example = self.example(system_prompt) if has_prompt else Example(None)
        self.cell("rejected")
        if has_prompt and (example.asked or self.peek("prompt") is not None):
            return replace(example, columns=self.row)
        self._is_chat = True
        prompt = self._with_system([message("user", "")], system_prompt)
        variables = self._template_variables()
        return self._placed(Example(prompt, plain_prompt="", columns=self.row, template_variables=variables))

    # Columns

    def _all_cells(self) -> Json:
        """Key the row's cells, with the parts of each column that a path enters in place of that column.

        A column stays too if it has a role as a whole, as a conversation or because it is mapped.
        """
        cells = self._finder.cells(self.row)
        opened = open_columns(self.row, self._paths.values())
        with_roles = self._finder.find(cells).values() if opened.passed_over else ()
        for head, rest in opened.passed_over.items():
            is_whole = head in map(column_key, self._mapping.values()) or is_conversation(parsed(cells[head]))
            if head not in self.read and not (is_whole and head in with_roles):
                self.passed_over |= rest
                self.read.add(head)
                del cells[head]
        return cells | self._finder.cells(self.passed_over | opened.found)

    def _find_columns(self) -> dict[str, str]:
        """Find the column of each role. Where none gives the row a shape, its only conversation does."""
        columns = self._finder.find(self._filled_columns())
        if not set(columns) & {*SHAPES, "chosen"}:
            mapped = {name for names in self._finder.mapped.values() for name in names}
            mapped.update(map(column_key, self.passed_over))
            chats = [name for name, cell in self._cells.items() if name not in mapped and is_conversation(cell)]
            if len(chats) == 1:
                columns["messages"] = chats[0]
        named = [name for name in self._cells if is_named_for_pictures(name) and name not in columns.values()]
        if named and "images" not in self._mapping:
            self.read.update(name for name in named if is_blank(self._cells[name]))
            if name := picture_column({name: self._cells[name] for name in named}, self.survey):
                columns["images"] = name
        return columns

    def _filled_columns(self) -> list[str]:
        return [name for name, cell in self._cells.items() if cell is not None]

    def _has_other_text(self) -> bool:
        """Whether a column without a role holds text, which may well be the prompt."""
        return any(map(is_prose, self.other_cells().values()))

    def _require_a_shape(self) -> None:
        """Tell a row whose text is empty from a file that has no column for it."""
        known = {name for role in SHAPES for name in ROLES[role]}
        known.update(column_key(self._mapping[role]) for role in SHAPES if role in self._mapping)
        if not known & set(self._cells):
            raise ColumnError(
                "no messages, prompt, instruction or text column.",
                "Map them, as in --data.columns.instruction NAME --data.columns.completion NAME.",
            )

    # Pictures

    def _is_among_pictures(self) -> bool:
        """Whether the source has a column of pictures. Its rows without any are read like those with some."""
        if "images" in self._columns:
            return True
        if self.survey.is_generated:
            return any(is_named_for_pictures(name) and is_blank(cell) for name, cell in self._cells.items())
        return self.survey.has_cell(holds_pictures, self.ignored)

    def _find_text_beside_pictures(self) -> None:
        """Find a question and its answer under the names that data with pictures gives them. Pictures may be all."""
        has_shape = self._columns.keys() & set(SHAPES)
        if not has_shape:
            self._find_beside_pictures("prompt")
            if "input" in self._columns and "prompt" not in self._columns and self._is_among_pictures():
                self._columns["prompt"] = self._columns.pop("input")
            has_shape = self._columns.keys() & {"prompt", "chosen"}
        needs_answer = not self._columns.keys() & {"completion", "chosen", "text", "messages"}
        if needs_answer and not holds_turns(self.peek("prompt")):
            self._find_beside_pictures("completion")
        if not has_shape and self.pictures.listed and not self._has_other_text():
            self._columns["prompt"] = _NO_TEXT
            self._cells[_NO_TEXT] = ""

    def _find_beside_pictures(self, role: str) -> None:
        for name in _BESIDE_PICTURES[role]:
            is_free = name not in self._columns.values() and isinstance(self._cells.get(name), str | int | float)
            if is_free and self._is_among_pictures():
                self._columns.setdefault(role, name)

    def _placed(self, example: Example) -> Example:
        return self.pictures.placed(example, self._is_among_pictures)

    def _reads_strings_as_chats(self) -> bool:
        """Whether a string prompt is a user's turn. A model has seen pictures only within its chat format."""
        return self._is_among_pictures()

    # Cells that wrap their messages or their text

    def _unwrap_roles(self) -> None:
        """Unwrap the prompt and then the answers. A conversation is read as one, whatever its column is called."""
        shape = next((role for role in ("messages", "instruction", "prompt", "text") if self.peek(role)), None)
        if shape is not None:
            self._unwrap(self._columns[shape], is_prompt=shape != "text")
            if shape in ("instruction", "text") and is_conversation(self.peek(shape)):
                self._columns["messages" if shape == "text" else "prompt"] = self._columns.pop(shape)
        for role in ("chosen", "rejected", "completion"):
            if role in self._columns:
                self._unwrap(self._columns[role])

    def _unwrap(self, column: str, *, is_prompt: bool = False) -> None:
        """Replace a cell by the messages within it. It is replaced by its text only if its whole column wraps text."""
        if column in self._as_written or column not in self._cells:
            return
        self._as_written[column] = self._cells[column]
        cell = self._cells[column] = self._messages_within(self._cells[column])
        texts = texts_in(cell)
        is_like_a_prompt = is_prompt or self._has_wrapped_prompt
        question = mostly_wrap_one_text if is_like_a_prompt else all_wrap_one_reply
        if texts is None and is_broken_list(cell) and self.survey.ask(question, column):
            self.problem = _BROKEN_LIST
        if texts is None or not self.survey.ask(question, column):
            return
        self._has_wrapped_prompt |= is_prompt
        self._cells[column] = "".join(texts[:1])
        if len(texts) > 1:
            self.problem = _SEVERAL_TEXTS
        if isinstance(cell, str) and _UNWRAPPED not in self.remarks:
            self.remarks.append(_UNWRAPPED)

    def _messages_within(self, cell: object) -> object:
        """Return the turns that a cell wraps, or else the cell. Tools beside those turns become the row's."""
        if is_conversation(cell):
            return cell
        chat = chat_in(cell, self.ignored)
        if chat is None:
            self.problem = _BROKEN if is_broken_chat(cell) else self.problem
            return cell
        for name, field in chat.beside.items():
            self._read_beside(name, field)
        return chat.turns

    def _read_beside(self, name: str, field: object) -> None:
        if is_blank(field):
            return
        role = next((role for role in _BESIDE_MESSAGES if name in ROLES[role]), None)
        if role is not None and self.peek(role) is None:
            self._cells[self._columns.setdefault(role, name)] = field
        if role is not None and self.peek(role) == field:
            return
        if holds_media(name, field):
            raise media_refusal(name)
        require(
            not is_prose(field) and chat_in(field, self.ignored) is None,
            f"a cell holds '{brief(name, 40)}' beside a conversation. List that in data.ignore to read the "
            "conversation alone, or list the conversation's key to train the cell as text.",
        )
        remark = Remark(f"the '{brief(name, 40)}' beside their messages is not read")
        self.remarks += [] if remark in self.remarks else [remark]

    # Shapes

    def _chat(self) -> Example:
        messages = self._turns.read(self.cell("messages"))
        role = self._answer_role()
        answer = self.peek(role)
        is_an_answer = is_conversation(answer) or not (is_blank(answer) or isinstance(answer, list | dict))
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            if role not in self._mapping or not is_an_answer:
                return Example(messages[:-1], messages[-1:], learn_prompt_turns=True)
            return replace(self._answered(messages[:-1], self._answer(messages[:-1])), learn_prompt_turns=True)
        if self.peek("chosen") is not None and "completion" not in self._mapping:
            return self._answered(messages, self.cell("chosen"))
        if not is_an_answer:
            return Example(messages, learn_prompt_turns=True)
        return replace(self._answered(messages, self._answer(messages)), learn_prompt_turns=True)

    def _alpaca(self, system_prompt: str | None) -> Example:
        request = "\n\n".join(filter(str.strip, (text_of(self.cell(role), role) for role in ("instruction", "input"))))
        if not request and not self.pictures.listed:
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
        plain = "\n\n".join(filter(None, (system, f"### Instruction:\n{request}", RESPONSE_HEADING)))
        prompt = [*turns, message("user", request)]
        answer = self._answer(prompt)
        if self._answer_role() == "chosen":
            example = self._answered(prompt, answer)
        else:
            answer = answer if is_conversation(answer) else [message("assistant", text_of(answer, "output"))]
            example = replace(self._answered(prompt, answer), learn_prompt_turns=True)
        return replace(example, plain_prompt=None if turns else plain)

    def _pair(self, system_prompt: str | None) -> Example:
        prompt = self.cell("prompt")
        turns = self._turns.read(prompt) if holds_turns(prompt) else [message("user", text_of(prompt, "prompt"))]
        completion = self._answer(turns)
        if holds_turns(prompt) or holds_turns(completion):
            return self._answered(turns, completion)
        text = text_of(prompt, "prompt")
        if self._reads_strings_as_chats():
            return replace(self._answered(turns, completion), plain_prompt=str(self._with_system(text, system_prompt)))
        return Example(text, None if completion is None else text_of(completion, "completion"))

    def _answer_role(self) -> str:
        """Choose between the completion and the chosen answer. One that is mapped wins."""
        is_chosen_mapped = "chosen" in self._mapping and "completion" not in self._mapping
        return "chosen" if is_chosen_mapped or self.peek("completion") is None else "completion"

    def _answer(self, prompt: Messages) -> object:
        """Return the answer's cell. The JSON of an exchange that is not the prompt's is itself the text to write."""
        role = self._answer_role()
        cell = self.cell(role)
        written = self._as_written.get(self._columns.get(role, ""))
        may_be_text = isinstance(written, str) and (cell is not written or self.peek("instruction") is not None)
        if role == "completion" and may_be_text and holds_turns(cell):
            turns = self._turns.read(cell)
            if turns[0]["role"] != "assistant" and not any(turn in turns for turn in prompt[-1:]):
                self.remarks.append(_KEPT_AS_TEXT)
                return [message("assistant", str(written))] if self.peek("instruction") is not None else written
        return cell

    def _answered(self, prompt: Messages, completion: object) -> Example:
        if completion is None:
            return Example(prompt)
        if not holds_turns(completion):
            return Example(prompt, [message("assistant", text_of(completion, "completion"))])
        turns = self._turns.read(completion)
        if turns and turns[0]["role"] in ("system", "user") and prompt[-1:] and prompt[-1] in turns:
            repeats_all = turns[: len(prompt)] == prompt  # or else it repeats a part, or has more of the prompt
            end = len(prompt) if repeats_all else turns.index(prompt[-1]) + 1
            return Example(prompt if len(prompt) > end else turns[:end], turns[end:])
        return Example(prompt, turns)

    def _plain_text(self, role: str, system_prompt: str | None) -> Example:
        require(not system_prompt, "data.system_prompt does not apply to plain text, which has no prompt.")
        return self._placed(Example(None, text_of(self.cell(role), role), columns=self.row))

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


def _row_mapping(mapping: dict[str, str]) -> dict[str, str | None]:
    """Leave out the roles that take no column from another. A mapped shape rules the other shapes out."""
    ruled_out = dict.fromkeys(SHAPES if mapping.keys() & SHAPES else ())
    return ruled_out | {role: name for role, name in mapping.items() if role not in ("weight", "answer")}


def turns_of(text: str | Messages | None) -> Messages:
    """List the turns of a prompt or an answer. A string has none."""
    return text if isinstance(text, list) else []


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


def is_prose(cell: object) -> bool:
    """Whether a cell reads as a sentence. Some scripts have no spaces, and a question may be one word."""
    return isinstance(cell, str) and (" " in cell.strip() or not cell.isascii() or cell.rstrip().endswith("?"))


def _unpadded_calls(text: str | Messages | None, tools: list[Json] | None) -> str | Messages | None:
    if not isinstance(text, list) or not tools:
        return text
    return [
        {**turn, "tool_calls": without_undeclared_nulls(turn["tool_calls"], tools)} if "tool_calls" in turn else turn
        for turn in text
    ]
