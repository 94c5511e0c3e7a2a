"""Read a table from JSON: rows that are objects or arrays, also within the envelope of an API's response."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from litpolicy.data.readers.dialect import find_cells_header
from litpolicy.data.readers.files import FileOptions, require_column_limit
from litpolicy.data.readers.records import WRAPPERS, json_rows
from litpolicy.errors import UsageError, listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json

from .decimals import Origin, use_decimal_points
from .delimited import cell_in_csv, read_cells

# The keys under which APIs return their rows.
_ENVELOPES = {
    *WRAPPERS,
    "result",
    "results",
    "values",
    "history",
    "prices",
    "candles",
    "klines",
    "ohlc",
    "ohlcv",
    "bars",
}


def read_json(file: Path, options: FileOptions) -> tuple[pd.DataFrame, str]:
    """Read a frame, and the start of a row's place, which its index completes."""
    lines = []
    rows: list[Any] = []
    for place, row in json_rows(file, options, arrays=True):
        lines.append(int(place.rpartition(" ")[2]))
        rows.append(row)
    if len(rows) == 1 and isinstance(rows[0], dict) and not options.keeps_lists:
        rows = _within_envelope(rows[0], file, options.warnings)
    arrays = [row for row in rows if isinstance(row, list)]
    if arrays:
        require(len(arrays) == len(rows), f"{file} has both objects and arrays as rows. Use one of the two.")
        return _from_arrays(arrays, file, options), f"{file}, row"

    require_column_limit(len({name for row in rows for name in row}), file)
    has_own_lines = len(set(lines)) == len(rows)
    place = f"{file}, line" if has_own_lines else f"{file}, row"
    frame = pd.DataFrame(rows, index=lines if has_own_lines else range(1, len(rows) + 1))
    use_decimal_points(frame, Origin(place), options)
    return frame, place


def _from_arrays(rows: list[list[object]], file: Path, options: FileOptions) -> pd.DataFrame:
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise UsageError(f"{file}, row {number} has {len(row):,} values, and the first row has {len(rows[0]):,}.")
    return read_cells(rows, find_cells_header(([*map(cell_in_csv, row)] for row in rows), file), file, options)


def _within_envelope(response: Json, file: Path, warnings: Warnings) -> list[Any]:
    """Return the rows of an object such as `{"code": 0, "result": {"list": […]}}`. Any other is itself one row."""
    found = dict(_lists_of_rows(response, ()))
    if not any(keys[0].lower() in _ENVELOPES for keys in found):
        return [response]
    require(
        len(found) == 1,
        f"{file} holds several lists of rows: {listing('.'.join(keys) for keys in found)}. Save the one that is meant "
        "in a file of its own.",
    )
    ((keys, rows),) = found.items()
    names = response.get("columns")  # as pandas writes them
    has_names = isinstance(names, list) and isinstance(rows[0], list) and all(isinstance(n, str) for n in names)
    unread = [key for key in response if key != keys[0] and not (has_names and key == "columns")]
    if unread:
        warnings.add(f"Of {file}, the rows in {listing(['.'.join(keys)])} are read, and not {listing(unread, 6)}.")
    return [names, *rows] if has_names else rows


def _lists_of_rows(value: Json, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    """Find the lists of objects or of arrays within an object, each with the keys that lead to it."""
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _lists_of_rows(item, (*keys, key))
        elif isinstance(item, list) and item and all(isinstance(row, dict | list) for row in item):
            yield (*keys, key), item
