"""The Nguyen problems (Uy et al. 2011), and random expressions for a warm start."""

import random
from dataclasses import dataclass

import numpy as np

from .expression import BINARY, CONSTANT, FUNCTIONS, Language, parse
from .fitting import Points

TRAINING_POINTS = 20
HELD_OUT_POINTS = 100


@dataclass(frozen=True)
class Problem:
    """A formula, and the range of each of its variables."""

    formula: str
    low: float
    high: float

    def points(self, count: int, seed: int) -> Points:
        """Drawn uniformly."""
        names = ("x_1", "x_2")[: 1 + ("x_2" in self.formula)]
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


def random_expression(language: Language, rng: random.Random) -> str:
    """A sum of up to four small terms. It knows the language, and nothing of any target."""
    operators = language.operators
    signs = [sign for sign in "++-" if sign in operators]
    functions = [name for name in operators if name in FUNCTIONS]

    def number() -> str:
        return CONSTANT if language.constants else rng.choice("1123")

    def term(depth: int) -> str:
        forms = {"variable": 2.0, "**": 2.0} | ({"*": 1.5, "/": 0.5} if depth else {})
        forms = {form: weight for form, weight in forms.items() if form in ("variable", *operators)}
        forms |= {name: 4 / len(functions) for name in functions if depth}
        (form,) = rng.choices(list(forms), list(forms.values()))
        variable = rng.choice(language.variables)
        if form in functions:
            return f"{form}({total(depth - 1, 2)})"
        if form in ("*", "/"):
            return f"{part(depth - 1)}{form}{term(depth - 1)}"
        return f"{variable}**{rng.choice('22334')}" if form == "**" else variable

    def part(depth: int) -> str:
        return number() if rng.random() < (0.5 if language.constants else 0.2) else term(depth)

    def total(depth: int, most: int) -> str:
        count = rng.choice((1, 2, 2, 3, 3, 4) if most > 2 else (1, 1, 1, 2)) if signs else 1
        return term(depth) + "".join(f" {rng.choice(signs)} {part(depth)}" for _ in range(count - 1))

    return total(rng.choice((0, 1, 1, 2)), 4)
