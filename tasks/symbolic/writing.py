"""Write a formula for people: simplified, in the table's column names, as SymPy's text and as LaTeX."""

import ast
import builtins
import keyword
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .expression import FUNCTIONS, is_constant, operation
from .points import Formula, Points

LARGEST_WHOLE_NUMBER = 10_000  # that is written without a decimal point


@dataclass(frozen=True)
class Written:
    """One formula in two notations."""

    text: str
    latex: str


def written(formula: Formula, names: Mapping[str, str], points: Points) -> Written:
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
    return Written(text, sympy.latex(simplest, symbol_names=long_names, mul_symbol="dot"))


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
