"""Stream the rows of JSON, JSON Lines, CSV, Parquet, Arrow and workbook files, each with its place."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Json

from .archives import WORKBOOKS
from .dialect import Dialect, find_dialect
from .files import ARROW_FILES, PARQUET_FILES, TEXT_TABLES, FileOptions, column_key, file_encoding, opened
from .sources import ending
from .workbooks import cell_text, read_sheet

Record = tuple[str, Json]  # a place, and a row
MAX_ROW_CHARACTERS = 1 << 24
MAX_WITH_PICTURES = 1 << 27  # the characters of a row, with those of its pictures in base64
MAX_NESTING = 64
TOO_LONG = "is over the limit of 16 Mi characters for a row."
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING}."
_CHUNK = 1 << 20
_BYTES_AT_ONCE = 4 << 20  # of the rows of a table, which may have pictures in them
_ROWS_AT_ONCE = 256
# A data URL's content, or how a PNG, JPEG, GIF, WebP, TIFF or BMP file starts.
_BASE64_PICTURE = re.compile(r"(?:;base64,|iVBORw0KGgo|/9j\\?/|R0lGOD|UklGR|SUkqA|TU0AK|\bQk[0-3])[A-Za-z0-9+/=\\]+")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that the encoding lacks
WRAPPERS = ("data", "rows", "records", "examples", "items")  # the key of an object that only holds the list of rows
_ARRAY_OF_VALUES = re.compile(r'\[\s*[-\d"]')
_LOOK_AHEAD = 100
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


class Struct(dict[str, Any]):
    """An object from an Arrow column, which has the keys of all the others in that column, padded with null."""


def read_records(file: Path, names: Collection[str], options: FileOptions) -> Iterator[Record]:
    """Yield a file's rows, all in memory only for a workbook. A table's header is recognised by the columns `names`."""
    if ending(file) in WORKBOOKS:
        sheet = read_sheet(file, options.warnings, names)
        rows = ((f"{file}, row {number}", [*map(cell_text, row)]) for number, row in enumerate(sheet.rows, 1))
        yield from _named_cells(islice(rows, sheet.dialect.skip + 1, None), sheet.dialect.header, names)
    elif ending(file) in ARROW_FILES:
        with opened(file) as stream:
            yield from _arrow_rows(file, stream)
    elif ending(file) in TEXT_TABLES:
        encoding = file_encoding(file, options)
        dialect = find_dialect(file, encoding, names)
        with opened(file) as stream:
            text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
            yield from _named_cells(_csv_rows(file, text, dialect), dialect.header, names)
    else:
        yield from json_rows(file, options)


def json_rows(file: Path, options: FileOptions, *, arrays: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a JSON or JSON Lines file. They are objects or, if `arrays` allows it, arrays."""
    encoding = file_encoding(file, options)
    with opened(file) as stream:
        yield from _JsonReader(file, io.TextIOWrapper(stream, encoding, "surrogateescape"), arrays).rows()


def structured(cell: object) -> Any:
    """Parse a list or an object that a table had to store as JSON text. Any other cell is returned as it is."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        return cell
    require(not _is_too_deep(value), f"a cell {_TOO_DEEP}")
    return value


def unpadded(value: Any, *, every_object: bool = False) -> Any:
    """Remove the nulls from each `Struct` within a value, or from every object."""
    if isinstance(value, list):
        return [unpadded(item, every_object=every_object) for item in value]
    if not isinstance(value, dict):
        return value
    is_padded = every_object or isinstance(value, Struct)
    kept = {key: item for key, item in value.items() if item is not None or not is_padded}
    return {key: unpadded(item, every_object=every_object) for key, item in kept.items()}


def _require_row_size(text: str, place: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        require(len(text) <= MAX_WITH_PICTURES, f"{place} is over the limit of 128 Mi characters with its pictures.")
        require(len(_BASE64_PICTURE.sub("", text)) <= MAX_ROW_CHARACTERS, f"{place} {TOO_LONG}")


def _require_decoded(text: str, place: str) -> None:
    is_decoded = text.isascii() or not _UNDECODED.search(text)
    require(is_decoded, f"{place} mixes two encodings. Save the file as UTF-8, or set data.encoding.")


# Parquet and Arrow


def arrow_table(file: Path, stream: IO[bytes]) -> pa.Table:
    """Read all of a Parquet, Feather or Arrow file."""
    if ending(file) in PARQUET_FILES:
        return pyarrow.parquet.read_table(stream)
    return _ipc_reader(stream).read_all()


def rows_of(batch: pa.RecordBatch | pa.Table) -> Iterator[Json]:
    """Turn Arrow rows into plain values. Maps and cells of the JSON type become objects, and structs `Struct`s."""
    step = _rows_at_once(batch.num_rows, batch.nbytes)
    for start in range(0, batch.num_rows, step):
        yield from _plain_rows(batch.slice(start, step))


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE * rows // max(1, size)))


def _plain_rows(batch: pa.RecordBatch | pa.Table) -> list[Json]:
    rows: list[Json] = batch.to_pylist()
    for field in batch.schema:
        if pa.types.is_nested(field.type) or isinstance(field.type, pa.JsonType):
            for row in rows:
                row[field.name] = _plain(row[field.name], field.type)
    return rows


def _plain(value: Any, kind: pa.DataType) -> object:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return structured(value) if value.lstrip().startswith(("[", "{")) else json.loads(value)
    if pa.types.is_struct(kind):
        return Struct({field.name: _plain(value[field.name], field.type) for field in kind})
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and pa.types.is_nested(kind):
        return [_plain(item, kind.value_type) for item in value]
    return value


def _arrow_rows(file: Path, stream: IO[bytes]) -> Iterator[Record]:
    rows = (row for batch in _arrow_batches(file, stream) for row in rows_of(batch))
    for number, row in enumerate(rows, 1):
        yield f"{file}, row {number}", row


def _arrow_batches(file: Path, stream: IO[bytes]) -> Iterable[pa.RecordBatch]:
    if ending(file) in PARQUET_FILES:
        parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=_CHUNK, pre_buffer=False)
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            step = _rows_at_once(group.num_rows, group.total_byte_size)
            yield from parquet.iter_batches(step, [number], use_threads=False)
        return
    reader = _ipc_reader(stream)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from reader


def _ipc_reader(stream: IO[bytes]) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    """Open either form of Arrow. Feather is its file form, and `datasets` writes its stream form."""
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    return pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)


# CSV and sheets


def _named_cells(rows: Iterable[tuple[str, list[str]]], header: list[str], names: Collection[str]) -> Iterator[Record]:
    """Name the cells of the rows that are not blank. All stay text: `007` and `NA` are prompts like any other."""
    keys = list(map(column_key, header))
    repeated = [key for key in dict.fromkeys(map(column_key, names)) if keys.count(key) > 1]
    for place, cells in rows:
        if not any(cell.strip() for cell in cells):
            continue
        require(not any(cells[len(header) :]), f"{place} has more cells than the header. Quote text that holds commas.")
        _require_decoded("".join(cells), place)
        for name in repeated:
            are_alike = len({cell for key, cell in zip(keys, cells, strict=False) if key == name}) <= 1
            require(are_alike, f"{place} has two different cells under the name '{name}'. Rename one column.")
        yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def _csv_rows(file: Path, text: IO[str], dialect: Dialect) -> Iterator[tuple[str, list[str]]]:
    """Yield the cells of each row below the header, with its place."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_WITH_PICTURES))
    line = 1  # where the current row starts
    row_lines: list[str] = []
    unchecked = 0  # how many of their characters have come since their size was last checked

    def next_line() -> str:
        nonlocal unchecked
        start = len(row_lines)
        while part := text.readline(_CHUNK):
            row_lines.append(part)
            unchecked += len(part)
            if unchecked > MAX_ROW_CHARACTERS:
                _require_row_size("".join(row_lines), f"{file}, line {line}")
                unchecked = 0
            if len(part) < _CHUNK or part.endswith("\n"):
                break
        return "".join(row_lines[start:])

    spaced = any(name.startswith(" ") for name in dialect.header[1:])  # otherwise a leading space is part of the text
    reader = csv.reader(iter(next_line, ""), delimiter=dialect.delimiter, strict=True, skipinitialspace=spaced)
    try:
        for cells in reader:
            if line > dialect.skip + 1:
                yield f"{file}, line {line}", cells
            line = reader.line_num + 1
            row_lines.clear()
            unchecked = 0
    except csv.Error as error:
        raise UsageError(f"{file}, line {line} is not valid CSV: {error}.") from error


# JSON


class _JsonReader:
    """Reads objects one after another, whether or not each has a line to itself, and within an array or not."""

    def __init__(self, file: Path, text: IO[str], arrays: bool) -> None:
        self._file = file
        self._arrays = arrays  # whether a row may be an array too
        self._text = text
        self._decode = json.JSONDecoder().raw_decode
        self._buffer = ""
        self._position = 0  # within the buffer
        self._line = 1  # of that position, within the file
        self._has_more = True

    def rows(self) -> Iterator[tuple[str, Any]]:
        """Yield every row of the file."""
        in_array = False
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            assert gap is not None
            self._advance(gap.end())
            place = f"{self._file}, line {self._line}"
            if self._has_more and len(self._buffer) - self._position < _LOOK_AHEAD:
                self._read_more(place)
                continue
            is_row = self._arrays and _ARRAY_OF_VALUES.match(self._buffer, self._position)
            if self._buffer.startswith("]" if in_array else "[", self._position) and not is_row:
                in_array = not in_array
                self._position += 1
                continue
            if self._position == len(self._buffer) and not self._has_more:
                require(not in_array, f"{self._file} ends before its JSON array does. Was it cut off?")
                return
            found = self._next_object(place)
            if found is None:
                self._read_more(place)
                continue
            for row in _unwrapped(found) if isinstance(found, dict) else [found]:
                yield place, row

    def _next_object(self, place: str) -> Json | list[object] | None:
        """Decode and check the object at the current position. Return None if the buffer ends before it does."""
        buffer = self._buffer
        start = self._position
        try:
            value, end = self._decode(buffer, start)
        except RecursionError:
            raise UsageError(f"{place} {_TOO_DEEP}") from None
        except ValueError as error:
            wrong = getattr(error, "pos", start)
            # No JSON token spans lines, so only an error in the buffer's last line can be for want of more text.
            if self._has_more and buffer.find("\n", wrong) < 0:
                return None
            raise UsageError(f"{place} is not valid JSON: {_json_fault(error, buffer[wrong : wrong + 2])}.") from None
        if not isinstance(value, dict | list) or (isinstance(value, list) and not self._arrays):
            raise UsageError(f'{place} is not a JSON object. Each row must be one, such as {{"text": "…"}}.')
        _require_row_size(buffer[start:end], place)
        require(not _is_too_deep(value), f"{place} {_TOO_DEEP}")
        _require_decoded(buffer[start:end], place)
        self._advance(end)
        return value

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self, place: str) -> None:
        """Drop what is used up, and double the rest up to the limit, so that a long row is parsed only a few times."""
        rest = self._buffer[self._position :]
        _require_row_size(rest, place)
        chunk = self._text.read(max(_CHUNK, min(len(rest), MAX_WITH_PICTURES - len(rest))))
        self._buffer = rest + chunk
        self._position = 0
        self._has_more = bool(chunk)


def _unwrapped(value: Json) -> list[Json]:
    """Return the rows within an object such as `{"data": [...]}`. Any other object is itself a row."""
    if len(value) == 1:
        ((key, inner),) = value.items()
        if key in WRAPPERS and isinstance(inner, list) and inner and all(isinstance(item, dict) for item in inner):
            return inner
    return [value]


def _json_fault(error: ValueError, found: str) -> str:
    """Say what the writer did wrong. The parser's own words say only what it expected."""
    reason = str(getattr(error, "msg", error))
    if found.startswith(("//", "/*", "#", "``")):
        return "it has a comment or a code fence. Remove that"
    if found.startswith(("}", "]")) and reason.startswith(("Expecting property", "Expecting value")):
        return f"{reason} before '{found[0]}'. Remove any trailing comma"
    return brief(reason, 80)


def _is_too_deep(value: Json | list[object]) -> bool:
    """Whether lists and objects are nested beyond the limit."""
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
