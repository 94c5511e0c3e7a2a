"""Stream the rows of JSON, JSON Lines, CSV, Parquet and Arrow files, each with its place for a message."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from litpolicy.errors import UsageError, brief, require

from .files import ARROW_FILES, TEXT_TABLES, file_encoding, opened, sniff
from .sources import ending

Record = tuple[str, dict[str, Any]]  # a place, and a row
MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64
TOO_LONG = "is over the limit of 16 Mi characters for a row."
_CHUNK = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")
_WRAPPERS = ("data", "rows", "records", "examples", "items")  # an object that only holds the list of rows
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def read_records(file: Path, names: Collection[str]) -> Iterator[Record]:
    """A file's rows, never all in memory. `names` are columns by which a CSV's header can be recognised."""
    with opened(file) as stream:
        if ending(file) in ARROW_FILES:
            rows = (row for batch in _batches(file, stream) for row in batch.to_pylist())
            yield from ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))
            return
        newline = "" if ending(file) in TEXT_TABLES else None
        text = io.TextIOWrapper(stream, file_encoding(file), "surrogateescape", newline)
        yield from _csv_rows(file, text, names) if ending(file) in TEXT_TABLES else _json_rows(file, text)


def arrow_table(file: Path, stream: IO[bytes]) -> Any:
    """All of a Parquet, Feather or Arrow file."""
    if ending(file) in (".parquet", ".pq"):
        return pyarrow.parquet.read_table(stream)
    return _ipc_reader(stream).read_all()


def _batches(file: Path, stream: IO[bytes]) -> Any:
    if ending(file) in (".parquet", ".pq"):
        return pyarrow.parquet.ParquetFile(stream).iter_batches(256)
    reader = _ipc_reader(stream)
    return map(reader.get_batch, range(reader.num_record_batches)) if hasattr(reader, "get_batch") else reader


def _ipc_reader(stream: IO[bytes]) -> Any:
    """Feather is Arrow's file form; `datasets` writes its stream form."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    return pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)


def _require_text(text: str, place: str) -> None:
    require(text.isascii() or not _UNDECODED.search(text), f"{place} mixes two encodings. Save the file as UTF-8.")


def _csv_rows(file: Path, text: IO[str], names: Collection[str]) -> Iterator[Record]:
    """Every cell stays text: `007` and `NA` are prompts like any other."""
    dialect = sniff(file, names)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))

    def next_line() -> str:
        found = text.readline(MAX_ROW_CHARACTERS + 1)
        require(len(found) <= MAX_ROW_CHARACTERS, f"{file}, line {line} {TOO_LONG}")
        return found

    lines = iter(next_line, "")
    spaced = any(name.startswith(" ") for name in dialect.header[1:])  # otherwise a leading space is part of the text
    reader = csv.reader(lines, delimiter=dialect.delimiter, strict=True, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            place = f"{file}, line {line}"
            width = len(dialect.header)
            if line > dialect.skip + 1 and any(cell.strip() for cell in cells):
                require(
                    not any(cells[width:]), f"{place} has more cells than the header. Quote text that holds commas."
                )
                _require_text("".join(cells), place)
                yield place, {name: cell for name, cell in zip(dialect.header, cells, strict=False) if name.strip()}
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{file}, line {line} is not valid CSV: {error}.") from error


def _json_rows(file: Path, text: IO[str]) -> Iterator[Record]:
    """Objects one after another, on one line each or not, and within an array or not."""
    decode = json.JSONDecoder().raw_decode
    buffer = ""
    at = 0
    line = 1
    more = True
    in_array = False
    while True:
        gap = _BETWEEN_ROWS.match(buffer, at)
        assert gap is not None
        line = line + gap[0].count("\n")
        at = gap.end()
        place = f"{file}, line {line}"
        if buffer.startswith("]" if in_array else "[", at):
            in_array = not in_array
            at = at + 1
            continue
        if at == len(buffer) and not more:
            require(not in_array, f"{file} ends before its JSON array does. Was it cut off?")
            return
        try:
            row, end = decode(buffer, at)
        except RecursionError:
            raise UsageError(f"{place} is nested deeper than the limit of {MAX_NESTING}.") from None
        except ValueError as error:
            # No JSON token spans lines, so an error before the buffer's last line is not for want of more text.
            if buffer.find("\n", wrong := getattr(error, "pos", at)) >= 0 or not more:
                raise UsageError(
                    f"{place} is not valid JSON: {_json_fault(error, buffer[wrong : wrong + 2])}."
                ) from None
            require(len(buffer) - at <= MAX_ROW_CHARACTERS, f"{place} {TOO_LONG}")
            chunk = text.read(max(_CHUNK, len(buffer) - at))
            buffer = buffer[at:] + chunk
            at = 0
            more = bool(chunk)
            continue
        require(isinstance(row, dict), f'{place} is not a JSON object. Each row must be one, such as {{"text": "…"}}.')
        require(end - at <= MAX_ROW_CHARACTERS, f"{place} {TOO_LONG}")
        require(not too_deep(row), f"{place} is nested deeper than the limit of {MAX_NESTING}.")
        _require_text(buffer[at:end], place)
        line = line + buffer.count("\n", at, end)
        at = end
        inner = next(iter(row.values())) if len(row) == 1 and next(iter(row)) in _WRAPPERS else None
        wraps = isinstance(inner, list) and all(isinstance(item, dict) for item in inner)
        yield from ((place, item) for item in (inner if wraps and inner else [row]))


def _json_fault(error: ValueError, found: str) -> str:
    """The parser's own words say what it expected, and not what the writer did."""
    reason = str(getattr(error, "msg", error))
    if found.startswith(("//", "/*", "#", "``")):
        return "it has a comment or a code fence. Remove that"
    if found.startswith(("}", "]")) and reason.startswith(("Expecting property", "Expecting value")):
        return f"{reason} before '{found[0]}'. Remove any trailing comma"
    return brief(reason, 80)


def too_deep(value: Any) -> bool:
    """Whether lists and objects are nested beyond the limit."""
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def structured(cell: Any) -> Any:
    """A list or an object that a table had to store as JSON text. Anything else is returned as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            return cell
        require(not too_deep(value), f"a cell is nested deeper than the limit of {MAX_NESTING}.")
        return value
    return cell
