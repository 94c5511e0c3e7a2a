"""Put results into words: a run's headline, its front, and each formula as SymPy's text and as LaTeX."""

import ast
import builtins
import keyword
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.symbolic.expression import FUNCTIONS, is_constant, operation
from litpolicy.tasks.symbolic.points import EXACT_R2, Formula, Points

HEADLINE_METRIC = "best_r2"
MAX_HEADLINE = 80  # characters of a formula
RIVALS = {"linear_fit": "for a linear fit", "no_training": "for as many samples without training"}
LARGEST_WHOLE_NUMBER = 10_000  # that is written without a decimal point


def search_headline(outcome: Outcome, target: str, best: str) -> str:
    """State a search's most accurate formula, and how it stands beside the baselines."""
    formula = f"{target} = {best}" if len(best) <= MAX_HEADLINE else "the most accurate formula"
    rivals = [f"{_r2(scores[HEADLINE_METRIC])} {RIVALS[name]}" for name, scores in outcome.baselines.items()]
    against = f", against {' and '.join(rivals)}" if rivals else ""
    return f"{formula} has an R² of {_r2(outcome.scores[HEADLINE_METRIC])}{against}"


def nothing_found(target: str, samples: int) -> str:
    """Say that a search has found nothing."""
    return f"no formula found: none of {samples:,} samples explains {target} better than a constant does"


def constants_line(constants: list[Json]) -> str:
    """List the constants of the most accurate formula, each with its standard error."""
    shown = []
    for constant in constants:
        error = constant["standard_error"]
        shown.append(f"{constant['value']:.15g} " + ("(undetermined)" if error is None else f"± {error:.2g}"))
    return f"The constants of the last, with their standard errors: {', '.join(shown)}"


def front_lines(entries: list[Json], target: str, samples: int, split: str) -> list[str]:
    """List the front, smallest first, with each formula's R² on a held-out split."""
    lines = [f"The front of {samples:,} samples, with each formula's size and {split} R²:"]
    for entry in reversed(entries):
        lines.append(f"Size {entry['size']}, R² {_r2(entry.get(f'{split}_r2'))}: {target} = {entry['formula']}")
    return lines


def _r2(value: float | None) -> str:
    """Write an R² with two digits of what it lacks, so that 0.99999 does not pass for 1."""
    if value is None:
        return "undefined"
    if value >= EXACT_R2:
        return "1"
    return f"{value:.{max(3, 1 - math.floor(math.log10(1 - value)))}f}"


@dataclass(frozen=True)
class WrittenFormula:
    """One formula in two notations."""

    text: str
    latex: str


def written(formula: Formula, names: Mapping[str, str], points: Points) -> WrittenFormula:
    """Simplify a formula, taking a variable as positive if it is at all points. `names` has each one's column."""
    import sympy

    symbols = {}
    for variable, values in points.inputs.items():
        assumption = "positive" if values.min() > 0 else "real"
        symbols[variable] = sympy.Symbol(names[variable], **{assumption: True})
    plain = _converted(formula.expression.tree, symbols, iter(formula.constants))
    # `sympy.simplify` has no bound on its time.
    forms = [plain, sympy.powsimp(sympy.expand(plain, multinomial=False, power_exp=False))]
    simplest = min(map(_with_whole_numbers, forms), key=sympy.count_ops)
    readable = {symbol: sympy.Symbol(_readable(symbol.name)) for symbol in symbols.values()}
    text = sympy.sstr(simplest.xreplace(readable), full_prec=False)
    long_names = {symbol: _upright(symbol.name) for symbol in symbols.values() if not _is_a_letter(symbol.name)}
    return WrittenFormula(text, sympy.latex(simplest, symbol_names=long_names, mul_symbol="dot"))


def _converted(node: ast.expr, symbols: Mapping[str, Any], constants: Iterator[float]) -> Any:
    """Build SymPy's tree node by node, since its parser calls `eval`. Numbers are floats, whose powers are cheap."""
    import sympy

    if is_constant(node):
        return sympy.Float(repr(next(constants)))
    if isinstance(node, ast.Name):
        return symbols[node.id]
    if isinstance(node, ast.Constant):
        return sympy.Float(repr(node.value))
    function, children = operation(node)
    arguments = [_converted(child, symbols, constants) for child in children]
    if function is np.power:
        return arguments[0] ** _exact(arguments[1], halves=True)
    for name, known in FUNCTIONS.items():
        if function is known:
            return sympy.Abs(*arguments) if name == "abs" else getattr(sympy, name)(*arguments)
    return function(*arguments)  # on objects, NumPy's arithmetic is Python's


def _exact(number: Any, *, halves: bool = False) -> Any:
    """Turn a float that is a whole number, or perhaps half of one, into exactly that."""
    import sympy

    denominator = 2 if halves else 1
    if not number.is_Float or not 0.5 <= abs(number) <= LARGEST_WHOLE_NUMBER or float(number) * denominator % 1:
        return number
    return sympy.Rational(int(number * denominator), denominator)


def _with_whole_numbers(expression: Any) -> Any:
    import sympy

    return expression.xreplace({number: _exact(number) for number in expression.atoms(sympy.Float)})


def _readable(name: str) -> str:
    """Spell a name so that SymPy reads it as a variable, though it be `gamma`, `E` or `lambda`."""
    import sympy

    is_taken = keyword.iskeyword(name) or name in sympy.__all__ or hasattr(builtins, name)
    return name if name.isidentifier() and not is_taken else f"Symbol({name!r})"


def _is_a_letter(name: str) -> bool:
    from sympy.printing.latex import greek_letters_set

    letters = re.sub(r"_?\d+$", "", name)
    return len(letters) == 1 or letters.lower() in greek_letters_set


def _upright(name: str) -> str:
    return r"\mathrm{" + name.replace("_", r"\_") + "}"
