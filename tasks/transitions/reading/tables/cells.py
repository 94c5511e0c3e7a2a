"""Read the cells of a log's table: its numbers, its actions and its propensities."""

import numpy as np
import pandas as pd

from litpolicy.data.account import Entry
from litpolicy.data.readers.cells import parse_number, read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.raw_columns import FEW_VALUES, as_text, usual_spellings
from litpolicy.tasks.transitions.reading.actions import MAX_ACTIONS

from .roles import Roles
from .settings import TableSettings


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


def _are_named(table: Table, roles: Roles, acted: Array, settings: TableSettings) -> bool:
    """Whether actions are known by their names. In a one-step log a number, such as an item's, is a name too."""
    if len(roles["action"]) > 1:
        return False
    numbers = read_numbers(table.frame[roles["action"][0]])[acted]
    are_words = bool(np.isfinite(numbers).sum() * 2 < len(numbers))
    if are_words or not settings.one_step or settings.action_type == "continuous":
        return are_words
    are_whole = not (numbers[np.isfinite(numbers)] % 1).any()
    if roles["mask"]:  # whose columns are in the order of the actions' numbers
        return not are_whole
    return are_whole or settings.action_type == "discrete" or len(np.unique(numbers)) <= FEW_VALUES


def _in_order(words: list[str]) -> list[str]:
    """Sort words, by their values if all are numbers."""
    are_numbers = np.isfinite([parse_number(word) for word in words]).all()
    return sorted(sorted(words), key=parse_number) if are_numbers else sorted(words)


def read_actions(
    table: Table, roles: Roles, final: Array, settings: TableSettings
) -> tuple[Array, list[str] | None, list[Entry]]:
    """Read actions as numbers, with the words that they stand for and a count of those that were spelt otherwise.

    Words are numbered as a trained policy has them, or else sorted.
    """
    cells = table.frame[roles["action"][0]]
    acted = ~final
    if not _are_named(table, roles, acted, settings):
        return read_matrix(table, roles["action"], final), None, []
    written = (as_text(cells) if settings.one_step else cells).astype("string").str.strip()
    words = written if settings.exact_actions else written.map(usual_spellings(written, settings.labels))
    labels = settings.labels or _in_order(list(words.dropna().unique()))
    require(
        not settings.one_step or len(labels) <= MAX_ACTIONS,
        f"{len(labels):,} actions are over the limit of {MAX_ACTIONS}. Set data.action_type or data.columns.action.",
    )
    codes = pd.Index(labels).get_indexer(pd.Index(words))
    unknown = (codes < 0) & acted
    if unknown.any():
        row = int(unknown.argmax())
        raise UsageError(f"{table.where(row)}: the action '{brief(cells.iloc[row], 40)}' is none of {listing(labels)}.")
    differs = (words != written).to_numpy(bool, na_value=False) & acted
    row = int(differs.argmax())
    reason = (
        f"their action is read in its usual spelling, as '{brief(words.iloc[row], 40)}' for "
        f"'{brief(written.iloc[row], 40)}'; data.exact_actions keeps them apart"
    )
    return codes[:, None], labels, [Entry(int(differs.sum()), reason, table.where(row))]
