"""Infix expressions from an untrusted writer: checked against a whitelist, and computed by walking their tree."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from litpolicy.runtime.types import Array

MAX_CHARACTERS = 256
MAX_DEPTH = 24
MAX_CONSTANTS = 8
CONSTANT = "C"
BINARY: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
}
FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
}
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
# Captures each name or stray character. A number matches too, but captures nothing.
_WORD = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?![\w.])|([\w.]+|[^ +\-*/()])", re.ASCII)


@dataclass(frozen=True)
class Language:
    """What an expression may use. Numbers are always allowed."""

    variables: tuple[str, ...]
    operators: tuple[str, ...]
    constants: bool

    @property
    def prompt(self) -> str:
        """A JSON object that is left open at its expression."""
        facts = {"vars": self.variables, "ops": self.operators, "cons": CONSTANT if self.constants else None}
        return json.dumps(facts | {"expr": ""}).removesuffix('"}')


@dataclass(frozen=True)
class Expression:
    """An expression that is within its language and the limits. Only `parse` makes one."""

    tree: ast.expr
    size: int  # operators, variables and numbers
    constants: int

    def text(self, constants: tuple[float, ...] = ()) -> str:
        """Spell the expression in a standard way, with each C replaced by its value if there are values."""
        text = ast.unparse(self.tree)
        if not constants:
            return text
        values = iter(constants)
        return re.sub(CONSTANT, lambda _: f"({next(values)!r})", text)

    def __call__(self, inputs: Mapping[str, Array], constants: Iterable[float] = ()) -> Array:
        """Compute the value in float64, so that `9**9**9` overflows at once. Any step that is not finite makes NaN."""
        with np.errstate(all="ignore"):
            return np.asarray(_value(self.tree, inputs, iter(constants)))


def parse(text: str, language: Language) -> Expression | None:
    """Parse an expression. Return None for anything outside the language or its limits."""
    leaves = set(language.variables)
    if language.constants:
        leaves.add(CONSTANT)
    names = leaves | (set(language.operators) & set(FUNCTIONS))
    if len(text) > MAX_CHARACTERS or not set(_WORD.findall(text)) <= {"", *names}:
        return None
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        size = _size(tree, language.operators, leaves, MAX_DEPTH)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None
    constants = text.count(CONSTANT)
    return Expression(tree, size, constants) if constants <= MAX_CONSTANTS else None


def _size(node: ast.expr, operators: tuple[str, ...], leaves: set[str], depth: int) -> int:
    """Count a tree's nodes. Raise `ValueError` for any that is not allowed, or is deeper than `depth`."""
    children: list[ast.expr]
    match node:
        case ast.Name(name) if name in leaves:
            children = []
        case ast.Constant(int() | float() as number) if np.isfinite(float(number)):
            children = []
        case ast.UnaryOp(ast.USub(), operand) if "-" in operators:
            children = [operand]
        case ast.BinOp(left, operator, right) if _SYMBOLS.get(type(operator)) in operators:
            children = [left, right]
        case ast.Call(ast.Name(name), [argument], []) if name in operators:
            children = [argument]
        case _:
            raise ValueError("not in the language")
    if not depth:
        raise ValueError("too deep")
    return 1 + sum(_size(child, operators, leaves, depth - 1) for child in children)


def _value(node: ast.expr, inputs: Mapping[str, Array], constants: Iterator[float]) -> Array | np.float64:
    """Compute a tree that `_size` has accepted. Each C takes the next constant, from left to right."""
    match node:
        case ast.Name(name):
            return np.float64(next(constants)) if name == CONSTANT else inputs[name]
        case ast.Constant(int() | float() as number):
            return np.float64(number)
        case ast.UnaryOp(_, operand):
            function: np.ufunc = np.negative
            children = [operand]
        case ast.BinOp(left, operator, right):
            function = BINARY[_SYMBOLS[type(operator)]]
            children = [left, right]
        case ast.Call(ast.Name(name), children):
            function = FUNCTIONS[name]
        case _:
            raise ValueError("not in the language")
    arguments = [_value(child, inputs, constants) for child in children]
    result = function(*arguments)
    return np.where(np.isfinite(result + 0 * sum(arguments)), result, np.nan)  # 1**nan would be 1
