"""Formulas as sums of products of powers. In this form, which variables a term has is a matter of its exponents."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from litpolicy.tasks.symbolic.expression import CONSTANT, is_constant, operation
from litpolicy.tasks.symbolic.points import Formula

BRACKET = ""  # stands for the function of a plain bracket
PLAIN_COEFFICIENTS = (1.0, 2.0, 0.5)
LARGEST_PLAIN_EXPONENT = 12
QUARTER_TURN = np.pi / 2


class Factor(NamedTuple):
    """function(argument) ** exponent."""

    function: str
    argument: "Sum"
    exponent: float = 1.0


class Product(NamedTuple):
    """coefficient * x_1 ** powers[0] * x_2 ** powers[1] * ... * factors[0] * factors[1] * ..."""

    coefficient: float
    powers: tuple[float, ...]
    factors: tuple[Factor, ...] = ()

    @property
    def is_number(self) -> bool:
        """Whether it is only its coefficient."""
        return not self.factors and not any(self.powers)

    def number(self, value: float) -> "Product":
        """Make a number, over the same variables as this product."""
        return Product(value, (0.0,) * len(self.powers))

    def scaled(self, by: float) -> "Product":
        """Multiply by a number."""
        return Product(self.coefficient * by, self.powers, self.factors)

    def times(self, other: "Product") -> "Product":
        """Multiply by another product."""
        powers = tuple(one + two for one, two in zip(self.powers, other.powers, strict=True))
        return Product(self.coefficient * other.coefficient, powers, self.factors + other.factors)

    def raised(self, exponent: float) -> "Product":
        """Raise to a power. The coefficient is NaN where that has no value."""
        factors = tuple(Factor(one.function, one.argument, one.exponent * exponent) for one in self.factors)
        coefficient = float(np.power(self.coefficient, exponent))
        return Product(coefficient, tuple(power * exponent for power in self.powers), factors)


Sum = tuple[Product, ...]


def call(function: str, argument: Sum, exponent: float = 1.0) -> Product:
    """Make a product of one factor."""
    return Product(1.0, (0.0,) * len(argument[0].powers), (Factor(function, argument, exponent),))


def is_plain_exponent(value: float) -> bool:
    """Whether an exponent is a small multiple of a half. Plain numbers are written out, and are not fitted."""
    return abs(value) <= LARGEST_PLAIN_EXPONENT and not 2 * value % 1


def is_plain_coefficient(value: float) -> bool:
    """Whether a coefficient within a bracket or a function is written out."""
    return abs(value) in PLAIN_COEFFICIENTS


def products_in(tree: Sum) -> Iterator[Product]:
    """Yield the products at every depth, each before those within it."""
    for product in tree:
        yield product
        for factor in product.factors:
            yield from products_in(factor.argument)


def depth_of(tree: Sum) -> int:
    """Count how deep brackets and functions are nested."""
    return max((1 + depth_of(factor.argument) for product in tree for factor in product.factors), default=0)


def replaced(tree: Sum, place: int, products: Sequence[Product]) -> Sum:
    """Put any number of products in the place of one, which is counted as in `products_in`."""
    places = iter(range(place + 1))

    def visit(terms: Sum) -> Sum:
        changed: list[Product] = []
        for product in terms:
            if next(places, None) == place:
                changed += products
            else:
                factors = tuple(Factor(one.function, visit(one.argument), one.exponent) for one in product.factors)
                changed.append(Product(product.coefficient, product.powers, tuple(f for f in factors if f.argument)))
        return tuple(changed)

    return visit(tree)


def stored_tree(stored: list[Any]) -> Sum:
    """Rebuild a tree from `plain_lists`."""
    return tuple(
        Product(coefficient, tuple(powers), tuple(Factor(name, stored_tree(inner), e) for name, inner, e in factors))
        for coefficient, powers, factors in stored
    )


def plain_lists(tree: Sum) -> list[Any]:
    """Turn a tree into what a checkpoint can hold."""
    return [
        [coefficient, list(powers), [[name, plain_lists(inner), exponent] for name, inner, exponent in factors]]
        for coefficient, powers, factors in tree
    ]


def tree_of(formula: Formula, variables: Sequence[str]) -> Sum:
    """Bring a fitted expression into this form."""
    constants = iter(formula.constants)
    one = Product(1.0, (0.0,) * len(variables))

    def as_product(terms: Sum) -> Product:
        return terms[0] if len(terms) == 1 else call(BRACKET, terms)

    def visit(node: ast.expr) -> Sum:
        match node:
            case ast.Constant(int() | float() as number):
                return (one.number(float(number)),)
            case ast.Name() if is_constant(node):
                return (one.number(next(constants)),)
            case ast.Name(name):
                return (Product(1.0, tuple(float(name == variable) for variable in variables)),)
            case ast.Call(ast.Name(name), [argument]):
                inner = visit(argument)
                return (as_product(inner).raised(0.5) if name == "sqrt" else call(name, inner),)
        function, arguments = operation(node)
        *first, last = map(visit, arguments)
        if function in (np.add, np.subtract, np.negative):
            return sum(first, ()) + tuple(product.scaled(1 if function is np.add else -1) for product in last)
        left, right = as_product(first[0]), as_product(last)
        if function is not np.power:
            return (left.times(right if function is np.multiply else right.raised(-1)),)
        return (
            left.raised(right.coefficient) if right.is_number else call("exp", (right.times(call("log", (left,))),)),
        )

    return visit(formula.expression.tree)


class Speller:
    """Writes an outer term as text. `constants` then has the value of each C in it, from left to right."""

    def __init__(self, term: Product, variables: Sequence[str], *, has_sqrt: bool) -> None:
        self._variables = variables
        self._has_sqrt = has_sqrt
        self.constants = [term.coefficient]
        self.text = CONSTANT + self._factors(term)

    def _sum(self, terms: Sum) -> str:
        text = ""
        for product in sorted(terms, key=_has_minus_sign):
            if is_plain_coefficient(product.coefficient):
                text += f" {'-' if product.coefficient < 0 else '+'} "
                text += f"{abs(product.coefficient):g}{self._factors(product)}".removeprefix("1*")
            else:
                self.constants.append(product.coefficient)
                text += f" + {CONSTANT}{self._factors(product)}"
        return text.removeprefix(" + ").strip()

    def _factors(self, product: Product) -> str:
        """Write each factor with the sign before it, and the divisors last."""
        bases: list[tuple[str | Factor, float]] = [*zip(self._variables, product.powers, strict=True)]
        bases += [(factor, factor.exponent) for factor in product.factors]
        present = [(base, exponent) for base, exponent in bases if exponent]
        return "".join(self._power(*pair) for pair in sorted(present, key=lambda pair: _divides(pair[1])))

    def _power(self, base: str | Factor, exponent: float) -> str:
        text = base if isinstance(base, str) else f"{base.function}({self._sum(base.argument)})"
        if not is_plain_exponent(exponent):
            self.constants.append(exponent)
            return f"*{text}**{CONSTANT}"
        sign = "/" if exponent < 0 else "*"
        if abs(exponent) == 0.5 and self._has_sqrt:
            return f"{sign}sqrt({text})"
        return sign + text + ("" if abs(exponent) == 1 else f"**{abs(exponent):g}")


def _has_minus_sign(term: Product) -> bool:
    return term.coefficient < 0 and is_plain_coefficient(term.coefficient)


def _divides(exponent: float) -> bool:
    return exponent < 0 and is_plain_exponent(exponent)
