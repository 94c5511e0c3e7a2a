"""Logs as people's own scripts save them, and the account of what became of their rows."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from support.tables.logs import arrays, episodes, expected, loaded, table

LOG = episodes(count=12)
FLAT = arrays(LOG)
STATE = ["obs_0", "obs_1", "obs_2"]


def write_lines(rows, name="log.json"):
    Path(name).write_text("".join(json.dumps(row, default=lambda array: array.tolist()) + "\n" for row in rows))
    return name


def write_csv(frame, **options):
    frame.to_csv("log.csv", index=False, **options)
    return "log.csv"


def with_printed_states(printed):
    return table(LOG).drop(columns=STATE).assign(state=list(map(printed, FLAT["observations"])))


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(
    "printed",
    [
        str,
        repr,
        lambda state: np.array2string(state, max_line_width=10),
        lambda state: np.array2string(state, formatter={"float": "{:.3e}".format}),
        lambda state: str(state[:, None]),
        lambda state: repr(list(state)),
        lambda state: repr(tuple(state.tolist())),
        lambda state: repr([state[:1], state[1:2], state[2:]]),
        lambda state: repr(torch.tensor(state, dtype=torch.float64)),
        lambda state: repr(torch.tensor(state, requires_grad=True) * 1),
    ],
)
def test_printed_arrays_are_read_as_their_numbers(printed, separator):
    assert loaded(write_csv(with_printed_states(printed), sep=separator)) == expected(LOG, final_states=False)


def test_one_environments_vectors_are_single_steps():
    frame = with_printed_states(lambda state: str(state[None]))
    for name in ("action", "reward", "terminal", "timeout"):
        frame[name] = [str(np.array([value])) for value in frame[name]]
    assert loaded(write_csv(frame)) == expected(LOG, final_states=False)


def test_printed_actions_are_amounts_unless_they_are_whole_moves():
    amounts = table(LOG).assign(action=[str(state[:2]) for state in FLAT["observations"]], action_prob=0.5)
    assert TransitionData(write_csv(amounts)).describe()["actions"] == ["action_0", "action_1"]
    assert len(TransitionData(write_csv(amounts.assign(action_grip="[0.5]"))).describe()["actions"]) == 3
    moves = table(LOG).assign(action=[str((int(action), 0)) for action in FLAT["actions"]])
    assert TransitionData(write_csv(moves)).describe()["actions"] == ["(0, 0)", "(1, 0)", "(2, 0)"]


def sample_batches(size):
    """RLlib's layout, in which a line may end within an episode."""
    steps = table(LOG)
    columns = {
        "eps_id": steps["episode"].to_numpy() + 10**12,
        "t": steps["step"].to_numpy(),
        "obs": FLAT["observations"],
        "new_obs": FLAT["next_observations"],
        "actions": FLAT["actions"],
        "rewards": FLAT["rewards"],
        "terminateds": FLAT["terminals"],
        "truncateds": FLAT["timeouts"],
        "action_prob": np.full(len(steps), 0.5),
        "state_in_0": np.zeros((len(steps), 2)),
        "infos": [{}] * len(steps),
    }
    starts = range(0, len(steps), size)
    return [{"type": "SampleBatch", **{key: value[i : i + size] for key, value in columns.items()}} for i in starts]


def whole_episodes():
    """Each has its last state, and one flag."""
    return [
        {"observations": e["states"], "actions": e["actions"], "rewards": e["rewards"], "terminated": e["terminal"]}
        for e in LOG
    ]


def listed_steps():
    frame = table(LOG).drop(columns=STATE).assign(obs=FLAT["observations"].tolist())
    parts = frame.groupby("episode")
    return [{"episode": number, "steps": part.drop(columns="episode").to_dict("records")} for number, part in parts]


def named_states():
    return [
        {**dict(zip(("angle", "speed", "heat"), row.pop("observations").T, strict=True)), **row}
        for row in whole_episodes()
    ]


@pytest.mark.parametrize("ending", ["json", "parquet", "csv"])
@pytest.mark.parametrize(
    ("rows", "final_states"),
    [
        (sample_batches(7), True),
        (sample_batches(1), True),
        (whole_episodes(), True),
        ([{"episode": i, "t": np.arange(len(row["rewards"])), **row} for i, row in enumerate(whole_episodes())], True),
        ([{**row, "observations": row["observations"][:-1], "goal": [1] * 9} for row in whole_episodes()], False),
        (named_states(), True),
        (listed_steps(), False),
        ([FLAT], True),
    ],
)
def test_rows_of_many_steps_read_as_the_plain_loop_does(rows, final_states, ending):
    name = write_lines(rows)
    frame = pd.DataFrame(map(json.loads, Path(name).read_text().splitlines())).drop(columns="infos", errors="ignore")
    if ending == "parquet":
        name = "log.parquet"
        frame.to_parquet(name)
    elif ending == "csv":
        name = write_csv(frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell))
    assert loaded(name) == expected(LOG, final_states)
    account = TransitionData(name).account()
    assert account.read == account.used + sum(entry.count for entry in account.dropped)


def test_a_policy_trained_on_episodes_predicts_for_each_step_of_them():
    trained = TransitionData(write_lines(sample_batches(7)))
    assert trained.account().unread == ["type", "action_prob", "state_in_0", "infos"]
    write_lines([{"obs": FLAT["observations"][i : i + 4]} for i in (0, 4)], "only.json")
    write_lines([{"obs": state} for state in FLAT["observations"][:8]], "steps.json")
    actions = {}
    for name in ("log.json", "only.json", "steps.json"):
        data = TransitionData(name)
        data.load_state_dict(trained.state_dict())
        actions[name] = data.decide(SimpleNamespace(act=lambda x, mask: x.argmax(1), value_columns=lambda x, mask: {}))[
            "action"
        ].tolist()
    assert actions["log.json"] == FLAT["observations"].argmax(1).tolist()
    assert actions["only.json"] == actions["steps.json"] == actions["log.json"][:8]


def changed_batch(**changes):
    rows = sample_batches(7)
    return write_lines([rows[0], rows[1] | changes, *rows[2:]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: changed_batch(actions=[0, 1]), "line 2: 'actions' has 2 items for 7 steps"),
        (lambda: changed_batch(obs=[[0, 0, 0]] * 9), "line 2: 'obs' has 9 items for 7 steps"),
        (lambda: changed_batch(rewards=[0, 0, "x", 0, 0, 0, 0]), "line 2, step 2: 'rewards' is 'x'"),
        (lambda: changed_batch(rewards=None), "line 2 has no list of steps"),
        (lambda: write_lines([row | {"obs": "BCJNGGhA" * 9} for row in sample_batches(7)]), "output_compress_columns"),
        (lambda: write_csv(with_printed_states(lambda state: str(np.arange(2000.0)))), r"line 2: .*with '\.\.\.'"),
        (lambda: write_csv(with_printed_states(lambda state: str(state).replace(".", ","))), "line 2: 'state' is"),
        (lambda: write_csv(with_printed_states(lambda state: "[open('x', 'w')]")), "line 2: 'state' is"),
        (lambda: write_csv(with_printed_states(lambda state: str(state[state < 1]))), "is not a list of . numbers"),
    ],
)
def test_lists_that_do_not_fit_are_refused_with_their_place(make, message):
    with pytest.raises(UsageError, match=message):
        TransitionData(make()).setup("fit")


def with_action_words(**respelt):
    words = np.array(["go left", "stay", "go right"], object)[FLAT["actions"]]
    for word, row in zip(respelt.values(), np.flatnonzero(words == "go left"), strict=False):
        words[row] = word
    return write_csv(table(LOG).assign(action=words))


def test_actions_that_differ_in_case_or_spacing_are_one_and_are_counted():
    plain = loaded(with_action_words())
    data = TransitionData(with_action_words(a="GO LEFT", b="Go_Left.", c=" \uff47o  left"))
    assert data.spaces().actions == ["go left", "go right", "stay"]
    assert loaded("log.csv") == plain
    (entry,) = data.account().partly_used
    assert (entry.count, "'go left' for 'GO LEFT'" in entry.reason) == (3, True)
    assert len(TransitionData("log.csv", exact_actions=True).spaces().actions) == 6


def test_a_policy_that_was_trained_on_two_spellings_keeps_them():
    trained = TransitionData(with_action_words(a="GO LEFT"), exact_actions=True)
    later = TransitionData("log.csv")
    later.load_state_dict(trained.state_dict())
    assert later.describe() == trained.describe()


def test_the_account_of_a_table_adds_up_and_names_each_loss():
    frame = table(LOG).assign(comment="fine")
    ending = frame[frame["episode"] == 3].tail(1).assign(step=99, action=None, reward=None)
    frame = pd.concat([frame, ending, ending.assign(episode=50)])
    data = TransitionData(write_csv(frame))
    account = data.account().as_json()
    assert (account["read"], account["used"], account["unread"]) == (len(frame), len(frame) - 6, ["comment"])
    assert [(entry["count"], entry["first"]) for entry in account["dropped"]] == [
        (1, f"log.csv, line {len(frame) + 1}"),
        (5, "log.csv, line 3"),
    ]
    assert [entry["count"] for entry in account["partly_used"]] == [1]
    data.print_account()
    assert any("data.columns.next_observation" in warning for warning in data.warnings)


def test_the_account_of_several_array_files_adds_up():
    Path("logs").mkdir()
    content = {key: value for key, value in FLAT.items() if key != "next_observations"}
    np.savez("logs/a.npz", **content, infos=FLAT["rewards"])
    np.savez("logs/b.npz", **content, qpos=FLAT["rewards"])
    account = TransitionData("logs").account()
    steps = 2 * len(FLAT["rewards"])
    assert (account.read, account.used, account.unread) == (steps, steps - 12, ["infos", "qpos"])
    assert [(entry.count, entry.first) for entry in account.dropped] == [(12, "logs/a.npz, step 1")]
