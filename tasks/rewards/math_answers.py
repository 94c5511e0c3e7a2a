"""The built-in reward for maths answers."""

import importlib.util
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache

from litpolicy.errors import require
from litpolicy.tasks.workers import Workers

from . import math_worker
from .signature import needs_one_of

MAX_CHARACTERS = 1000  # of an expression
WAIT_SECONDS = 30.0  # on the clock, beside the worker's own limit on processor time

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})++(?!\d)(?:\.\d++)?|\d++(?:\.\d++)?|(?<![\w.])\.\d++)"
_NUMBER = re.compile(rf"-?{_UNSIGNED}", re.ASCII)
_EXPRESSION = re.compile(
    rf"""
    \$\$ (?P<display> [^$]{{1,{MAX_CHARACTERS}}}+ ) \$\$
    | (?<!\\) \$ (?!\s) (?P<inline> [^$\n]{{1,{MAX_CHARACTERS}}}+ ) (?<![\s\\=(*+/-]) \$ (?![\d<])  # not two prices
    | \\[(\[] (?P<bracketed> (?:[^\\]|\\[^()\[\]]){{1,{MAX_CHARACTERS}}}+ ) \\[)\]]
    | (?P<plain> (?:(?<![\w)])-\$?)? (?: \\[dt]?frac\{{\d++\}}\{{\d++\}} | {_UNSIGNED} (?:[/^]{_UNSIGNED})*+ ) )
    """,
    re.VERBOSE | re.ASCII,
)
# One line of commands, single letters, numbers and operators.
_FORMULA = re.compile(
    r"(?:\\(?:text|begin|end)\{[^{}]*+\}|\\[a-zA-Z]++|[a-zA-Z](?![a-zA-Z])|\d(?! +\d)|[-+*/^_=(){}\[\].,&|\\ ])++"
)
_workers = Workers(["-P", math_worker.__file__], first_request=("1", "1"))


@needs_one_of("answer", "solution")
def math_answer(
    final_answers: Sequence[str], answer: Sequence[object] | None = None, solution: Sequence[object] | None = None
) -> list[float | None]:
    """Give 1 where the boxed or else the last expression equals the row's gold answer, and otherwise 0.

    The gold answer is in the column `answer`, or else in `solution`. A row with neither gets no reward.
    """
    absent = [None] * len(final_answers)
    rewards: list[float | None] = []
    for text, *cells in zip(final_answers, answer or absent, solution or absent, strict=True):
        golds = next(filter(None, map(_gold_expressions, cells)), None)
        if golds is None:
            rewards.append(None)
        else:
            given = _last_expression(text)
            rewards.append(float(any(_is_equal(gold, given) for gold in golds)))
    return rewards


def _gold_expressions(cell: object) -> list[str]:
    """List the answers that a cell accepts: a number, an expression, a worked solution, or a list of those."""
    if isinstance(cell, list):
        return [gold for entry in cell for gold in _gold_expressions(entry)]
    if isinstance(cell, float):
        return [f"{Decimal(str(cell)):f}"] if Decimal(cell).is_finite() else []
    text = "" if cell is None else str(cell)
    if "\\boxed" not in text:
        text = text.rpartition("####")[2].strip()
    is_one_term = len(text.split()) == 1 and not re.search(r"\$|\\boxed|\\[(\[]", text)
    gold = text.rstrip(".") if is_one_term else _last_expression(text) or text
    return [gold] if gold else []


def _last_expression(text: str) -> str:
    """Find the content of a text's last box, or else its last number or expression."""
    text = text.replace("−", "-").replace("{,}", ",").replace(",\\!", ",").replace("**", " ").strip().rstrip(".")
    boxed = _last_box(text)
    if boxed is not None:
        return boxed.strip()
    if _FORMULA.fullmatch(text):
        return text.strip()
    found = [match[str(match.lastgroup)] for match in _EXPRESSION.finditer(text)]
    return found[-1].replace("-$", "-").strip() if found else ""


def _last_box(text: str) -> str | None:
    """Return the content of the last box, which is empty if the text ends inside it."""
    openings = list(re.finditer(r"\\boxed\s*+\{", text))
    if not openings:
        return None
    rest = text[openings[-1].end() :]
    depth = 1
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[: token.start()]
    return ""


def _is_equal(gold: str, given: str) -> bool:
    if not 0 < len(given) <= MAX_CHARACTERS:
        return False
    if _NUMBER.fullmatch(gold) and _NUMBER.fullmatch(given):
        return Decimal(gold.replace(",", "")) == Decimal(given.replace(",", ""))
    return gold == given or _is_equivalent(gold, given)


@lru_cache(4096)  # a group's answers often agree
def _is_equivalent(gold: str, given: str) -> bool:
    """Have Math-Verify compare two expressions. What it cannot settle within its limits is wrong."""
    require(importlib.util.find_spec("math_verify"), "The reward math_answer needs: pip install math-verify")
    reply = _workers.send((gold, given), WAIT_SECONDS)
    return reply is not None and reply["equal"]
