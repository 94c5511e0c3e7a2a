"""Find a row's answers and how good each is, in any of the usual layouts."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from litpolicy.data.readers.cells import WITH_COMMA, WITH_POINT, parse_number
from litpolicy.data.roles import ColumnError, RoleFinder
from litpolicy.data.text.layouts.dotted import ABSENT, follow
from litpolicy.data.text.layouts.wrapped import parsed
from litpolicy.errors import brief, require
from litpolicy.runtime.types import Json

MAX_ANSWERS = 64  # to one prompt, which makes 2,016 pairs
# For each role, the names that are tried in turn.
PAIR_ROLES = {
    "answers": ("answers", "completions", "responses", "outputs", "generations", "candidates"),
    "rating": ("ratings", "scores", "rewards", "rating", "score", "overall_score", "reward"),
    "rank": ("ranks", "rank"),
    "winner": ("winner", "better_response_id", "preferred", "preference"),
    "chosen_rating": ("score_chosen", "chosen_score", "chosen_rating", "rating_chosen"),
    "rejected_rating": ("score_rejected", "rejected_score", "rejected_rating", "rating_rejected"),
    "margin": ("margin",),
}
_FIELDS = {  # of an answer that is an object
    "completion": ("response", "answer", "completion", "output", "text", "messages", "content"),
    "rating": PAIR_ROLES["rating"],
    "rank": PAIR_ROLES["rank"],
}


class Rated(NamedTuple):
    """One answer as its cell has it. A higher rating is better, and NaN is none."""

    cell: Any
    rating: float


def number_in(cell: object) -> float:
    """Read a rating or a margin, with either decimal mark. Anything else gives NaN."""
    text = str(cell).strip()
    if "," in text and re.fullmatch(WITH_COMMA, text):
        is_ambiguous = re.fullmatch(WITH_POINT, text)
        require(not is_ambiguous, f"the comma in '{text}' may mark decimals or thousands. Write only a decimal point.")
        text = text.replace(".", "").replace(",", ".")
    value = parse_number(text)
    return value if math.isfinite(value) else math.nan


def listed_answers(answers: object, cell_of: Callable[[str], Any], mapping: dict[str, str]) -> list[Rated]:
    """Read a list of answers: objects that hold their rating, or anything else beside a list of ratings or ranks."""
    cells = parsed(answers)
    if not isinstance(cells, list):
        raise ColumnError(f"its answers must be a list, not {brief(cells, 60)}.")
    require(len(cells) <= MAX_ANSWERS, f"its prompt has {len(cells):,} answers, and the limit is {MAX_ANSWERS}.")
    found = [_object(cell, mapping) if isinstance(cell, dict) else Rated(cell, math.nan) for cell in cells]
    for role, sign in (("rating", 1), ("rank", -1)):
        ratings = parsed(cell_of(role))
        if isinstance(ratings, list):
            require(len(ratings) == len(cells), f"it has {len(cells)} answers, but {len(ratings)} {role}s.")
            return [Rated(one.cell, sign * number_in(rating)) for one, rating in zip(found, ratings, strict=True)]
    return found


def _object(answer: Json, mapping: dict[str, str]) -> Rated:
    """Read an answer that is an object. A mapped name or path that it lacks may be a column's."""
    finder = RoleFinder(_FIELDS)
    cells = finder.cells({name: value for name, value in answer.items() if value is not None})
    fields = {role: cells[name] for role, name in finder.find(cells).items()}
    mapped = {role: follow(answer, mapping[role]) for role in _FIELDS if role in mapping}
    mapped = {role: cell for role, cell in mapped.items() if cell is not ABSENT}
    if "rank" in mapped:
        fields.pop("rating", None)
    fields |= mapped
    rating = number_in(fields["rating"]) if "rating" in fields else -number_in(fields.get("rank"))
    return Rated(fields.get("completion"), rating)
