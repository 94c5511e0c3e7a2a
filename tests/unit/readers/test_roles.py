"""The finder of column roles, alone."""

import pandas as pd
import pytest

from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import RoleFinder, only_one_of, require_role
from litpolicy.errors import UsageError

ROLES = {
    "time": ("time", "date"),
    "day": ("date", "day"),
    "state": lambda free: [name for name in free if name.startswith("obs")],
    "note": (),
}
TABLE = Table.of(pd.DataFrame({"Time": [1], "Date": [2], "x_0": [3], "x_1": [4]}), "rows.csv")


@pytest.mark.parametrize(
    ("columns", "mapping", "found"),
    [
        (["date", "time", "note"], {}, {"time": "time", "day": "date"}),
        (["day", "date"], {}, {"time": "date", "day": "day"}),
        (["date", "time"], {"note": " TIME"}, {"note": "time", "time": "date"}),
        (["date", "time"], {"time": None}, {"day": "date"}),
        (["time"], {"time": "Opened At"}, {"time": "opened_at"}),
    ],
)
def test_a_mapping_comes_first_and_then_each_role_takes_a_free_column(columns, mapping, found):
    assert RoleFinder(ROLES, mapping).find(columns) == found


def test_a_role_may_have_several_columns_by_a_rule_or_by_their_numbers():
    found = RoleFinder(ROLES, {"note": "obs_b"}).find_several(["obs_a", "obs_b", "obs_c"])
    assert found == {"time": [], "day": [], "state": ["obs_a", "obs_c"], "note": ["obs_b"]}
    finder = RoleFinder(ROLES, {"state": ["x", "date"]}, numbered=True)
    finder.check(TABLE)
    assert finder.find_several(TABLE.frame.columns)["state"] == ["x_0", "x_1", "date"]


def test_a_rows_mapped_columns_take_the_names_of_their_roles():
    row = {"Opened At": 1, "Time": 2, "Other": 3}
    assert RoleFinder(ROLES, {"time": "opened at", "note": "absent"}).renamed(row) == {"time": 1, "Other": 3}


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (
            lambda: RoleFinder(ROLES, {"tiem": "time"}).check(TABLE),
            "data.columns has no role tiem. The roles are: time, day, state, note.",
        ),
        (
            lambda: RoleFinder(ROLES, {"state": "x"}, key="data").check(TABLE),
            "rows.csv lacks x, which data.state names. It has: time, date, x_0, x_1.",
        ),
        (
            lambda: require_role(TABLE, "note", None, hint="Or add one."),
            "rows.csv has no note column; name it with data.columns.note. It has: time, date, x_0, x_1. Or add one.",
        ),
        (
            lambda: only_one_of(("date", "day", "time"), TABLE.frame.columns, TABLE, "time"),
            "rows.csv: any of date, time could be the time. Name it with data.columns.time.",
        ),
    ],
)
def test_a_refusal_names_the_key_that_would_settle_it(check, message):
    with pytest.raises(UsageError) as error:
        check()
    assert str(error.value) == message
