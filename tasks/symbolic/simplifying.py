"""Other spellings of a fitted sum, which may fit as well with fewer symbols or constants."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence

from .expression import CONSTANT, is_constant
from .terms import Term

MAX_PRODUCTS = 12
Product = frozenset[tuple[str, int]]  # each factor's text, with its power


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
        case ast.Call(function, [argument]):
            yield argument
            for simpler in _with_one_part_less(argument):
                yield ast.Call(function, [simpler], [])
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
