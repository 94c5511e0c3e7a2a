"""Read one sheet of a workbook with calamine, as the cells that its CSV file would have.

calamine is called directly, since pandas' `read_excel` turns the errors in cells into blanks.
"""

import html
import io
import posixpath
import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings

from .archives import WORKBOOKS, PartPath, require_unpacked_size, split_part
from .dialect import Dialect, find_cells_header
from .files import column_key, opened

MAX_CELLS = 20_000_000
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c\b[^>]*? r="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>(?!</)')
_FORMULA_CELL = re.compile(
    rb"<(?:\w+:)?c\b([^>]*)>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*</[^>]*>)\s*(?:<(?:\w+:)?v\b[^>]*>([^<]*))?"
)
_BARE_FORMULA = re.compile(r'<table:table-cell (?![^>]*value-type)[^>]*?table:formula="(?:of:)?([^"]*)"[^>]*/>')


@dataclass(frozen=True)
class Sheet:
    """A sheet's rows from its first on, without its empty columns. A blank cell, or one with an error, is None."""

    rows: list[list[object]]
    dialect: Dialect


class _Survey(NamedTuple):
    """What calamine does not tell of a sheet, or only once it has filled the memory with blanks."""

    last_row: int = 0
    last_column: int = 0
    uncalculated: tuple[str, ...] = ()  # the cells whose formula has no stored result


def read_sheet(file: Path, warnings: Warnings, names: Collection[str] = ()) -> Sheet:
    """Read the sheet that a path names, or else the only one with data.

    `names` are columns by which the header is recognised, and which must hold no error.
    """
    path, wanted = split_part(file, WORKBOOKS)
    workbook = PartPath(path)
    with opened(workbook) as stream:
        content = io.BytesIO(stream.read())
        try:
            surveys = _surveys(content, workbook)
            content.seek(0)
            with CalamineWorkbook.from_filelike(content) as book:
                sheet = _named(book, wanted, surveys, workbook) if wanted else _only(book, surveys, workbook, warnings)
        except (CalamineError, ElementTree.ParseError, KeyError, RuntimeError) as error:
            raise UsageError(
                f"{workbook} cannot be read as a workbook: {brief(error, 100)}. Save it anew as .xlsx or CSV, without "
                "a password."
            ) from error
    uncalculated = surveys.get(sheet.name, _Survey()).uncalculated
    require(
        not uncalculated,
        f"{file} has formulas that were never calculated: {listing(uncalculated, 4)}. Open the workbook in a "
        "spreadsheet program, and save it again.",
    )
    return _cells(sheet, file, warnings, names)


def cell_text(cell: object) -> str:
    """Write a cell as a spreadsheet shows it without a format. Dates are ISO 8601."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**63 else f"{cell:.15g}"
    return "" if cell is None else str(cell)


# Choosing the sheet


def _named(book: CalamineWorkbook, wanted: str, surveys: dict[str, _Survey], file: Path) -> CalamineSheet:
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    require(alike, f"{file} has no sheet '{brief(wanted, 40)}'. It has: {listing(names)}.")
    return _load(book, wanted if wanted in alike else alike[0], surveys, file)


def _only(book: CalamineWorkbook, surveys: dict[str, _Survey], file: Path, warnings: Warnings) -> CalamineSheet:
    """Find the one sheet of data. Beside it, a hidden sheet, a single row and a shorter single column are notes."""
    listed = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    hidden = [sheet.name for sheet in listed if sheet.visible != SheetVisibleEnum.Visible]
    sheets = [_load(book, sheet.name, surveys, file) for sheet in listed if sheet.name not in hidden]
    heights = {sheet.name: max(sheet.height, len(surveys.get(sheet.name, _Survey()).uncalculated)) for sheet in sheets}
    filled = [sheet for sheet in sheets if heights[sheet.name]]
    require(filled, f"{file} is empty." if not hidden else f"{file} has only hidden sheets: {listing(hidden)}.")
    longest_table = max((heights[sheet.name] for sheet in filled if sheet.width > 1), default=0)
    data = [sheet for sheet in filled if heights[sheet.name] > 1] or filled
    data = [sheet for sheet in data if sheet.width > 1 or heights[sheet.name] >= longest_table]
    require(
        len(data) == 1,
        f"{file} has several sheets of data: {listing(sheet.name for sheet in data)}. Choose one after a colon, as in "
        f"--data.path '{file}:{brief(data[0].name, 40)}'.",
    )
    others = [*(sheet.name for sheet in filled if sheet is not data[0]), *hidden]
    if others:
        warnings.add(f"Of {file}, the sheet {listing([data[0].name])} is read, and not {listing(others)}.")
    return data[0]


def _load(book: CalamineWorkbook, name: str, surveys: dict[str, _Survey], file: Path) -> CalamineSheet:
    survey = surveys.get(name, _Survey())
    _require_extent(survey.last_row, survey.last_column, name, file)
    sheet = book.get_sheet_by_name(name, load_merged_cells=file.suffix.lower() != ".ods")
    last_row, last_column = sheet.end or (0, 0)
    _require_extent(last_row + 1, last_column + 1, name, file)
    return sheet


def _require_extent(rows: int, columns: int, name: str, file: Path) -> None:
    require(
        rows * columns <= MAX_CELLS,
        f"{file}: the sheet '{brief(name, 40)}' reaches to row {rows:,} and column {_letters(columns)}, which is over "
        f"the limit of {MAX_CELLS:,} cells. Delete any stray cells, or save it as CSV.",
    )


# Its cells


def _cells(sheet: CalamineSheet, file: Path, warnings: Warnings, names: Collection[str]) -> Sheet:
    grid: list[list[object]] = [
        [*row] for row in sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    ]
    used = [column for column, cells in enumerate(zip(*grid, strict=True)) if any(c not in (None, "") for c in cells)]
    dialect = find_cells_header(([cell_text(row[column]) for column in used] for row in grid), file, names)
    for (top, left), (bottom, right) in _merged_ranges(sheet):
        if left == right and left in used and dialect.skip < top < len(grid):  # one value for several rows
            for row in grid[top + 1 : bottom + 1]:
                row[left] = grid[top][left]

    keys = {column_key(name) for name in names}
    needed = {column for column, name in zip(used, dialect.header, strict=True) if column_key(name) in keys}
    errors = []
    for number, row in enumerate(grid, 1):
        for column, cell in enumerate(row):
            if isinstance(cell, CellError):
                errors.append(f"{_letters(column + 1)}{number} ({cell.value})")
                require(column not in needed or number <= dialect.skip, f"{file}: cell {errors[-1]} holds an error.")
                row[column] = None
    if errors:
        warnings.add(f"{file} has errors in cells, which are read as empty: {listing(errors, 4)}.")
    return Sheet([[row[column] for column in used] for row in grid], dialect)


def _merged_ranges(sheet: CalamineSheet) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    try:
        return sheet.merged_cell_ranges
    except CalamineError:  # those of an .ods file are not read
        return []


def _letters(column: int) -> str:
    """Name a column, counted from 1, as a spreadsheet does."""
    before, last = divmod(column - 1, 26)
    return _letters(before) + chr(ord("A") + last) if column > 0 else ""


# The XML of .xlsx and .ods files


def _surveys(content: io.BytesIO, file: Path) -> dict[str, _Survey]:
    """Check a zipped workbook's size and, if it is of XML sheets, survey each."""
    if not content.getvalue().startswith(b"PK"):
        return {}
    with zipfile.ZipFile(content) as archive:
        require_unpacked_size(sum(entry.file_size for entry in archive.infolist()), file)
        parts = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        if "content.xml" in parts:
            return _open_document_surveys(archive.read(parts["content.xml"]).decode(errors="replace"))
        if "xl/workbook.xml" not in parts:
            return {}
        book = ElementTree.fromstring(archive.read(parts["xl/workbook.xml"]))
        links = ElementTree.fromstring(archive.read(parts["xl/_rels/workbook.xml.rels"]))
        targets = {link.get("Id"): posixpath.join("/xl", link.get("Target", "")) for link in links}
        is_stale = any(entry.get("fullCalcOnLoad") in ("1", "true") for entry in book.iterfind("{*}calcPr"))
        surveys = {}
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            part = parts.get(posixpath.normpath(targets.get(link, "/")).lstrip("/").lower())
            if part is not None:
                surveys[sheet.get("name", "")] = _survey(archive.read(part), is_stale)
    return surveys


def _open_document_surveys(xml: str) -> dict[str, _Survey]:
    """Find the formulas without a result in an .ods file. Its cells have no names, so each is known by its text."""
    _, *sheets = re.split(r'<table:table [^>]*?table:name="([^"]*)"', xml)
    return {
        html.unescape(name): _Survey(uncalculated=tuple(map(html.unescape, _BARE_FORMULA.findall(cells))))
        for name, cells in zip(sheets[::2], sheets[1::2], strict=True)
    }


def _survey(xml: bytes, is_stale: bool) -> _Survey:
    """Survey a sheet. In a workbook that asks to be calculated anew, results that are all 0 only stand in."""
    columns = set()
    last_row = 0
    for cell in _FILLED_CELL.finditer(xml):
        columns.add(cell[1])
        last_row = max(last_row, int(cell[2]))
    numbers = (sum((letter - 64) * 26**place for place, letter in enumerate(name[::-1])) for name in columns)
    formulas = _FORMULA_CELL.findall(xml)
    if not is_stale or any(result.strip() not in (b"", b"0") for _, result in formulas):
        formulas = [(cell, result) for cell, result in formulas if not result.strip() and b't="str"' not in cell]
    places = (re.search(rb' r="(\w+)"', cell) for cell, _ in formulas)
    return _Survey(last_row, max(numbers, default=0), tuple(found[1].decode() if found else "?" for found in places))
