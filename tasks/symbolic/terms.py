"""An expression as a sum of terms, so that their coefficients can be solved by least squares."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from .expression import CONSTANT, Expression, is_constant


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
