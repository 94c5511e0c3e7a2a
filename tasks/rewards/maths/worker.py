"""The script of the `ProcessPool` that compares two LaTeX expressions.

SymPy may compute for ever, as on 9^9^9^9. Math-Verify's own limit needs the main thread and its alarm, so the
comparison runs here. This file imports nothing of litpolicy.
"""

import math
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CPU_SECONDS = 2.0  # processor time, so that a busy machine changes no score
MAX_BYTES = 2 << 30
DIGITS = 6  # a decimal stands for an exact value if it has at least so many right
MAX_DIGITS = 12  # that are compared, since a float's last ones are noise
FLOAT_DIGITS = 15


class _OutOfCpuTime(BaseException):
    """Breaks off a comparison. It is no `Exception`, so that the library does not swallow it."""


def parse(latex: str) -> Any:
    """Read an expression with Math-Verify's LaTeX grammar, or return None. Its other parser calls `eval`.

    Left to itself, the library takes `2t` for 2 tons, `M` for `m`, and `2(3)` for the mixed number 5. It would also
    compute `4.24 \\times 10^{40}` as a float.
    """
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy

    latex = re.sub(r"((?<![\d.^_])\d++|\)) ?(?=\()", r"\1 \\cdot ", latex)
    latex = re.sub(r"(?<![\d^_])(\d*+)\.(\d++)(?=\)? ?\\(?:times|cdot))", _as_fraction, latex)
    try:
        return latex2sympy(
            latex.replace("°", r"^\circ"),
            is_real=not re.search(r"(?<![a-zA-Z])i\b", latex),
            normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none"),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except Exception:  # the grammar raises no narrower class
        return None


def _as_fraction(decimal: re.Match[str]) -> str:
    return rf"\frac{{{int(decimal[1] + decimal[2])}}}{{{10 ** len(decimal[2])}}}"


def is_equal(gold_latex: str, answer_latex: str) -> bool:
    """Compare two expressions. Of an answer's chain of equations that cannot be parsed, the end is enough."""
    from math_verify import verify

    gold = parse(gold_latex)
    answer = parse(answer_latex)
    if answer is None and "=" in answer_latex and not re.search(r",| or |[<>]|\\[lgn]e", answer_latex):
        answer = parse(answer_latex.rpartition("=")[2])
    if gold is None or answer is None:
        return False
    decimals = max(map(len, re.findall(r"(?<=\.)\d+", f"{gold_latex} {answer_latex}")), default=0)
    zeros = max(_leading_zeros(gold), _leading_zeros(answer))
    if _are_inequalities(gold) or _are_inequalities(answer):
        if gold.free_symbols and answer.free_symbols and gold.free_symbols != answer.free_symbols:
            return False
        gold, answer = _solved(gold, gold_latex), _solved(answer, answer_latex)
    elif _is_another_kind(gold, gold_latex, answer):
        return False
    return bool(
        verify(
            _result(gold, answer),
            answer,
            float_rounding=zeros + min(max(DIGITS, decimals), MAX_DIGITS),
            numeric_precision=zeros + FLOAT_DIGITS,
            timeout_seconds=0,
        )
    )


def _leading_zeros(expression: Any) -> int:
    """Count the zeros after the point of an expression's smallest number.

    Math-Verify rounds to a fixed number of decimals, within which all tiny values are equal. It needs so many more.
    """
    import sympy

    zeros = 0
    for root in expression if isinstance(expression, sympy.MatrixBase) else [expression]:
        for part in sympy.preorder_traversal(root):
            size = abs(part.doit().evalf()) if isinstance(part, sympy.Expr) and part.is_number else None
            if isinstance(size, sympy.Float) and 0 < size < 1:
                zeros = max(zeros, int(-sympy.log(size) / math.log(10)))
    return zeros


def _are_inequalities(expression: Any) -> bool:
    """Whether an expression is one or several inequalities in a single variable."""
    import sympy

    parts = expression.args if isinstance(expression, sympy.FiniteSet | sympy.And) else [expression]
    kinds = sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge | sympy.Ne | sympy.And
    return len(expression.free_symbols) == 1 and all(
        isinstance(part, kinds) and not part.has(sympy.Eq) for part in parts
    )


def _solved(expression: Any, latex: str) -> Any:
    """Turn inequalities into the set of their solutions, so that `x < 4`, `4 > x` and an interval are the same."""
    import sympy

    if not _are_inequalities(expression):
        return expression
    parts = expression.args if isinstance(expression, sympy.FiniteSet) else [expression]
    try:
        sets = [part.as_set() for part in parts]
    except (NotImplementedError, TypeError, ValueError):
        return expression
    common = sympy.Intersection(*sets)
    return sympy.Union(*sets) if " or " in latex or common.is_empty else common


def _is_another_kind(gold: Any, gold_latex: str, answer: Any) -> bool:
    """Whether a point is given for several solutions, as `(3, 7)` for `3 or 7`, or a value for a line `x + y = 1`."""
    import sympy

    if isinstance(gold, sympy.Eq) and isinstance(gold.lhs, sympy.Add) and gold.lhs.free_symbols:
        return not answer.has(sympy.Eq)
    is_set = isinstance(gold, sympy.FiniteSet) and (" or " in gold_latex or gold_latex.startswith(r"\{"))
    return is_set and len(gold) > 1 and isinstance(answer, sympy.Interval | sympy.Tuple)


def _result(gold: Any, answer: Any) -> Any:
    """Reduce a gold equation to its values, where the answer is no equation: `3 + 4 = 7`, or `x = 1, y = 2`."""
    import sympy

    if answer.has(sympy.Eq):
        return gold
    if isinstance(gold, sympy.Eq) and (not gold.free_symbols or isinstance(gold.lhs, sympy.Tuple)):
        return gold.rhs
    if isinstance(gold, sympy.FiniteSet) and all(isinstance(part, sympy.Eq) for part in gold.args):
        values = {str(part.lhs): part.rhs for part in gold.args}
        if len(values) == len(gold) > 1:  # their order counts, and is that of the names
            return sympy.Tuple(*(values[name] for name in sorted(values)))
    return gold


def answer(gold: str, given: str | None) -> bool:
    """Tell whether two expressions are equal, or without a given one whether the gold one can be parsed."""
    try:
        with _limited():
            return parse(gold) is not None if given is None else is_equal(gold, given)
    except (_OutOfCpuTime, Exception):  # SymPy raises errors of many kinds on what makes no sense
        return False


def _interrupt(*_: object) -> None:
    raise _OutOfCpuTime


@contextmanager
def _limited() -> Iterator[None]:
    """Interrupt after `CPU_SECONDS`. If that does not help, the kernel ends the process, even an orphaned one."""
    if sys.platform == "win32":  # the caller's limit on the clock is all there is
        yield
        return
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    signal.setitimer(signal.ITIMER_PROF, 2 * CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def prepare() -> None:
    """Load the grammar and SymPy before any time is counted, and limit the process's memory."""
    is_equal(r"\frac{x}{2} + \sqrt{2}", "(x + 1)^2")
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
