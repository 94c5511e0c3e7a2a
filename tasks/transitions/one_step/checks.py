"""Warnings about what a one-step log cannot show."""

import numpy as np

from litpolicy.errors import listing
from litpolicy.runtime.messages import counted

from .models import MIN_SUPPORT, Decisions

FEW_REWARDS = 20  # that differ from the usual one, among the rows that are scored
FEW_MATCHES = 50  # rows that are scored, for each action
SIGNIFICANT = 6.0  # standard errors


def rare_actions(train: Decisions, names: list[str]) -> str | None:
    """Name the actions that are logged too seldom to be valued."""
    counts = np.bincount(train.action, minlength=len(names))
    rare = [f"{name} ({count})" for name, count in zip(names, counts, strict=True) if count < MIN_SUPPORT]
    if not rare:
        return None
    return (
        f"These actions have fewer than {MIN_SUPPORT} training rows, so the log cannot show what they earn, and the "
        f"policy prefers those that it can: {listing(rare, 8)}."
    )


def too_few_rows(test: Decisions, actions: int) -> str | None:
    """Say so where the test split can show only a very large gain."""
    if not len(test):
        return None
    _, counts = np.unique(test.reward, return_counts=True)
    unusual = len(test) - int(counts.max())
    if len(test) >= FEW_MATCHES * actions and unusual >= FEW_REWARDS:
        return None
    return (
        f"The test split has too few rows to tell policies apart: {counted(len(test), 'row')} for "
        f"{counted(actions, 'action')}, of which {unusual:,} have another reward than the usual one. Add data, or "
        "raise data.test_fraction."
    )


def wrong_propensities(train: Decisions, names: list[str]) -> str | None:
    """Name the actions whose rows, weighted by their propensities, stand for more rows than the log has."""
    if train.propensity is None:
        return None
    mean = np.bincount(train.action, 1 / train.propensity, len(names)) / len(train)
    square = np.bincount(train.action, 1 / train.propensity**2, len(names)) / len(train)
    error = np.sqrt((square - mean**2).clip(0) / len(train))
    wrong = np.flatnonzero(mean > 1.1 + SIGNIFICANT * error)
    if not len(wrong):
        return None
    return (
        f"The log takes {listing(names[index] for index in wrong)} more often than its propensities allow, so the "
        "estimates may be biased. A propensity is the chance of the action that its own row took. To have them "
        "estimated, set data.columns.propensity to null."
    )


def later_columns(train: Decisions, names: list[str]) -> str | None:
    """Name the observations that differ between actions even under the logged propensities.

    Whatever was known before the decision has the same weighted mean for every action that every row could get.
    """
    if train.propensity is None or train.mask is not None:
        return None
    centred = train.observation - train.observation.mean(0, dtype=np.float64)
    differs = np.zeros(len(names), bool)
    for action in np.flatnonzero(np.bincount(train.action) >= 10 * MIN_SUPPORT):
        rows = train.action == action
        weight = 1 / train.propensity[rows]
        if abs(weight.sum() / len(train) - 1) < 0.2:  # or else some rows could not get this action
            deviation = np.maximum(centred.std(0), centred[rows].std(0))
            shift = np.abs(weight @ centred[rows]) / weight.sum()
            differs |= shift > deviation * (0.2 + SIGNIFICANT * np.linalg.norm(weight) / weight.sum())
    if not differs.any():
        return None
    return (
        "These observations depend on the action more than the propensities explain: "
        f"{listing(names[index] for index in np.flatnonzero(differs))}. If they were recorded after the decision, "
        "name their columns with data.columns.outcome."
    )
