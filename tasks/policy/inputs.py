"""Group the numbers of an observation into the inputs that a person would name."""

import os
import re
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from litpolicy.runtime.types import Array

ROUNDING = 1e-4
_SEPARATORS = " _=:.-"


@dataclass(frozen=True)
class NamedInput:
    """One number of an observation, a number with the flag of its blanks, or the one-hot numbers of a category.

    Attributes:
        places: Where its numbers are in an observation.
        values: Its value in each row. A category's is a place in `categories`, and a blank number is NaN.
    """

    name: str
    places: list[int]
    values: Array
    categories: list[str] | None = None


def varying_inputs(names: list[str], observations: Array) -> list[NamedInput]:
    """List the inputs that vary over some observations (rows, size).

    A category is recognised by its names or its values, so an environment or the user may have encoded it too.
    """
    places = np.flatnonzero(np.ptp(observations, axis=0) > 0).tolist()
    columns = observations.T[places]
    inputs = []
    start = 0
    while start < len(places):
        name = names[places[start]]
        width = _named_width(names, places[start:], columns[start:]) or _one_hot_width(columns[start:])
        if width:
            own = places[start : start + width]
            inputs.append(_category([names[place] for place in own], own, columns[start : start + width]))
        elif start + 1 < len(places) and names[places[start + 1]].replace(" is blank", "") == name:
            values = np.where(columns[start + 1] == 1, np.nan, columns[start])
            inputs.append(NamedInput(name, places[start : start + 2], values))
        else:
            inputs.append(NamedInput(name, [places[start]], columns[start]))
        start += len(inputs[-1].places)
    return inputs


def _named_width(names: list[str], places: list[int], columns: Array) -> int:
    """Count the first columns that are named `X is …` and exclude each other, or return 0.

    All of them may be 0, as the flags of an earlier action are at the start of an episode.
    """
    stem, is_named, _ = names[places[0]].partition(" is ")
    lag = _lag(names[places[0]])
    alike = takewhile(lambda place: names[place].startswith(f"{stem} is ") and _lag(names[place]) == lag, places)
    width = len(list(alike)) if is_named else 0
    return width if width > 1 and columns[:width].min() >= 0 and columns[:width].sum(0).max() < 1 + ROUNDING else 0


def _lag(name: str) -> str:
    """Return the end of a name that says which step it is of, such as `[-1]`."""
    found = re.search(r"\[-?\d+\]$", name)
    return found[0] if found else ""


def _one_hot_width(columns: Array) -> int:
    """Count the first columns that encode one category, or return 0. One mix of them may stand for unknown values."""
    total = np.zeros(columns.shape[1])
    for width, column in enumerate(columns, 1):
        total += column
        if column.min() < 0 or total.max() > 1 + ROUNDING:
            break
        if width > 1 and total.min() > 1 - ROUNDING:
            mixes = columns[:width, columns[:width].max(0) < 1].T
            return width if (mixes == mixes[:1]).all() else 0
    return 0


def _category(names: list[str], places: list[int], columns: Array) -> NamedInput:
    """Name a category by what its numbers' names share: `size is S[-1]` and `size is M[-1]` are of `size[-1]`."""
    shared = os.path.commonprefix(names)  # noqa: RUF071 (these are not paths)
    if " is " in shared:
        name = shared.rpartition(" is ")[0]
        start = len(f"{name} is ")
    else:
        start = max(map(shared.rfind, _SEPARATORS)) + 1
        name = shared[:start].rstrip(_SEPARATORS) or " / ".join(names)
    suffix = _lag(names[0]) if len(set(map(_lag, names))) == 1 else ""
    categories = [each[start:].removesuffix(suffix) for each in names]
    largest = columns.max(0)
    values = np.select([largest == 0, largest < 1], [len(names) + 1, len(names)], columns.argmax(0))
    return NamedInput(name + suffix, places, values, [*categories, "(unknown)", "(none)"])
