import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from support.tables.logs import arrays, assert_short, episodes, expected, loaded, step, table

LOG = episodes()


def save(name, **content):
    if name.endswith(".npz"):
        np.savez(name, **content)
    else:
        with h5py.File(name, "w") as file:
            file.update(content)
    return name


def without(content, *keys):
    return {key: value for key, value in content.items() if key not in keys}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
def test_d4rl_arrays_read_as_the_plain_loop_does(name, seed):
    log = episodes(seed, count=20)
    assert loaded(save(name, **arrays(log))) == expected(log)
    assert loaded(save(name, **without(arrays(log), "next_observations"))) == expected(log, final_states=False)


def test_a_timeout_without_its_next_state_is_counted_and_a_one_step_terminal_is_kept():
    data = TransitionData(save("log.npz", **without(arrays(LOG), "next_observations")), val_fraction=0, test_fraction=0)
    assert data.fetch("train", torch.tensor([0])).terminal
    assert data.describe()["steps"] - data.size("train") == 3
    assert str(data.account().dropped[0]).startswith("3 rows: they end in a timeout without a next observation")


def test_a_terminal_wins_over_a_timeout_but_done_does_not():
    flat = arrays(LOG)
    ends = flat["terminals"] | flat["timeouts"]
    assert loaded(save("both.npz", **flat | {"timeouts": ends})) == expected(LOG)
    assert loaded(save("done.npz", **without(flat, "terminals"), dones=ends)) == expected(LOG)
    assert loaded(save("ends.npz", **without(flat, "timeouts"), dones=ends)) == expected(LOG)


def test_columns_shaped_n_by_1_read_as_flat_ones():
    assert loaded(save("log.npz", **{k: v.reshape(len(v), -1) for k, v in arrays(LOG).items()})) == expected(LOG)


def test_d3rlpy_1_1_ends_episodes_by_episode_terminals_alone():
    flat = arrays(LOG)
    ends = flat["terminals"] | flat["timeouts"]
    early = flat["terminals"] | (np.roll(flat["terminals"], -1) & ~ends)
    assert early.sum() > flat["terminals"].sum()
    rest = {**without(flat, "timeouts", "next_observations"), "discrete_action": True, "version": "1.0"}
    assert loaded(save("log.h5", **rest | {"terminals": early}, episode_terminals=ends)) == expected(LOG, False)


def test_d3rlpy_before_1_1_has_its_rewards_and_flags_a_row_later():
    parts = {
        "observations": [e["states"] for e in LOG],
        "actions": [[*e["actions"], 0] for e in LOG],
        "rewards": [[0, *e["rewards"]] for e in LOG],
        "terminals": [[0] * len(e["actions"]) + [e["terminal"]] for e in LOG],
        "episode_terminals": [[0] * len(e["actions"]) + [1] for e in LOG],
    }
    assert loaded(save("log.h5", **{k: np.concatenate(v) for k, v in parts.items()}, discrete_action=True)) == expected(
        LOG
    )


def test_d3rlpy_2_0_stacks_its_episodes():
    log = LOG[:2]
    content = {"observations": [e["states"][:-1] for e in log], "terminated": [e["terminal"] for e in log]}
    content |= {key: [e[key][:, None] for e in log] for key in ("actions", "rewards")}
    assert loaded(save("log.h5", **content, columns=list(content), total_size=2, version="2.0")) == expected(log, False)


D3RLPY = """
import json, d3rlpy, numpy as np
from numpy import hstack
flat, rows = np.load("flat.npz"), {}
for name, observations in (("plain", flat["observations"]), ("parts", np.split(flat["observations"], [1], 1))):
    data = d3rlpy.dataset.MDPDataset(observations, *(flat[k] for k in ("actions", "rewards", "terminals", "timeouts")))
    with open(name + ".h5", "w+b") as file:
        data.dump(file)
    steps = [data.transition_picker(e, i) for e in data.episodes for i in range(e.transition_count)]
    rows[name] = [[hstack(t.observation), t.action, t.reward, hstack(t.next_observation), t.terminal] for t in steps]
json.dump(rows, open("rows.json", "w"), default=lambda array: array.tolist())
"""


def test_files_written_by_d3rlpy_give_its_own_transitions():
    if not (peer := Path(sys.prefix, "d3rlpy")).is_dir():
        pytest.skip("`make test` installs d3rlpy")
    save("flat.npz", **arrays(episodes(count=13)))
    subprocess.run([sys.executable, "-c", D3RLPY], env=os.environ | {"PYTHONPATH": str(peer)}, check=True)
    for name, rows in json.loads(Path("rows.json").read_text()).items():
        assert loaded(f"{name}.h5") == [step(*row) for row in rows] == expected(episodes(count=13), False)


def collect(env_id, data_format, monkeypatch, eval_env=None, **options):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    env, buffers = gymnasium.make(env_id, **options), []
    env.action_space.seed(0)

    def stacked(rows):
        return (
            {key: np.array([row[key] for row in rows]) for key in rows[0]}
            if isinstance(rows[0], dict)
            else np.array(rows)
        )

    for seed in range(12):
        seen, steps = [env.reset(seed=seed)], []
        while not steps or not any(steps[-1][2:]):
            action = env.action_space.sample(seen[-1][1].get("action_mask"))
            state, *outcome, info = env.step(action)
            seen.append((state, info))
            steps.append((action, *outcome))
        parts = map(stacked, (*zip(*seen, strict=True), *zip(*steps, strict=True)))
        names = ("observations", "infos", "actions", "rewards", "terminations", "truncations")
        buffers.append(minari.data_collector.EpisodeBuffer(**dict(zip(names, parts, strict=True))))
    return minari.create_dataset_from_buffers("tests/log-v0", buffers, env, eval_env, data_format=data_format)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Aim-v0", "Doors-v0"])
def test_data_sets_written_by_minari_give_its_own_transitions(env_id, data_format, monkeypatch):
    rows, masks = [], []
    for e in collect(env_id, data_format, monkeypatch, max_episode_steps=15):
        seen = e.observations
        seen = np.hstack([seen["a"], np.eye(2)[seen["b"]]]) if isinstance(seen, dict) else seen
        rows += map(step, seen, e.actions, e.rewards, seen[1:], e.terminations)
        masks += [mask.tolist() for mask in e.infos.get("action_mask", [])[:-1]]
    assert loaded("tests/log-v0") == loaded("minari/tests/log-v0") == rows
    data = TransitionData("tests/log-v0", val_fraction=0, test_fraction=0)
    assert data.describe()["environment"] == env_id
    if masks:
        assert data.fetch("train", torch.arange(len(rows))).mask.tolist() == masks
    if env_id == "CartPole-v1":  # its own time limit applies, and not the registered one
        lean = data.evaluate("val", lambda x, mask: (x[:, 2] + x[:, 3] > 0).astype(int), {})
        assert lean.metrics["return"] == 15


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_minari_data_set_with_multi_discrete_actions_has_their_parts_and_masks(data_format, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    env, buffers, actions, masks = gymnasium.make("Recall-v0"), [], [], []
    for seed in range(4):
        seen, steps = [env.reset(seed=seed)], []
        for _ in range(6):
            actions.append(env.action_space.sample(seen[-1][1]["action_mask"]))
            masks.append(np.outer(*seen[-1][1]["action_mask"]).ravel().tolist())
            state, *outcome, info = env.step(actions[-1])
            seen.append((state, info))
            steps.append((actions[-1], *outcome))
        parts = tuple(np.array([info["action_mask"][part] for _, info in seen]) for part in (0, 1))
        infos = {"action_mask": parts if data_format == "hdf5" else np.hstack(parts)}
        taken = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        content = {"observations": np.array([state for state, _ in seen]), **{k: np.array(v) for k, v in taken}}
        buffers.append(minari.data_collector.EpisodeBuffer(**content, infos=infos))
    minari.create_dataset_from_buffers("tests/log-v0", buffers, env, data_format=data_format)
    data = TransitionData("tests/log-v0", val_fraction=0, test_fraction=0, history_length=2)
    batch = data.fetch("train", torch.arange(24))
    assert [data.spaces().actions[index] for index in batch.action] == [f"{a}_{b}" for a, b in actions]
    assert batch.mask.tolist() == masks


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_id_is_fetched_from_the_hub_and_its_code_is_never_imported(hub, monkeypatch):
    collect("CartPole-v1", "hdf5", monkeypatch)
    folder = Path("minari/tests/log-v0/data")
    stated = json.loads((folder / "metadata.json").read_text())
    stated["env_spec"] = json.dumps({"id": "this:CartPole-v1", "entry_point": "this:s"})
    (folder / "metadata.json").write_text(json.dumps(stated))
    hub.add("farama-minari/public", {f"log-v0/data/{file.name}": file.read_bytes() for file in folder.iterdir()})
    assert loaded("public/log-v0") == loaded(folder)
    assert "this" not in sys.modules


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("eval_id", ["CartPole-v1", "CartPole-v0"])
def test_a_minari_data_set_is_scored_in_its_evaluation_environment(eval_id, monkeypatch):
    collect("CartPole-v1", "hdf5", monkeypatch, gymnasium.make(eval_id, max_episode_steps=7), max_episode_steps=15)

    def episode_length(**settings):
        data = TransitionData("tests/log-v0", val_episodes=2, **settings)
        scores = data.evaluate("val", lambda x, mask: (x[:, 2] + x[:, 3] > 0).astype(int), {})
        return scores.metrics["episode_length"], any("may not compare" in warning for warning in data.warnings)

    assert episode_length() == (7, True)
    assert episode_length(env_id=f"gymnasium:{eval_id}")[0] == 7
    assert episode_length(env_id="CartPole-v1")[0] == (7 if eval_id == "CartPole-v1" else 15)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_episodes_of_a_million_steps_are_announced(monkeypatch):
    collect("CartPole-v1", "hdf5", monkeypatch, max_episode_steps=10**6)
    data = TransitionData("tests/log-v0")
    data.setup("fit")
    assert "may take 1,000,000 steps" in data.warnings[0]


def test_the_public_files_load_as_their_sources_state(real_data):
    stated = {
        "minari_door_human": (25, 6729, 0, 802.8),
        "d3rlpy_cartpole/cartpole_v1.1.0.h5": (1582, 99_866, 1448, 63.1),
        "d3rlpy_cartpole/cartpole_random_v1.1.0.h5": (4512, 99_999, 4511, 22.2),
        "d3rlpy_pendulum/pendulum_v1.1.0.h5": (500, 99_500, 0, -180.5),
    }
    for name, counts in stated.items():
        data = TransitionData(str(real_data / name))
        facts = data.describe()
        account = data.account()
        assert account.read == account.used + sum(entry.count for entry in account.dropped)
        assert (facts["episodes"], facts["steps"], facts["terminals"], round(facts["mean_return"], 1)) == counts


def with_final_rows(flag_on_final):
    frame = table(LOG)
    final = frame.groupby("episode").tail(1).assign(step=99, action=None, reward=None)
    final[["obs_0", "obs_1", "obs_2"]] = np.stack([e["states"][-1] for e in LOG])
    (frame if flag_on_final else final)[["terminal", "timeout"]] = False
    return pd.concat([frame, final])


def as_lists():
    frame, flat = table(LOG).drop(columns=["obs_0", "obs_1", "obs_2"]), arrays(LOG)
    return frame.assign(obs=flat["observations"].tolist(), next_obs=flat["next_observations"].tolist())


def with_words():
    frame = table(LOG)
    end = np.select([frame.pop("terminal"), frame.pop("timeout")], ["Terminal", "Time limit"], "")
    return frame.assign(end=end, action=np.array(["buy", "hold", "sell"])[frame["action"]])


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("make", "final_states"),
    [
        (lambda: table(LOG), False),
        (lambda: table(LOG).sample(frac=1, random_state=0), False),
        (lambda: table(LOG).drop(columns=["episode", "step"]), False),
        (lambda: table(LOG).drop(columns="timeout"), False),
        (lambda: table(LOG).rename(columns={"obs_0": "Angle", "obs_1": "Speed", "obs_2": "Heat"}), False),
        (with_words, False),
        (as_lists, True),
        (lambda: with_final_rows(True), True),
        (lambda: with_final_rows(False), True),
    ],
)
def test_tables_read_as_the_plain_loop_does(make, final_states, ending):
    getattr(make(), f"to_{ending}")(f"log.{ending}", index=False)
    assert loaded(f"log.{ending}") == expected(LOG, final_states)


@pytest.mark.parametrize("seed", range(5))
def test_splits_are_by_episode_and_the_scaler_sees_only_the_training_ones(seed):
    frame = table(episodes(seed, count=60))
    frame.assign(obs_0=frame["episode"]).to_csv("log.csv")
    data = TransitionData("log.csv", seed=seed)
    seen = [data.fetch(s, torch.arange(data.size(s))).observation[:, 0] for s in ("train", "val", "test")]
    assert all(map(len, seen))
    assert sum(len(part.unique()) for part in seen) == len(torch.cat(seen).unique())
    assert data.splits.statistics().mean[0] == pytest.approx(seen[0].mean())


def changed(key, change):
    return lambda: save("log.npz", **arrays(LOG) | {key: change(arrays(LOG)[key])})


def cut_off(name):
    def make():
        content = Path(save(name, **arrays(episodes(count=500)))).read_bytes()
        Path(name).write_bytes(content[: len(content) // 2])
        return name

    return make


def csv(change):
    return lambda: change(table(LOG)).to_csv("log.csv", index=False) or "log.csv"


def pendulum(action):
    return lambda: save("log.npz", **arrays(LOG) | {"actions": arrays(LOG)["actions"] * 0 + action})


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (changed("rewards", lambda x: x[:-1]), {}, "unequal length"),
        (changed("observations", lambda x: np.where(x == x[2, 1], np.nan, x)), {}, "step 2: the observations hold NaN"),
        (changed("observations", lambda x: np.zeros((len(x), 8, 8, 3), np.uint8)), {}, "images of shape (8, 8, 3)"),
        (changed("rewards", lambda x: x.astype(object)), {}, "pickled objects"),
        (changed("terminals", lambda x: x * 0.5), {}, "must be 0 or 1"),
        (lambda: save("log.npz", **without(arrays(LOG), "terminals", "timeouts")), {}, "no end flags"),
        (lambda: save("log.h5", **without(arrays(LOG), "rewards")), {}, "no array called rewards"),
        (lambda: save("log.h5", **arrays(LOG), action_masks=np.eye(3)[arrays(LOG)["actions"] - 1]), {}, "mask forbids"),
        (lambda: Path("log.pkl").touch() or "log.pkl", {}, "pickles"),
        (cut_off("log.h5"), {}, "cut off"),
        (cut_off("log.npz"), {}, "cut off"),
        (pendulum(2.5), {"env_id": "Pendulum-v1"}, "step 0: the action 2.5 is out of range (-2 to 2)"),
        (pendulum(1.5), {"action_range": (-1, 1)}, "out of range (-1 to 1)"),
        (pendulum(1), {"env_id": "CartPole-v1"}, "it observes 4 numbers, and the log 3"),
        (pendulum(1), {"env_id": "Nowhere-v0"}, "Nowhere-v0 cannot be made"),
        (csv(lambda f: f.assign(obs_3=0)), {"env_id": "CartPole-v1"}, "the action 2 is out of range (0 to 1)"),
        (csv(lambda f: f.assign(obs_3=0, action=0.5)), {"env_id": "CartPole-v1"}, "should be discrete"),
        (csv(lambda f: f.drop(columns=["terminal", "timeout"])), {}, "no end flags"),
        (csv(lambda f: f.assign(reward=f["reward"].mask(f.index == 3))), {}, "line 5: 'reward' is empty"),
        (csv(lambda f: f.drop(columns="step")[::-1]), {}, "an end flag is set, but its episode goes on"),
        (csv(lambda f: pd.concat([f, f[3:4]])), {}, "repeats a step"),
    ],
)
def test_bad_input_is_refused_briefly(make, settings, message):
    with pytest.raises(UsageError) as refusal:
        TransitionData(make(), **settings).setup("fit")
    assert message in str(refusal.value)
    assert_short(refusal.value)
