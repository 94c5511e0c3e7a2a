"""What an algorithm's request makes of the data's splits."""

from pathlib import Path

import pytest
import torch

from litpolicy.data.decisions import AllActions, Transitions
from litpolicy.data.offline_splits import OfflineRequest
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.datamodules import MarketData, TransitionData
from support.tables.logs import episodes, table


def log(name="log.csv", **settings):
    frame = table(episodes(count=100))
    frame.assign(obs_0=frame["episode"]).to_csv(name, index=False)
    return TransitionData(name, **{"seed": 0, **settings})


def episodes_in(splits, *names):
    return {int(x) for name in names for x in splits.fetch(name, torch.arange(splits.size(name))).observation[:, 0]}


def record_of(splits):
    return {splits.describe()["fingerprint"]: splits.record_training_rows()}


def test_the_loaders_serve_the_batches_that_were_asked_for_from_the_same_splits():
    data = MarketData(generated_rows=600, history_length=2)
    splits = data.splits
    assert isinstance(next(iter(data.train_dataloader())), Transitions)
    for next_states in (True, False):
        assert data.prepare(OfflineRequest(all_actions=True, next_states=next_states)) is splits
        batch = next(iter(data.train_dataloader()))
        assert isinstance(batch, AllActions)
        assert (batch.next_observation is not None) == next_states


def test_trained_rows_give_new_splits_and_leave_the_first_ones_as_they_are():
    earlier, data = log(seed=1).splits, log()
    first = data.prepare(OfflineRequest())
    held_out = episodes_in(first, "val", "test")
    second = data.prepare(OfflineRequest(trained_rows=TrainedRows(earlier=record_of(earlier))))
    assert data.splits is second
    assert episodes_in(second, "val", "test") <= episodes_in(earlier, "val", "test") != held_out
    assert episodes_in(first, "val", "test") == held_out


def test_a_resume_and_the_test_after_training_keep_the_splits():
    data = log()
    data.setup("fit")
    splits = data.splits
    data.load_state_dict(data.state_dict())
    assert data.prepare(OfflineRequest(trained_rows=TrainedRows(own=record_of(splits)))) is splits
    data.setup("test")
    assert data.prepare(OfflineRequest(trained_rows=TrainedRows(own=record_of(log(seed=1).splits)))) is splits


def test_a_file_that_is_named_after_a_split_is_all_of_it_only_when_that_is_scored():
    trained, data = log().splits, log("test.csv")
    data.load_state_dict(trained.schema.as_dict())
    data.setup("test")
    assert len(episodes_in(data.splits, "test")) == len(episodes_in(trained, "train", "val", "test"))
    unseen = data.prepare(OfflineRequest(trained_rows=TrainedRows(own=record_of(trained))))
    assert episodes_in(unseen, "test") == episodes_in(trained, "val", "test")
    data.setup("validate")
    assert episodes_in(data.splits, "val") == episodes_in(trained, "val")


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_asking_for_splits_reads_no_file(stage):
    state = log().state_dict()
    Path("log.csv").unlink()
    data = TransitionData("log.csv")
    data.setup(stage)
    data.prepare(OfflineRequest())
    data.load_state_dict(state)
    assert data.spaces().observations == ["obs_0", "obs_1", "obs_2"]
