"""The context of a row that starts an episode: the columns that its environment reads."""

import json
import re
from collections.abc import Callable, Collection, Iterable

import numpy as np

from litpolicy.data.cache import digest
from litpolicy.data.readers.files import column_key
from litpolicy.runtime.types import Array, Json

_ROW_NAME = re.compile(r"(.*[_ ])?(id|idx|index|uid|uuid)|row|unnamed.*|__index_level.*|split|")


def start_contexts(rows: Iterable[Json], requests: Array, read: Collection[str]) -> Array:
    """Hash what tells each row's episode from the others.

    That is the columns which the environment is known to read. Where neither those nor the requests vary, it may read
    others in ways that cannot be seen, so all count but the rows' ids. Failing those too, a row is just one more draw.
    """
    choices: list[Callable[[str], bool]] = [
        read.__contains__,
        lambda name: not _ROW_NAME.fullmatch(column_key(name)),
        bool,
    ]
    keys = np.array([[_key(row, counts) for counts in choices] for row in rows], np.int64)
    varying = (column for column in keys.T if len(np.unique(column ^ requests)) > 1)
    contexts: Array = next(varying, keys[:, 0])
    return contexts


def _key(row: Json, counts: Callable[[str], bool]) -> int:
    """Hash some cells as text, so that a CSV file gives the keys of a JSON file."""
    cells = {column_key(name): cell for name, cell in row.items() if counts(name) and cell is not None}
    texts = {name: cell if isinstance(cell, str) else json.dumps(cell, sort_keys=True) for name, cell in cells.items()}
    return digest(json.dumps(texts, sort_keys=True))
