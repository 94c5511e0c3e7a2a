"""Find the final answer in a model's text, or in a data set's gold cell."""

import re
from decimal import Decimal

from .notation import ParsedAnswer, read
from .units import SCALES, symbol_of

MAX_CHARACTERS = 1000  # of an expression
MAX_WORDS = 6  # of an answer that is a phrase
UNSIGNED = r"(?:\d{1,3}(?:,\d{3})++(?!\d)(?:\.\d++)?|\d++(?:\.\d++)?|(?<![\w.])\.\d++)"

_POWER = r"\^(?:\{-?\d++\}|\(-?\d++\)|-\d++)|[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]++"
_PLAIN = rf"""
    (?:(?<![\w)])-)? (?:\\?\$)? (?<![a-zA-Z]\^) (?<![a-zA-Z]\^[-{{])  # not the power of a unit
    (?: (?:\d++\ ?)? \\[dt]?frac\{{\d++\}}\{{\d++\}} | \d++\ \d++/\d++ | \d\d?:\d\d\b
      | {UNSIGNED} (?: [eE][-+]?\d++ | \ ?(?:[x×*·]|\\times|\\cdot)\ ?10(?=[\^⁻⁰¹²³⁴⁵⁶⁷⁸⁹]) )?
        (?:[/^]{UNSIGNED}|{_POWER})*+ )
    (?: \ ?\\?% | \ (?:{"|".join(SCALES)})\b )?
"""
_SIGN = r"\ ?(?:[<>]=?|[≤≥≠])\ ?"
_EXPRESSION = re.compile(
    rf"""
    \$\$ [^$]{{1,{MAX_CHARACTERS}}}+ \$\$
    | (?<!\\) \$ (?!\s) [^$\n]{{1,{MAX_CHARACTERS}}}+ (?<![\s\\=(*+/-]) \$ (?![\d<])  # not two prices
    | \\[(\[] (?:[^\\]|\\[^()\[\]]){{1,{MAX_CHARACTERS}}}+ \\[)\]]
    | (?:-?{UNSIGNED}{_SIGN})? \b[a-zA-Z]{_SIGN} {_PLAIN}
    | {_PLAIN}
    """,
    re.VERBOSE | re.ASCII,
)
# One line of commands, single letters, numbers and operators.
_FORMULA = re.compile(
    r"(?:\\(?:text|begin|end)\{[^{}]*+\}|\\[a-zA-Z]++| or |[a-zA-Z](?![a-zA-Z])|\d(?! +\d)|[<>](?![<>])"
    r"|[-+*/^_=(){}\[\].,&|\\ ])*+"
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*+\{| ++(?=[^\s${]))")
_JOINS_BOXES = re.compile(r"(?:[\s$,{}]|\\[()\[\] ,;]|\\q?quad|\\text|\b(?:or|and)\b|\b[a-zA-Z] ?=){1,40}+")
_ANNOUNCED = re.compile(r"(?:####|\banswer(?: is\b:?|:))\s*+", re.IGNORECASE)
_UNIT_WORDS = re.compile(r" ?((?:square |cubic )?([a-zA-Z]++)(?:/[a-z]++)?(?:\^\{?\d\}?|[²³])?)(?=\.?\s*+$|[.,])")
_STATES = re.compile(r"(?:[=:]|\b(?:is|are|was|be|equals|so|has|have|had|gets?|gives|total of))[\s$]*+$")
# What shows, right before or after a number, that it is only a part of the result.
_PART_BEFORE = re.compile(
    r"(?:\b(?:not|than|least|most|between|except|under|over|above|below|(?:multiples?|root) of)|[-+*/^√<>]|sqrt ?[({])"
    r"[\s$]*+$"
)
_PART_AFTER = re.compile(r" ?(?:[+*^π√]|\\[a-z]|(?:pi|or)\b)|[a-zA-Z]\b(?<![mgshL])|\(")
_ENDS_IN_FORMULA = re.compile(r" (?:is|are) (?=[^\n=]{0,80}$)(?!.* (?:is|are) )(?=.*[+*π√\\(])(.*)")
_PLACEHOLDERS = ("proof", "notfound", "n/a")


def given_answer(text: str) -> ParsedAnswer | None:
    """Read a model's last box, or else the answer with which it ends, or else its last number or expression."""
    boxed = _last_boxes(text)
    if boxed is not None:
        return _read(boxed)
    text = _without_markdown(text)
    stated = _ANNOUNCED.split(text)[-1]
    reading = None if "\n" in stated else _read(stated)
    if reading is not None and (_FORMULA.fullmatch(reading.value) or not re.search(r"[\d$\\]", stated)):
        return reading
    ending = _ENDS_IN_FORMULA.search(text)
    reading = None if ending is None else _read(ending[1])
    if reading is not None and _FORMULA.fullmatch(reading.value):
        return reading
    found = _expressions(text)
    return _read_with_unit(text, *found[-1]) if found else None


def gold_answers(cell: object) -> list[ParsedAnswer]:
    """List the answers that a cell accepts: a number, an expression, a worked solution, or a list of those."""
    if isinstance(cell, list):
        return [gold for entry in cell for gold in gold_answers(entry)]
    if isinstance(cell, float):
        return [read(f"{Decimal(str(cell)):f}")] if Decimal(cell).is_finite() else []
    gold = None if cell is None else _gold_answer(str(cell))
    return [] if gold is None or gold.wording in _PLACEHOLDERS else [gold]


def _gold_answer(text: str) -> ParsedAnswer | None:
    """Read a gold answer whole. A part of it is taken only where that is sure to be the result."""
    boxed = _last_boxes(text)
    if boxed is not None:
        return _read(boxed)
    text = _without_markdown(text)
    stated = _ANNOUNCED.split(text)[-1]
    whole = _read(stated)
    is_steps = ("\n" in stated and r"\begin" not in stated) or "<<" in stated
    if whole is not None and not whole.is_prose and not is_steps:
        return whole
    return _conclusion(stated) or (whole if len(stated.split()) <= MAX_WORDS else None)


def _conclusion(text: str) -> ParsedAnswer | None:
    """Read the result of a solution in prose: its last sentence's only expression, or the one that it states last."""
    text = re.sub(r"<<[^<>]*+>>", "", text)  # GSM8K's notes for a calculator
    found = _expressions(text)
    if not found:
        return None
    start, end = found[-1]
    opening = max((stop.end() for stop in re.finditer(r"[.!?]\s|\n", text[:start])), default=0)
    earlier = [span for span in found[:-1] if span[0] >= opening]
    before = text[earlier[-1][1] if earlier else opening : start]
    is_only_result = not earlier or (_STATES.search(before) and not re.search(r"\b(?:and|or|when|if)\b", before))
    if not is_only_result or _PART_BEFORE.search(before.lower()) or _PART_AFTER.match(text, end):
        return None
    return _read_with_unit(text, start, end)


def _read_with_unit(text: str, start: int, end: int) -> ParsedAnswer | None:
    """Read an expression within prose, with a known unit that follows it at the end of a clause."""
    unit = _UNIT_WORDS.match(text, end)
    return _read(text[start:end] + (f" {unit[1]}" if unit and symbol_of(unit[2]) else ""))


def _read(text: str) -> ParsedAnswer | None:
    reading = read(text.strip()) if len(text) <= MAX_CHARACTERS else None
    return reading if reading is not None and (reading.value or reading.choice) else None


def _without_markdown(text: str) -> str:
    """Remove the marks of bold text. Between two operands they are Python's power, and stay."""
    return re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(-])", "", text.replace("−", "-")).strip()


def _expressions(text: str) -> list[tuple[int, int]]:
    """Find where each number or expression starts and ends. Those that are joined by `or` are one."""
    spans: list[tuple[int, int]] = []
    masked = text.replace("{,}", "000").replace(",\\!", "000")  # LaTeX's thousands separators, at the same length
    for match in _EXPRESSION.finditer(masked):
        is_joined = spans and re.fullmatch(r",? or (?:[a-zA-Z] ?= ?)?", text[spans[-1][1] : match.start()])
        spans.append((spans.pop()[0] if is_joined else match.start(), match.end()))
    return spans


def _last_boxes(text: str) -> str | None:
    """Return the content of the last box, with those that are listed right before it. One that is cut off is empty."""
    openings = list(_BOX.finditer(text))
    if not openings:
        return None
    contents: list[str] = []
    separator = ", "
    limit = len(text)
    for opening in reversed(openings[-MAX_CHARACTERS:]):
        content, end = _box_content(text[:limit], opening)
        between = text[end:limit]
        if contents and not (content and _JOINS_BOXES.fullmatch(between) and re.search(",|or|and", between)):
            break
        separator = " or " if contents and "or" in between else separator
        contents.insert(0, content.strip())
        limit = opening.start()
        if not content:
            break
    return separator.join(dict.fromkeys(contents))


def _box_content(text: str, opening: re.Match[str]) -> tuple[str, int]:
    """Return what a box holds, and where it ends. A box without braces holds the term that follows."""
    start = opening.end()
    if not opening[0].endswith("{"):
        term = re.split(r"[\s$]", text[start:], maxsplit=1)[0]
        return term, start + len(term)
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[start : start + token.start()], start + token.end()
    return "", len(text)
