"""Infix expressions from an untrusted writer: checked against a whitelist, and computed by walking their tree."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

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
Value = Array | np.float64
Step = np.ufunc | str | np.float64  # an operation, a name or a number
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
    """An expression that is within its language and the limits. `parse` makes one from text."""

    tree: ast.expr
    size: int  # operators, variables and numbers
    constants: int

    @classmethod
    def of(cls, tree: ast.expr) -> "Expression":
        """Wrap a tree that is made of parts of parsed expressions."""
        steps = list(_steps(tree))
        return cls(tree, len(steps), sum(step is CONSTANT for step in steps))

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
            return self.value(inputs, map(np.float64, constants), checked=True)

    def value(self, inputs: Mapping[str, Array], constants: Iterable[Value], *, checked: bool = False) -> Array:
        """Compute the value, for many constants at once if they are columns. Each C takes the next one."""
        remaining = iter(constants)
        stack: list[Value] = []
        for step in self._steps:
            if isinstance(step, np.ufunc):
                arguments = stack[-step.nin :]
                result = step(*arguments)
                if checked:  # 1**nan would be 1
                    result = np.where(np.isfinite(result + 0 * sum(arguments)), result, np.nan)
                stack[-step.nin :] = [result]
            elif isinstance(step, str):
                stack.append(next(remaining) if step is CONSTANT else inputs[step])
            else:
                stack.append(step)
        return np.asarray(stack[0])

    @cached_property
    def _steps(self) -> list[Step]:
        return list(_steps(self.tree))


def parse(text: str, language: Language, *, is_our_own: bool = False) -> Expression | None:
    """Parse an expression. Return None for anything outside the language or its limits.

    Our own spelling of an answer, with its spaces and coefficients, has four times those limits.
    """
    slack = 4 if is_our_own else 1
    leaves = set(language.variables)
    if language.constants:
        leaves.add(CONSTANT)
    names = leaves | (set(language.operators) & set(FUNCTIONS))
    if len(text) > slack * MAX_CHARACTERS or not set(_WORD.findall(text)) <= {"", *names}:
        return None
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        size = _size(tree, language.operators, leaves, slack * MAX_DEPTH)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None
    constants = text.count(CONSTANT)
    return Expression(tree, size, constants) if constants <= slack * MAX_CONSTANTS else None


def parse_stored(text: str, variables: Iterable[str]) -> Expression | None:
    """Parse an expression that we wrote ourselves, which may use any operator."""
    return parse(text, Language(tuple(variables), (*BINARY, *FUNCTIONS), constants=True), is_our_own=True)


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


def operation(node: ast.expr) -> tuple[np.ufunc, list[ast.expr]]:
    """Return the function and the arguments of a node that is no leaf, in a tree that `parse` has accepted."""
    match node:
        case ast.UnaryOp(_, operand):
            return np.negative, [operand]
        case ast.BinOp(left, operator, right):
            return BINARY[_SYMBOLS[type(operator)]], [left, right]
        case ast.Call(ast.Name(name), arguments):
            return FUNCTIONS[name], arguments
    raise ValueError("not in the language")


def is_constant(node: ast.expr) -> bool:
    """Whether a node is a C."""
    return isinstance(node, ast.Name) and node.id == CONSTANT


def _steps(node: ast.expr) -> Iterator[Step]:
    """List a tree in postfix order."""
    match node:
        case ast.Name(name):
            yield CONSTANT if name == CONSTANT else name
        case ast.Constant(int() | float() as number):
            yield np.float64(number)
        case _:
            function, arguments = operation(node)
            for argument in arguments:
                yield from _steps(argument)
            yield function
