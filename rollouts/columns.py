"""Which of the data's columns the rewards and the environment get, and whether the data has those that they need."""

from litpolicy.data.readers.files import column_key
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.errors import listing, require
from litpolicy.lm.pictures.messages import PICTURE_COLUMNS

from .agents.world import World
from .rewards.runner import RewardRunner

_NAME_THE_ANSWER = " data.columns.answer names another column for it, or a path such as meta.gold."


def is_given_away(rewards: RewardRunner, world: World, column: str) -> bool:
    """Whether a reward or an environment gets a column."""
    names = column, column_key(column)
    return world.reads(column) or any(reward.takes(name) for reward in rewards.rewards for name in names)


def check_columns(rewards: RewardRunner, world: World, splits: TextSplits) -> None:
    """Refuse data that lacks a column which a reward or the environment needs."""
    given = set(PICTURE_COLUMNS) if splits.has_pictures() else set()
    _require_columns("The environment's reset", world.needed_columns() - given, splits)
    if world.pools:  # whose reset may add pictures
        given |= {"environments", *PICTURE_COLUMNS}
    for reward in rewards.rewards:
        columns = _require_columns(f"The reward {reward.name}", reward.needs - given, splits)
        for name in {"final_answers", "reasonings"}.intersection(columns):
            require(
                not reward.names(name),
                f"The reward {reward.name} asks for `{name}`, which is what the model wrote, but the data has a "
                "column of that name too. Rename the column.",
            )
        if reward.alternatives and not reward.alternatives & set(columns):
            columns = splits.column_names(until=reward.alternatives)
            require(
                reward.alternatives & set(columns),
                f"The reward {reward.name} needs a column named {' or '.join(sorted(reward.alternatives))}, but "
                f"the data has: {listing(columns)}.{_NAME_THE_ANSWER if 'answer' in reward.alternatives else ''}",
            )


def _require_columns(reader: str, needs: set[str], splits: TextSplits) -> list[str]:
    columns = splits.column_names(until=needs)
    missing = sorted(needs - set(columns))
    require(not missing, f"{reader} needs the column {listing(missing)}, but the data has: {listing(columns)}.")
    return columns
