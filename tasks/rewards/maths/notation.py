"""Read an answer, however it is typed, as LaTeX with its unit and its letter of choice set apart."""

import re
from dataclasses import dataclass

from .units import DOLLARS, Unit, is_word, split_unit

_FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|csc|log|ln|exp|sqrt|pi"
_SIGNS = {
    "−": "-", "–": "-", "×": r" \times ", "·": r" \cdot ", "÷": "/", "±": r"\pm ", "π": r"\pi ", "∞": r"\infty ",
    "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "∈": r"\in ", "√": r"\sqrt", "~": " ", "µ": "μ",
    "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "⅓": r"\frac{1}{3}", "⅔": r"\frac{2}{3}",
}  # fmt: skip
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
# Each pattern and its replacement, in the order in which they apply.
_REWRITES = (
    # Delimiters, spaces and fonts
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)(?![a-z])|\\!\s*+", ""),
    (r"(?<!\\)\\(?:[,;: ]|q?quad)|\s", " "),
    (r" ++", " "),
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|it)|mbox) ?\{", r"\\text{"),
    (r"\{\\rm ", r"\\text{"),
    (r"\\(?:mathbf|boldsymbol) ?\{([^{}]*+)\}", r"\1"),
    (r"\\text\{( ?(?:(?:\(?-?\d|\(?[A-E]\))[^{}]*+|,? ?(?:or|and) ?|,? ?|[A-Ei]))\}", r" \1 "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\%", "%"),
    (r"\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree", "°"),
    # What stands around a value, and says nothing of it
    (r"^ ?(?:\\approx|≈|(?i:option|choice) (?=\(?[A-E]\b)|[A-Za-z][a-z]{3,}(?: [a-z]{2,}+)*+ ?=|Rs\.?|USD|[¥₹]) ?", ""),
    (r"(?<=\d)(?:(?<=1)st|(?<=2)nd|(?<=3)rd|th| ?\^\{?\\text\{(?:st|nd|rd|th)\}\}?) ?$", ""),
    # Mathematics as it is typed on a keyboard, or in Python
    (r"<=|\\leq(?:slant)?", r"\\le "),
    (r">=|\\geq(?:slant)?", r"\\ge "),
    (r"\b(?:np|numpy|math)\.(?=[a-z])", ""),
    (rf"(?<![\\a-zA-Z])({_FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?<![\\a-zA-Z])(?:[Ii]nfinity|inf|oo)\b", r"\\infty"),
    (r"\\sqrt(\d++(?:\.\d++)?)", r"\\sqrt{\1}"),
    (r" ?\*\* ?", "^"),
    (r"(\\sqrt|\^) ?\(((?:[^()]|\([^()]*+\))*+)\)", r"\1{\2}"),
    (r"\^(-\d++)", r"^{\1}"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r" \\cup "),
    # Numbers
    (r"\{,\}", ","),
    (r"([(\[] ?-?\d{1,3}),(?=[1-9]\d\d ?[)\]])", r"\1, "),  # a pair, and not a thousands separator
    (r"(?<=\d)(?<![_^]\d) (?=\d{3}(?![\d/^]))", ""),
    (r"(?<=\d)\.(?![\d.]| ?\\overline)", ""),
    (r"(?<=\d) ?[x*] ?(?=10 ?\^)", r" \\times "),
    (r"(?<=\d)(?:[eE]|\\text\{[eE]\})\+?(-?\d++)(?![\d.^a-zA-Z])", r" \\times 10^{\1}"),
    (r"(?<![\d.^_])(\d++) (\d++)/(\d++)", r"(\1+\\frac{\2}{\3})"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"(?<![\d.^_])(\d++) ?(\\frac\{\d++\}\{\d++\})", r"(\1+\2)"),
    (r" ++", " "),
    (r"(?<=\d)(?<![_^]\d) (?=\d++(?!\^))", ", "),
)
_REPEATING = re.compile(r"(\d*+)\.(\d*+)\\overline\{(\d++)\}")
_CHOICE = re.compile(r"(?:\(([A-E])\)|([A-E])(?:\)|[.:](?= )|$)|\(([a-e])\)$)[.:]? ?(?![ ,+*/^=(]|or\b|and\b)(.*)")
# Letters that are no operand, as `at` is in `at^2`. Up to three are one even with a space between, as in `ax + by`.
_APART = re.compile(r"(?<![\w{}+*/^=-])(?:[^\W\d_]{4,}+|(?<![+*/=-] )[^\W\d_]++(?! [+*/=-]))(?![_{}+*/^=(-])")
_BASE = re.compile(r"(\d[\d.]*+)_\{?(\d++)\}?")
_SEPARATOR = re.compile(r"[(\[{]|[)\]}]|(,? (?:or|and) |;|, |,(?!\d{3}(?!\d)))")


@dataclass(frozen=True)
class ParsedAnswer:
    """An answer, taken apart.

    Attributes:
        value: LaTeX without units. It is empty for the letter of a choice that stands alone.
        choice: The letter of a multiple-choice answer.
        typed: The LaTeX with its units, and without the spaces before letters.
        alternatives: The parts that `or` joins. They may be one value in several forms, as in `3/4 or 75%`.
    """

    value: str
    unit: Unit = frozenset()
    choice: str = ""
    typed: str = ""
    alternatives: tuple["ParsedAnswer", ...] = ()

    @property
    def is_prose(self) -> bool:
        r"""Whether it has words outside `\text`, other than those that join several solutions."""
        bare = re.sub(r"\\(?:text|begin|end|operatorname)\{[^{}]*+\}|_\{[a-zA-Z]++\}|\\[a-zA-Z]++", " ", self.value)
        return any(is_word(letters) for letters in _APART.findall(bare) if letters not in ("or", "and"))

    @property
    def is_text(self) -> bool:
        """Whether it is a name, a phrase or a date, which has no value to compute."""
        return self.is_prose or bool(re.fullmatch(r"\\text\{[^{}]*+\}|\d{4}-\d\d-\d\d|\d++/\d++/\d{4}", self.value))

    @property
    def wording(self) -> str:
        """It as a text, without what does not count in one: fonts, case, spaces and a full stop."""
        return re.sub(r"\\text\{([^{}]*+)\}", r"\1", self.value).casefold().replace(" ", "").rstrip(".")


def read(text: str) -> ParsedAnswer:
    """Take an answer apart."""
    is_money = bool(re.match(r"\$?-?\\\$|-?\$[^$]*+$", text))
    latex = _as_latex(text)
    typed = re.sub(r" (?=[a-zA-Z])", "", latex)
    choice = _CHOICE.fullmatch(latex)
    if choice is not None:
        latex = choice[4]
    values = []
    alternatives = []
    units: set[tuple[str, int]] = set()
    for separator, part in _solutions(latex):
        value, unit = _value_and_unit(part)
        values += [separator, value]
        alternatives.append(ParsedAnswer(value, unit, typed=part))
        units |= unit
    letter = "" if choice is None else (choice[1] or choice[2] or choice[3]).upper()
    unit = frozenset(units) or (DOLLARS if is_money else frozenset())
    return ParsedAnswer("".join(values), unit, letter, typed, tuple(alternatives) if " or " in values else ())


def _as_latex(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]++", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = text.translate(str.maketrans(_SIGNS))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return _REPEATING.sub(_as_fraction, text).strip().rstrip(". ")


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _solutions(latex: str) -> list[tuple[str, str]]:
    """Cut a list of solutions at its separators outside brackets. Each comes with the separator before it."""
    is_list = bool(re.search(r"\d,(?:\d\d?|\d{4,})\b|\d{4},\d", latex))  # so no comma in it separates thousands
    latex = re.sub(r",(?=\d)", ", ", latex) if is_list else latex
    parts = []
    separator = ""
    start = depth = 0
    for mark in _SEPARATOR.finditer(latex):
        if mark[1] is None:
            depth += 1 if mark[0] in "([{" else -1
        elif depth == 0:
            parts.append((separator, latex[start : mark.start()].strip()))
            separator = " or " if "or" in mark[1] else ", "
            start = mark.end()
    return [*parts, (separator, latex[start:].strip())]


def _value_and_unit(part: str) -> tuple[str, Unit]:
    r"""Read one solution. A number's base counts as its unit, and `\pm` stands for two solutions."""
    if in_base := _BASE.fullmatch(part):
        return in_base[1], frozenset({("base", int(in_base[2]))})
    value, unit = split_unit(re.sub(r"^(-?)([€£]) ?(.*)", r"\1\3\2", part))
    if value.count(r"\pm") == 1 and not value.startswith(r"\{"):
        value = ", ".join(value.replace(r"\pm", sign) for sign in "+-")
    return value, unit
