"""How the points may scatter about a formula, and what follows from that for its size and its constants."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litpolicy.runtime.types import Array
from litpolicy.tasks.symbolic.constants import EXACT_ERROR, THOROUGH, ConstantFitter, FittedSum
from litpolicy.tasks.symbolic.points import Formula, Points
from litpolicy.tasks.symbolic.terms import Term

NATS_PER_SYMBOL = math.log(10)  # a symbol is one choice among about ten
MAX_DIGITS = 15
REWEIGHTINGS = 2  # Gauss-Newton steps from a weighted fit to one between the logarithms
LEAST_WEIGHT = 1e-100  # whose square is still a number
STEP = 1e-6  # of a constant, relative to it, for a derivative
LEAST_INDEPENDENCE = 1e-8  # of the constants' effects, below which the points cannot tell them apart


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
        """Whether a formula predicts the validation points better, and earns its size without the worst outliers.

        Among thousands of formulas, some have a pole at an outlier of what is only noise.
        """
        held_out = self.val or self.train
        if self.error(formula, held_out) >= self.error(constant, held_out):
            return False
        with np.errstate(all="ignore"):
            left, before = (self.residuals(one, self._seen) for one in (formula, constant))
            count = len(left) - min(len(formula.constants) + 1, len(left) // 10)
            usual = np.abs(before).argsort()[:count]
            saved = count * np.log(before[usual].std() / max(left[usual].std(), EXACT_ERROR))
        return bool(saved > NATS_PER_SYMBOL * (formula.expression.size - 1))

    def description_length(self, formula: Formula) -> float:
        """Count the nats that it takes to write down a formula, and with it the training and validation targets.

        A constant takes as many digits as the points pin down. That makes the charge hold for few points as for many.
        The points count for no more than twice those of a fit, or a term could pay by mending that fit's own error.
        """
        count = min(len(self._seen.target), 2 * THOROUGH.points)
        log_error = math.log(max(self.error(formula, self._seen), EXACT_ERROR))
        if log_error == math.inf:
            return math.inf
        each_constant = math.log(count) / 2 + max(0, -log_error)
        written = NATS_PER_SYMBOL * formula.expression.size + each_constant * len(formula.constants)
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
    """Log-normal noise: a share of the target, which has one sign."""

    def __init__(self, train: Points, val: Points | None, smallest: float) -> None:
        def weighted(points: Points) -> Points:
            return replace(points, weights=smallest / np.abs(points.target))

        super().__init__(weighted(train), None if val is None else weighted(val))
        self._smallest = smallest

    def fit(self, terms: Sequence[Term], start: Sequence[tuple[float, ...]] | None = None) -> FittedSum | None:
        """Fit between the logarithms. The weights alone would favour the points that came out low."""
        points = self._fitter.points
        fit = super().fit(terms, start)
        for _ in range(REWEIGHTINGS):
            if fit is None or self.error(fit.formula, points) == math.inf:
                return None
            predicted = fit.formula.predict(points)
            linearised = predicted * (1 + np.log(points.target / predicted))
            near = Points(points.inputs, linearised, self._smallest / np.abs(predicted))
            with np.errstate(all="ignore"):
                fit = ConstantFitter(near, THOROUGH).fit(terms, fit.constants)
        return None if fit is None else replace(fit, error=self.error(fit.formula, points))

    def residuals(self, formula: Formula, points: Points) -> Array:
        """Take them between the logarithms, in the units of the weighted target."""
        differences: Array = np.log(formula.predict(points) / points.target)
        return differences * (self._smallest / points.spread)


def noise_models(train: Points, val: Points | None) -> list[NoiseModel]:
    """List the noise as the table states it, or else noise of one size and noise in proportion to the target."""
    models = [NoiseModel(train, val)]
    seen = train if val is None else train.joined(val)
    sizes = np.abs(seen.target)
    if train.weights is None and seen.has_one_sign and sizes.min() > sizes.max() * LEAST_WEIGHT:
        models.append(RelativeNoise(train, val, float(sizes.min())))
    return models
