"""Find what each column of a log's table is for."""

import re
from collections.abc import Mapping
from string import digits

from litpolicy.datamodules.readers.cells import is_mostly_numbers
from litpolicy.datamodules.readers.files import column_key
from litpolicy.datamodules.readers.tables import Table
from litpolicy.errors import listing, require
from litpolicy.runtime.messages import Warnings

from .arrays import NAMES

Roles = dict[str, list[str]]  # role -> columns, perhaps none
GivenRoles = Mapping[str, str | list[str] | None]  # `data.columns`

# The roles that one column plays, and the names that are tried in turn.
ONE_COLUMN = {
    "episode": ("episode", "episode_id", "ep", "trajectory", "trajectory_id", "traj_id", "session_id"),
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
ROLES = (*ONE_COLUMN, *SEVERAL_COLUMNS)


def find_roles(table: Table, given: GivenRoles, warnings: Warnings) -> Roles:
    """Find the columns of each role: as mapped, or else by name. Observations default to all the remaining numbers."""
    unknown = set(given) - set(ROLES)
    require(not unknown, f"data.columns has no role {listing(unknown)}: {listing(ROLES)}.")
    roles = {role: _mapped_columns(table, role, names) for role, names in given.items()}
    for role in ROLES:
        if role not in given:
            roles[role] = _columns_by_name(role, _unused(table, roles))
    if not roles["observation"]:
        roles["observation"] = [
            name
            for name in _unused(table, roles)
            if name not in ONE_COLUMN["step"] and not name.startswith("next_") and is_mostly_numbers(table.frame[name])
        ]

    unused = _unused(table, roles)
    if unused:
        warnings.add(f"These columns are not used: {listing(unused)}. To change that, set data.columns.observation.")
    has = f"It has: {listing(table.frame.columns)}."
    for role in ("observation", "action", "reward"):
        require(roles[role], f"{table.name} has no {role} column; name it with data.columns.{role}. {has}")
    require(
        roles["terminal"] or roles["timeout"] or roles["done"],
        f"{table.name} has no end flags. Add a terminal or timeout column, or set data.columns.terminal. {has}",
    )
    return roles


def _unused(table: Table, roles: Roles) -> list[str]:
    used = {name for names in roles.values() for name in names}
    return [name for name in table.frame.columns if name not in used]


def _mapped_columns(table: Table, role: str, names: str | list[str] | None) -> list[str]:
    """Find the columns that the user named for a role. A name such as `obs` also stands for `obs_0`, `obs_1`, …"""
    columns = list(table.frame.columns)
    if isinstance(names, str):
        names = [names]
    mapped = []
    for name in map(column_key, names or []):
        found = [name] if name in columns else [key for key in columns if re.fullmatch(rf"{name}_\d+", key)]
        require(found, f"{table.name} lacks {name}, which data.columns.{role} names. It has: {listing(columns)}.")
        mapped += found
    return mapped


def _columns_by_name(role: str, free: list[str]) -> list[str]:
    if role in ONE_COLUMN:
        return [name for name in ONE_COLUMN[role] if name in free][:1]
    stems = SEVERAL_COLUMNS[role]
    found = [name for name in free if re.fullmatch(rf"({'|'.join(stems)})(_.+|\d+)?", name)]
    if all(name[-1] in digits for name in found):  # an environment gives obs_0 first, wherever it was saved
        found.sort(key=_stem_and_number)
    exact = [name for name in found if name in stems]
    return exact[:1] if role == "action" and exact else found  # `action` alone, where `action_prob` is beside it


def _stem_and_number(name: str) -> tuple[str, int]:
    stem = name.rstrip(digits)
    return stem, int(name[len(stem) :])
