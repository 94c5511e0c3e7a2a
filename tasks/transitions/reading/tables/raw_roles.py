"""The roles that are found by other rules where a table's columns are raw, or each of its rows is a whole episode."""

import re

from litpolicy.data.readers.tables import Table
from litpolicy.errors import listing, require

from .ids import find_id
from .roles import (
    END_FLAGS,
    ONE_COLUMN,
    GivenRoles,
    Roles,
    columns_by_name,
    is_named_in_hindsight,
    mapped_roles,
    unused_columns,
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
    roles = mapped_roles(table, given)
    if one_step:
        idle = [role for role in EPISODE_ROLES if roles.get(role)]
        require(not idle, f"With data.one_step each row is a whole episode. Unset data.columns for {listing(idle)}.")
        roles |= {role: [] for role in EPISODE_ROLES}
    if "propensity" not in roles:
        free = unused_columns(table, {**roles, "observation": []})
        roles["propensity"] = [name for name in PROPENSITIES if name in free][:1]
    for role in (*ONE_COLUMN, "mask", "next_observation", "action"):
        if role not in roles:
            roles[role] = columns_by_name(role, unused_columns(table, roles))
            if one_step and role in ("action", "reward"):
                roles[role] = _one_step_columns(table, role, roles)
    if "observation" not in roles:
        found = columns_by_name("observation", unused_columns(table, roles))
        roles["observation"] = [name for name in found if not _may_be_a_place(name, found)]
    roles.setdefault("outcome", [])
    if "id" not in roles:
        roles["id"] = find_id(table, roles)
    later = [name for role in ("action", "reward", "propensity", "outcome") for name in roles[role]]
    leaked = [name for name in roles["observation"] if name in later]
    require(not leaked, f"{listing(leaked)} is not known before the decision, so it cannot be an observation.")
    return roles


def is_named_as_outcome(name: str) -> bool:
    """Whether a column's name says that it was recorded after the decision."""
    return _OUTCOME.fullmatch(name) is not None or is_named_in_hindsight(name)


def _may_be_a_place(name: str, found: list[str]) -> bool:
    """Whether a column such as `state` or `state_code` is more likely part of an address than all that is observed."""
    return name.startswith("state") and not name[-1].isdigit() and len(found) <= 2


def _one_step_columns(table: Table, role: str, roles: Roles) -> list[str]:
    """Find the action or the reward under a business's name for it, unless it has the usual one."""
    usual = roles[role]
    if usual and (role == "reward" or usual[0] in ("action", "actions", "act")):
        return usual
    free = unused_columns(table, roles)
    found = [name for name in (ACTIONS if role == "action" else REWARDS) if name in free]
    require(
        len(found) <= 1, f"{table.name}: any of {listing(found)} could be the {role}. Name it with data.columns.{role}."
    )
    return found or usual
