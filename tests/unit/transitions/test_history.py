"""States of several steps: in training, in `predict`, and from the export."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from support.tables.logs import all_rows, arrays, episodes, predicted, random_export, read_csv_log, table

LOG = episodes(count=14)
STATE = ["obs_0", "obs_1", "obs_2"]


def plain_state(episode, step, length):
    state = [*episode["states"][step]]
    for earlier in range(step - 1, step - length, -1):
        state += [*episode["states"][max(earlier, 0)]]
        state += [earlier >= 0 and episode["actions"][earlier] == action for action in range(3)]
    return np.float32(state).tolist()


@pytest.mark.parametrize("length", [2, 3, 9])
@pytest.mark.parametrize("seed", range(3))
def test_a_state_has_the_earlier_steps_of_its_own_episode(seed, length):
    log = episodes(seed, count=15)
    np.savez("log.npz", **arrays(log))
    data = TransitionData("log.npz", history_length=length, val_fraction=0, test_fraction=0)
    batch = all_rows(data)
    steps = [(episode, step) for episode in log for step in range(len(episode["actions"]))]
    assert batch.observation.tolist() == [plain_state(episode, step, length) for episode, step in steps]
    following = np.array([plain_state(episode, step + 1, length) for episode, step in steps])
    assert (batch.next_observation.numpy() == following)[~batch.terminal].all()
    assert data.splits.past_inputs() == [False] * 3 + [True] * 6 * (length - 1)
    assert data.splits.preview([0])[0].endswith(f"observation_2, and {6 * (length - 1)} earlier values")


def with_words(frame):
    return frame.assign(action=np.array(["buy", "hold", "sell"])[frame["action"]])


def with_parts(frame):
    return frame.rename(columns={"action": "action_move"}).assign(action_size=5 * (frame["reward"] > 0))


def with_raw_columns(frame):
    kind = np.where(frame["obs_1"] > 0, "up", "down")
    return frame.assign(obs_0=frame["obs_0"].mask(frame["obs_0"] > 1), obs_1=kind)


KINDS = {
    "numbers": (lambda frame: frame, {}),
    "words": (with_words, {}),
    "parts": (with_parts, {}),
    "amounts": (lambda frame: frame.assign(action=10 + frame["reward"]), {}),
    "raw": (with_raw_columns, {"raw_columns": True}),
    "masks": (lambda frame: frame.assign(mask_0=1, mask_1=(frame["action"] == 1) | (frame["obs_0"] > 0), mask_2=1), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_training_predict_python_and_onnx_make_the_same_states(kind):
    change, settings = KINDS[kind]
    frame = change(table(LOG)).assign(terminal=lambda rows: rows["terminal"] | rows["timeout"])
    data = read_csv_log(frame, history_length=3, **settings)
    policy, loaded, session = random_export(data)
    batch = all_rows(data)
    masks = None if batch.mask is None else batch.mask.numpy()
    chosen, taken = policy.act(batch.observation.numpy(), masks), batch.action.numpy()
    assert len(np.unique(chosen)) > 1
    if kind == "parts":
        chosen, taken = loaded.parts.numbers[chosen], loaded.parts.numbers[taken]

    rows, acted = frame[STATE].to_dict("records"), []
    for row, step in enumerate(frame["step"]):
        history = [(rows[earlier], taken[earlier]) for earlier in range(row - step, row)]
        acted.append(loaded.act(rows[row], None if masks is None else masks[row], history=history))
    np.testing.assert_allclose(acted, chosen, atol=1e-4)

    window = np.arange(len(frame))[:, None] + [-2, -1, 0]  # reaches into other episodes, which must not count
    inputs = {"earlier_actions": taken[window[:, :2]], "step": frame["step"].to_numpy()}
    if kind == "raw":
        types = {"obs_0": np.float32, "obs_1": object, "obs_2": np.float32}
        inputs |= {f"columns.{name}": frame[name].to_numpy(dtype)[window] for name, dtype in types.items()}
    else:
        inputs["observation"] = frame[STATE].to_numpy(np.float32)[window]
    inputs |= {} if masks is None else {"mask": masks}
    np.testing.assert_allclose(session.run(["action"], inputs)[0], chosen, atol=1e-4)

    whole, _ = predicted(data, policy, "log.csv")
    written = whole.filter(regex="^action").replace({"buy": 0, "hold": 1, "sell": 2}).to_numpy(float)
    np.testing.assert_allclose(written.reshape(chosen.shape), chosen, atol=1e-4)
    new = frame.copy()
    for name in new.filter(regex="^action"):  # each episode's last row is yet to be decided
        new[name] = new[name].mask(new["terminal"])
    new = new.drop(columns=["reward", "terminal", "timeout"]).sample(frac=1, random_state=0)
    new[new.columns[::-1]].to_csv("new.csv", index=False)
    shuffled, warnings = predicted(data, policy, "new.csv")
    assert (shuffled["row"].tolist(), warnings) == (list(range(len(frame))), [])
    pd.testing.assert_frame_equal(shuffled.iloc[:, 1:], whole.iloc[new.index, 1:].reset_index(drop=True), atol=1e-5)


def test_predict_reads_episodes_from_flags_arrays_and_rows_of_many_steps():
    data = read_csv_log(table(LOG), history_length=3)
    policy, _, _ = random_export(data)
    whole, _ = predicted(data, policy, "log.csv")
    table(LOG).drop(columns=["episode", "step", "reward"]).to_csv("flags.csv", index=False)
    np.savez("log.npz", **{key: value for key, value in arrays(LOG).items() if key != "rewards"})
    lines = [json.dumps({"obs": one["states"][:-1].tolist(), "actions": one["actions"].tolist()}) for one in LOG[2:]]
    Path("lists.jsonl").write_text("\n".join(lines))
    for path, first in (("flags.csv", 0), ("log.npz", 0), ("lists.jsonl", 2)):
        found, warnings = predicted(data, policy, path)
        np.testing.assert_allclose(found.iloc[:, 1:], whole.iloc[first:, 1:], atol=1e-5)
        assert not warnings


def test_without_actions_predict_looks_back_on_its_own_and_says_so():
    data = read_csv_log(table(LOG), history_length=3)
    policy, _, _ = random_export(data)
    new = table(LOG)[["episode", "step", *STATE]]
    new.to_csv("new.csv")
    own, (warning,) = predicted(data, policy, "new.csv")
    assert "the policy's own earlier choices" in warning
    new.assign(action=own["action"]).to_csv("new.csv")
    pd.testing.assert_frame_equal(predicted(data, policy, "new.csv")[0], own)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame[[*STATE, "action"]], "does not say where its episodes end"),
        (lambda frame: frame.assign(action=frame["action"].mask(frame["step"] == 1)), "but the episode goes on"),
        (lambda frame: frame.assign(action=7), "the action 7 is out of range"),
    ],
)
def test_predict_refuses_rows_whose_history_is_unclear(change, message):
    data = read_csv_log(table(LOG), history_length=2)
    change(table(LOG)).to_csv("new.csv")
    with pytest.raises(UsageError, match=message):
        predicted(data, random_export(data)[0], "new.csv")


def test_act_asks_for_the_history_and_checks_it():
    _, loaded, _ = random_export(read_csv_log(table(LOG), history_length=2))
    x = np.zeros(3)
    assert (loaded.history_length, loaded.column_names) == (2, STATE)
    assert loaded.values(np.zeros((5, 3)), history=[(np.ones((5, 3)), np.zeros(5, int))]).shape == (5, 3)
    for history, message in ((None, "Pass history"), ([x], "Pass history"), ([(x, 3)], "has the action 3")):
        with pytest.raises(UsageError, match=message):
            loaded.act(x, history=history)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"history_length": 0}, "data.history_length must be from 1 to 32"),
        ({"history_length": 33}, "data.history_length must be from 1 to 32"),
        ({"history_length": 2, "one_step": True}, "data.one_step .* Unset data.history_length"),
        ({"history_length": 32}, "the limit is 4096. Lower data.history_length"),
    ],
)
def test_a_history_that_cannot_be_had_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        read_csv_log(table(LOG).assign(action=200), **settings).setup("fit")
