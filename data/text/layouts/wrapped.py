"""Find the messages or the text within a cell that holds them as JSON, or as Python prints them."""

import ast
import json
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from litpolicy.data.readers.records import structured
from litpolicy.runtime.types import Json

from .messages import SPEAKER_FIELDS, SPEAKERS, has_speaker

# The keys under which an object may hold a conversation, as data sets and the requests and replies of APIs do.
_WRAPPERS = (
    *("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns", "contents"),
    *("message", "choices", "body", "data", "prompt", "input", "output", "request", "response", "completion"),
)
_MOST_STRAYS = 100
_TEXT_KEYS = ("text", "content")
_PRINTED = re.compile(r"""\s*[\[{][\[{\s]*['"\d-]""")
# A text, a number or a closing bracket, and any gap to a next item. numpy prints an array without commas.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\d.)\]}])(\s++(?=['"\d\[{-]|array))?""")
_OPENS_A_LIST_OF_OBJECTS = re.compile(r"""\s*(?:\{\s*['"]\w+['"]\s*:\s*(?:array\()?)?\[\s*\{\s*['"]\w+['"]\s*:""")
_SPEAKER = re.compile(rf"""['"](?:{"|".join(SPEAKER_FIELDS)})['"]\s*:\s*['"](?:{"|".join(SPEAKERS)})['"]""")
_CLOSES_A_LIST_OF_OBJECTS = re.compile(r"\}\s*\]")


class WrappedChat(NamedTuple):
    """The turns that a cell holds, and the other fields of the objects around them."""

    turns: list[Any]
    beside: Json


class _WithoutNumpy(ast.NodeTransformer):
    """Turns `array([1], dtype=object)`, `np.int64(1)` and `nan` into literals."""

    def visit_Call(self, node: ast.Call) -> Any:
        """Take the first argument of numpy's own calls."""
        is_numpy = node.args and re.fullmatch(r"array|np\.\w+", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_numpy else node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        """Read a missing number as null."""
        return ast.Constant(None) if node.id == "nan" else node


def chat_in(cell: object, ignored: Collection[str]) -> WrappedChat | None:
    """Find a conversation or a single turn in a cell. It is not looked for under an ignored key."""
    return _find_chat(parsed(cell), ignored)


def is_broken_chat(cell: object) -> bool:
    """Whether a cell is a conversation that is cut off or malformed. A prompt that only quotes one goes on after it."""
    if not (isinstance(cell, str) and _OPENS_A_LIST_OF_OBJECTS.match(cell) and _SPEAKER.search(cell)):
        return False
    goes_on = _CLOSES_A_LIST_OF_OBJECTS.search(cell) and not cell.rstrip().endswith(("]", "}"))
    return not goes_on and isinstance(parsed(cell), str)


def texts_in(cell: object) -> list[str] | None:
    """List the texts of a list of strings, or the one text of `{"text": …}` or of a list of such parts."""
    value = parsed(cell)
    if isinstance(value, list) and all(item is None or isinstance(item, str) for item in value):
        return [item or "" for item in value]
    parts = [_text_of_part(part) for part in (value if isinstance(value, list) else [value])]
    return None if None in parts else ["".join(map(str, parts))]


def is_broken_list(cell: object) -> bool:
    """Whether a cell starts as a list of texts, but cannot be parsed."""
    return isinstance(cell, str) and cell.startswith(('["', "['")) and isinstance(parsed(cell), str)


def mostly_wrap_one_text(cells: Iterable[object]) -> bool:
    """Whether a column of prompts only wraps them. Lists that the model is meant to see have various lengths."""
    counts = []
    strays = 0  # a spreadsheet cuts a long cell off, and a person may type one anew
    for texts in map(texts_in, cells):
        if texts is None:
            strays += 1
        else:
            counts.append(len(texts))
        if strays > _MOST_STRAYS:
            return False
    return 2 * counts.count(1) >= len(counts) > 4 * strays


def all_wrap_one_reply(cells: Iterable[object]) -> bool:
    """Whether a column of answers only wraps them. A list of one name or tag is an answer that is meant to be JSON."""
    are_replies = []
    for cell in cells:
        texts = texts_in(cell)
        if texts is None or len(texts) != 1:
            return False
        is_sentence = len(texts[0].split()) > 2 or texts[0].endswith((".", "!", "?", "。"))
        are_replies.append(is_sentence or parsed(cell) != texts)
    return 2 * sum(are_replies) >= len(are_replies) > 0


def parsed(cell: object) -> Any:
    """Parse JSON, also if it was encoded twice, and the lists and objects that pandas writes into a CSV."""
    value = structured(cell)
    if not isinstance(value, str):
        return value
    try:
        if value.startswith(('"[', '"{')):
            return structured(json.loads(value))
        if _PRINTED.match(value) and value.rstrip().endswith(("]", "}")):
            with_commas = _ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), value.strip())
            literal = _WithoutNumpy().visit(ast.parse(with_commas, mode="eval"))
            return structured(json.dumps(ast.literal_eval(literal)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    return cell


def _find_chat(value: Any, ignored: Collection[str]) -> WrappedChat | None:
    items = value if isinstance(value, list) else [value]
    if items and has_speaker(structured(items[0])) and all(isinstance(structured(item), dict) for item in items):
        return WrappedChat(items, {})
    if len(items) != 1 or not isinstance(items[0], dict):
        return None
    fields = items[0]
    keys = [key for key in fields if key.lower() in _WRAPPERS and key not in ignored]
    for key in keys:
        inner = _find_chat(parsed(fields[key]), ignored)
        if inner is not None:
            beside = {name: field for name, field in fields.items() if name != key and name not in ignored}
            return WrappedChat(inner.turns, beside | inner.beside)
    return None


def _text_of_part(part: object) -> str | None:
    if not isinstance(part, dict) or part.get("type", "text") not in ("text", "input_text", "output_text"):
        return None
    fields = [(key, value) for key, value in part.items() if key != "type"]
    is_text = len(fields) == 1 and fields[0][0] in _TEXT_KEYS and isinstance(fields[0][1], str)
    return fields[0][1] if is_text else None
