"""Read a log from a table with one row for each step."""

import re
import unicodedata
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from litpolicy.datamodules.account import Entry
from litpolicy.datamodules.readers.cells import is_mostly_numbers, read_numbers
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.splits import stated_splits
from litpolicy.datamodules.readers.tables import Table
from litpolicy.datamodules.readers.times import read_times
from litpolicy.errors import UsageError, brief, listing
from litpolicy.runtime.types import Array

from .arrays import NAMES, end_flags
from .episodes import row_ends
from .log import Log, Metadata, build_log
from .roles import Roles, unused_columns

# What a `done` column may hold in place of flags.
TERMINAL_WORDS = NAMES["terminal"]
TIMEOUT_WORDS = (*NAMES["timeout"], "time_limit")
NO_END_WORDS = ("", "0", "no", "false", "none")


@dataclass(frozen=True)
class TableSettings:
    """How to read a table's cells."""

    time_format: str | None
    exact_actions: bool
    labels: list[str] | None = None  # the action words of a trained policy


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


def log_from_table(table: Table, roles: Roles, settings: TableSettings) -> Log:
    """Order a table's rows by episode and step. A last row without an action holds the episode's final state."""
    split = stated_splits(table, roles["split"][0] if roles["split"] else None)
    final = table.frame[roles["action"]].isna().all(axis="columns").to_numpy()
    order, id_ends = _order(table, roles, split, final, settings.time_format)
    action, labels, respelt = _read_actions(table, roles["action"], final, settings)
    terminal, timeout = _ordered_flags(table, roles, order, id_ends, final[order])
    next_observation = None
    mask = None
    if roles["next_observation"]:
        next_observation = read_matrix(table, roles["next_observation"], final)[order]
    if roles["mask"]:
        mask = read_matrix(table, roles["mask"], final)[order]
    log = build_log(
        table.name,
        observation=read_matrix(table, roles["observation"])[order],
        action=action[order],
        reward=read_matrix(table, roles["reward"], final)[order],
        terminal=terminal,
        timeout=np.maximum(timeout, id_ends),
        next_observation=next_observation,
        mask=mask,
        where=lambda row: table.where(order[row]),
        metadata=Metadata(roles["observation"], roles["action"], labels),
    )
    idle = [] if roles["episode"] else roles["step"]  # steps order the rows only within an episode's id
    account = replace(log.account, partly_used=respelt, unread=[*idle, *unused_columns(table, roles)])
    return replace(log, split=split[order], account=account).without_final_rows(final[order])


def _order(table: Table, roles: Roles, split: Array, final: Array, time_format: str | None) -> tuple[Array, Array]:
    """Return the rows in order, and flag those of them that end an episode without any end flag."""
    count = len(table.frame)
    if not roles["episode"]:
        return np.arange(count), row_ends(table)
    episode_column = roles["episode"][0]
    episode, _ = pd.factorize(table.frame[episode_column].convert_dtypes(), sort=True)
    if (episode < 0).any():
        raise UsageError(f"{table.where(np.argmax(episode < 0))}: '{episode_column}' is empty.")
    step: Array
    if not roles["step"]:
        step = np.arange(count)
    elif is_mostly_numbers(table.frame[roles["step"][0]]):
        step = read_matrix(table, roles["step"])[:, 0]
    else:
        step = read_times(table, roles["step"][0], time_format)
    order = np.lexsort((step, episode, split))
    changes = (np.diff(episode[order]) != 0) | (np.diff(split[order]) != 0)
    repeated = (np.diff(step[order]) == 0) & ~changes & ~final[order[1:]]
    if repeated.any():
        at = repeated.argmax()
        raise UsageError(
            f"{table.where(order[at + 1])} repeats a step of its episode, that of {table.where(order[at])}."
        )
    return order, np.append(changes, True)


def _ordered_flags(table: Table, roles: Roles, order: Array, id_ends: Array, final: Array) -> tuple[Array, Array]:
    """Read terminals and timeouts in order, each on its episode's last row. `id_ends` and `final` are in order too."""
    count = len(order)
    before_final = np.roll(final, -1) & ~id_ends

    def on_last_row(flags: Array | None) -> Array:
        """Move a flag that stands beside the last action to the final state after it."""
        flags = np.zeros(count) if flags is None else flags.ravel()[order]
        return np.where(before_final, 0, np.maximum(flags, np.roll(flags * before_final, 1)))

    stated_terminal, stated_timeout = _read_flags(table, roles)
    terminal = on_last_row(stated_terminal)
    timeout = on_last_row(stated_timeout)
    last = id_ends
    if not roles["episode"]:
        last = id_ends | (terminal > 0) | (timeout > 0) | (np.arange(count) == count - 1)
    early_final = order[final & ~last]
    if len(early_final):
        raise UsageError(f"{table.where(early_final[0])}: the action is empty, but the episode goes on.")
    early_flag = order[((terminal == 1) | (timeout == 1)) & ~last]
    if len(early_flag):
        raise UsageError(
            f"{table.where(early_flag[0])}: an end flag is set, but its episode goes on. If the rows are not in order, "
            "name the column that orders them with data.columns.step."
        )
    return terminal, timeout


def _read_flags(table: Table, roles: Roles) -> tuple[Array | None, Array | None]:
    """Read terminals and timeouts from the words of a `done` column, or else from columns of flags."""
    if roles["done"]:
        column = roles["done"][0]
        words = table.frame[column].astype("string").fillna("").map(column_key)
        terminal = words.isin(TERMINAL_WORDS).to_numpy()
        timeout = words.isin(TIMEOUT_WORDS).to_numpy()
        if terminal.any() or timeout.any():
            unknown = ~(terminal | timeout | words.isin(NO_END_WORDS).to_numpy())
            if unknown.any():
                raise UsageError(f"{table.where(unknown.argmax())}: '{column}' must be terminal, timeout or empty.")
            return terminal, timeout

    def flags(role: str) -> Array | None:
        return read_matrix(table, roles[role], optional=np.ones(len(table.frame), bool)) if roles[role] else None

    return end_flags(flags("terminal"), flags("timeout"), flags("done"))


def _read_actions(
    table: Table, names: list[str], final: Array, settings: TableSettings
) -> tuple[Array, list[str] | None, list[Entry]]:
    """Read actions as numbers, with the words that they stand for and a count of those that were spelt otherwise.

    Words are numbered as a trained policy has them, or else sorted.
    """
    cells = table.frame[names[0]]
    acted = ~final
    if len(names) > 1 or np.isfinite(read_numbers(cells)[acted]).sum() * 2 >= acted.sum():
        return read_matrix(table, names, final), None, []
    written = cells.astype("string").str.strip()
    words = written if settings.exact_actions else written.map(_usual_spellings(written, settings.labels))
    labels = settings.labels or sorted(words.dropna().unique())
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


def _usual_spellings(words: pd.Series, labels: list[str] | None) -> dict[str, str]:
    """Map each word to the commonest way to type it, or to a policy's own."""
    counts = words.value_counts()
    commonest_last = sorted(counts.index, key=lambda word: (counts[word], word))
    usual = {_plain(word): word for word in labels or commonest_last}
    return {word: word if word in (labels or ()) else usual.get(_plain(word), word) for word in commonest_last}


def _plain(word: str) -> str:
    """Spell a word without regard to case, Unicode form, spacing or a closing period. Signs still count."""
    word = unicodedata.normalize("NFKC", word).casefold().strip("\0\u200b\ufeff")
    word = re.sub(r"(?<=[^\W\d])\.$", "", word)
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])|\s+", " ", word)
