"""Find what each column of a log's table is for."""

import re
from collections.abc import Mapping
from functools import partial
from string import digits

import pandas as pd

from litpolicy.data.decisions import Spaces
from litpolicy.data.readers.cells import is_mostly_numbers
from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import KnownNames, RoleFinder, first_of, only_one_of, require_role
from litpolicy.errors import listing, require
from litpolicy.tasks.transitions.reading.arrays import NAMES

from .dates import holds_numbered_dates
from .ids import find_id

Roles = dict[str, list[str]]  # role -> columns, perhaps none
GivenRoles = Mapping[str, str | list[str] | None]  # `data.columns`

# The roles that one column plays, and the names that are tried in turn.
ONE_COLUMN = {
    "episode": ("episode", "episode_id", "ep", "trajectory", "trajectory_id", "traj_id", "session_id", "eps_id"),
    "step": ("step", "t", "timestep", "time_step", "step_id", "time", "timestamp"),
    "reward": NAMES["reward"],
    "terminal": NAMES["terminal"],
    "timeout": NAMES["timeout"],
    "done": NAMES["done"],
    "split": ("split",),
}
# The roles that several columns can play. Each has one of these names or starts with it: obs_0, obs_1, state_angle.
SEVERAL_COLUMNS = {
    "mask": (*NAMES["mask"], "mask"),
    "next_observation": NAMES["next_observation"],
    "action": NAMES["action"],
    "observation": NAMES["observation"],
}
END_FLAGS = ("terminal", "timeout", "done")
# What a policy logs about itself, under names that begin as those of actions and states do.
_POLICY_OUTPUTS = re.compile(
    r"(actions?_(logp|(log_?)?probs?|probability|logits|dist_inputs)|state_(in|out)_\d+)(_\d+)*"
)
_ACTION_STEM = re.compile(rf"^({'|'.join(NAMES['action'])})_")
_HINDSIGHT = re.compile(
    r"(episode|ep|final|future|discounted|mc)_(returns?|rewards?|length|len)|(returns?|rewards?)_to_go|rtg"
    r"|advantages|value_targets?"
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


# Known names


def _flag_column(role: str, free: list[str]) -> list[str]:
    """Find a reward or a flag. A vector of one environment gives them as lists of one, which are spread to NAME_0."""
    names = ONE_COLUMN[role]
    return first_of([*names, *(f"{name}_0" for name in names if f"{name}_1" not in free)], free)


def _columns_by_stem(role: str, free: list[str]) -> list[str]:
    """Find the columns of a role that several can play."""
    stems = SEVERAL_COLUMNS[role]
    found = [name for name in free if re.fullmatch(rf"({'|'.join(stems)})(_.+|\d+)?", name)]
    found = [name for name in found if not _POLICY_OUTPUTS.fullmatch(name)] or found
    if all(name[-1] in digits for name in found):  # an environment gives obs_0 first, wherever it was saved
        found.sort(key=_stem_and_number)
    exact = [name for name in found if name in stems]
    return exact[:1] if role == "action" and exact else found  # `action` alone, where `action_value` is beside it


def _stem_and_number(name: str) -> tuple[str, int]:
    stem = name.rstrip(digits)
    return stem, int(name[len(stem) :])


ROLES: dict[str, KnownNames] = {
    **ONE_COLUMN,
    **{role: partial(_flag_column, role) for role in ("reward", *END_FLAGS)},
    **{role: partial(_columns_by_stem, role) for role in SEVERAL_COLUMNS},
    **dict.fromkeys(("propensity", "outcome", "id", "candidate"), ()),
}


# Any table


def named_roles(columns: list[str], given: GivenRoles) -> dict[str, str]:
    """Tell the role of each column that is mapped or has a known name, before any column of lists is spread."""
    mapped = RoleFinder(ROLES, given).mapped
    with_lists = {role: [*names, *_lists_holding(names, columns)] for role, names in mapped.items()}
    roles = RoleFinder(ROLES, with_lists, numbered=True).find_several(columns)
    return {name: role for role, names in roles.items() for name in names if name in columns}


def _lists_holding(names: list[str], columns: list[str]) -> list[str]:
    """List the columns that would give some names once they are spread, as `obs` gives `obs_0`."""
    stems = [re.sub(r"_\d+$", "", name) for name in names if name not in columns]
    return [stem for stem in stems if stem in columns]


def find_roles(table: Table, given: GivenRoles) -> Roles:
    """Find the columns of each role: as mapped, or else by name. Observations default to all the remaining numbers."""
    roles = _checked_roles(table, ROLES, given)
    if not roles["observation"]:
        roles["observation"] = [name for name in unused_columns(table, roles) if _is_observed(name, table.frame[name])]
    require_roles(table, roles, ("observation",))
    return roles


def _is_observed(name: str, cells: pd.Series) -> bool:
    """Whether a column without a role holds numbers that were known at its step, and that are no date."""
    is_known = name not in ONE_COLUMN["step"] and not name.startswith("next_") and not is_named_in_hindsight(name)
    return is_known and is_mostly_numbers(cells) and not holds_numbered_dates(name, cells)


def is_named_in_hindsight(name: str) -> bool:
    """Whether a column's name says that it was computed from later steps of its episode."""
    return _HINDSIGHT.fullmatch(name) is not None


def _checked_roles(table: Table, known: Mapping[str, KnownNames], given: GivenRoles) -> Roles:
    """Find the columns of each role by its known names, and refuse a `data.columns` that does not fit the table."""
    finder = RoleFinder(known, given, numbered=True)
    finder.check(table)
    roles = finder.find_several(table.frame.columns)
    require(len(roles["propensity"]) <= 1, "data.columns.propensity is one column: the logged action's chance.")
    require(len(roles["id"]) <= 1, "data.columns.id is one column: whom a row is about.")
    return roles


def require_roles(table: Table, roles: Roles, needed: tuple[str, ...]) -> None:
    """Refuse a table that has no column for one of some roles."""
    for role in needed:
        require_role(table, role, roles[role])


def require_own_candidate(roles: Roles) -> None:
    """Refuse a candidate that does not have a column for each of the action's, or that has another role too."""
    names = roles["candidate"]
    require(
        len(names) in (0, len(roles["action"])),
        f"data.columns.candidate has {listing(names, 8)}, but needs one column for each of the action's: "
        f"{listing(roles['action'], 8)}.",
    )
    for role, others in roles.items():
        shared = [name for name in names if name in others and role != "candidate"]
        require(not shared, f"{listing(shared, 8)} cannot be both the {role} and data.columns.candidate.")


def find_order_roles(table: Table, given: GivenRoles) -> Roles:
    """Find the roles of a table that may hold only what a state is made of. It needs any mapped episode and step."""
    finder = RoleFinder(ROLES, given, numbered=True)
    finder.require_mapped(table.name, table.frame.columns, ("episode", "step"))
    roles = finder.find_several(table.frame.columns)
    return {role: [name for name in names if name in table.frame] for role, names in roles.items()}


def in_order_of_parts(roles: Roles, trained: Spaces | None) -> Roles:
    """Order several action columns as a trained policy has them, and a candidate's as the ones that they are named for.

    So `rule_size` goes with `action_size`, wherever each stands. Columns with other names keep their order.
    """
    known = [] if trained is None else list(trained.parts or trained.actions)
    actions = known if set(known) == set(roles["action"]) else roles["action"]
    ends = [f"_{_ACTION_STEM.sub('', name)}" for name in actions]
    paired = [name for end in ends for name in roles["candidate"] if f"_{name}".endswith(end)]
    is_paired = sorted(paired) == sorted(roles["candidate"])
    return roles | {"action": actions, "candidate": paired if is_paired else roles["candidate"]}


def masks_by_part(roles: Roles, part_labels: list[list[str] | None]) -> list[str]:
    """Order mask columns by the part and the choice that each names, as `mask_move_left` does. Others stay in order."""
    stripped = (_ACTION_STEM.sub("", name) for name in roles["action"])
    parts = [name if part.isdecimal() else part for name, part in zip(roles["action"], stripped, strict=True)]
    places = {}
    for mask in roles["mask"]:
        named = [place for place, part in enumerate(parts) if f"_{part}_" in f"_{mask}_"]
        if not named:
            return roles["mask"]
        part = max(named, key=lambda place: len(parts[place]))
        words = [column_key(word) for word in part_labels[part] or ()]
        word = f"_{mask}".partition(f"_{parts[part]}_")[2]
        place = int(word) if not words and word.isdecimal() else 0
        places[mask] = part, words.index(word) if word in words else place
    return sorted(places, key=places.__getitem__)


def require_end_flags(table: Table, roles: Roles) -> None:
    """Refuse a table that does not say where its episodes end."""
    require(
        any(roles[role] for role in END_FLAGS),
        f"{table.name} has no end flags. Add a terminal or timeout column, or set data.columns.terminal. "
        f"If each row is a whole episode, set data.one_step. It has: {listing(table.frame.columns)}.",
    )


def unused_columns(table: Table, roles: Roles) -> list[str]:
    """List the columns that have no role."""
    used = {name for names in roles.values() for name in names}
    return [name for name in table.frame.columns if name not in used]


# A table whose columns are raw, or each of whose rows is a whole episode


def find_raw_roles(table: Table, given: GivenRoles, *, one_step: bool) -> Roles:
    """Find the columns of each role but `observation`, which has only those that are mapped or named as such."""
    known: dict[str, KnownNames] = {**ROLES, "observation": _observations}
    if one_step:
        idle = [role for role in EPISODE_ROLES if given.get(role)]
        require(not idle, f"With data.one_step each row is a whole episode. Unset data.columns for {listing(idle)}.")
        known |= dict.fromkeys(EPISODE_ROLES, ())
        known |= {"action": partial(_one_step_action, table), "reward": partial(_one_step_reward, table)}
    roles = _checked_roles(table, known, {"propensity": _propensity(table, given), **given})
    if "id" not in given:
        roles["id"] = find_id(table, unused_columns(table, roles))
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
    return _checked_roles(table, known, {**given, "observation": None})["propensity"]


def _observations(free: list[str]) -> list[str]:
    """Find the observations by name. One or two such as `state` or `state_code` are more likely part of an address."""
    found = _columns_by_stem("observation", free)
    return [name for name in found if not name.startswith("state") or name[-1].isdigit() or len(found) > 2]


def _one_step_action(table: Table, free: list[str]) -> list[str]:
    """Find the action under a business's name for it, unless it has the usual one."""
    usual = _columns_by_stem("action", free)
    if usual and usual[0] in SEVERAL_COLUMNS["action"]:
        return usual
    return only_one_of(ACTIONS, free, table, "action") or usual


def _one_step_reward(table: Table, free: list[str]) -> list[str]:
    """Find the reward under its usual name, or else under a business's."""
    return _flag_column("reward", free) or only_one_of(REWARDS, free, table, "reward")
