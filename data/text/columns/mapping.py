"""Refuse a role in `data.columns` that would have no effect."""

from collections.abc import Iterable, Mapping

from litpolicy.data.text.layouts.shapes import RowReader
from litpolicy.errors import UsageError, brief, require

_WHERE_USED = {
    **dict.fromkeys(("input", "history"), "It goes with a column of the role instruction."),
    **dict.fromkeys(("tools", "chat_template_kwargs"), "It goes with a chat, which data.columns.instruction makes."),
    **dict.fromkeys(("answers", "rating", "rank"), "DPO and reward models read it, in rows without chosen."),
    **dict.fromkeys(("chosen_rating", "rejected_rating"), "They rate chosen and rejected, in rows without a winner."),
    "system": "It is read in rows whose prompt has no system message of its own.",
    "label": "SFT and KTO read it, in rows with one answer. For the better of two answers, use data.columns.winner.",
    "winner": "SFT, DPO, KTO and reward models read data.columns.winner, in rows with two answers.",
    "answer": "It is the gold answer that rewards get. The answer to train on is data.columns.completion.",
    "margin": "Only a reward model reads it.",
}


def require_used_roles(columns: Mapping[str, str], readers: Iterable[RowReader]) -> None:
    """Refuse a mapped role that none of some rows uses. The readers have read their rows."""
    unused = _unused(set(columns), readers)
    if unused:
        role = min(unused)
        advice = _WHERE_USED.get(role, "Check its spelling, and that no other column takes its place.")
        raise UsageError(
            f"data.columns.{role} names {brief(columns[role], 40)}, which no row has or which would have no effect. "
            f"{advice}"
        )


def require_no_gold(columns: Mapping[str, str]) -> None:
    """Refuse the role `answer`, in a run that has nothing to give it to."""
    require(
        "answer" not in columns,
        f"data.columns.answer would have no effect, since no reward takes `answer`. {_WHERE_USED['answer']}",
    )


def require_a_winner(readers: Iterable[RowReader]) -> None:
    """Refuse `data.winner_values` where no row's winner is read."""
    require(not _unused({"winner"}, readers), f"data.winner_values would have no effect. {_WHERE_USED['winner']}")


def require_a_label(readers: Iterable[RowReader]) -> None:
    """Refuse `data.label_values` where no row's label is read."""
    require(
        not _unused({"label"}, readers),
        f"data.label_values would have no effect. data.columns.label names its column. {_WHERE_USED['label']}",
    )


def _unused(roles: set[str], readers: Iterable[RowReader]) -> set[str]:
    """Take rows only until each role has been used, which is mostly at the first."""
    for reader in readers if roles else ():
        roles = roles - reader.used_roles()
        if not roles:
            break
    return roles
