"""Read a text table, whose cells stand between delimiters or spaces, and any other cells as such a table."""

import codecs
import csv
import datetime
import io
import json
import re
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import IO

import pandas as pd

from litpolicy.data.readers.dialect import Dialect, find_dialect
from litpolicy.data.readers.files import HEAD_BYTES, FileOptions, chunks, column_key, file_encoding, opened
from litpolicy.errors import UsageError, listing, require

from .decimals import Origin, use_decimal_points
from .header import Header, find_header

_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def read_delimited(file: Path, options: FileOptions) -> pd.DataFrame:
    """Read a text table into a frame whose index holds each row's line."""
    encoding = file_encoding(file, options)
    dialect = find_dialect(file, encoding, spaces=True)
    _check_bytes(file, encoding, options)
    return _read_csv(lambda: opened(file), encoding, dialect, file, "line", options)


def read_cells(rows: list[list[object]], dialect: Dialect, file: Path, options: FileOptions) -> pd.DataFrame:
    """Read typed cells as their CSV file would be read, into a frame whose index holds each row's number."""
    text = io.StringIO()
    csv.writer(text).writerows(map(cell_in_csv, row) for row in rows)
    content = text.getvalue().encode(errors="replace")
    unbroken = [row._replace(cells=[cell.replace("\n", " ") for cell in row.cells]) for row in dialect.first_rows]
    frame = _read_csv(lambda: io.BytesIO(content), "utf-8", replace(dialect, first_rows=unbroken), file, "row", options)
    data = rows[len(rows) - len(frame) :]
    for position in range(frame.shape[1]):  # dates that are typed need no `data.time_format`, and follow none
        cells = frame.iloc[:, position]
        if cells.count() and all(isinstance(row[position], datetime.date | None) for row in data):
            frame.isetitem(position, pd.to_datetime(cells, format="ISO8601").array)
    return frame


def cell_in_csv(cell: object) -> str:
    """Write a typed cell so that it is read back as it is, whatever decimal mark the cells of text have."""
    if isinstance(cell, float):
        text = f"{cell:.0f}" if cell.is_integer() and abs(cell) < 2**63 else repr(cell)
        return f"{text}0" if _LIKE_THOUSANDS.fullmatch(text) else text
    if isinstance(cell, list | dict):
        return json.dumps(cell)
    return "" if cell is None else str(cell)


def _read_csv(
    open_bytes: Callable[[], AbstractContextManager[IO[bytes]]],
    encoding: str,
    dialect: Dialect,
    file: Path,
    unit: str,
    options: FileOptions,
) -> pd.DataFrame:
    """Read a table of a known dialect. Messages count its rows in `unit`, which is `line` or `row`."""
    header = find_header([row.cells for row in dialect.first_rows])
    rows_above, lines_above = _above_the_data(dialect, header)
    if header.is_numbers:
        options.warnings.add(
            f"{file}, {unit} {dialect.skip + 1} is taken to be the header: {listing(header.names, 6)}. If it is a row "
            "of data, add a header above it."
        )

    def read(as_text: list[int] | None = None, *, keeps_words: bool = options.keeps_words) -> pd.DataFrame:
        """Read all the columns, or else those at some positions as text."""
        with open_bytes() as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are dealt with cell by cell
            warnings.simplefilter("error", pd.errors.ParserWarning)
            try:
                frame = pd.read_csv(
                    stream,
                    sep=dialect.delimiter,
                    skiprows=rows_above,
                    header=None,
                    names=range(len(header.names)),
                    dtype=dict.fromkeys(as_text or (), "string"),
                    encoding=encoding,
                    encoding_errors="replace",  # a damaged cell is then no number, and is dealt with as such
                    keep_default_na=not keeps_words,
                    na_values=[""],
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    index_col=False,
                )
            except pd.errors.ParserWarning as error:
                raise UsageError(f"{file}: rows have more cells than the header has names.") from error
        frame.index = pd.RangeIndex(lines_above + 1, lines_above + 1 + len(frame))
        return frame if as_text is None else frame[as_text]

    frame = read()
    verbatim = [place for place, name in enumerate(header.names) if column_key(name) in options.verbatim]
    if verbatim:
        frame[verbatim] = read(verbatim, keeps_words=True)
    frame.columns = pd.Index(header.names)
    use_decimal_points(frame, Origin(f"{file}, {unit}", dialect.delimiter, read), options)
    return frame


def _above_the_data(dialect: Dialect, header: Header) -> tuple[int, int]:
    """Count the rows, and the lines, above the first row of data."""
    if not header.rows:
        return dialect.first_rows[0].rows_above, dialect.skip
    last = dialect.first_rows[header.rows - 1]
    return last.rows_above + 1, last.lines_above + 1 + "".join(last.cells).count("\n")


def _check_bytes(file: Path, encoding: str, options: FileOptions) -> None:
    """Refuse a line over the limit, which pandas would take into memory, and warn of bytes that the encoding lacks."""
    decode = codecs.getincrementaldecoder(encoding)().decode
    with opened(file) as stream:
        for chunk in chunks(stream):
            last_break = max(chunk.rfind(b"\n", 0, -1), chunk.rfind(b"\r", 0, -2))
            require(len(chunk) - last_break - 1 < HEAD_BYTES, f"{file} has a line that is over the limit of 1 MiB.")
            try:
                decode(chunk)
            except UnicodeError:
                options.warnings.add(
                    f"{file} has bytes that are not {encoding.removesuffix('-sig')}, so some letters are lost. If it "
                    "is in another encoding, set data.encoding."
                )
