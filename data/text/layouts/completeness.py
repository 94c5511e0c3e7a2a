"""Stop a row from being trained without a part of it: its pictures, its context, its tool calls or its weights."""

import re

from litpolicy.data.readers.cells import parse_small_number
from litpolicy.data.readers.records import structured
from litpolicy.errors import brief, require
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json, Messages

from .marks import ROW_WEIGHTS, distinct_weights, require_whole_turns
from .media import are_all_media, has_placeholder, holds_media, may_hold_media, media_refusal
from .shapes import RowReader, turns_of
from .survey import is_blank
from .tools import is_named_for_calls, lost_calls_refusal, require_no_lost_calls

_WRITTEN_CALL = re.compile(r"""\{\s*["']|<\w|\w\(""")
_FEWEST_WORDS = 5  # of a passage, as against a tag or a topic
_NO_PICTURE = Remark(
    "their prompt marks the place of a picture that they lack", "data.columns.images names its column."
)
_WEIGHTLESS = Remark("their weight is 0", "If that column means something else, list it in data.ignore.")


def check_prompt(reader: RowReader, example: Example) -> Remark | None:
    """Refuse a row whose prompt would lack something. Returns the reason if the row is only to be dropped."""
    for name, cell in _unread_cells(reader).items():
        if holds_media(name, cell) or (may_hold_media(name, cell) and reader.survey.ask(are_all_media, name)):
            raise media_refusal(name)
    turns = turns_of(example.prompt)
    _check_turns(reader, turns)
    texts = [turn["content"] for turn in turns if turn["role"] == "user"] if turns else [str(example.prompt)]
    if any(map(has_placeholder, texts)) and not reader.has_ignored_media():
        return _NO_PICTURE
    return None


def check_answers(reader: RowReader, example: Example) -> None:
    """Refuse a row whose answers would not be trained as they are given."""
    answers = example.answers or [example.completion or ""]
    for answer in answers:
        _check_turns(reader, turns_of(answer))
        require_whole_turns(turns_of(answer))
    if example.learn_prompt_turns:
        require_whole_turns(turns_of(example.prompt))
    for name, cell in _unread_cells(reader).items():
        if is_named_for_calls(name, cell) and not _shows_calls(example):
            raise lost_calls_refusal(name)


def check_context(reader: RowReader, example: Example) -> None:
    """Refuse a passage or a history beside a `prompt` that lacks it. Only an `instruction` is joined with those."""
    if not reader.peek("prompt") or reader.peek("messages"):
        return
    for role in ("input", "history"):
        if reader.mapped_column(role):  # the mapping as a whole is checked
            continue
        words = _first_text(reader.peek(role)).split()
        if role in reader.used_roles() or len(words) < (_FEWEST_WORDS if role == "input" else 1):
            continue
        texts = [turn["content"] for turn in turns_of(example.prompt)] or [str(example.prompt)]
        require(
            " ".join(words[:_FEWEST_WORDS]) in " ".join(" ".join(texts).split()),
            f"its '{reader.column_of(role)}' is not part of its prompt, so the model would not see it. To join them, "
            "name the prompt's column in data.columns.instruction. Otherwise list it in data.ignore.",
        )


def check_weight(reader: RowReader, *, by_name: bool) -> Remark | None:
    """Refuse a row that is to count for more or less than the others. Returns the reason to drop one of weight 0.

    Args:
        reader: The row's reader.
        by_name: Whether a column that `data.columns` does not name may be the weight.
    """
    mapped = reader.mapped_column("weight")
    for name, cell in _unread_cells(reader).items():
        if is_blank(cell) or not (name == mapped or (by_name and name in ROW_WEIGHTS)):
            continue
        weights = reader.survey.ask(distinct_weights, name)
        is_a_measure = not weights or (name == "weight" and min(weights) > 1)  # as in kilograms
        if is_a_measure and name != mapped:
            continue
        reader.read.add(name)
        weight = parse_small_number(cell)
        if weight == 0:
            return _WEIGHTLESS
        require(
            weight == 1 or weights == {weight},
            f"its '{name}' is {brief(cell, 20)}, but a row is trained in full (1) or not at all (0). List that column "
            "in data.ignore, or give sources in data.path their weights.",
        )
    return None


def _unread_cells(reader: RowReader) -> Json:
    return {name: cell for name, cell in reader.other_cells().items() if name not in reader.read}


def _first_text(cell: object) -> str:
    """Return a passage, or the first of a list of passages, of pairs or of turns."""
    value = structured(cell)
    if isinstance(value, list) and value:
        return _first_text(value[0])
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else ""


def _check_turns(reader: RowReader, turns: Messages) -> None:
    for turn in turns:
        for name, value in turn.items():
            if holds_media(name, value):
                raise media_refusal(name)
    require_no_lost_calls(turns, reader.ignored)


def _shows_calls(example: Example) -> bool:
    """Whether a row's turns have calls, as fields or written out as JSON, as code or between tags."""
    parts = [example.prompt, example.completion, *example.answers]
    if any(turn.get("tool_calls") or turn["role"] == "tool" for part in parts for turn in turns_of(part)):
        return True
    said = [turn["content"] for part in parts for turn in turns_of(part) if turn["role"] == "assistant"]
    said += [answer for answer in parts[1:] if isinstance(answer, str)]
    return any(map(_WRITTEN_CALL.search, said))
