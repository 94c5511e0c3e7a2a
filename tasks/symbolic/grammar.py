"""The expressions that are worth trying: their symbols, their grammar, and random ones for a warm start."""

import json
import random
from collections.abc import Iterable

from .expression import CONSTANT, FUNCTIONS, Language

MAX_VARIABLES = 32
MAX_TERMS = 6
MAX_FACTORS = 4  # in an outer term
MAX_INNER_FACTORS = 3
MAX_NESTING = 2
EXPONENTS = "23456"
TRIGONOMETRIC = {"sin", "cos", "tan", "asin"}
INVERSE = {"exp": "log", "log": "exp"}
# How many terms a random sum has, each entry being as likely: as the whole expression, and within a function.
OUTER_TERMS = (1, 2, 2, 3, 3, 4)
INNER_TERMS = (1, 1, 1, 2)
_SIGNS = {" + ": 1.5, " - ": 0.4, "*": 0.8, "/": 0.4, "**": 1.2, "(": 0.1, ")": 4.0, '"': 0.4}
_NUMBERS = {CONSTANT: 0.7, "1": 0.3, "2": 2.5, "3": 1.0, "4": 0.7, "5": 0.5, "6": 0.5}
# Each symbol's odds, among those that may come next, in a model that starts from nothing. With even odds most factors
# would be functions of functions.
SYMBOLS = {
    **{f"x_{number}": 1.0 for number in range(1, MAX_VARIABLES + 1)},
    **{f"{name}(": 0.15 for name in FUNCTIONS},
    **_SIGNS,
    **_NUMBERS,
}


def lark_grammar(language: Language, *, has_coefficients: bool) -> str:
    """Write the grammar of an expression and its closing quote. Terms with a coefficient need no sign or number."""
    rules = _Rules(language)
    everything = frozenset(FUNCTIONS)
    if has_coefficients:
        term = rules.product(MAX_NESTING, everything)
        if "/" in language.operators:
            term = f'"1/"? {term}'
        signs = rules.operators("+")
    else:
        term = f"({rules.scaled(MAX_NESTING, everything)} | {rules.number})"
        signs = rules.operators("+", "-")
    rest = f" ({signs} {term}){{0,{MAX_TERMS - 1}}}" if signs else ""
    # Forcing would have a part of a symbol tokenised, such as the x_ that all variables start with.
    opening = ['%llguidance {"no_forcing": true}', "start: FORMULA", f'FORMULA: {term}{rest} "\\""']
    return "\n".join([*opening, *(f"{name}: {body}" for body, name in rules.names.items())])


class _Rules:
    """Each method returns Lark text for a part that nests at most `depth` deep, and calls only some functions."""

    def __init__(self, language: Language) -> None:
        self.language = language
        self.names: dict[str, str] = {}
        self.variable = self._named(_choice(language.variables))
        self.number = _choice(["1", CONSTANT] if language.constants else "123")

    def operators(self, *wanted: str) -> str:
        """Give a choice of those that the language has, or nothing."""
        known = [name for name in wanted if name in self.language.operators]
        return _choice(f" {name} " if name in "+-" else name for name in known) if known else ""

    def product(self, depth: int, functions: frozenset[str]) -> str:
        """Multiply and divide factors."""
        factor = self._factor(depth, functions)
        signs = self.operators("*", "/")
        most = MAX_FACTORS if depth == MAX_NESTING else MAX_INNER_FACTORS
        return self._named(f"{factor} ({signs} {factor}){{0,{most - 1}}}") if signs else factor

    def scaled(self, depth: int, functions: frozenset[str]) -> str:
        """Perhaps put a number before a product."""
        signs = self.operators("*", "/")
        number = _choice([CONSTANT]) if self.language.constants else self.number
        return f"({number} {signs})? {self.product(depth, functions)}" if signs else self.product(depth, functions)

    def _factor(self, depth: int, functions: frozenset[str]) -> str:
        bases = [self.variable]
        for name in sorted(functions & set(self.language.operators)) if depth else ():
            # A function within itself or its inverse, or one angle within another, is seldom a law.
            within = functions - {name, INVERSE.get(name)} - (TRIGONOMETRIC if name in TRIGONOMETRIC else set())
            rest = self._second_summand(depth - 1, within)
            bases.append(f'"{name}(" {self.scaled(depth - 1, within)} {rest and rest + "?"} ")"')
        if depth and self.operators("+", "-"):
            bases.append(f'"(" {self.scaled(depth - 1, functions)} {self._second_summand(depth - 1, functions)} ")"')
        exponents = _choice([*EXPONENTS, *[CONSTANT] * self.language.constants])
        power = f' ("**" ({exponents} | {self.variable}))?' if "**" in self.language.operators else ""
        return self._named(f"({' | '.join(bases)}){power}")

    def _second_summand(self, depth: int, functions: frozenset[str]) -> str:
        signs = self.operators("+", "-")
        return f"({signs} ({self.number} | {self.product(depth, functions)}))" if signs else ""

    def _named(self, body: str) -> str:
        return self.names.setdefault(body, f"PART_{len(self.names)}")


def _choice(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


def random_expression(language: Language, rng: random.Random) -> str:
    """Draw a sum of up to four small terms. The draw knows the language, and nothing of any target."""
    operators = language.operators
    signs = [sign for sign in "++-" if sign in operators]
    functions = [name for name in operators if name in FUNCTIONS]

    def number() -> str:
        return CONSTANT if language.constants else rng.choice("1123")

    def term(depth: int) -> str:
        weights = {"variable": 2.0, "**": 2.0}
        if depth:
            weights |= {"*": 1.5, "/": 0.5}
            weights |= {name: 4 / len(functions) for name in functions}
        forms = [form for form in weights if form == "variable" or form in operators]
        (form,) = rng.choices(forms, [weights[form] for form in forms])
        variable = rng.choice(language.variables)
        if form in functions:
            return f"{form}({total(depth - 1, INNER_TERMS)})"
        if form in ("*", "/"):
            return f"{term_or_number(depth - 1)}{form}{term(depth - 1)}"
        return f"{variable}**{rng.choice('22334')}" if form == "**" else variable

    def term_or_number(depth: int) -> str:
        chance_of_number = 0.5 if language.constants else 0.2
        return number() if rng.random() < chance_of_number else term(depth)

    def total(depth: int, counts: tuple[int, ...]) -> str:
        count = rng.choice(counts) if signs else 1
        text = term(depth)
        for _ in range(count - 1):
            text += f" {rng.choice(signs)} {term_or_number(depth)}"
        return text

    return total(rng.choice((0, 1, 1, 2)), OUTER_TERMS)
