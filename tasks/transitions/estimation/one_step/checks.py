"""Warnings about what a one-step log cannot show."""

import numpy as np

from litpolicy.errors import listing
from litpolicy.runtime.messages import counted

from .models import MIN_SUPPORT, Decisions

FEW_REWARDS = 20  # that differ from the usual one, among the rows that are scored
FEW_MATCHES = 50  # rows that are scored, for each action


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
