"""An expression as a sum of terms, whose coefficients least squares can solve, and simpler spellings of a sum."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from .expression import CONSTANT, Expression, is_constant

MAX_PRODUCTS = 12
WAVES = ("sin", "cos")
Product = frozenset[tuple[str, int]]  # each factor's text, with its power


@dataclass(frozen=True)
class Term:
    """One summand. Terms with the same text and sign are equal."""

    text: str
    sign: int
    expression: Expression = field(compare=False)
    coefficient: int | None = field(compare=False)  # which of its constants multiplies all of it

    @classmethod
    def of(cls, tree: ast.expr, sign: int = 1) -> "Term":
        """Find a summand's coefficient."""
        expression = Expression.of(tree)
        return cls(expression.text(), sign, expression, _coefficient(tree))

    @property
    def inner_constants(self) -> int:
        """How many of its constants least squares cannot solve."""
        return self.expression.constants - (self.coefficient is not None)

    @classmethod
    def with_coefficient(cls, tree: ast.expr) -> "Term":
        """Multiply a summand by a C, unless it has one."""
        if isinstance(tree, ast.Constant):
            return cls.of(ast.Name(CONSTANT))
        return cls.of(_times_constant(tree) if _coefficient(tree) is None else tree)


INTERCEPT = Term(CONSTANT, 1, Expression.of(ast.Name(CONSTANT)), 0)


def summands(node: ast.expr, sign: int = 1) -> Iterator[tuple[ast.expr, int]]:
    """Yield the parts of a sum from left to right, each with its sign."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            yield from summands(left, sign)
            yield from summands(right, sign if isinstance(operator, ast.Add) else -sign)
        case ast.UnaryOp(_, operand):
            yield from summands(operand, -sign)
        case _:
            yield node, sign


def total(terms: Sequence[Term]) -> Expression:
    """Add up terms whose signs are positive."""
    trees = [term.expression.tree for term in terms]
    return Expression.of(reduce(lambda left, right: ast.BinOp(left, ast.Add(), right), trees))


def _coefficient(node: ast.expr) -> int | None:
    """Find a C that is a factor of the whole, counting the constants from the left."""
    match node:
        case ast.UnaryOp(_, inner) | ast.BinOp(inner, ast.Div(), _):
            return _coefficient(inner)
        case ast.BinOp(left, ast.Mult(), right):
            on_the_left = _coefficient(left)
            on_the_right = _coefficient(right)
            if on_the_left is not None or on_the_right is None:
                return on_the_left
            return Expression.of(left).constants + on_the_right
    return 0 if is_constant(node) else None


def _times_constant(node: ast.expr) -> ast.expr:
    """Put a C at the start of a product, where it needs no brackets."""
    match node:
        case ast.BinOp(ast.Constant(), ast.Div(), right):
            return ast.BinOp(ast.Name(CONSTANT), ast.Div(), right)
        case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
            return ast.BinOp(_times_constant(left), operator, right)
    return ast.BinOp(ast.Name(CONSTANT), ast.Mult(), node)


def simpler_sums(terms: Sequence[Term]) -> Iterator[str]:
    """Yield the sum multiplied out, and then with each constant or function left out in turn."""
    expanded = [text for term in terms for text in _multiplied_out(term)]
    yield " + ".join(dict.fromkeys(expanded))
    for index, term in enumerate(terms):
        others = [other.text for other in (*terms[:index], *terms[index + 1 :])]
        for tree in _with_one_part_less(term.expression.tree):
            yield " + ".join([*others, ast.unparse(tree)])


def _multiplied_out(term: Term) -> list[str]:
    """Write a term's products without their coefficients. One that would share a constant among them stays whole."""
    products = _products(term.expression.tree)
    if products is None or any(CONSTANT in factor for product in products for factor, _ in product):
        return [term.text]
    return sorted(map(_text, products))


def _products(node: ast.expr) -> set[Product] | None:
    """Multiply out, or return None if there are too many products."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            first, second = _products(left), _products(right)
            return first | second if first and second else None
        case ast.BinOp(left, ast.Mult(), right):
            return _times(_products(left), _products(right))
        case ast.BinOp(left, ast.Div(), right):
            below = _products(right)
            factors = below.pop() if below and len(below) == 1 else {(ast.unparse(right), 1)}
            return _times(_products(left), {frozenset((factor, -power) for factor, power in factors)})
        case ast.BinOp(base, ast.Pow(), ast.Constant(int() as exponent)) if exponent <= MAX_PRODUCTS:
            products: set[Product] | None = {frozenset()}
            once = _products(base)
            for _ in range(exponent):
                products = _times(products, once)
            return products
    is_number = is_constant(node) or isinstance(node, ast.Constant)
    return {frozenset() if is_number else frozenset({(ast.unparse(node), 1)})}


def _times(first: set[Product] | None, second: set[Product] | None) -> set[Product] | None:
    if first is None or second is None:
        return None
    products = set()
    for one in first:
        for other in second:
            powers = Counter(dict(one))
            powers.update(dict(other))
            products.add(frozenset((factor, power) for factor, power in powers.items() if power))
    return products if len(products) <= MAX_PRODUCTS else None


def _text(product: Product) -> str:
    text = "1"
    for factor, power in sorted(product, key=lambda pair: (pair[1] < 0, pair[0])):
        text += f"{'*' if power > 0 else '/'}({factor})" + (f"**{abs(power)}" if abs(power) > 1 else "")
    return text.removeprefix("1*")


def _with_one_part_less(node: ast.expr) -> Iterator[ast.expr]:
    """Drop one function, or one C that is a factor or a summand, or make such a summand 1."""
    match node:
        case ast.Call(ast.Name(name), [argument]):
            yield argument
            for simpler in _with_one_part_less(argument):
                for function in WAVES if name in WAVES else (name,):  # a phase may have turned one into the other
                    yield ast.Call(ast.Name(function), [simpler], [])
        case ast.BinOp(left, operator, right):
            is_sum = isinstance(operator, ast.Add | ast.Sub)
            for constant, other in ((left, right), (right, left)):
                if is_constant(constant) and (is_sum or isinstance(operator, ast.Mult)):
                    yield other
                if is_constant(constant) and is_sum:
                    yield ast.BinOp(other, ast.Add(), ast.Constant(1))
                    yield ast.BinOp(other, ast.Sub(), ast.Constant(1))
            for simpler in _with_one_part_less(left):
                yield ast.BinOp(simpler, operator, right)
            for simpler in _with_one_part_less(right):
                yield ast.BinOp(left, operator, simpler)
