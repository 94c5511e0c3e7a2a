"""Marks that say whether a turn, or a row's answer, is to be trained."""

import math
import re
from collections.abc import Iterable

from litpolicy.data.readers.cells import parse_small_number
from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Messages

# Fields of a turn that are false or 0 where it is not to be trained.
TURN_WEIGHTS = (
    "weight",
    "loss",
    "loss_mask",
    "loss_scale",
    "loss_weight",
    "step_loss_mask",
    "train",
    "trainable",
    "training",
    "learn",
)
# Columns that say how much a whole row counts.
ROW_WEIGHTS = (
    "weight",
    "sample_weight",
    "example_weight",
    "instance_weight",
    "row_weight",
    "loss_weight",
    "loss_scale",
)
# Labels as `spelling` gives them. Thumbs can only judge an answer, while the last kind may also name a class.
_THUMBS_UP = ("thumbsup", "thumbup", "👍", "upvote", "upvoted")
_THUMBS_DOWN = ("thumbsdown", "thumbdown", "👎", "downvote", "downvoted")
_GOOD_OR_A_CLASS = ("up", "positive", "correct", "like", "liked", "helpful")
_BAD_OR_A_CLASS = ("down", "negative", "incorrect", "dislike", "disliked", "unhelpful", "nothelpful")
_TRUE = ("true", "yes", "good", "desirable", "chosen", "accepted", *_THUMBS_UP, *_GOOD_OR_A_CLASS)
_FALSE = ("false", "no", "bad", "undesirable", "rejected", *_THUMBS_DOWN, *_BAD_OR_A_CLASS)
_UNSPELLED = re.compile("[-\\s_:\ufe0f\U0001f3fb-\U0001f3ff]")  # separators, and the forms and skin tones of an emoji


def as_number(value: object) -> float | None:
    """Read a boolean or a number, also from text. Anything else gives None."""
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    if not isinstance(value, str | int | float):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def turn_weight(name: str, value: object) -> float:
    """Read a turn's mark, of which 0 means that the turn is not trained."""
    weight = as_number(value)
    if weight is None or not weight >= 0:
        raise UsageError(
            f"a turn's '{brief(name, 40)}' must be true, false or a number from 0, not {brief(value, 40)}. If it says "
            "nothing about training, list it in data.ignore."
        )
    return weight


def require_whole_turns(trained: Messages) -> None:
    """Refuse a weight that would have a turn count for more or less than the others."""
    for turn in trained:
        weight = turn.get("weight", 1)
        require(
            turn["role"] != "assistant" or weight in (0, 1),
            f"an assistant's turn has a weight of {weight:g}, but a turn is trained in full (1) or not at all (0). "
            "To train every turn in full, list the weight's field in data.ignore.",
        )


def distinct_weights(cells: Iterable[object]) -> set[float]:
    """Collect the numbers of a column. One that has anything else, or a negative number, holds no weights."""
    weights = set(map(parse_small_number, cells))
    return weights if all(0 <= weight < math.inf for weight in weights) else set()


def spelling(label: object) -> str:
    """Spell a label's word in one way, however a product logs it."""
    return _UNSPELLED.sub("", label.casefold()) if isinstance(label, str) else str(label).casefold()


def is_thumb(label: object) -> bool:
    """Whether a label is a thumbs up or down."""
    return isinstance(label, str) and spelling(label[:40]) in (*_THUMBS_UP, *_THUMBS_DOWN)


def may_be_a_class(label: object) -> bool:
    """Whether a label is a word such as `positive`, which need not be about the answer's worth."""
    return spelling(label) in (*_GOOD_OR_A_CLASS, *_BAD_OR_A_CLASS)


def is_good(label: object) -> bool | None:
    """Read a row's label as a verdict on its answer. None if it cannot be one."""
    word = spelling(label)
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    number = parse_small_number(label)
    return number > 0 if number in (-1, 0, 1) else None


def are_verdicts(labelled: Iterable[tuple[object, str]]) -> bool:
    """Whether some rows' labels judge their answers, and are not the classes that those answers name."""
    labels_of: dict[str, set[bool | None]] = {}
    are_booleans = True
    are_named = []
    for label, answer in labelled:
        are_named.append(may_be_a_class(label) and spelling(label) in re.findall(r"\w+", answer.casefold()))
        labels_of.setdefault(answer.strip(" .\n").lower(), set()).add(is_good(label))
        are_booleans = are_booleans and str(label).strip().lower() in ("true", "false")
    if any(None in labels for labels in labels_of.values()) or 2 * sum(are_named) > len(are_named):
        return False
    if are_booleans:  # they are verdicts unless the answers only repeat them, as yes and no do
        return not all(labels == {is_good(answer)} for answer, labels in labels_of.items())
    return len(labels_of) > 2 or any(len(labels) > 1 for labels in labels_of.values())
