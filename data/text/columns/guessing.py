"""Guess the roles of a source's columns from their names and their cells. A guess is only ever shown to the user."""

import math
import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

from litpolicy.data.readers.cells import parse_small_number
from litpolicy.data.readers.files import column_key
from litpolicy.data.text.layouts.dotted import Fields
from litpolicy.data.text.layouts.media import holds_media
from litpolicy.data.text.layouts.messages import is_conversation
from litpolicy.data.text.layouts.shapes import ROLES, SHAPES, is_prose
from litpolicy.data.text.layouts.wrapped import parsed
from litpolicy.data.text.pairs.labels import hold_verdicts
from litpolicy.data.text.pairs.winners import LikelyValues, are_in_order, likely_values, may_name_a_winner, named_sides
from litpolicy.data.text.stored import ONLY_PROMPTS, Reading

from .named import ANSWER_ROLES

_PROMPT = re.compile(r"prompt|question|instruction|query|problem|request|message|conversation|dialog|chat")
_MAY_BE_PROMPT = re.compile(r"input|post|context|history|task|source|human|user|(?:^|_)q$")
_ANSWER = re.compile(r"answer|respons|repl[yi]|output|completion|solution|summar|target|assistant|(?:^|_)a$")
_RATING = re.compile(
    r"rating|score|reward|helpful|quality|grade|stars|overall|votes|(?:^|_)(?:wins?|winner|won)(?:_|$)"
)
_NOT_A_VERDICT = re.compile(r"labell?er|voter|count|confidence|total|time|user|status|suggestion|prediction")
_BETTER = "chosen|good|better|best|preferred|accepted|winner|winning|win|positive|pos|correct"
_WORSE = (
    "rejected|reject|bad|worse|worst|(?:non|not|less|dis|un)_?preferred|loser|losing|lose|negative|neg|wrong|incorrect"
)
_BESIDE_PROMPT = {"input": ROLES["input"], "system": ROLES["system"], "tools": ("tools",)}
_LONGEST_NAME = 100
_MOST_TEXTS = 40  # that are tried as answers


class Guess(NamedTuple):
    """A value for `data.columns`, and what is likely of `data.winner_values`."""

    columns: dict[str, str]
    winner: LikelyValues = LikelyValues()


def guesses(fields: Fields, given: dict[str, str], reading: Reading) -> Iterator[Guess]:
    """Yield ways to read some rows, the likeliest first. `given` are the user's own roles, which each of them keeps."""
    fields = {name: cells for name, cells in fields.items() if cells and _can_be_typed(name)}
    most = max(map(len, fields.values()), default=0)
    texts = [name for name, cells in fields.items() if 2 * len(cells) >= most and _is_text(name, cells)]
    texts = sorted(texts, key=lambda name: _rank(name, fields, _ANSWER), reverse=True)[:_MOST_TEXTS]
    for answers in _answers(fields, texts, given, reading):
        taken = set(map(column_key, [*answers.columns.values(), *given.values()]))
        listed = f"{answers.columns.get('answers')}."
        free = [name for name in texts if column_key(name) not in taken and not name.startswith(listed)]
        prompt = {} if given.keys() & set(SHAPES) else _prompt(fields, free, answers.columns)
        yield answers._replace(columns=prompt | answers.columns | given)


# Answers


def _answers(fields: Fields, texts: list[str], given: dict[str, str], reading: Reading) -> Iterator[Guess]:
    if reading in ONLY_PROMPTS:
        yield Guess({})
        return
    texts = [name for name in texts if name not in map(given.get, SHAPES)]
    sides = [(given["chosen"], given["rejected"])] if {"chosen", "rejected"} <= given.keys() else _sides(texts)
    for first, second in sides[:1]:
        yield from _compared(fields, first, second, given)
    if given.keys() & set(ANSWER_ROLES):
        yield Guess({})
    if sides:
        return
    answers = [name for name in texts if not _PROMPT.search(_last_key(name))]
    if answers and not is_conversation(parsed(fields[answers[0]][0])) and len(texts) > 1:
        yield from _single(fields, given.get("completion", answers[0]), reading)
    elif reading != "pairs":
        yield from map(Guess, _labels(fields, reading))


def _sides(texts: list[str]) -> list[tuple[str, str]]:
    """List the pairs of texts whose names differ only as good and bad do, or as a and b."""
    found = []
    for first, second in permutations(texts, 2):
        one, other = named_sides(column_key(first), column_key(second))
        good, bad = _without(_BETTER, one.column), _without(_WORSE, other.column)
        if are_in_order([one, other]) or (good is not None and good == bad):
            found.append((first, second))
    seconds = {second for _, second in found}
    return [pair for pair in found if pair[0] not in seconds]  # 1 and 2 are not the first two of 0, 1 and 2


def _compared(fields: Fields, first: str, second: str, given: dict[str, str]) -> Iterator[Guess]:
    """Find what says which of two answers is the better. Their order alone never does."""
    roles = {"chosen": first, "rejected": second}
    sides = named_sides(column_key(first), column_key(second))
    if sides[0].position is None and "winner" not in given:
        yield Guess(roles)
        return
    names = [name for name in fields if may_name_a_winner(name) and not _NOT_A_VERDICT.search(column_key(name))]
    winners = [name for name in fields if column_key(name) == column_key(given.get("winner"))] or names
    likely = [(name, likely_values(name, fields[name], sides)) for name in winners]
    decided = [Guess(roles | {"winner": name}, values) for name, values in likely if values is not None]
    yield from (guess for guess in decided if guess.winner.is_sure)
    for one, other in permutations(_ratings(fields), 2) if "winner" not in given else ():
        rated = named_sides(column_key(one), column_key(other))
        if [side.position for side in rated] == [side.position for side in sides]:
            yield Guess(_listed(fields, first, one) or roles | {"chosen_rating": one, "rejected_rating": other})
    yield from (guess for guess in decided if not guess.winner.is_sure)


def _listed(fields: Fields, answer: str, rating: str) -> dict[str, str] | None:
    """Read the first of more than two answers in a list, and its rating, as that whole list."""
    (answers, is_item, text), (ratings, _, number) = (name.partition(".0") for name in (answer, rating))
    if not is_item or f"{answers}.2{text}" not in fields:
        return None
    roles = {"answers": answers, "completion": text[1:], "rating": number[1:] if ratings == answers else ratings}
    return {role: name for role, name in roles.items() if name}


def _single(fields: Fields, answer: str, reading: Reading) -> Iterator[Guess]:
    if reading == "pairs":
        yield from (Guess({"completion": answer, "rating": rating}) for rating in _ratings(fields))
    else:
        yield from (Guess({"completion": answer} | label) for label in _labels(fields, reading))


def _labels(fields: Fields, reading: Reading) -> list[dict[str, str]]:
    """List the ways to find a single answer's label: by its name, or else in a column that holds verdicts."""
    names = [name for name, cells in fields.items() if hold_verdicts(cells)] if reading == "labelled" else []
    return [{}, *({"label": name} for name in names)]


def _ratings(fields: Fields) -> list[str]:
    """List the numbers that may rate an answer, and of which more is better."""
    named = [name for name in fields if _RATING.search(column_key(name)) and "rank" not in column_key(name)]
    return [name for name in named if any(math.isfinite(parse_small_number(cell)) for cell in fields[name])]


# The prompt


def _prompt(fields: Fields, texts: list[str], answers: dict[str, str]) -> dict[str, str]:
    """Find the prompt, with what belongs to it in the same object. Whole exchanges have their own."""
    known = {name for role in SHAPES[:3] for name in ROLES[role]}
    chosen = parsed(fields.get(answers.get("chosen", ""), [None])[0])
    is_whole = is_conversation(chosen) and isinstance(chosen, list) and len(chosen) > 1
    if is_whole or known.intersection(map(column_key, texts)):
        return {}
    texts = [name for name in texts if _last_key(name) != "system"]
    if not texts:
        return {}
    name = max(texts, key=lambda name: (_is_named(name, _PROMPT), _is_named(name, _MAY_BE_PROMPT), _rank(name, fields)))
    if is_conversation(parsed(fields[name][0])):
        role = "messages"
    else:
        role = "prompt" if _last_key(name) in ROLES["prompt"] else "instruction"
    owner = name.rpartition(".")[0]
    beside = {
        other: f"{owner}.{key}" for other, keys in _BESIDE_PROMPT.items() for key in keys if f"{owner}.{key}" in fields
    }
    beside = {other: path for other, path in beside.items() if path != name}
    pictures = [path for path in fields if "." in path and holds_media(path, fields[path][0])]
    beside |= {"images": re.sub(r"\.0$", "", pictures[0])} if pictures else {}
    return {"instruction" if "input" in beside and role == "prompt" else role: name} | beside


# Names and cells


def _can_be_typed(name: str) -> bool:
    return name.isprintable() and len(name) <= _LONGEST_NAME and not name.startswith("-")


def _is_text(name: str, cells: list[Any]) -> bool:
    """Whether a field holds sentences or messages. Single words and numbers count only under a name such as answer."""
    is_named = any(_is_named(name, pattern) for pattern in (_PROMPT, _ANSWER))
    is_about_a_text = _RATING.search(_last_key(name)) or re.search(r"(?:^|_)(?:id|is|at)(?:_|$)", column_key(name))
    return not holds_media(name, cells[0]) and (_are_sentences(cells) or (is_named and not is_about_a_text))


def _are_sentences(cells: list[Any]) -> bool:
    return 2 * sum(isinstance(cell, list | dict) or is_prose(cell) for cell in cells) >= len(cells)


def _rank(name: str, fields: Fields, pattern: re.Pattern[str] = _PROMPT) -> tuple[bool, bool, int]:
    """Put a text with a fitting name first, then sentences, and then the one that says the most."""
    cells = fields[name]
    return _is_named(name, pattern), _are_sentences(cells), sum(map(len, set(map(str, cells))))


def _is_named(name: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(_last_key(name)))


def _last_key(name: str) -> str:
    """Return a path's last step that says what it holds, as an index and `text` do not."""
    keys = [column_key(step) for step in name.split(".")]
    return next((key for key in keys[::-1] if not re.fullmatch(r"\d+|(?:full_)?text|content|value", key)), keys[-1])


def _without(words: str, key: str) -> str | None:
    """Remove one of some words from a column's key. Returns None if it has none."""
    rest, count = re.subn(rf"(?:^|(?<=_))(?:{words})(?=_|$)", "", key, count=1)
    return rest if count else None
