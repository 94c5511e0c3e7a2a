"""Find a table's files, read each in its format, and join them."""

from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.data.readers.archives import WORKBOOKS, as_unpacked
from litpolicy.data.readers.files import (
    ARROW_FILES,
    JSON_FILES,
    PLAIN_FILES,
    TABLE_FILES,
    FileOptions,
    opened,
    require_column_limit,
)
from litpolicy.data.readers.records import arrow_table
from litpolicy.data.readers.sources import NOTE, ending, find_files
from litpolicy.data.readers.workbooks import read_sheet
from litpolicy.errors import listing, require

from .decimals import Origin, use_decimal_points
from .delimited import read_cells, read_delimited
from .header import numbered_names
from .json_tables import read_json
from .table import Table, index_as_column, keys_of, tidy


def read_table(path: str, options: FileOptions) -> Table:
    """Read every file that a path stands for, as one table. Files named after splits fill a `split` column."""
    splits = _table_files(path, options)
    parts, labels = zip(*(_read_file(file, options) for file in splits), strict=True)
    frames: list[pd.DataFrame] = []
    files = []
    for (file, split), part, label in zip(splits.items(), _sharing_a_header(list(parts)), labels, strict=True):
        frame = tidy(part, str(file), options)
        require(len(frame), f"{file} has no rows.")
        if split is not None:
            frame["split"] = split
        if frames:
            odd = sorted(set(frame.columns) ^ set(frames[0].columns))
            require(not odd, f"{file} differs from the other files of {path} in its columns: {listing(odd)}.")
        files.append((sum(map(len, frames)), label))
        frames.append(frame)
    places = np.concatenate([frame.index.to_numpy() for frame in frames])
    names = parts[0].columns
    headers = {key: str(name).strip() for key, name in zip(keys_of(names, options), names, strict=True)}
    return Table(pd.concat(frames, ignore_index=True), path, files, places, headers)


def _table_files(path: str, options: FileOptions) -> dict[Path, str | None]:
    """Find a table's files. Beside other data files, .json, .txt and .dat files are taken to be notes."""
    found = find_files(path, TABLE_FILES, options.warnings)
    plain = [file for file in found if ending(file) in PLAIN_FILES]
    not_notes = [file for file in plain if file.name == Path(path).name or not NOTE.match(as_unpacked(file).name)]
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


def _read_file(file: Path, options: FileOptions) -> tuple[pd.DataFrame, str]:
    """Read one file into a frame, and the start of a row's place, which the frame's index completes."""
    if ending(file) in JSON_FILES:
        return read_json(file, options)
    if ending(file) in WORKBOOKS:
        sheet = read_sheet(file, options.warnings)
        return read_cells(sheet.rows, sheet.dialect, file, options), f"{file}, row"
    if ending(file) in ARROW_FILES:
        frame = _read_arrow(file)
        use_decimal_points(frame, Origin(f"{file}, row"), options)
        return frame, f"{file}, row"
    return read_delimited(file, options), f"{file}, line"


def _read_arrow(file: Path) -> pd.DataFrame:
    with opened(file) as stream:
        frame: pd.DataFrame = arrow_table(file, stream).to_pandas()
    require_column_limit(frame.shape[1], file)
    frame = index_as_column(frame)
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return frame
