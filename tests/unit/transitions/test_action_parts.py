"""Actions with several discrete parts, and their masks."""

import gymnasium
import numpy as np
import pandas as pd
import pytest

from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from litpolicy.runtime.storage.migrations import upgrade
from support.tables.logs import (
    Recall,
    all_rows,
    arrays,
    assert_short,
    episodes,
    offers,
    predicted,
    random_export,
    read_csv_log,
    table,
)

LOG = episodes(count=30)
STEPS = table(LOG).assign(terminal=lambda rows: rows["terminal"] | rows["timeout"])
MOVE, FIRE = STEPS.pop("action").to_numpy(), (STEPS["reward"] > 0).to_numpy(int)
PAIRS = np.column_stack([MOVE, FIRE])
RANDOM = np.random.default_rng(0)
MAY_MOVE = np.eye(3, dtype=int)[MOVE] | RANDOM.integers(2, size=(len(MOVE), 3))
MAY_FIRE = np.eye(2, dtype=int)[FIRE] | RANDOM.integers(2, size=(len(MOVE), 2))
ALLOWED = MAY_MOVE[:, :, None] * MAY_FIRE[:, None]
WORDS = np.array(["Up", "down", "left"])
NAMED = STEPS.assign(action_move=WORDS[MOVE], action_fire=FIRE)


@pytest.mark.parametrize(
    "frame",
    [
        STEPS.assign(action_0=MOVE, action_1=FIRE),
        STEPS.assign(action_0=10.0 * MOVE - 10, action_1=FIRE > 0),
        STEPS.assign(action=PAIRS.tolist()),
        STEPS.assign(action=list(map(str, PAIRS))),
        STEPS.assign(action=list(map(repr, PAIRS))),
        NAMED,
        NAMED.assign(action_fire=0.5 * FIRE),
    ],
)
def test_several_discrete_columns_are_one_action(frame):
    data = read_csv_log(frame)
    assert [len(choices) for choices in data.spaces().parts.values()] == [3, 2]
    assert all_rows(data).action.tolist() == (2 * MOVE + FIRE).tolist()


def mask_columns(names, flags):
    return dict(zip(names, flags.T, strict=True))


@pytest.mark.parametrize(
    "masks",
    [
        {"action_mask": np.hstack([MAY_MOVE, MAY_FIRE]).tolist()},
        {"action_mask": ALLOWED.reshape(-1, 6).tolist()},
        {"action_mask": ALLOWED.tolist()},
        {"action_mask": [[move.tolist(), fire.tolist()] for move, fire in zip(MAY_MOVE, MAY_FIRE, strict=True)]},
        {"action_mask": [repr((np.int8(move), np.int8(fire))) for move, fire in zip(MAY_MOVE, MAY_FIRE, strict=True)]},
        {"mask_fire": MAY_FIRE.tolist(), "mask_move": MAY_MOVE.tolist()},
        mask_columns(["mask_fire_1", "mask_fire_0"], MAY_FIRE[:, ::-1])
        | mask_columns(["mask_move_left", "mask_move_down", "mask_move_up"], MAY_MOVE[:, ::-1]),
    ],
)
def test_masks_are_read_by_part_or_by_combination(masks):
    data = read_csv_log(NAMED.assign(**masks))
    assert all_rows(data).mask.tolist() == ALLOWED.reshape(-1, 6).tolist()
    decided, _ = predicted(data, random_export(data)[0], "log.csv")
    assert (decided.filter(like="value_").notna().to_numpy() == ALLOWED.reshape(-1, 6)).all()


def test_arrays_have_parts_and_their_masks_count_choices_that_were_never_taken():
    masks = np.hstack([MAY_MOVE, MAY_FIRE[:, :1], np.ones((len(MOVE), 1)), MAY_FIRE[:, 1:]])
    np.savez("log.npz", **arrays(LOG) | {"actions": PAIRS * [1, 2]}, action_masks=masks)
    data = TransitionData("log.npz", val_fraction=0, test_fraction=0)
    assert data.spaces().parts == {"action_0": ["0", "1", "2"], "action_1": ["0", "1", "2"]}
    assert all_rows(data).action.tolist() == (3 * MOVE + 2 * FIRE).tolist()


def test_the_export_and_predict_give_the_parts_back():
    frame = NAMED.assign(action_fire=5 * FIRE - 1, action_mask=np.hstack([MAY_MOVE, MAY_FIRE]).tolist())
    data = read_csv_log(frame)
    policy, loaded, session = random_export(data)
    x, joint, flat = all_rows(data).observation.numpy(), ALLOWED.reshape(-1, 6), np.hstack([MAY_MOVE, MAY_FIRE])
    move, fire = np.divmod(policy.act(x, joint), 2)
    parts = np.column_stack([move, 5 * fire - 1]).tolist()
    assert loaded.action_parts == {"action_move": WORDS.tolist(), "action_fire": ["-1", "4"]}
    tuples = list(zip(MAY_MOVE, MAY_FIRE, strict=True))
    for mask in (joint, flat, ALLOWED, (MAY_MOVE, MAY_FIRE), tuples, flat.tolist()):
        assert loaded.act(x, mask).tolist() == parts
    assert [loaded.act(*row).tolist() for row in zip(x, tuples, strict=True)] == parts
    for mask in (joint, flat):
        action, names = session.run(["action", "action_name"], {"observation": x, "mask": mask > 0})
        assert (action.tolist(), names[:, 0].tolist()) == (parts, WORDS[move].tolist())
    with pytest.raises(Exception, match="Reshape"):
        session.run(None, {"observation": x, "mask": np.ones((len(x), 7), bool)})
    with pytest.raises(UsageError, match=r"one for each choice \(5\), or for each combination \(6\)"):
        loaded.act(x[0], np.ones(7))

    decided, _ = predicted(data, policy, "log.csv")
    assert list(decided)[:4] == ["row", "action_move", "action_fire", "value_Up_-1"]
    assert decided["action_move"].tolist() == WORDS[move].tolist()
    assert decided["action_fire"].tolist() == (5 * fire - 1).tolist()
    np.testing.assert_allclose(decided.filter(like="value_"), loaded.values(x, flat))


def test_a_combination_that_was_never_logged_has_no_value_and_is_the_last_resort():
    frame = STEPS.assign(action_0=MOVE, action_1=MOVE % 2, mask=[[1] * 5] * len(MOVE))
    data = read_csv_log(frame)
    data.setup("fit")
    data.begin_training()
    assert any("allows no other: 0_1, 1_0, 2_1. No training row" in warning for warning in data.warnings)
    _, loaded, session = random_export(data)
    x, mask = RANDOM.normal(size=(200, 3)).astype(np.float32), np.ones((200, 5), bool)
    for actions in (loaded.act(x, mask), session.run(["action"], {"observation": x, "mask": mask})[0]):
        assert (actions[:, 1] == actions[:, 0] % 2).all()
    assert np.isnan(loaded.values(x[0], mask[0])).tolist() == [False, True, True, False, False, True]
    assert loaded.act(x[0], ([0, 1, 0], [1, 0])).tolist() == [1, 0]
    later = read_csv_log(frame.assign(action_1=FIRE))
    later.load_state_dict(data.state_dict())
    later.setup("fit")
    later.begin_training()
    assert later.trained_schema.spaces.unlogged is None


def test_a_part_named_row_does_not_displace_the_row_numbers():
    data = read_csv_log(STEPS.assign(row=MOVE, col=FIRE), columns={"action": ["row", "col"]})
    decided, _ = predicted(data, random_export(data)[0], "log.csv")
    assert (list(decided)[:3], decided["row"].tolist()) == (["row", "action_row", "col"], list(range(len(MOVE))))


@pytest.mark.usefixtures("brief_estimates")
def test_a_one_step_log_may_have_parts():
    frame = offers(600)[0].assign(size=RANDOM.choice([0, 10], 600), propensity=lambda rows: rows["propensity"] / 2)
    data = read_csv_log(frame, one_step=True, columns={"action": ["offer", "size"]})
    assert data.spaces().actions == ["None_0", "None_10", "call_0", "call_10", "coupon_0", "coupon_10"]
    _, loaded, _ = random_export(data)
    assert loaded.act(frame).shape == (600, 2)
    with pytest.raises(UsageError, match=r"takes None_0, .* more often than its propensities allow"):
        read_csv_log(frame.assign(propensity=0.02), one_step=True, columns={"action": ["offer", "size"]}).setup("fit")


def test_a_stored_config_keeps_its_whole_numbers_continuous_and_its_printed_lists_names():
    config = {"format_version": 1, "data": {"init_args": {"estimate_gamma": 0.9, "action_type": "auto"}}}
    upgrade("config", config, "config.yaml")
    stored = config["data"]["init_args"]
    amounts = read_csv_log(STEPS.assign(action_0=MOVE, action_1=FIRE), **stored)
    assert (amounts.spaces().low, amounts.spaces().high) == ([0, 0], [2, 1])
    later = TransitionData("log.csv", val_fraction=0, test_fraction=0)
    later.load_state_dict(amounts.state_dict() | {"spaces": list(amounts.spaces())[:5]})
    assert later.describe() == amounts.describe()
    assert read_csv_log(STEPS.assign(action=list(map(str, PAIRS))), **stored).spaces().actions[:2] == ["[0 0]", "[0 1]"]
    assert read_csv_log(STEPS.assign(action=MOVE), **stored).spaces().discrete


RECALLED = pd.DataFrame({"obs": 1, "action_0": [1, 2], "action_1": 5, "reward": 0, "terminal": 1})


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (STEPS.assign(action_0=STEPS.index, action_1=STEPS.index), {}, "limit of 4096. If they are amounts, set"),
        (NAMED.assign(action_fire=STEPS["reward"]), {}, "words, and amounts in 'action_fire'"),
        (NAMED.assign(action_move=NAMED["action_move"].mask(NAMED.index == 3)), {}, "line 5: 'action_move' is empty"),
        (NAMED.assign(mask=[[1] * 4] * len(MOVE)), {}, "A mask has 4 flags, but the action's parts have 3, 2 choices"),
        (NAMED.assign(mask=[[1, 1, 1, 1, 0]] * len(MOVE)), {}, "its mask forbids"),
        (RECALLED, {"env_id": "Recall-v0"}, "line 3: the action 2, 5 has a part that is none of its choices"),
        (RECALLED.drop(columns="action_1"), {"env_id": "Recall-v0"}, "should be MultiDiscrete"),
        (RECALLED, {"env_id": "Doors-v0"}, "should be Discrete"),
    ],
)
def test_parts_that_do_not_fit_are_refused_briefly(frame, settings, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read_csv_log(frame, **settings).setup("fit")
    assert_short(refusal.value)


def test_an_environment_with_too_many_combinations_is_refused_before_it_is_played(monkeypatch):
    monkeypatch.setattr(Recall, "action_space", gymnasium.spaces.MultiDiscrete([10] * 30))
    with pytest.raises(UsageError, match=r"30 parts .* limit of 4096"):
        TransitionData(env_id="Recall-v0").setup("fit")
