"""Reading one-step logs and raw columns."""

import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from support.tables.logs import episodes, offers, table

COLUMNS = ["age", "income", "income is blank", "plan is blank", "plan is basic", "plan is premium"]


def read(frame, **settings):
    frame.to_csv("log.csv", index=False)
    data = TransitionData("log.csv", **{"one_step": True, "val_fraction": 0, "test_fraction": 0, **settings})
    data.setup("fit")
    return data


def rows(data, split="train"):
    return data.fetch(split, torch.arange(data.size(split)))


def test_categories_and_blanks_become_numbers_and_actions_keep_their_names():
    frame, _ = offers(300)
    data = read(frame)
    batch, income, plan = rows(data), frame["income"], frame["plan"]
    plain = [frame["age"], income.fillna(income.median()), income.isna(), plan.isna(), plan == "basic"]
    assert data.spaces().observations == COLUMNS
    np.testing.assert_allclose(batch.observation, np.array([*plain, plan == "premium"], float).T, rtol=1e-6)
    assert [data.spaces().actions[action] for action in batch.action] == frame["offer"].tolist()
    assert batch.terminal.all()
    assert (data.account().read, data.account().used, data.account().unread) == (300, 300, ["customer_id"])
    assert "customer_id (an identifier)" in data.warnings[0]


def test_what_comes_after_the_decision_or_names_a_row_is_left_out():
    frame, _ = offers(1200)
    rng = np.random.default_rng(1)
    paid = np.where(rng.random(1200) < 0.3, rng.uniform(5, 50, 1200).round(2), 0)
    later = {"takings": paid, "said": np.where(paid > 0, "yes", "no"), "Converted": paid > 0, "spend_after": paid % 3}
    names = {
        "account": rng.permutation(10**6)[:1200],
        "user_id": rng.integers(300, size=1200),
        "sent": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(5, size=1200), "D"),
        "notes": None,
        "done": 1,
        "propensity_call": rng.random(1200),
    }
    frame = frame.assign(reward=paid - (frame["offer"] == "call"), minutes=rng.random(1200), **later, **names)
    data = read(frame, columns={"outcome": "minutes"})
    assert data.spaces().observations == COLUMNS
    left_out = {"customer_id", *map(str.lower, later), *names}
    assert set(data.account().unread) == {"minutes", *left_out} - {"user_id"}  # which decides the splits
    assert all(f"{name} (" in data.warnings[0] for name in left_out)


def test_a_column_that_decides_which_action_pays_is_kept():
    frame, _ = offers(600)
    frame = frame.assign(state=np.where(frame["age"] > 50, "NY", "CA"), store_id=frame["age"] % 2 + 7)
    data = read(frame.assign(reward=(frame["offer"] == "call") == (frame["state"] == "NY")))
    assert data.spaces().observations == [*COLUMNS, "state is CA", "state is NY", "store_id is 7", "store_id is 8"]


def test_the_encoding_comes_from_the_training_rows_and_odd_cells_are_counted():
    frame, _ = offers(400)
    frame = frame.assign(split=np.where(frame.index < 300, "train", "test"), income=frame["income"].astype(object))
    frame.loc[300:, ["plan", "income"]] = "gold", "ask me"
    data = read(frame)
    train, test = rows(data).observation, rows(data, "test").observation
    assert data.spaces().observations == COLUMNS
    assert test[0, 1:].tolist() == pytest.approx([frame["income"][:300].median(), 1, *train[:, 3:].mean(0).tolist()])
    found = [(entry.count, entry.first) for entry in data.account().partly_used]
    assert found == [(100, "log.csv, line 302")] * 2


@pytest.mark.parametrize("names", [[900, 1001, 70_000], [0, 0.05, 0.1], ["5%", "10%", "20%"]])
def test_numbers_name_actions_too(names):
    frame, _ = offers(200)
    data = read(frame.assign(offer=np.resize(names, 200)))
    assert data.spaces().actions == list(map(str, names))
    assert rows(data).action[:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("propensity", 0, "line 9: 'propensity' is 0, but a propensity is above 0 and at most 1"),
        ("propensity", 1.01, "line 9: 'propensity' is 1.01"),
        ("propensity", -0.2, "line 9: 'propensity' is -0.2"),
        ("propensity", None, "line 9: 'propensity' is empty"),
        ("reward", None, "line 9: 'reward' is empty"),
        ("offer", None, "line 9: 'offer' is empty"),
    ],
)
def test_a_bad_cell_is_refused_by_its_row(column, cell, message):
    frame, _ = offers(50)
    frame.loc[7, column] = cell
    with pytest.raises(UsageError, match=message):
        read(frame)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": {"observation": ["age", "propensity"]}}, "propensity is not known before the decision"),
        ({"columns": {"episode": "customer_id"}}, "each row is a whole episode"),
        ({"columns": {"outcome": ["age", "income", "plan"]}}, "nothing to observe"),
        ({"columns": {"propensity": ["age", "income"]}}, "is one column"),
        ({"env_id": "CartPole-v1"}, "Unset data.env_id"),
        ({"one_step": False, "columns": {"action": "offer"}}, "set data.one_step"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        read(offers(50)[0], **settings)


def test_two_candidates_for_the_reward_are_not_guessed_between():
    frame = offers(50)[0].rename(columns={"reward": "revenue"}).assign(clicked=1)
    with pytest.raises(UsageError, match="any of clicked, revenue could be the reward"):
        read(frame)
    assert read(frame, columns={"reward": "revenue"}).account().unread == ["customer_id", "clicked"]


def test_what_a_log_cannot_show_is_a_warning():
    frame, _ = offers(4000)

    def warnings(frame, **settings):
        return read(frame.drop(columns="Customer ID"), test_fraction=0.1, **settings).warnings

    assert warnings(frame) == []
    (wrong,) = warnings(frame.assign(propensity=np.where(frame["age"] > 50, 0.5, 0.35) / 2), trust_columns=True)
    assert "more often than its propensities allow" in wrong
    (later,) = warnings(
        frame.assign(minutes=np.random.default_rng(1).normal(frame["offer"] == "call")), trust_columns=True
    )
    assert "more than the propensities explain: minutes." in later
    (rare,) = warnings(frame.assign(offer=frame["offer"].where(frame.index >= 4, "gift")))
    assert "fewer than 20 training rows" in rare
    (few,) = warnings(frame.assign(reward=frame.index % 100 == 0))
    assert "too few rows" in few


def test_other_propensities_are_other_data():
    frame, _ = offers(50)
    assert read(frame).describe()["fingerprint"] != read(frame.assign(propensity=0.3)).describe()["fingerprint"]


def test_episodes_have_raw_columns_only_if_they_ask():
    frame = table(episodes(count=40)).rename(columns={"obs_0": "x", "obs_1": "y", "obs_2": "propensity"})
    frame = frame.assign(propensity=0.5, room=np.resize(["hall", "attic"], len(frame)))
    assert read(frame, one_step=False).spaces().observations == ["x", "y", "propensity"]
    data = read(frame, one_step=False, raw_columns=True)
    assert data.spaces().observations == ["x", "y", "room is attic", "room is hall"]
    assert data.account().unread == ["propensity"]
    batch = rows(data)
    assert (batch.next_observation[:, 2] == batch.observation[:, 3])[~batch.terminal].all()
