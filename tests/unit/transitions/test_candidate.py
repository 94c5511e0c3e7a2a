"""A column with the actions of the user's own rule, which is scored as a baseline."""

import numpy as np
import pandas as pd
import pytest

from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from litpolicy.tasks.outcome import Outcome
from support.tables.logs import OFFERS, arrays, assert_short, episodes, offers, read_csv_log, table

pytestmark = pytest.mark.usefixtures("brief_estimates")
LOG = episodes(count=40)
STEPS = table(LOG)
RULE = {"columns": {"candidate": "rule"}}
WORDS = np.array(["buy", "hold", "sell"])


def rule(states, mask=None):
    return np.where(states[:, 0] > 0, 2, 0)


def always(action):
    return lambda states, mask: np.full((len(states), *np.shape(action)), action)


def with_final_states():
    final = STEPS.groupby("episode").tail(1).assign(step=99, action=None, reward=None, terminal=False, timeout=False)
    final[["obs_0", "obs_1", "obs_2"]] = np.stack([episode["states"][-1] for episode in LOG])
    frame = pd.concat([STEPS, final]).sample(frac=1, random_state=0)
    return frame.assign(action=frame["action"].astype(float), rule=rule(frame[["obs_0"]].to_numpy()))


def as_words(frame):
    names = dict(enumerate(WORDS))
    return frame.assign(action=frame["action"].map(names), rule=frame["rule"].map(names).str.upper())


def as_parts(frame):
    action, stated = frame.pop("action"), frame.pop("rule")
    return frame.assign(action_0=action, action_1=action * 0 + 7, rule_1=7, rule_0=stated)  # paired by name


@pytest.mark.parametrize(
    ("change", "settings", "act"),
    [
        (lambda frame: frame, {"history_length": 2}, rule),
        (as_words, {}, rule),
        (as_parts, {}, rule),
        (as_parts, {"action_type": "continuous"}, lambda x, mask: np.column_stack([rule(x), np.full(len(x), 7)])),
    ],
)
def test_the_column_scores_as_the_rule_itself_does(change, settings, act):
    data = read_csv_log(change(with_final_states()), test_fraction=0.5, **RULE, **settings)
    policy = always(1 if data.spaces().discrete else [1, 7])
    findings = data.evaluate("test", policy, {"itself": act}).findings
    assert findings["baselines"]["candidate"] == pytest.approx(findings["baselines"]["itself"])
    assert findings["gains"]["candidate"] == pytest.approx(findings["gains"]["itself"])
    assert findings["gains"]["candidate"]["gain"] != 0
    assert not any("rule" in name for name in (*data.spaces().observations, *data.account().unread))


def test_a_timeout_without_the_rules_next_action_is_left_out_of_the_comparison():
    frame = STEPS.assign(rule=rule(STEPS[["obs_0"]].to_numpy()), split=np.where(STEPS["episode"] < 30, "test", "train"))
    plain = read_csv_log(frame, **RULE).evaluate("test", always(1), {}).findings
    data = read_csv_log(frame.assign(next_obs=arrays(LOG)["next_observations"].tolist()), **RULE)
    data.setup("fit")
    assert any("no action for the state after 15 timeouts" in warning for warning in data.warnings)
    findings = data.evaluate("test", always(1), {}).findings
    assert findings["baselines"]["candidate"] == plain["baselines"]["candidate"]
    assert findings["gains"]["candidate"] == plain["gains"]["candidate"]


def test_a_one_step_rule_gets_its_true_value_and_is_not_observed():
    frame, expected = offers(4000)
    stated = np.where(frame["plan"] == "premium", 1, 0)
    data = read_csv_log(frame.assign(rule=OFFERS[stated]), one_step=True, test_fraction=0.4, **RULE)
    findings = data.evaluate("test", always(0), {}).findings
    scores, gain = findings["baselines"]["candidate"], findings["gains"]["candidate"]
    true = expected[np.arange(4000), stated].mean()
    assert scores["estimated_return_low"] < true < scores["estimated_return_high"] < true + 0.4
    assert gain["gain_low"] < expected[:, 0].mean() - true < gain["gain_high"] < 0
    assert not any("rule" in name for name in data.spaces().observations)


def test_with_an_environment_both_are_estimated_and_the_words_say_so(monkeypatch):
    monkeypatch.setattr("litpolicy.tasks.transitions.estimation.fqe.UPDATES", 200)
    action = np.arange(400) % 4
    frame = pd.DataFrame({"obs": 0.0, "action": action, "reward": action, "terminal": 1, "rule": 3})
    data = read_csv_log(frame, env_id="Doors-v0", test_fraction=0.5, test_episodes=2, estimate_gamma=0.5, **RULE)
    monkeypatch.setattr("litpolicy.tasks.transitions.scoring.episodes.EpisodeEstimator.rivals", {})
    result = data.evaluate("test", always(0), {})
    assert result.findings["gains"]["candidate"]["gain"] == pytest.approx(-3, abs=0.1)
    outcome = Outcome.of({"test": result.metrics, **result.findings})
    assert "Your own rule did better, by an estimated" in data.headline(outcome)
    assert "cannot be played in the environment" in data.remarks(outcome)[-1]


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (STEPS.assign(rule=STEPS["action"].mask(STEPS.index == 3)), {}, "line 5: 'rule' is empty, but data.columns"),
        (STEPS.assign(rule=3), {}, r"line 2: the candidate 3 is out of range \(0 to 2\)"),
        (STEPS.assign(action=WORDS[STEPS["action"]], rule="wait"), {}, "the candidate 'wait' is none of buy, hold"),
        (STEPS.assign(action=STEPS["action"] / 4, rule=0.6), {}, r"the candidate 0.6 is out of range \(0 to 0.5\)"),
        (STEPS.assign(rule=2, mask_0=1, mask_1=1, mask_2=STEPS["action"] == 2), {}, "candidate is one that its mask"),
        (STEPS.assign(rule_0=1, rule_1=1), {}, "needs one column for each of the action's"),
        (STEPS, {}, "lacks rule, which data.columns.candidate names"),
        (STEPS.assign(rule=1), {"observation": ["obs_0", "rule"]}, "cannot be both the observation and"),
        (STEPS.assign(rule=1, episode=STEPS.index, terminal=0), {}, "each episode times out after one row"),
    ],
)
def test_a_rule_that_cannot_be_scored_is_refused_before_training(frame, settings, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read_csv_log(frame, columns={"candidate": "rule", **settings}).setup("fit")
    assert_short(refusal.value)


def test_a_rule_is_never_passed_over_in_silence():
    np.savez("log.npz", **arrays(LOG))
    for path in (None, "log.npz"):
        with pytest.raises(UsageError, match=r"data\.columns\.candidate"):
            TransitionData(path, **RULE).setup("fit")
    data = read_csv_log(STEPS.assign(rule=1), **RULE)
    data.setup("fit")
    assert any("no rows to score data.columns.candidate" in warning for warning in data.warnings)
