"""Find a table's files, read each in its format, and join them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.data.readers.files import (
    ARROW_FILES,
    JSON_FILES,
    PLAIN_FILES,
    TABLE_FILES,
    TEXT_TABLES,
    FileOptions,
    column_key,
    opened,
    require_column_limit,
)
from litpolicy.data.readers.records import arrow_table, read_records
from litpolicy.data.readers.sources import ending, find_files
from litpolicy.errors import listing, require

from .decimals import Origin, use_decimal_points
from .delimited import read_delimited
from .header import numbered_names
from .table import Table, index_as_column, tidy

_NOTE = re.compile(r"(read_?me|licen[cs]e|copying|notice|source|note|citation|changelog|requirement)s?(\W|_|$)", re.I)


def read_table(path: str, options: FileOptions) -> Table:
    """Read every file that a path stands for, as one table. Files named after splits fill a `split` column."""
    splits = _table_files(path, options)
    parts = [_read_file(file, options) for file in splits]
    frames: list[pd.DataFrame] = []
    files = []
    for (file, split), part in zip(splits.items(), _sharing_a_header(parts), strict=True):
        frame = tidy(part, str(file), options.warnings)
        require(len(frame), f"{file} has no rows.")
        if split is not None:
            frame["split"] = split
        if frames:
            odd = sorted(set(frame.columns) ^ set(frames[0].columns))
            require(not odd, f"{file} differs from the other files of {path} in its columns: {listing(odd)}.")
        files.append((sum(map(len, frames)), _place(file)))
        frames.append(frame)
    places = np.concatenate([frame.index.to_numpy() for frame in frames])
    headers = {column_key(name): str(name).strip() for name in parts[0].columns}
    return Table(pd.concat(frames, ignore_index=True), path, files, places, headers)


def _table_files(path: str, options: FileOptions) -> dict[Path, str | None]:
    """Find a table's files. Beside other data files, .json, .txt and .dat files are taken to be notes."""
    found = find_files(path, TABLE_FILES)
    plain = [file for file in found if ending(file) in PLAIN_FILES]
    not_notes = [file for file in plain if file.name == Path(path).name or not _NOTE.match(file.name)]
    others = [file for file in found if file not in plain]
    chosen = [file for file in others if ending(file) != ".json"] or others or not_notes
    require(chosen, f"data.path: {path} holds no data file, only {listing(file.name for file in plain)}.")
    passed_over = [file for file in (*others, *not_notes) if file not in chosen]
    if passed_over:
        names = listing(file.name for file in passed_over)
        options.warnings.add(f"Beside the other data files of {path}, these are taken to be notes: {names}.")
    has_splits = any(found[file] == "train" for file in chosen)
    return {file: found[file] if has_splits else None for file in chosen}


def _sharing_a_header(parts: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Give each file that has no header the names of another one with as many columns."""
    has_header = [list(part.columns) != numbered_names(part.shape[1]) for part in parts]
    headers = {part.shape[1]: part.columns for part, named in zip(parts, has_header, strict=True) if named}
    for part, named in zip(parts, has_header, strict=True):
        if not named:
            part.columns = headers.get(part.shape[1], part.columns)
    return parts


def _place(file: Path) -> str:
    return f"{file}, row" if ending(file) in ARROW_FILES else f"{file}, line"


def _read_file(file: Path, options: FileOptions) -> pd.DataFrame:
    """Read one file into a frame whose index holds each row's place in it."""
    if ending(file) in (*TEXT_TABLES, *PLAIN_FILES):
        return read_delimited(file, options)
    frame = _read_json(file, options) if ending(file) in JSON_FILES else _read_arrow(file)
    use_decimal_points(frame, Origin(_place(file)), options)
    return frame


def _read_json(file: Path, options: FileOptions) -> pd.DataFrame:
    lines = []
    rows = []
    names: set[str] = set()
    for place, row in read_records(file, (), options):
        lines.append(int(place.rpartition(" ")[2]))
        rows.append(row)
        names.update(row)
        require_column_limit(len(names), file)
    return pd.DataFrame(rows, index=lines)


def _read_arrow(file: Path) -> pd.DataFrame:
    with opened(file) as stream:
        frame: pd.DataFrame = arrow_table(file, stream).to_pandas()
    require_column_limit(frame.shape[1], file)
    frame = index_as_column(frame)
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return frame
