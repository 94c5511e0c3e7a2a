"""The formulas that a scientist tries first: straight lines between the logarithms."""

import numpy as np

from litpolicy.tasks.symbolic.constants import FittedSum
from litpolicy.tasks.symbolic.expression import Language, parse
from litpolicy.tasks.symbolic.points import Formula, Points
from litpolicy.tasks.symbolic.terms import Term


def power_laws(points: Points, language: Language) -> list[FittedSum]:
    """Fit a product of powers of the positive inputs, and then again and again without the one that is missed least."""
    names = [name for name, values in points.inputs.items() if values.min() > 0 and np.ptp(values) > 0]
    if not points.has_one_sign or len(names) + 2 > len(points.target):
        return []
    fits = []
    while names:
        (log_factor, *exponents), _ = _line(points, names)
        expression = parse("*".join(["C", *(f"{name}**C" for name in names)]), language)
        if expression is not None:  # or else the language has no powers, or not as many constants
            with np.errstate(over="ignore"):
                constants = float(np.sign(points.target[0]) * np.exp(log_factor)), *exponents
            error = Formula(expression, constants).error(points)
            fits.append(FittedSum((Term.of(expression.tree),), (constants,), error))
        fewer = [[name for name in names if name != left_out] for left_out in names]
        names = min(fewer, key=lambda kept: _line(points, kept)[1])
    return fits


def _line(points: Points, names: list[str]) -> tuple[list[float], float]:
    """Regress the target's logarithm on those of some inputs. Returns the intercept and slopes, and what is left."""
    wanted = np.log(np.abs(points.target))
    columns = np.stack([np.ones_like(wanted), *(np.log(points.inputs[name]) for name in names)], 1)
    solution = np.linalg.lstsq(columns, wanted)[0]
    return solution.tolist(), float(np.linalg.norm(wanted - columns @ solution))
