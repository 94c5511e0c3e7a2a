"""Bring a tree into its shortest form with the same values, so that equal formulas look alike."""

from collections import defaultdict

from litpolicy.tasks.symbolic.expression import FUNCTIONS
from litpolicy.tasks.symbolic.terms import WAVES

from .trees import BRACKET, QUARTER_TURN, Factor, Product, Sum, call, is_plain_coefficient, is_plain_exponent


def tidy(tree: Sum) -> Sum:
    """Drop what is 0 or 1, merge like terms, and open the brackets that save nothing."""
    coefficients: dict[Product, float] = defaultdict(float)
    for product in map(_tidy_product, tree):
        for term in _opened(product):
            coefficients[Product(1.0, term.powers, term.factors)] += term.coefficient
    terms = [term.scaled(coefficient) for term, coefficient in coefficients.items() if coefficient]
    return tuple(sorted(terms, key=_order)) or (tree[0].number(0.0),)


def _order(term: Product) -> tuple[bool, bool, list[float]]:
    """Put first a term that needs no coefficient and no sign."""
    return abs(term.coefficient) != 1, term.coefficient < 0, [-abs(power) for power in term.powers]


def _opened(product: Product) -> Sum:
    """Multiply a number into a bracket, unless that would make several constants of one."""
    if any(product.powers) or len(product.factors) != 1:
        return (product,)
    function, terms, exponent = product.factors[0]
    plain = sum(is_plain_coefficient(term.coefficient) for term in terms)
    if function != BRACKET or exponent != 1 or (plain > 1 and abs(product.coefficient) != 1):
        return (product,)
    return tuple(term.scaled(product.coefficient) for term in terms)


def _tidy_product(product: Product) -> Product:
    if not product.factors:
        return product
    result = Product(product.coefficient, product.powers)
    exponential: list[Product] = []  # all of them become one
    for function, argument, exponent in product.factors:
        if function == "exp":
            exponential += [term.scaled(exponent) for term in argument]
        elif exponent:
            result = _with_factor(result, Factor(function, tidy(argument), exponent))
    if exponential:
        terms = tidy(tuple(exponential))
        result = result.scaled(float(FUNCTIONS["exp"](sum(term.coefficient for term in terms if term.is_number))))
        terms = tuple(term for term in terms if not term.is_number)
        result = result.times(call("exp", terms)) if terms else result
    exponents: dict[tuple[str, Sum], float] = defaultdict(float)
    for function, argument, exponent in result.factors:
        exponents[function, argument] += exponent
    result = Product(result.coefficient, result.powers)
    for (function, argument), exponent in sorted(exponents.items()):
        if exponent and function == BRACKET:
            result = _with_bracket(result, argument, exponent, _shortest_shifts(result, argument, exponent))
        elif exponent:
            result = result.times(call(function, argument, exponent))
    return result


def _with_factor(product: Product, factor: Factor) -> Product:
    """Multiply by a factor whose argument is tidy."""
    function, terms, exponent = factor
    first = terms[0]
    if function == BRACKET and len(terms) == 1:
        return product.times(first.raised(exponent))
    if function == BRACKET:  # without divisors within them, the brackets of a fraction shed the same powers
        lowest = [min(powers) for powers in zip(*(term.powers for term in terms), strict=True)]
        return _with_bracket(product, terms, exponent, lowest)
    if len(terms) == 1 and first.is_number:
        return product.times(product.number(float(FUNCTIONS[function](first.coefficient))).raised(exponent))
    if function == "log" and len(terms) == 1 and [one.function for one in first.factors] == ["exp"]:
        rest = call("log", (first._replace(factors=()),))  # log(x exp(z)) = log(x) + z
        return _with_factor(product, Factor(BRACKET, tidy((rest, *first.factors[0].argument)), exponent))
    if function == "log" and len(terms) == 1:  # log(x**2) = 2 log(x)
        root = min(abs(power) for power in (*first.powers, *(one.exponent for one in first.factors)) if power)
        return product.times(call(function, (first.raised(1 / root),)).scaled(root).raised(exponent))
    if function in WAVES and not exponent % 1:
        return product.times(_wave(function, terms).raised(exponent))
    return product.times(call(function, terms, exponent))


def _wave(function: str, terms: Sum) -> Product:
    """Write a sine or cosine without whole quarter turns, and with an angle that starts with no minus sign."""
    turns = WAVES.index(function)  # cos(x) = sin(x + one quarter turn)
    angle = []
    for term in terms:
        quarters = round(term.coefficient / QUARTER_TURN, 9)
        if term.is_number and quarters.is_integer():
            turns += int(quarters)
        else:
            angle.append(term)
    sign = -1 if turns % 4 >= 2 else 1
    if angle[0].coefficient < 0:
        angle = [term.scaled(-1) for term in angle]
        sign *= 1 if turns % 2 else -1
    return call(WAVES[turns % 2], tuple(sorted(angle, key=_order))).scaled(sign)


def _shortest_shifts(product: Product, terms: Sum, exponent: float) -> list[float]:
    """Find the power of each variable that leaves the least to write, if it is taken out of a bracket."""
    shifts = []
    for variable, outside in enumerate(product.powers):
        inside = [term.powers[variable] for term in terms]
        choices = sorted({0.0, *inside, -outside / exponent}, key=abs)
        costs = [
            _power_cost(outside + shift * exponent) + sum(_power_cost(one - shift) for one in inside)
            for shift in choices
        ]
        shifts.append(choices[costs.index(min(costs))])
    return shifts


def _with_bracket(product: Product, terms: Sum, exponent: float, shifts: list[float]) -> Product:
    """Multiply by a bracket, from which a coefficient and some power of each variable are taken out."""
    sizes = [abs(term.coefficient) or 1.0 for term in terms]
    remain = [bool(term.factors) or list(term.powers) != shifts for term in terms]
    divisor = min(sizes, key=lambda size: sum(map(_coefficient_cost, (one / size for one in sizes), remain)))
    if not exponent % 1 and all(term.coefficient < 0 for term in terms):
        divisor = -divisor
    back = tuple(-shift for shift in shifts)
    divided = (Product(term.coefficient / divisor, back).times(term._replace(coefficient=1.0)) for term in terms)
    taken_out = Product(divisor, tuple(shifts)).raised(exponent)
    return product.times(taken_out).times(call(BRACKET, tuple(sorted(divided, key=_order)), exponent))


def _coefficient_cost(size: float, has_factors: bool) -> int:
    """Count about the symbols that a coefficient adds to a term."""
    return (0 if is_plain_coefficient(size) else 3) + (2 if has_factors and size != 1 else 0)


def _power_cost(power: float) -> float:
    """Count about the symbols of a variable with this power. Of equals, a positive whole power is the plainer."""
    if not power:
        return 0
    if not is_plain_exponent(power):
        return 7
    return (2 if abs(power) == 1 else 3) + 0.1 * (power < 0) + power % 1
