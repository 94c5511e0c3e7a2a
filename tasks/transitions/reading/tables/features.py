"""Choose which raw columns a policy may see, and whether each holds numbers or categories."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from litpolicy.data.account import Entry
from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.data.splits import TRAIN
from litpolicy.errors import brief, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import LARGEST, Log
from litpolicy.tasks.transitions.raw_columns import (
    FEW_VALUES,
    MAX_CATEGORIES,
    CategoryColumn,
    NumberColumn,
    RawColumn,
    as_categories,
    as_usual_categories,
)

from .dates import holds_numbered_dates, holds_written_dates
from .leaks import check_columns
from .roles import END_FLAGS, ONE_COLUMN, Roles, is_named_as_outcome, unused_columns
from .settings import TableSettings

MANY_ROWS = 1000  # among which measured whole numbers would repeat
_IDENTIFIER = re.compile(r"(.*_)?(id|uuid|guid|key|code|zip|postcode)|(user|customer|order|session|client|row)id")


def choose_columns(table: Table, roles: Roles, log: Log, rows: Array, settings: TableSettings) -> list[RawColumn]:
    """Encode the columns that are named as observations, or else all without a role that a policy can learn from.

    Args:
        log: The table's log, still without observations.
        rows: The table's row for each row of that log.
    """
    is_training = settings.splits_of(log) == TRAIN
    require(is_training.any(), "No episode is left to train on. Lower data.val_fraction or add data.")
    frame = table.frame.iloc[rows[is_training]]
    names = roles["observation"] or _usable_columns(table, roles, frame, log, is_training, settings)
    columns = [
        NumberColumn.of(name, frame[name])
        if _holds_numbers(name, frame[name])
        else CategoryColumn.of(name, frame[name], exact=settings.exact_categories)
        for name in names
    ]
    if settings.one_step:
        check_columns(table, roles, columns, log, np.flatnonzero(is_training), settings)
    return columns


def _usable_columns(
    table: Table, roles: Roles, frame: pd.DataFrame, log: Log, is_training: Array, settings: TableSettings
) -> list[str]:
    """List the columns without a role that a policy can learn from, judged by the training rows in `frame`."""
    action = log.choices(is_training)
    columns = []
    left_out = [f"{brief(name, 40)} (an identifier)" for name in roles["id"]]
    for name in unused_columns(table, roles):
        reason = _reason_to_leave_out(name, frame[name])
        if reason is None and settings.one_step and _reveals_reward(frame[name], action, log.reward[is_training]):
            reason = "it gives the reward away"
        if reason is None:
            columns.append(name)
        else:
            left_out.append(f"{brief(name, 40)} ({reason})")
    notice = f"These columns are left out of the observations: {', '.join(left_out)}. " if left_out else ""
    require(columns, f"{table.name} has nothing to observe. {notice}Name the columns with data.columns.observation.")
    if left_out:
        settings.warnings.add(f"{notice}To choose otherwise, list the observations in data.columns.observation.")
    return columns


def _holds_numbers(name: str, training_cells: pd.Series) -> bool:
    """Whether a column is read as numbers, which it is unless it holds words or is named as a code is."""
    is_number = np.abs(read_numbers(training_cells)) < LARGEST
    if not is_number.any() or _IDENTIFIER.fullmatch(name):
        return False
    words = as_usual_categories(training_cells[~is_number])
    word_count = int((words != "").sum())
    has_strays = word_count < is_number.sum() and training_cells[is_number].nunique() > FEW_VALUES
    return bool(not word_count or has_strays)


def _reason_to_leave_out(name: str, training_cells: pd.Series) -> str | None:
    """Say what a column is, if nothing that holds for new rows could be learned from it."""
    if is_named_as_outcome(name):
        return "named as an outcome"
    if any(name in ONE_COLUMN[role] for role in END_FLAGS):
        return "an end flag"
    text = as_usual_categories(training_cells)
    cells = training_cells[text != ""]
    text = text[text != ""]
    if text.empty:
        return "empty"
    if name in ONE_COLUMN["step"] or holds_written_dates(text) or holds_numbered_dates(name, cells):
        return "a time"
    distinct = text.nunique()
    is_mostly_distinct = distinct > max(FEW_VALUES, len(text) / 2)
    if not _holds_numbers(name, cells):
        is_identifier = is_mostly_distinct or (distinct > MAX_CATEGORIES and bool(_IDENTIFIER.fullmatch(name)))
    else:
        is_identifier = is_mostly_distinct and distinct == len(text) and _are_serial(read_numbers(cells))
    return "an identifier" if is_identifier else None


def _are_serial(distinct: Array) -> bool:
    """Whether numbers that all differ were handed out, and not measured."""
    if (distinct % 1 != 0).any():
        return False
    return len(distinct) >= MANY_ROWS or bool((np.diff(distinct) > 0).all() or np.ptp(distinct) < 2 * len(distinct))


def _reveals_reward(cells: pd.Series, action: Array, reward: Array) -> bool:
    """Whether a column tells the reward, and in the same way for every action, as only an outcome can."""
    if len(reward) < 5 * FEW_VALUES or not np.ptp(reward):
        return False
    values = read_numbers(cells)
    if np.isfinite(values).all() and _is_reward_less_a_cost(values, action, reward):
        return True
    text = as_usual_categories(cells)
    is_usual = (text == text.mode()[0]).to_numpy()
    return _is_switch(is_usual, action, reward) or _is_switch(~is_usual, action, reward)


def _is_reward_less_a_cost(values: Array, action: Array, reward: Array) -> bool:
    """Whether the reward is a multiple of some numbers, plus a constant for each action."""
    frame = pd.DataFrame({"values": values, "reward": reward})
    x, y = (frame - frame.groupby(action).transform("mean")).to_numpy().T
    return bool((x @ y) ** 2 > 0.999 * (x @ x) * (y @ y) > 0)


def _is_switch(is_off: Array, action: Array, reward: Array) -> bool:
    """Whether each action has one fixed reward where a flag is off, and always a higher one where it is on."""
    if min(is_off.sum(), (~is_off).sum()) < FEW_VALUES:
        return False
    off = pd.Series(reward[is_off]).groupby(action[is_off])
    fixed = off.max().reindex(action[~is_off]).to_numpy()
    return bool((off.nunique() == 1).all() and (reward[~is_off] > fixed).mean() > 0.99)


def unknown_cells(table: Table, columns: Sequence[RawColumn], rows: Array) -> list[Entry]:
    """Count, among some rows of a table, the cells of each column that are not read as they stand."""
    entries = []
    for column in columns:
        cells = table.frame[column.name].iloc[rows]
        if isinstance(column, NumberColumn):
            cases = [(column.unknown(cells), "is no number", "as blank")]
        else:
            cases = [
                (column.unknown(cells), "is rare or new", "as an average category"),
                (
                    column.respelt(cells),
                    "has another spelling",
                    "as the usual one, unless data.exact_categories is set",
                ),
            ]
        for flags, fault, reading in cases:
            if flags.any():
                first = int(rows[flags].min())
                example = brief(as_categories(table.frame[column.name].iloc[[first]]).iloc[0], 40)
                reason = f"their '{column.name}' {fault}, as '{example}', and is read {reading}"
                entries.append(Entry(int(flags.sum()), reason, table.where(first)))
    return entries
