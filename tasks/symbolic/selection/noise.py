"""How the points may scatter about a formula, and what follows from that for its size and its constants."""

import ast
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litpolicy.runtime.types import Array
from litpolicy.tasks.symbolic.constants import EXACT_ERROR, THOROUGH, ConstantFitter, FittedSum
from litpolicy.tasks.symbolic.expression import Expression
from litpolicy.tasks.symbolic.points import Formula, Points
from litpolicy.tasks.symbolic.terms import Term

NATS_PER_SYMBOL = math.log(10)  # a symbol is one choice among about ten
MOST_PRECISION = 5.0  # nats: beyond that, an exact formula would trade one constant for a dozen symbols
CHANCE = 3  # standard deviations
MAX_DIGITS = 15
REWEIGHTINGS = 2  # Gauss-Newton steps from a weighted fit to one between the logarithms
LEAST_WEIGHT = 1e-100  # whose square is still a number
FLOOR = 0.2  # of a typical target: where targets cross 0, relative noise is taken to shrink no further below this
STEP = 1e-6  # of a constant, relative to it, for a derivative
LEAST_INDEPENDENCE = 1e-8  # of the constants' effects, below which the points cannot tell them apart


def nats_per_constant(log_error: float, count: int) -> float:
    """Count the digits that so many points with this relative error pin down, in nats."""
    return math.log(count) / 2 + min(max(0, -log_error), MOST_PRECISION)


def nats_of_symbols(expression: Expression) -> float:
    """Charge for each symbol. Laws are full of powers, so ** is free, but an exponent such as 3.5 counts twice."""
    symbols = expression.size
    for node in ast.walk(expression.tree):
        match node:
            case ast.BinOp(_, ast.Pow(), ast.Constant(float())):
                pass
            case ast.BinOp(_, ast.Pow(), _):
                symbols -= 1
    return NATS_PER_SYMBOL * symbols


class NoiseModel:
    """Gaussian noise of an unknown level, in inverse proportion to each point's weight."""

    def __init__(self, train: Points, val: Points | None) -> None:
        self.train = train
        self.val = val
        self._fitter = ConstantFitter(train, THOROUGH)
        self._seen = train if val is None else train.joined(val)
        weights = self._seen.weights
        self._log_scale = math.log(self._seen.spread) - (0 if weights is None else float(np.log(weights).mean()))

    def fit(self, terms: Sequence[Term], start: Sequence[tuple[float, ...]] | None = None) -> FittedSum | None:
        """Fit a sum thoroughly on the training points."""
        return self._fitter.fit(terms, start)

    def residuals(self, formula: Formula, points: Points) -> Array:
        """Compute the noise that a formula leaves at each point, relative to the points' spread."""
        return points.weighted(formula.predict(points) - points.target) / points.spread

    def error(self, formula: Formula, points: Points) -> float:
        """Compute the root mean square of the residuals. It is infinite unless all are finite."""
        with np.errstate(all="ignore"):
            error = math.sqrt(np.mean(self.residuals(formula, points) ** 2))
        return error if math.isfinite(error) else math.inf

    def beats(self, formula: Formula, constant: Formula) -> bool:
        """Whether a formula earns its size without the worst outliers, and predicts the validation points better.

        Among thousands of formulas, some have a pole at an outlier of what is only noise. A handful of validation
        points can speak against any formula, so each of them only raises the bar by a nat.
        """
        held_out = self.val or self.train
        bar = nats_of_symbols(formula.expression) - NATS_PER_SYMBOL
        if self.error(formula, held_out) >= self.error(constant, held_out):
            bar += len(held_out.target)
        with np.errstate(all="ignore"):
            left, before = (self.residuals(one, self._seen) for one in (formula, constant))
            count = len(left) - min(len(formula.constants) + 1, len(left) // 10)
            usual = np.abs(before).argsort()[:count]
            saved = count * np.log(before[usual].std() / max(left[usual].std(), EXACT_ERROR))
        return bool(saved > bar)

    def leaves_only_noise(self, formula: Formula) -> bool:
        """Whether the residuals at neighbouring points are no more alike than chance would have it."""
        from scipy.spatial import KDTree
        from scipy.stats import rankdata

        points = self._seen.thinned(2 * THOROUGH.points)
        places = rankdata(list(points.inputs.values()), axis=1).T
        pairs = np.unique(np.sort(KDTree(places).query(places, 2)[1]), axis=0)
        with np.errstate(all="ignore"):
            residuals = self.residuals(formula, points)
            products = (residuals - residuals.mean())[pairs].prod(1)
        return bool(products.sum() <= CHANCE * np.linalg.norm(products))

    def description_length(self, formula: Formula) -> float:
        """Count the nats that it takes to write down a formula, and with it the training and validation targets.

        The charge for a constant grows with the points, so it holds for few as for many.
        The points count for no more than twice those of a fit, or a term could pay by mending that fit's own error.
        """
        count = min(len(self._seen.target), 2 * THOROUGH.points)
        log_error = math.log(max(self.error(formula, self._seen), EXACT_ERROR))
        if log_error == math.inf:
            return math.inf
        written = nats_of_symbols(formula.expression)
        written += nats_per_constant(log_error, count) * len(formula.constants)
        return written + count * (log_error + self._log_scale)

    def rounded(self, formula: Formula) -> Formula:
        """Drop the constants' digits for as long as that moves the formula by less than its own uncertainty."""
        points = self._fitter.points
        constants = list(formula.constants)
        predicted = formula.predict(points)
        allowed = max(EXACT_ERROR, self.error(formula, points) * math.sqrt(0.4 / len(points.target)))
        for index, value in enumerate(formula.constants):
            for digits in range(1, MAX_DIGITS + 1):
                constants[index] = float(f"{value:.{digits}g}")
                moved = Formula(formula.expression, tuple(constants)).predict(points) - predicted
                if points.error(points.target + moved) <= allowed:
                    break
                constants[index] = value
        return Formula(formula.expression, tuple(constants))

    def standard_errors(self, formula: Formula) -> list[float | None]:
        """Estimate each constant's from the scatter, taking the formula as right. None: the points do not fix it."""
        points = self._fitter.points
        values = np.array(formula.constants)
        freedom = len(points.target) - len(values)
        steps = STEP * np.where(values == 0, 1, np.abs(values))
        with np.errstate(all="ignore"):
            changes = []
            for shift in np.diag(steps):
                above, below = (Formula(formula.expression, tuple(values + sign * shift)) for sign in (1, -1))
                changes.append(points.weighted(above.predict(points) - below.predict(points)) / (2 * points.spread))
            lengths = np.linalg.norm(changes, axis=1)
            directions = np.array(changes) / lengths[:, None]
        if freedom < 1 or not np.isfinite(directions).all():
            return [None] * len(values)
        axes, strengths, _ = np.linalg.svd(directions, full_matrices=False)
        inflation = np.linalg.norm(axes / np.maximum(strengths, 1e-30), axis=1)
        scatter = self.error(formula, points) * math.sqrt(len(points.target) / freedom)
        errors = scatter * inflation * steps / lengths
        are_fixed = inflation < 1 / LEAST_INDEPENDENCE
        return [float(error) if is_fixed else None for error, is_fixed in zip(errors, are_fixed, strict=True)]


class RelativeNoise(NoiseModel):
    """Noise that is a share of the target, down to a `floor`: Gaussian in asinh(target / floor).

    Far above the floor, that is log-normal noise.
    """

    def __init__(self, train: Points, val: Points | None, floor: float) -> None:
        self._floor = floor
        super().__init__(self._weighted(train, train.target), None if val is None else self._weighted(val, val.target))

    def fit(self, terms: Sequence[Term], start: Sequence[tuple[float, ...]] | None = None) -> FittedSum | None:
        """Fit between the logarithms. The weights alone would favour the points that came out low."""
        points = self._fitter.points
        fit = super().fit(terms, start)
        for _ in range(REWEIGHTINGS):
            if fit is None or self.error(fit.formula, points) == math.inf:
                return None
            predicted = fit.formula.predict(points)
            with np.errstate(all="ignore"):
                linearised = predicted + np.hypot(predicted, self._floor) * self._gaps(points.target, predicted)
                near = self._weighted(Points(points.inputs, linearised), predicted)
                fit = ConstantFitter(near, THOROUGH).fit(terms, fit.constants)
        return None if fit is None else replace(fit, error=self.error(fit.formula, points))

    def residuals(self, formula: Formula, points: Points) -> Array:
        """Take them between the logarithms, in the units of the weighted target."""
        return self._gaps(formula.predict(points), points.target) * (self._floor / points.spread)

    def _gaps(self, values: Array, others: Array) -> Array:
        gaps: Array = np.arcsinh(values / self._floor) - np.arcsinh(others / self._floor)
        return gaps

    def _weighted(self, points: Points, sizes: Array) -> Points:
        return replace(points, weights=self._floor / np.hypot(sizes, self._floor))


def noise_models(train: Points, val: Points | None) -> list[NoiseModel]:
    """List the noise as the table states it, or else noise of one size and noise in proportion to the target."""
    models = [NoiseModel(train, val)]
    seen = train if val is None else train.joined(val)
    sizes = np.abs(seen.target)
    floor = sizes.min() / 10 if seen.has_one_sign else FLOOR * np.median(sizes)
    if train.weights is None and floor > sizes.max() * LEAST_WEIGHT:
        models.append(RelativeNoise(train, val, float(floor)))
    return models
