"""What a log's reader finds without being asked: later columns, spellings, ids, dates, totals and time limits."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.special import expit

from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from litpolicy.runtime.networks import MLPs
from litpolicy.tasks.policy.export import load_policy, save_policy
from litpolicy.tasks.policy.greedy import Policy
from litpolicy.tasks.transitions.estimation import fqe
from litpolicy.tasks.transitions.estimation.one_step import networks
from litpolicy.tasks.transitions.estimation.one_step.models import Models
from support.tables.logs import assert_short, offers

ROWS = 5000


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(networks, "MAX_UPDATES", 100)


def read(frame, **settings):
    frame.to_csv("log.csv", index=False)
    data = TransitionData("log.csv", **{"one_step": True, "seed": 0, **settings})
    data.setup("fit")
    return data


def observed(data):
    return [column["name"] for column in data.state_dict()["raw_columns"]]


def everything(data, split="train"):
    return data.fetch(split, torch.arange(data.size(split)))


def always(data, name):
    return lambda observations, mask: np.full(len(observations), data.spaces().actions.index(name))


def mailing(rng, rows=ROWS):
    """A random mailing, which makes customers visit. Only visitors buy."""
    mailed = rng.random(rows) < 0.5
    visit = rng.random(rows) < np.where(mailed, 0.3, 0.15)
    frame = pd.DataFrame({"recency": rng.integers(1, 13, rows), "treatment": np.where(mailed, "mail", "none")})
    return frame.assign(conversion=(visit & (rng.random(rows) < 0.4)).astype(int)), mailed, visit


LATER_COLUMNS = {
    "a flag that the reward needs": lambda rng, frame, mailed, visit: frame.assign(x=visit),
    "the same in words": lambda rng, frame, mailed, visit: frame.assign(x=np.where(visit, "came", "stayed away")),
    "an amount that is mostly 0": lambda rng, frame, mailed, visit: frame.assign(x=visit * rng.gamma(2, 3, ROWS)),
    "what only one action has": lambda rng, frame, mailed, visit: frame.assign(x=mailed & (rng.random(ROWS) < 0.4)),
    "the action's cost": lambda rng, frame, mailed, visit: frame.assign(x=1 + 2 * mailed),
    "all of the effect": lambda rng, frame, mailed, visit: frame.assign(
        x=rng.normal(mailed), conversion=lambda frame: rng.normal(frame["x"])
    ),
    "what the propensities do not explain": lambda rng, frame, mailed, visit: frame.assign(
        x=rng.normal(0.5 * mailed), propensity=0.5
    ),
}


@pytest.mark.parametrize("kind", LATER_COLUMNS)
def test_a_column_that_follows_from_the_action_is_asked_about(kind):
    rng = np.random.default_rng(0)
    frame = LATER_COLUMNS[kind](rng, *mailing(rng))
    frame = frame[["x", *frame.columns.drop("x")]]
    with pytest.raises(UsageError, match=r"after the decision: x \([^(]*\)\.\n.*data\.columns\.outcome"):
        read(frame)
    assert observed(read(frame, columns={"outcome": "x"})) == ["recency"]
    assert observed(read(frame, columns={"observation": ["x", "recency"]})) == ["x", "recency"]
    assert observed(read(frame, trust_columns=True)) == ["x", "recency"]


@pytest.mark.parametrize(("name", "place"), [("opened", 0), ("minutes", 2)])
def test_a_name_or_a_place_after_the_action_casts_doubt_on_a_column_that_depends_on_it(name, place):
    rng = np.random.default_rng(0)
    frame, mailed, _ = mailing(rng)
    frame.insert(place, name, rng.normal(size=ROWS))
    assert name in observed(read(frame))
    with pytest.raises(UsageError, match=rf"{name} \(it depends on the action") as refusal:
        read(frame.assign(**{name: rng.normal(mailed)}))
    assert_short(refusal.value)


def test_a_later_column_that_goes_with_the_reward_alone_is_asked_about():
    rng = np.random.default_rng(0)
    frame, _, _ = mailing(rng)
    frame = frame.assign(treatment=rng.permutation(frame["treatment"]))
    with pytest.raises(UsageError, match=r"spend \(it decides whether there is a reward"):
        read(frame.assign(spend=frame["conversion"] * (rng.random(ROWS) < 0.2) * rng.gamma(2, 50, ROWS)))


@pytest.mark.parametrize("has_propensities", [False, True])
def test_a_column_that_the_logging_policy_looked_at_stays_and_corrects_the_estimate(has_propensities):
    rng = np.random.default_rng(0)
    keen = rng.normal(size=ROWS)
    is_reachable = rng.random(ROWS) < 0.9
    chance = expit(keen) * is_reachable
    called = rng.random(ROWS) < chance
    frame = pd.DataFrame({"keen": keen, "reachable": is_reachable, "treatment": np.where(called, "call", "none")})
    frame["reward"] = rng.normal(2 * keen - 0.5 * called)  # calls do harm, and go with high rewards
    if has_propensities:
        frame["propensity"] = np.where(called, chance, 1 - chance)
    data = read(frame, val_fraction=0, test_fraction=0.4)
    assert observed(data) == ["keen", "reachable"]
    result = data.evaluate("test", always(data, "none"), {})
    assert result.metrics["estimated_gain"] == pytest.approx(0.5 * called.mean(), abs=0.1)
    assert result.findings["best_single_action"]["action"] == "none"


def test_offers_that_were_drawn_for_each_customer_raise_no_doubt():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        customers = pd.DataFrame({"user": range(60), "offer": rng.choice(["a", "b"], 60), "age": rng.normal(size=60)})
        frame = customers.loc[customers.index.repeat(40)].assign(propensity=0.5, reward=rng.normal(size=2400))
        assert observed(read(frame)) == ["age"]


def test_propensities_that_the_log_contradicts_are_refused():
    frame, _ = offers(2000)
    with pytest.raises(UsageError, match=r"takes None more often than its propensities allow.*data.columns.propensity"):
        read(frame.assign(propensity=frame["propensity"].where(frame["offer"] != "None", 0.1)))


def test_the_best_single_action_is_found_where_the_models_find_nothing(monkeypatch):
    monkeypatch.setattr(Models, "rewards", lambda self, log: np.full((len(log), 4), 0.5))
    rng = np.random.default_rng(0)
    action = np.append(rng.integers(3, size=1500), [3] * 4)
    reward = rng.normal(np.array([0, 0.4, 0.2, 5])[action])
    data = read(pd.DataFrame({"x": rng.normal(size=1504), "offer": np.array(list("abcd"))[action], "reward": reward}))
    assert data.evaluate("test", always(data, "a"), {}).findings["best_single_action"]["action"] == "b"


def typed(frame, rng):
    spellings = {
        "Basic plan": ["Basic plan", "basic  plan", "BASIC PLAN ", "basic_plan", "Basic\u00a0plan"],
        "Café": ["Café", "Cafe\u0301", "café", "CAFÉ"],
        "None": ["None", "none", "NONE"],
    }
    return frame.assign(plan=[rng.choice(spellings[plan]) for plan in frame["plan"]])


def plans(rows=400):
    frame, _ = offers(rows)
    return frame.assign(plan=frame["plan"].map({"basic": "Basic plan", "premium": "Café"}).fillna("None"))


@pytest.mark.parametrize("seed", range(4))
def test_a_category_is_one_however_it_is_typed(seed):
    clean = everything(read(plans()))
    data = read(typed(plans(), np.random.default_rng(seed)))
    assert torch.equal(everything(data).observation, clean.observation)
    assert "data.exact_categories" in data.account().partly_used[0].reason


def test_categories_that_differ_in_case_can_be_kept_apart():
    frame = plans().assign(plan=np.resize(["AA", "Aa", "aa"], 400))
    assert read(frame, exact_categories=True).spaces().observations[-3:] == ["plan is AA", "plan is Aa", "plan is aa"]


def test_an_export_knows_the_spellings_of_a_category():
    frame = typed(plans(), np.random.default_rng(0))
    data = read(frame)
    spaces, statistics = data.spaces(), data.splits.statistics()
    torch.manual_seed(0)
    network = MLPs(1, [len(spaces.observations), 32, len(spaces.actions)])
    untrained = Policy.of(network, 0, statistics.mean.float(), statistics.std.float(), spaces)
    save_policy(untrained, Path(), "IQL", statistics.rewards, data.state_dict())
    policy = load_policy(".")
    actions = policy.act(plans()).tolist()
    assert policy.act(frame.assign(plan="another")).tolist() != actions
    assert policy.act(frame).tolist() == policy.act(frame.assign(plan=frame["plan"].str.swapcase())).tolist() == actions
    inputs = {f"columns.{name}": frame[name].to_numpy(np.float32) for name in ("age", "income")}
    session = onnxruntime.InferenceSession("policy.onnx")
    assert session.run(["action"], inputs | {"columns.plan": frame["plan"].to_numpy(object)})[0].tolist() == actions


def regulars(rng, customers, visits):
    """A log whose customers recur with like rewards. Its column `tag` tells them apart."""
    customer = rng.permutation(np.arange(customers).repeat(visits))
    offer = rng.choice(["a", "b"], len(customer))
    reward = rng.normal(rng.normal(size=customers)[customer], 0.1)
    return pd.DataFrame({"tag": customer + 0.5, "offer": offer, "propensity": 0.5, "reward": reward}), customer


@pytest.mark.parametrize(
    ("name", "form", "customers", "settings"),
    [
        ("customer_id", "C{}", 300, {}),
        ("UserID", "{}", 40, {}),
        ("loyalty_card_id", "{}", 300, {}),
        ("Kunde", "k{}@example.org", 300, {}),
        ("who", "{}", 12, {"columns": {"id": "who"}}),
    ],
)
def test_the_rows_of_one_id_share_a_split(name, form, customers, settings):
    for seed in range(3):
        frame, customer = regulars(np.random.default_rng(seed), customers, 4)
        data = read(frame.assign(**{name: list(map(form.format, customer))}), **settings, seed=seed)
        tags = [set(everything(data, split).observation[:, 0].tolist()) for split in ("train", "val", "test")]
        assert all(tags)
        assert sum(map(len, tags)) == customers
        assert observed(data) == ["tag"]


def test_ids_that_do_not_recur_or_stand_for_nobody_group_nothing():
    frame, _ = regulars(np.random.default_rng(0), 400, 1)
    ids = np.select([frame.index % 2 == 0, frame.index % 5 == 0], ["guest", ""], frame.index.astype(str))
    assert torch.equal(everything(read(frame.assign(user_id=ids))).reward, everything(read(frame)).reward)


def test_the_interval_is_that_of_the_customers_and_not_of_their_rows():
    frame, customer = regulars(np.random.default_rng(0), 80, 30)
    frame = frame.assign(customer_id=customer, tag=frame.index % 2, split=np.where(customer < 40, "train", "test"))
    data = read(frame, val_fraction=0)
    result = data.evaluate("test", always(data, "a"), {})
    margin = 2 * frame[customer >= 40].groupby("customer_id")["reward"].mean().sem()
    for scores in (result.metrics, result.findings["baselines"]["behaviour"]):
        assert 0.9 * margin < (scores["estimated_return_high"] - scores["estimated_return_low"]) / 2 < 2.5 * margin


def test_the_interval_of_a_continuous_action_resamples_customers_too(monkeypatch):
    monkeypatch.setattr(fqe, "UPDATES", 30)
    rng = np.random.default_rng(0)
    frame, customer = regulars(rng, 80, 30)
    frame = frame.assign(customer_id=customer, tag=frame.index % 2, offer=rng.random(2400))
    data = read(frame.assign(split=np.where(customer < 40, "train", "test")), val_fraction=0)
    scores = data.evaluate("test", lambda x, mask: np.full((len(x), 1), 0.5, np.float32), {}).findings["baselines"]
    margin = 2 * frame[customer >= 40].groupby("customer_id")["reward"].mean().sem()
    assert scores["behaviour"]["estimated_return_high"] - scores["behaviour"]["estimated_return_low"] > 1.8 * margin


def test_dates_that_are_numbers_are_left_out_and_amounts_of_their_size_are_not():
    rng = np.random.default_rng(0)
    days = rng.integers(200, size=600)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    dates = {
        "Date": 45292 + days % 4,
        "OrderDate": 45292 + days + rng.random(600),
        "campaign_start": 45292 + days,
        "batch": times.strftime("%Y%m%d"),
        "created_at": (times - pd.Timestamp(0)) // pd.Timedelta("1ms"),
    }
    amounts = {"salary": rng.integers(40_000, 49_000, 600), "day": days % 7, "spend_to_date": 20_000 + 50 * days}
    frame = offers(600)[0].assign(**dates, **amounts)
    assert observed(read(frame)) == ["age", "income", "plan", *amounts]


def test_a_total_at_the_foot_of_a_log_is_no_decision():
    frame = offers(200)[0]
    data = read(pd.concat([frame, pd.DataFrame([{"offer": "Total", "reward": frame["reward"].sum()}])]))
    assert data.spaces().actions == ["None", "call", "coupon"]
    assert [(entry.count, entry.first) for entry in data.account().dropped] == [(1, "log.csv, line 202")]


def steps(lengths):
    rng = np.random.default_rng(0)
    left = np.concatenate([np.arange(length)[::-1] for length in lengths])
    x = rng.normal(size=len(left))
    frame = pd.DataFrame({"x": x, "action": rng.integers(2, size=len(x)), "reward": rng.normal(x), "done": left == 0})
    return frame, left


def ends(data):
    facts = data.describe()
    return facts["terminals"], facts["timeouts"]


def test_episodes_that_are_all_done_at_one_length_have_timed_out():
    frame, _ = steps([20] * 30)
    data = read(frame, one_step=False)
    assert ends(data) == (0, 30)
    assert not everything(data).terminal.any()
    assert ends(read(frame, one_step=False, done_means="terminal")) == (30, 0)
    assert ends(read(frame.rename(columns={"done": "terminal"}), one_step=False)) == (30, 0)
    np.savez("log.npz", obs=frame[["x"]], actions=frame["action"], rewards=frame["reward"], dones=frame["done"])
    assert ends(TransitionData("log.npz")) == (0, 30)
    with pytest.raises(UsageError, match=r"no table, which data\.columns is for"):
        ends(TransitionData("log.npz", columns={"terminal": "dones"}))


def test_only_the_episodes_that_reach_a_time_limit_have_timed_out():
    assert ends(read(steps([*range(5, 20), *[20] * 12])[0], one_step=False)) == (15, 12)
    assert ends(read(steps([*range(5, 21)] * 6)[0], one_step=False)) == (96, 0)
    assert ends(read(steps([1] * 50)[0], one_step=False)) == (50, 0)


def test_episodes_that_may_have_a_fixed_number_of_stages_are_asked_about():
    frame, left = steps([20] * 30)
    for log in (frame.assign(reward=frame["done"] * frame["x"]), frame.assign(days_left=left), steps([3] * 50)[0]):
        with pytest.raises(UsageError, match=r"Set data\.done_means to terminal"):
            read(log, one_step=False)
    assert ends(read(frame.assign(days_left=left), one_step=False, done_means="timeout")) == (0, 30)


def test_an_episodes_return_and_its_date_are_not_observed():
    frame, left = steps(range(5, 30))
    frame = frame.assign(episode_return=frame["reward"].sum(), return_to_go=left, date=45292 + left)
    data = read(frame, one_step=False)
    assert data.spaces().observations == ["x"]
    assert data.account().unread == ["episode_return", "return_to_go", "date"]
