"""Read the cell that says which of two answers is the better."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from litpolicy.data.readers.cells import parse_small_number
from litpolicy.data.readers.files import column_key
from litpolicy.data.roles import ColumnError
from litpolicy.errors import UsageError, brief, require

WinnerValue = bool | int | float | str
FIRST, TIE, SECOND = 1.0, 0.0, -1.0  # preferences: which of two answers is the better
_TIES = ("tie", "both", "neither", "equal", "draw", "same")
_NO_WINNER = ("nan", "na", "n_a", "null")  # what tables write in an empty cell
_MAY_BE_THE_WINNER = re.compile(
    r"winner|prefer|label|choice|better|best|chosen|select|vote|verdict|(?:^|_)(?:wins?|won)(?:_|$)"
)
_TRUTH = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}  # YAML makes booleans of them all
_NUMBERED = re.compile(r"(?:response|answer|completion|output|conversation)(?:_?([012])|_([ab]))")
_POSITIONS = (("a", "b"), ("0", "1"), ("1", "2"), ("left", "right"), ("first", "second"))


class Side(NamedTuple):
    """The column of one of two answers."""

    column: str
    position: str | None  # the letter, digit or word by which its name differs from the other's, if it is only that


class LikelyValues(NamedTuple):
    """What a column's cells suggest for `data.winner_values`."""

    values: list[WinnerValue] | None = None  # None: the winners name their answers
    is_sure: bool = True
    is_either_way: bool = False  # whether the only doubt is which of the two values means which answer


def numbered_sides(names: Iterable[str]) -> list[Side]:
    """Find two columns such as response_a and response_b."""
    matches = [match for match in map(_NUMBERED.fullmatch, names) if match]
    sides = sorted((Side(match[0], match[1] or match[2]) for match in matches), key=lambda side: str(side.position))
    return sides if len(sides) == 2 and sides[0].position != sides[1].position else []


def are_in_order(sides: Sequence[Side]) -> bool:
    """Whether two columns have positions, such as a and b, and the earlier comes first."""
    return tuple(side.position for side in sides) in _POSITIONS


def may_name_a_winner(column: str) -> bool:
    """Whether a column or a path has a name such as label or preference."""
    return bool(_MAY_BE_THE_WINNER.search(column_key(column)))


def is_no_winner(cell: object) -> bool:
    """Whether a cell only says that it is empty."""
    return column_key(cell) in _NO_WINNER


def named_sides(first: str, second: str) -> list[Side]:
    """Describe any two columns. Names such as reply_a and reply_b give a position, which good and bad do not."""
    for one, other in (*_POSITIONS, *(positions[::-1] for positions in _POSITIONS)):
        for head, found, tail in (first.rpartition(one), first.partition(one)):
            if found and head + other + tail == second:
                return [Side(first, one), Side(second, other)]
    return [Side(first, None), Side(second, None)]


def are_distinct_values(values: Sequence[WinnerValue]) -> bool:
    """Whether there are two or three values, which each mean something else."""
    return not isinstance(values, str) and len(values) in (2, 3) and len(set(map(_meaning, values))) == len(values)


def check_winner_values(values: Sequence[WinnerValue]) -> None:
    """Refuse a `data.winner_values` that does not tell two answers apart."""
    require(
        are_distinct_values(values),
        "data.winner_values takes the value of the first answer, another of the second, and perhaps a third of a tie.",
    )


def preference_by_values(winner: object, values: Sequence[WinnerValue]) -> float:
    """Read a winner as `data.winner_values` says. Of two numbers the nearer wins, and halfway is a tie."""
    meaning = _meaning(winner)
    meanings = [_meaning(value) for value in values]
    if meaning in meanings:
        return (FIRST, SECOND, TIE)[meanings.index(meaning)]
    first, second = meanings[:2]
    if isinstance(meaning, float) and isinstance(first, float) and isinstance(second, float):
        to_first, to_second = abs(meaning - first), abs(meaning - second)
        if math.isclose(to_first, to_second):
            return TIE
        return FIRST if to_first < to_second else SECOND
    if not str(meaning).startswith(_TIES):
        raise ColumnError(
            f"its winner is '{brief(winner, 40)}', which is not in data.winner_values.",
            "A third value there names a tie.",
        )
    return TIE


def is_beyond(winner: object, values: Sequence[WinnerValue]) -> bool:
    """Whether a winner is a number outside those of `data.winner_values`, where it may well stand for a tie."""
    number = _meaning(winner)
    numbers = [meaning for meaning in map(_meaning, values) if isinstance(meaning, float)]
    return isinstance(number, float) and len(numbers) > 1 and not min(numbers) <= number <= max(numbers)


def preference_by_name(winner: object, sides: Sequence[Side], numbers: Callable[[], Counter[float]]) -> float:
    """Read a winner that names an answer's column, or ends in its position. `numbers` counts the file's."""
    word = column_key(winner)
    meaning = _meaning(winner)
    positions = [side.position for side in sides]
    if word.startswith(_TIES):
        return TIE
    if isinstance(meaning, float) and word not in _TRUTH:
        named = f"{meaning + 0:g}"
        if named == "0" and named not in positions:
            _require_zero_is_a_tie(numbers(), sides)
            return TIE
    else:
        named = next((str(side.position) for side in sides if side.column == word), _position_in(word, positions))
    for side, preference in zip(sides, (FIRST, SECOND), strict=True):
        if word == side.column or named == side.position:
            return preference
    known = ", ".join(side.position or side.column for side in sides)
    raise ColumnError(f"its winner is '{brief(winner, 40)}', which is not {known} or tie.", _advice(sides))


def count_numbers(winners: Iterable[object]) -> Counter[float]:
    """Count the winners that are numbers."""
    return Counter(meaning for meaning in map(_meaning, winners) if isinstance(meaning, float))


def likely_values(column: str, winners: Sequence[Any], sides: Sequence[Side]) -> LikelyValues | None:
    """Suggest how to read a column of winners. Returns None if its cells cannot be winners."""
    named = [winner for winner in winners if not is_no_winner(winner) and not column_key(winner).startswith(_TIES)]
    spelt = {_meaning(winner): str(winner).strip() for winner in named}
    numbers = count_numbers(named)
    is_about_one = any(side.position in column_key(column.rpartition(".")[2]).split("_") for side in sides)
    if not spelt or len(numbers) == 1 or any(isinstance(winner, list | dict) for winner in named):
        return None
    with suppress(UsageError):
        for winner in spelt.values():
            preference_by_name(winner, sides, lambda: numbers)
        if not is_about_one:  # as answer_1_is_better is, whose 1 does not name an answer
            return LikelyValues()
    if len(numbers) == len(spelt):
        return _likely_numbers(sorted(numbers), sides, is_about_one=is_about_one)
    by_position = {_position_in(column_key(word), ()): word for word in spelt.values()}
    pair = next((pair for pair in _POSITIONS if set(pair) <= by_position.keys() and pair != ("0", "1")), None)
    if pair is not None and len(by_position) == len(spelt) <= 3 and sides[0].position and not is_about_one:
        words = [by_position.pop(position) for position in (pair if are_in_order(sides) else pair[::-1])]
        return LikelyValues([*words, *by_position.values()])
    return (
        LikelyValues([*spelt.values()], is_sure=False, is_either_way=len(spelt) == 2) if len(spelt) in (2, 3) else None
    )


def values_advice(first: str, second: str) -> str:
    """Say what `data.winner_values` takes, for two answers' columns."""
    return f"[the value if {first} is better, that for {second}, any for a tie]; [-3, 3] reads a signed scale."


def _likely_numbers(numbers: Sequence[float], sides: Sequence[Side], *, is_about_one: bool) -> LikelyValues:
    """Only 1 and 2 are sure to count the answers. A 1 beside a 0 may as well say that the first is better."""
    low, high = numbers[0], numbers[-1]
    positions = {side.position for side in sides}
    if 1 <= low < 1.5 < high <= 2 and not positions & {None, "0"} and not is_about_one:
        return LikelyValues([1, 2] if are_in_order(sides) else [2, 1])
    if low >= 0 and high <= 1:
        return LikelyValues([0, 1] if "2" in positions else [1, 0], is_sure=False, is_either_way=True)
    is_signed = low < 0 < high
    ends = (-max(-low, high), max(-low, high)) if is_signed else (low, high)
    values: list[WinnerValue] = [int(end) if end.is_integer() else end for end in ends]
    return LikelyValues(values, is_sure=False, is_either_way=is_signed or len(numbers) == 2)


def _require_zero_is_a_tie(numbers: Counter[float], sides: Sequence[Side]) -> None:
    """Take 0 for a tie where other values name the answers. Beside a 1, and a 2 that is rare, it may name one."""
    has_1_and_2 = {side.position for side in sides} == {"1", "2"} and 2 * numbers[2] >= min(numbers[0], numbers[1])
    is_tie = has_1_and_2 or (set(numbers) <= {0} and sides[0].position is not None)
    if not is_tie:
        raise ColumnError("its winner is 0, which may mean a tie or one of the answers.", _advice(sides))


def _advice(sides: Sequence[Side]) -> str:
    return f"data.winner_values takes {values_advice(*(brief(side.column, 30) for side in sides))}"


def _position_in(word: str, positions: Sequence[str | None]) -> str:
    """Return the end of a name such as model_a, unless more of it could be a position, as in A>B."""
    *others, last = re.findall(r"[^\W\d_]+|\d+", word) or [""]
    return "" if any(part in positions or part.isdigit() for part in others) else str(last)


def _meaning(value: object) -> float | str:
    """Spell a value so that it is the same from JSON, from a CSV and from the command line."""
    text = " ".join(str(value).casefold().split())
    number = _TRUTH.get(text, parse_small_number(text))
    return number if math.isfinite(number) else text
