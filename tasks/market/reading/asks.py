"""Read what a share of each side costs, as a share of what it pays."""

import numpy as np

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.runtime.types import Array

BOTH_SIDES_IN_CENTS = (90, 150)  # a share of each side costs about the 100 cents that one of them will pay


def are_cents(table: Table, up: str, down: str) -> bool:
    """Whether two columns hold asks in cents. Decimal odds are above 1 as well, but add up to far less."""
    asks = np.stack([read_numbers(table.frame[name]) for name in (up, down)])
    asks = asks[:, np.isfinite(asks).all(axis=0)]
    least, most = BOTH_SIDES_IN_CENTS
    return bool(asks.size and least <= np.median(asks.sum(axis=0)) <= most and (asks > 1).any(axis=1).all())


def read_asks(table: Table, up: str, down: str) -> dict[str, Array]:
    """Read two columns of asks. Among asks in cents, a row that is in dollars has none, or it would be a bargain."""
    asks = {name: read_numbers(table.frame[name]) for name in (up, down)}
    if not are_cents(table, up, down):
        return asks
    has_a_fraction = np.any([(values > 0) & (values < 1) for values in asks.values()], axis=0)
    is_dollars = has_a_fraction & (asks[up] + asks[down] < BOTH_SIDES_IN_CENTS[0])
    return {name: np.where(is_dollars, np.nan, values / 100) for name, values in asks.items()}
