"""The Nguyen problems (Uy et al. 2011), and random expressions for a warm start."""

import random
from dataclasses import dataclass

import numpy as np

from litpolicy.runtime.seeds import derive_seed

from .expression import BINARY, CONSTANT, FUNCTIONS, Language, parse
from .fitting import Fitter
from .points import Points

TRAINING_POINTS = 20
HELD_OUT_POINTS = 100
# How many terms a random sum has, each entry being as likely: as the whole expression, and within a function.
OUTER_TERMS = (1, 2, 2, 3, 3, 4)
INNER_TERMS = (1, 1, 1, 2)
MAX_EXAMPLE_SIZE = 15
MAX_ATTEMPTS = 1000


@dataclass(frozen=True)
class Problem:
    """A formula, and the range of each of its variables."""

    formula: str
    low: float
    high: float

    def points(self, count: int, seed: int) -> Points:
        """Draw points uniformly from the range."""
        names = ("x_1", "x_2") if "x_2" in self.formula else ("x_1",)
        rng = np.random.default_rng(seed)
        inputs = {name: rng.uniform(self.low, self.high, count) for name in names}
        expression = parse(self.formula, Language(names, (*BINARY, *FUNCTIONS), constants=False))
        assert expression is not None
        return Points(inputs, expression(inputs))


NGUYEN = {
    1: Problem("x_1**3 + x_1**2 + x_1", -1, 1),
    2: Problem("x_1**4 + x_1**3 + x_1**2 + x_1", -1, 1),
    3: Problem("x_1**5 + x_1**4 + x_1**3 + x_1**2 + x_1", -1, 1),
    4: Problem("x_1**6 + x_1**5 + x_1**4 + x_1**3 + x_1**2 + x_1", -1, 1),
    5: Problem("sin(x_1**2)*cos(x_1) - 1", -1, 1),
    6: Problem("sin(x_1) + sin(x_1 + x_1**2)", -1, 1),
    7: Problem("log(x_1 + 1) + log(x_1**2 + 1)", 0, 2),
    8: Problem("sqrt(x_1)", 0, 4),
    9: Problem("sin(x_1) + sin(x_2**2)", 0, 1),
    10: Problem("2*sin(x_1)*cos(x_2)", 0, 1),
    11: Problem("x_1**x_2", 0, 1),
    12: Problem("x_1**4 - x_1**3 + x_2**2/2 - x_2", 0, 1),
}


def nguyen_points(problem: int, fractions: dict[str, float], seed: int) -> dict[str, Points]:
    """Draw a problem's training points, and fresh ones for each held-out split whose fraction is above 0."""
    counts = {"train": TRAINING_POINTS} | {split: HELD_OUT_POINTS for split, share in fractions.items() if share}
    return {split: NGUYEN[problem].points(count, derive_seed(seed, split)) for split, count in counts.items()}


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


def valid_expression(language: Language, unfitted: Fitter, rng: random.Random) -> str:
    """Draw expressions until one is small and is finite on the training points, or else settle for a variable."""
    for _ in range(MAX_ATTEMPTS):
        text = random_expression(language, rng)
        found = unfitted.expression_in(text.replace("C", "1") + '"')
        if found is not None and unfitted.size(found) <= MAX_EXAMPLE_SIZE:
            return text
    return language.variables[0]
