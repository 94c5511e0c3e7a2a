"""Decide whether an answer is the gold answer."""

import importlib.util
import re
from decimal import Decimal
from functools import lru_cache
from itertools import product

from litpolicy.errors import require
from litpolicy.runtime.process_pool import ProcessPool
from litpolicy.runtime.time_limits import TimeLimitError

from . import worker
from .extraction import UNSIGNED
from .notation import ParsedAnswer
from .units import PERCENT

WAIT_SECONDS = 30.0  # on the clock, beside the worker's own limit on processor time

_NUMBER = re.compile(rf"([-+]?{UNSIGNED})(?: ?\\(?:times|cdot) ?10\^\{{?(-?\d{{1,4}})\}}?)?", re.ASCII)
_workers = ProcessPool(worker.__file__)


def is_equal(gold: ParsedAnswer, given: ParsedAnswer) -> bool:
    """Compare two answers. One that offers alternatives may equal a single value only if each of them does."""
    if _is_same_answer(gold, given):
        return True
    pairs = product(gold.alternatives or [gold], given.alternatives or [given])
    return bool(gold.alternatives or given.alternatives) and all(_is_same_answer(*pair) for pair in pairs)


def is_understood(gold: ParsedAnswer) -> bool:
    """Whether other ways of writing a gold answer can be recognised. A single word or a choice has no others."""
    if gold.choice or gold.is_text:
        return bool(gold.choice) or not gold.is_prose or gold.value.isalpha()
    return _number(gold.value) is not None or _ask_worker(gold.value, None)


def _is_same_answer(gold: ParsedAnswer, given: ParsedAnswer) -> bool:
    """Compare two answers as wholes. A unit or a letter of choice may be left out, but it may not be another."""
    if gold.typed == given.typed and not (gold.unit and given.unit):  # `2 m` may be the product `2m` after all
        return True
    if gold.choice and given.choice:
        if gold.choice != given.choice or not (gold.value and given.value):
            return gold.choice == given.choice
    elif not (gold.value and given.value):  # a letter that stands alone may also be typed in lower case
        return (gold.wording or gold.choice.lower()) == (given.wording or given.choice.lower())
    if gold.unit and given.unit and gold.unit != given.unit:
        return False
    if gold.is_text or (given.is_text and gold.wording == given.wording):
        return gold.wording == given.wording
    if (gold.unit == PERCENT) == (given.unit == PERCENT):
        return _is_same_value(gold.value, given.value)
    return _is_same_share(gold, given)


def _is_same_share(gold: ParsedAnswer, given: ParsedAnswer) -> bool:
    """Compare a percentage with a number. 25% is 0.25, or 25 without its sign, but 0.25% is not 0.25."""
    if _is_same_value(*(rf"({one.value}) / 100" if one.unit == PERCENT else one.value for one in (gold, given))):
        return True
    may_be_a_share = given.unit == PERCENT and re.match(r"-?(?:0?\.|\\frac|\d++/)", gold.value)
    return not may_be_a_share and _is_same_value(gold.value, given.value)


def _is_same_value(gold: str, given: str) -> bool:
    numbers = _number(gold), _number(given)
    if None not in numbers:
        return numbers[0] == numbers[1]
    if ":" in gold and ":" in given:  # as quotients, the times 4:30 and 2:15 would be equal
        return gold.replace(" ", "").lstrip("0") == given.replace(" ", "").lstrip("0")
    return gold == given or _ask_worker(gold, given)


def _number(value: str) -> Decimal | None:
    """Read a plain number exactly, also in scientific notation."""
    match = _NUMBER.fullmatch(value)
    return None if match is None else Decimal(f"{match[1].replace(',', '')}e{match[2] or 0}")


@lru_cache(8192)  # a group's answers often agree
def _ask_worker(gold: str, given: str | None) -> bool:
    """Have two expressions compared, or one parsed. What cannot be settled within the limits is wrong."""
    require(importlib.util.find_spec("math_verify"), "The reward math_answer needs: pip install math-verify")
    try:
        return bool(_workers.call(gold, given, seconds=WAIT_SECONDS))
    except TimeLimitError:
        return False
