"""Ask about the columns of a one-step log that may have been recorded after the decision.

Such a column depends on the action, but so does one that the logging policy looked at. The first must be left out,
and the second must stay. Logged propensities tell them apart, since they explain only the second. Without them, a
column is in doubt if it depends on the action and also bears one of the marks of an outcome.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from litpolicy.data.readers.cells import read_numbers
from litpolicy.data.readers.tables import Table
from litpolicy.errors import brief, listing, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.estimation.one_step.dependence import DependenceTests, kinds_of_numbers
from litpolicy.tasks.transitions.log import Log
from litpolicy.tasks.transitions.raw_columns import FEW_VALUES, NumberColumn, RawColumn, as_usual_categories

from .roles import Roles
from .settings import TableSettings

MAX_ROWS = 200_000  # that are tested
FALSE_ALARMS = 1e-3  # the chance that any of a log's columns seems to depend on the action by luck
FALSE_ALARMS_IF_MARKED = 1e-2  # the same for one column that looks like an outcome anyway
CONTINUOUS_LEVELS = 3
_NOTHING = ("", "0", "no", "false", "none")
_EVENT = re.compile(
    r"(.*_)?(visit|visited|open|opened|viewed|clicked|replied|answered|attended|complied|exposure|exposed|delivered"
    r"|signed_up|unsubscribed|post|after|later|follow_?up)(_.*)?"
)
_EARLIER = re.compile(r"(.*_)?(prior|previous|previously|prev|last|past|before|pre|ever|first|since)(_.*)?")


def check_columns(
    table: Table, roles: Roles, columns: Sequence[RawColumn], log: Log, rows: Array, settings: TableSettings
) -> None:
    """Refuse propensities that do not fit the log, and observations in doubt. What the user vouches for only warns.

    Args:
        log: The table's log, with a row for each of the table's.
        rows: Those that are trained on.
    """
    rows = rows[:: 1 + len(rows) // (MAX_ROWS + 1)]
    sample, action_names = _sample(log, rows)
    wrong = sample.too_frequent_actions()
    if len(wrong):
        fault = f"takes {listing(action_names[wrong], 5)} more often than its propensities allow"
        require(
            settings.trust_columns,
            f"{table.name} {fault}: '{roles['propensity'][0]}' must be the chance of the action that its own row took. "
            "Correct it, or set data.columns.propensity to null to have them estimated.",
        )
        settings.warnings.add(f"The log {fault}, so the estimates may be biased.")
        return
    frame = table.frame.iloc[rows]
    kinds = {column.name: _kinds(column, frame[column.name]) for column in columns}
    dependence = {name: sample.dependence(kind) for name, kind in kinds.items()}
    dependent = [name for name in kinds if dependence[name] < FALSE_ALARMS / len(kinds)]
    if roles["observation"] or settings.trust_columns:
        if dependent and sample.propensity is not None:
            settings.warnings.add(
                f"These observations depend on the action more than the propensities explain: {listing(dependent)}. "
                "If they were recorded after the decision, name them with data.columns.outcome."
            )
        return

    doubts = {}
    listed_later = _listed_after_the_action(list(frame.columns), list(kinds), roles["action"][0])
    for name, kind in kinds.items():
        is_event = bool(_EVENT.fullmatch(name)) and not _EARLIER.fullmatch(name)
        is_suspect = dependence[name] < FALSE_ALARMS_IF_MARKED
        if not (is_event or is_suspect or name in listed_later):
            continue
        text = as_usual_categories(frame[name])
        if sample.settles_reward((text == text.mode()[0]).to_numpy()):
            doubts[name] = "it decides whether there is a reward"
        elif is_event and is_suspect:
            doubts[name] = "it depends on the action, and is named as an event"
        elif name not in dependent:
            continue
        elif sample.propensity is not None:
            doubts[name] = "it depends on the action more than the propensities explain"
        elif sample.is_fixed_by_action(kind, text.str.lower().isin(_NOTHING).to_numpy()):
            doubts[name] = "the action fixes its value"
        elif name in listed_later:
            doubts[name] = "it depends on the action, and stands after it"
    others = [name for name in dependent if name not in doubts]
    if all(sample.explains_away_actions(kinds[name], list(kinds.values())) for name in others):
        doubts |= dict.fromkeys(others, "it accounts for all that the actions differ in")
    reasons = [f"{brief(name, 40)} ({reason})" for name, reason in list(doubts.items())[:3]]
    require(
        not doubts,
        f"{table.name}: these columns may have been recorded after the decision: "
        f"{', '.join(filter(None, [*reasons, listing(list(doubts)[3:], 8)]))}.\nName those that were with "
        "data.columns.outcome. Vouch for the others by listing data.columns.observation, or with data.trust_columns.",
    )
    if dependent:
        settings.warnings.add(
            f"The log's actions go with {listing(dependent)}, which the logging policy is taken to have looked at. If "
            "one of them was recorded after the decision, name it with data.columns.outcome."
        )


def _sample(log: Log, rows: Array) -> tuple[DependenceTests, Array]:
    """Gather the rows to test, with their actions' names. A continuous action is tested as low, middling or high."""
    action = log.choices(rows)
    labels = log.metadata.labels if log.metadata.part_labels is None else _combinations(log, rows)
    is_discrete = labels is not None or log.mask is not None
    values, codes = np.unique(
        action if is_discrete else kinds_of_numbers(action, CONTINUOUS_LEVELS), return_inverse=True
    )
    propensity = log.propensity[rows] if is_discrete and log.propensity is not None else None
    names = np.array(labels, object)[values.astype(int)] if labels else values.astype(int)
    return DependenceTests(codes, log.reward[rows], propensity, log.group[rows]), names


def _combinations(log: Log, rows: Array) -> list[str]:
    """Name the combinations of parts that some rows take, in the order of `Log.choices`."""
    labels = log.metadata.part_labels or []
    return [
        "_".join(
            f"{number:g}" if words is None else words[int(number)] for number, words in zip(one, labels, strict=True)
        )
        for one in np.unique(log.action[rows], axis=0)
    ]


def _kinds(column: RawColumn, cells: pd.Series) -> Array:
    """Sort a column's rows into a few kinds: ranges of its numbers, or its commonest categories and the rest."""
    if isinstance(column, NumberColumn):
        return kinds_of_numbers(read_numbers(cells), FEW_VALUES // 2)
    text = as_usual_categories(cells)
    kinds: Array = text.value_counts().index.get_indexer(pd.Index(text)).clip(max=FEW_VALUES)
    return kinds


def _listed_after_the_action(all_names: list[str], observed: list[str], action: str) -> list[str]:
    """List the observations that follow the action, in a table that seems to have its columns in the order of time."""
    later = [name for name in observed if all_names.index(name) > all_names.index(action)]
    return later if len(later) < len(observed) and all_names != sorted(all_names) else []
