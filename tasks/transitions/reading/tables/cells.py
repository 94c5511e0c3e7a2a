"""Read the cells of a log's table: its numbers, its actions and its propensities."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from litpolicy.data.account import Entry
from litpolicy.data.readers.cells import parse_number, read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import counted
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.environment import MAX_ACTIONS
from litpolicy.tasks.transitions.raw_columns import FEW_VALUES, as_text, usual_spellings

from .roles import Roles
from .settings import TableSettings


class TableActions(NamedTuple):
    """A table's actions as numbers (rows, columns), with the labels that `LogMetadata` describes.

    Attributes:
        respelt: Counts the words that were read in another spelling.
    """

    values: Array
    labels: list[str] | None
    part_labels: list[list[str] | None] | None
    respelt: list[Entry]


def read_matrix(table: Table, names: list[str], optional: Array | None = None) -> Array:
    """Read columns as (rows, names) of finite numbers. In the `optional` rows an empty cell is 0."""
    values = np.stack([read_numbers(table.frame[name]) for name in names], 1)
    if optional is not None:
        values[optional[:, None] & table.frame[names].isna().to_numpy()] = 0
    bad = np.argwhere(~np.isfinite(values))
    if len(bad):
        row, column = bad[0]
        cell = table.frame[names[column]].iloc[row]
        fault = "is empty or NaN" if pd.isna(cell) else f"is '{brief(cell, 40)}', not a finite number"
        raise UsageError(f"{table.where(row)}: '{names[column]}' {fault}.")
    return values


def read_propensities(table: Table, name: str, final: Array) -> Array:
    """Read the chance that the log gave each row's action. A `final` row has no action, and needs none."""
    values = read_matrix(table, [name], final)[:, 0]
    bad = ~((values > 0) & (values <= 1)) & ~final
    if bad.any():
        row = int(bad.argmax())
        raise UsageError(
            f"{table.where(row)}: '{name}' is {values[row]:g}, but a propensity is above 0 and at most 1. "
            f"Rows like it: {bad.sum():,}."
        )
    return values


def read_actions(table: Table, roles: Roles, final: Array, settings: TableSettings) -> TableActions:
    """Read the actions, which the `final` rows need not have. Words are numbered as trained, or else sorted."""
    names = roles["action"]
    trained = settings.trained
    if trained is not None and trained.discrete:
        count = len(trained.parts) if trained.parts else 1
        require(
            len(names) == count,
            f"{table.name} has its action in {listing(names)}, but the policy takes {counted(count, 'column')}.",
        )
    numbers = [read_numbers(table.frame[name])[~final] for name in names]
    if trained is not None:
        are_named = [settings.labels(column) is not None for column in range(len(names))]
        has_parts = trained.parts is not None
    elif len(names) == 1:
        are_named = [_are_named(numbers[0], roles, settings)]
        has_parts = False
    else:
        has_parts = _are_parts(table, names, numbers, settings)
        are_named = [has_parts and (_are_words(column) or not _are_whole(column)) for column in numbers]
    labels = [
        (settings.labels(column) or _labels(table.frame[name], settings)) if are_named[column] else None
        for column, name in enumerate(names)
    ]
    values, respelt = _read_columns(table, names, labels, final, settings, "action")
    if has_parts:
        return TableActions(values, None, labels, respelt)
    return TableActions(values, labels[0], None, respelt)


def read_candidate(
    table: Table, names: list[str], actions: TableActions, final: Array, settings: TableSettings
) -> tuple[Array, list[Entry]]:
    """Read the actions of the user's rule as the log's own were, with NaN in the `final` rows that have none."""
    is_blank = np.column_stack([as_text(table.frame[name]) == "" for name in names])
    is_unstated = final & is_blank.all(1)
    missing = np.argwhere(is_blank & ~is_unstated[:, None])
    if len(missing):
        row, column = missing[0]
        raise UsageError(
            f"{table.where(row)}: '{names[column]}' is empty, but data.columns.candidate needs the rule's action in "
            f"every row. Rows like it: {len(set(missing[:, 0])):,}."
        )
    labels = actions.part_labels or [actions.labels] * len(names)
    values, respelt = _read_columns(table, names, labels, is_unstated, settings, "candidate")
    return np.where(is_unstated[:, None], np.nan, values), respelt


def _are_words(numbers: Array) -> bool:
    return bool(np.isfinite(numbers).sum() * 2 < len(numbers))


def _are_whole(numbers: Array) -> bool:
    return not (numbers[np.isfinite(numbers)] % 1).any()


def _are_named(numbers: Array, roles: Roles, settings: TableSettings) -> bool:
    """Whether actions are known by their names. In a one-step log a number, such as an item's, is a name too."""
    if _are_words(numbers) or not settings.one_step or settings.action_type == "continuous":
        return _are_words(numbers)
    if roles["mask"]:  # whose columns are in the order of the actions' numbers
        return not _are_whole(numbers)
    return _are_whole(numbers) or settings.action_type == "discrete" or len(np.unique(numbers)) <= FEW_VALUES


def _are_parts(table: Table, names: list[str], numbers: list[Array], settings: TableSettings) -> bool:
    """Whether several columns are the parts of a discrete action. Beside words, a few fractions are choices too."""
    if settings.action_type != "auto":
        return settings.action_type == "discrete"
    if not any(map(_are_words, numbers)):
        return all(map(_are_whole, numbers))
    for name, column in zip(names, numbers, strict=True):
        require(
            _are_words(column) or _are_whole(column) or len(np.unique(column)) <= FEW_VALUES,
            f"{table.name}: the action has words, and amounts in '{name}'. Its parts must all be discrete, or all be "
            "numbers. Round the amounts to a few levels, or choose the columns with data.columns.action.",
        )
    return True


def _read_columns(
    table: Table, names: list[str], labels: list[list[str] | None], final: Array, settings: TableSettings, role: str
) -> tuple[Array, list[Entry]]:
    """Read each column as numbers, or as indices into its labels, and count the words that were spelt otherwise."""
    columns = []
    respelt = []
    for name, known in zip(names, labels, strict=True):
        if known is None:
            columns.append(read_matrix(table, [name], final)[:, 0])
        else:
            codes, entry = _read_words(table, name, known, ~final, settings, role)
            columns.append(codes)
            respelt.append(entry)
    return np.column_stack(columns), respelt


def _spellings(cells: pd.Series, labels: list[str] | None, settings: TableSettings) -> tuple[pd.Series, pd.Series]:
    """Return words as they are written and as they are read: as some labels spell them, or else as most rows do."""
    text = as_text(cells)
    written = text.astype("string").mask(text == "")
    return written, written if settings.exact_actions else written.map(usual_spellings(written, labels))


def _labels(cells: pd.Series, settings: TableSettings) -> list[str]:
    """List a column's words, sorted by their values if all are numbers."""
    words = sorted(_spellings(cells, None, settings)[1].dropna().unique())
    require(
        not settings.one_step or len(words) <= MAX_ACTIONS,
        f"{len(words):,} actions are over the limit of {MAX_ACTIONS}. Set data.action_type or data.columns.action.",
    )
    are_numbers = np.isfinite([parse_number(word) for word in words]).all()
    return sorted(words, key=parse_number) if are_numbers else words


def _read_words(
    table: Table, name: str, labels: list[str], acted: Array, settings: TableSettings, role: str
) -> tuple[Array, Entry]:
    written, words = _spellings(table.frame[name], labels, settings)
    codes = pd.Index(labels).get_indexer(pd.Index(words))
    unknown = (codes < 0) & acted
    if unknown.any():
        row = int(unknown.argmax())
        require(not pd.isna(written.iloc[row]), f"{table.where(row)}: '{name}' is empty.")
        remedy = " The log cannot show what it earns." if role == "candidate" else ""
        raise UsageError(
            f"{table.where(row)}: the {role} '{brief(written.iloc[row], 40)}' is none of {listing(labels)}.{remedy}"
        )
    differs = (words != written).to_numpy(bool, na_value=False) & acted
    row = int(differs.argmax())
    reason = (
        f"their {role} is read in its usual spelling, as '{brief(words.iloc[row], 40)}' for "
        f"'{brief(written.iloc[row], 40)}'; data.exact_actions keeps them apart"
    )
    return codes, Entry(int(differs.sum()), reason, table.where(row))
