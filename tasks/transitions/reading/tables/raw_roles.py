"""The roles that are found by other rules where a table's columns are raw, or each of its rows is a whole episode."""

import re
from functools import partial

from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import KnownNames, only_one_of
from litpolicy.errors import listing, require

from .ids import find_id
from .roles import (
    END_FLAGS,
    ROLES,
    SEVERAL_COLUMNS,
    GivenRoles,
    Roles,
    checked_roles,
    columns_by_stem,
    flag_column,
    is_named_in_hindsight,
)

EPISODE_ROLES = ("episode", "step", "next_observation", *END_FLAGS)
PROPENSITIES = (
    *("propensity", "propensity_score", "pscore", "p_score", "action_prob", "action_probability"),
    *("logging_prob", "logging_probability", "logging_propensity", "behavior_prob", "behaviour_prob"),
)
# In a one-step log, where there is no `action` or `reward`.
ACTIONS = ("offer", "treatment", "arm", "variant", "recommendation", "decision", "item", "item_id", "offer_id")
REWARDS = (
    *("click", "clicked", "conversion", "converted", "purchase", "purchased", "accepted", "response", "responded"),
    *("revenue", "profit", "outcome"),
)
# What is known only once the action is chosen: its results, and what the logging policy says of it.
_OUTCOME = re.compile(
    rf"(is_|did_|has_)?({'|'.join(REWARDS)}|churn|churned|redeemed|bought|rewards?)|(next|future|outcome|reward)_.+"
    rf"|.+_(after|outcome)|({'|'.join(PROPENSITIES)}|actions?)(_.+)?"
)


def find_raw_roles(table: Table, given: GivenRoles, *, one_step: bool) -> Roles:
    """Find the columns of each role but `observation`, which has only those that are mapped or named as such."""
    known: dict[str, KnownNames] = {**ROLES, "observation": _observations}
    if one_step:
        idle = [role for role in EPISODE_ROLES if given.get(role)]
        require(not idle, f"With data.one_step each row is a whole episode. Unset data.columns for {listing(idle)}.")
        known |= dict.fromkeys(EPISODE_ROLES, ())
        known |= {"action": partial(_one_step_action, table), "reward": partial(_one_step_reward, table)}
    roles = checked_roles(table, known, {"propensity": _propensity(table, given), **given})
    if "id" not in given:
        roles["id"] = find_id(table, roles)
    later = [name for role in ("action", "reward", "propensity", "outcome") for name in roles[role]]
    leaked = [name for name in roles["observation"] if name in later]
    require(not leaked, f"{listing(leaked)} is not known before the decision, so it cannot be an observation.")
    return roles


def is_named_as_outcome(name: str) -> bool:
    """Whether a column's name says that it was recorded after the decision."""
    return _OUTCOME.fullmatch(name) is not None or is_named_in_hindsight(name)


def _propensity(table: Table, given: GivenRoles) -> list[str]:
    """Find the propensity before any other role, even among the mapped observations, where it is to be refused."""
    known: dict[str, KnownNames] = {**dict.fromkeys(ROLES, ()), "propensity": PROPENSITIES}
    return checked_roles(table, known, {**given, "observation": None})["propensity"]


def _observations(free: list[str]) -> list[str]:
    """Find the observations by name. One or two such as `state` or `state_code` are more likely part of an address."""
    found = columns_by_stem("observation", free)
    return [name for name in found if not name.startswith("state") or name[-1].isdigit() or len(found) > 2]


def _one_step_action(table: Table, free: list[str]) -> list[str]:
    """Find the action under a business's name for it, unless it has the usual one."""
    usual = columns_by_stem("action", free)
    if usual and usual[0] in SEVERAL_COLUMNS["action"]:
        return usual
    return only_one_of(ACTIONS, free, table, "action") or usual


def _one_step_reward(table: Table, free: list[str]) -> list[str]:
    """Find the reward under its usual name, or else under a business's."""
    return flag_column("reward", free) or only_one_of(REWARDS, free, table, "reward")
