"""The mutations: each makes one change to a fitted tree, which is then fitted again."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from litpolicy.runtime.types import Array

from .candidates import CandidateFitter
from .pieces import Library, PieceDrawer, best_direction
from .tidying import tidy
from .trees import BRACKET, Product, Sum, call, products_in, replaced

TRIED = (30, 100, 300, 1000)  # pieces, of which the best is taken. Few give variety.
MENDING_STEPS = 4  # of a fit, between dropping one part and choosing another


@dataclass(frozen=True)
class Site:
    """A product within a fitted tree, and what the fit leaves unexplained."""

    tree: Sum
    place: int
    product: Product
    values: Array
    effect: Array  # on the weighted prediction, of a change in those values
    basis: Array  # (points, parameters): orthonormal, of the changes that the tree's own numbers could make
    residuals: Array

    def replaced_by(self, *products: Product) -> Sum:
        """Return the tree with other products in this one's place."""
        return replaced(self.tree, self.place, products)


class Mutator:
    """Chooses a mutation at random, and for those that add something, a piece that suits the residuals."""

    def __init__(self, fitter: CandidateFitter, library: Library, noise: int, rng: random.Random) -> None:
        self.fitter = fitter
        self.table = fitter.table
        self.library = library
        self.noise = noise
        self.rng = rng
        self.drawer = PieceDrawer(fitter.table, rng)

    def mutated(self, tree: Sum) -> Sum | None:
        """Return a changed tree, or None if the change that was drawn does not apply."""
        moves: dict[Callable[[Sum], Sum | None], float] = {
            self._grow: 4,
            self._exchange: 3,
            self._shrink: 1,
            self._change_function: 1.5,
            self._enclose: 1,
            self._multiply_out: 0.5,
        }
        (move,) = self.rng.choices(list(moves), list(moves.values()))
        return move(tree)

    def _grow(self, tree: Sum, steps: int = 0) -> Sum | None:
        """Add a piece, after so many steps of fitting."""
        site = self._site(tree, steps)
        if site is None:
            return None
        move = self.rng.choice((self._add_term, self._add_correction, self._add_correction, self._add_factor))
        return move(site)

    def _exchange(self, tree: Sum) -> Sum | None:
        smaller = self._shrink(tree)
        return smaller and self._grow(smaller, MENDING_STEPS)

    def _shrink(self, tree: Sum) -> Sum | None:
        """Drop a factor or a term."""
        place, product = self.rng.choice(list(enumerate(products_in(tree))))
        if product.factors and self.rng.random() < 0.6:
            smaller = replaced(tree, place, [self._without_a_factor(product)[0]])
        else:
            smaller = replaced(tree, place, [])
        return tidy(smaller) if smaller else (self.table.one,)

    def _change_function(self, tree: Sum) -> Sum | None:
        """Put another function around what is within a factor, or around some of a product's variables."""
        place, product = self.rng.choice(list(enumerate(products_in(tree))))
        if product.factors:
            rest, dropped = self._without_a_factor(product)
            inner = [one for one in products_in(dropped.factors[0].argument) if not one.is_number]
        else:
            rest = product
            powers = tuple(float(np.sign(power)) * (self.rng.random() < 0.6) for power in product.powers)
            inner = [Product(1.0, powers)]
        if not inner:
            return None
        argument = self.rng.choice(inner)._replace(coefficient=1.0).raised(self.rng.choice((1, 1, 1, 1, -1, 2, 0.5)))
        changed = rest.times(self.drawer.function_of((argument,)))
        return replaced(tree, place, [self._resembling(changed, product)])

    def _enclose(self, tree: Sum) -> Sum | None:
        """Put the whole formula into a bracket, whose exponent and outer factors a fit can then choose."""
        if len(tree) == 1:
            return None
        sign = float(np.sign(self.table.values(tree).sum()))
        enclosed = (call(BRACKET, tuple(term.scaled(sign) for term in tree)).scaled(sign),)
        return self._grow(enclosed) if self.rng.random() < 0.5 else enclosed

    def _multiply_out(self, tree: Sum) -> Sum | None:
        place, product = self.rng.choice(list(enumerate(products_in(tree))))
        if not product.factors:
            return None
        rest, dropped = self._without_a_factor(product)
        function, terms, exponent = dropped.factors[0]
        if function != BRACKET or exponent < 0:
            return None
        rest = rest.times(call(BRACKET, terms, exponent - 1)) if exponent > 1.5 else rest
        return replaced(tree, place, [rest.times(term) for term in terms])

    def _add_term(self, site: Site) -> Sum:
        return site.replaced_by(site.product, self._best_piece(site, site.effect))

    def _add_correction(self, site: Site) -> Sum:
        """Multiply a product by 1 + c × piece, or by something that starts out like that, or by the piece alone."""
        product = site.product
        piece = self._best_piece(site, site.effect * site.values)
        largest = float(np.abs(self.table.values((piece,))).max())
        kind = self.rng.choice(("sum", "exp", "power", "power", "alone", "alone"))
        if kind == "alone":
            return site.replaced_by(product.times(piece.scaled(1 / (largest or 1))))
        if kind == "sum":
            return site.replaced_by(product, product.times(piece))
        if kind == "exp":
            return site.replaced_by(product.times(call("exp", (piece.scaled(3 / max(3, largest)),))))
        exponent = self.rng.choice((1, -1, -1, 0.5, -0.5))
        within = piece.scaled(1 / exponent)
        lowest = float(self.table.values((within,)).min())
        if exponent != 1:
            within = within.scaled(0.8 / max(0.8, -lowest))
        return site.replaced_by(product.times(call(BRACKET, (product.number(1.0), within), exponent)))

    def _add_factor(self, site: Site) -> Sum:
        """Multiply a product by a piece whose logarithm suits the residuals."""
        library, among = self.library, self._some_pieces()
        index, exponent = best_direction(library.logs[among], site.effect * site.values, site.basis, site.residuals)
        piece = library.pieces[among][index]
        if exponent < 0:
            piece = piece.raised(-1)
        return site.replaced_by(self._resembling(site.product.times(piece), site.product))

    def _best_piece(self, site: Site, effect: Array) -> Product:
        library, among = self.library, self._some_pieces()
        index, coefficient = best_direction(library.values[among], effect, site.basis, site.residuals)
        return library.pieces[among][index].scaled(coefficient / float(library.sizes[among][index]))

    def _some_pieces(self) -> slice:
        total = len(self.library.pieces)
        count = min(self.rng.choice(TRIED), total)
        first = self.rng.randint(0, total - count)
        return slice(first, first + count)

    def _site(self, tree: Sum, steps: int) -> Site | None:
        model = self.fitter.relaxed(tree, self.noise, self.rng)
        solution = model.fit(steps)
        if solution is None or not np.isfinite(solution.derivatives).all():
            return None
        tree = model.tree(solution.parameters, {})
        place, node = self.rng.choice([pair for pair in enumerate(model.products) if pair[1].has_coefficient])
        product = list(products_in(tree))[place]
        values = self.table.values((product,))
        effect = np.nan_to_num(solution.derivatives[node.first] * solution.parameters[node.first] / values)
        basis = np.linalg.qr(solution.derivatives.T)[0][:, : self.table.count // 2]
        return Site(tree, place, product, values, effect, basis, solution.residuals)

    def _without_a_factor(self, product: Product) -> tuple[Product, Product]:
        """Take out a factor, and make up for it with powers as well as they can. Returns the rest, and the factor."""
        index = self.rng.randrange(len(product.factors))
        rest = product._replace(factors=product.factors[:index] + product.factors[index + 1 :])
        return self._resembling(rest, product), call(*product.factors[index])

    def _resembling(self, changed: Product, original: Product) -> Product:
        """Adjust a changed product's coefficient and powers, so that its values are near those of the original."""
        table = self.table
        ratios = table.values((original,)) / table.values((changed,))
        logs = np.log(np.abs(ratios))
        if not np.isfinite(logs).all():
            return changed
        powers = np.zeros(len(changed.powers))
        if ratios.min() > 0 or ratios.max() < 0:
            powers[table.positive] = table.regression @ logs
        coefficient = float(np.sign(np.sign(ratios).sum() + 0.5) * np.exp(logs.mean() - powers @ table.mean_logs))
        return changed.times(Product(coefficient, tuple(powers.tolist())))
