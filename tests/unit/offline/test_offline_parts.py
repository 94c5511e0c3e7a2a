"""The parts of an offline algorithm, each without the algorithm and without a Trainer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from litpolicy.data.decisions import Evaluation, Spaces
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.datamodules import TransitionData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules.offline.candidates.choice import Candidate, Choice
from litpolicy.lightning_modules.offline.earlier_run import EarlierRun
from litpolicy.lightning_modules.offline.evaluation import PolicyEvaluator
from litpolicy.lightning_modules.offline.scalers import ObservationScaler, RewardScaler
from litpolicy.lightning_modules.offline.stored import OfflineState
from litpolicy.lightning_modules.offline.targets import PolyakAverage, frozen_copy
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.networks import MLPs
from litpolicy.tasks.policy.export import load_policy, save_policy
from litpolicy.tasks.policy.greedy import Policy
from support.tables.logs import episodes, table

REWARDS = {"mean": 1.0, "std": 2.0, "max": 3.0, "range": 50.0}
DOORS = Spaces(["observation_0"], ["0", "1", "2", "3"], masked=True)


def test_a_constant_input_is_only_centred_and_a_wild_one_is_clipped():
    scaler = ObservationScaler(torch.tensor([5.0, 1.0]), torch.tensor([0.0, 2.0]))
    assert scaler(torch.tensor([[6.0, 5.0], [5.0, -99.0]])).tolist() == [[1, 2], [0, -10]]


def test_a_given_reward_scale_keeps_the_shift_and_constant_rewards_are_divided_by_their_size():
    assert RewardScaler.of(REWARDS, "standard", 4.0)(torch.tensor([[3.0]])).tolist() == [8]
    assert RewardScaler.of(REWARDS | {"std": 0.0}, "std")(torch.tensor([3.0])).tolist() == [1]


def test_a_target_follows_its_source_unless_the_step_was_skipped():
    source = MLPs(1, [2, 3, 1], dropout=0.5)
    target = frozen_copy(source)
    assert (target.dropout, target.weights[0].requires_grad) == (0, False)
    before, average = target.weights[0].clone(), PolyakAverage([(target, source)], tau=0.25)
    source.weights[0].data += 1
    average.step(torch.tensor(False))
    assert torch.equal(target.weights[0], before)
    average.step(torch.tensor(True))
    torch.testing.assert_close(target.weights[0], before + 0.25)


def two_players():
    """The first takes the lowest open door, and the second the highest."""
    actor = MLPs(2, [1, 2, 4]).requires_grad_(False)
    actor.weights[-1].zero_()
    actor.biases[-1][:, 0] = torch.tensor([[3.0, 2, 1, 0], [0, 1, 2, 3]])
    candidates = [Candidate("low", "loss/low"), Candidate("high", "loss/high")]
    return candidates, [Policy.of(actor, index, torch.zeros(1), torch.ones(1), DOORS) for index in range(2)]


def test_the_candidate_with_the_lowest_loss_is_chosen_and_tested_beside_cloning():
    data = TransitionData(env_id="Doors-v0", generated_steps=100, val_episodes=20, test_episodes=40)
    evaluator = PolicyEvaluator(data, *two_players())
    choice, validation = evaluator.select({"loss/low": 2.0, "loss/high": 1.0})
    assert choice == Choice(1)
    assert validation.metrics["return"] > evaluator.validate(Choice(0)).metrics["return"] == 0
    test = evaluator.test(choice, ObservationScaler(torch.zeros(1), torch.ones(1)), sizes=[1, 4], seed=0)
    assert (test.findings["candidate"], test.findings["inputs"]) == ("high", {"observation_0": 1.0})
    assert set(test.findings["baselines"]) == {"behaviour", "behaviour_cloning", "fitted_q"}


@pytest.mark.parametrize(("needed", "chosen", "door"), [(2, Choice(1), 3), (4, Choice(1, 2), 2)])
def test_only_evidence_displaces_the_default_action(needed, chosen, door):
    class Cautious(TransitionData):
        default_action = 2

        def evaluate(self, split, policy, baselines, share):
            door = policy(np.zeros(1), np.ones(4))
            return Evaluation({"door": door, "evidence": door})

        def is_convincing(self, metrics, settings_tried):
            return metrics["evidence"] >= needed

    data = Cautious(env_id="Doors-v0", generated_steps=20)
    choice, validation = PolicyEvaluator(data, *two_players()).select({"loss/high": 1.0})
    assert (choice, validation.metrics) == (chosen, {"door": door, "evidence": 3})


def test_an_earlier_run_hands_on_the_rows_of_all_its_stages():
    table(episodes(count=30)).to_csv("log.csv", index=False)
    data = TransitionData("log.csv", seed=1)
    fingerprint, record = data.describe()["fingerprint"], data.splits.record_training_rows()
    checkpoint = {
        "litpolicy": {"shape": {"seed": 1, "fingerprint": fingerprint}},
        "datamodule_hyper_parameters": {"path": "log.csv"},
        "TransitionData": data.state_dict(),
    }
    run, warnings = EarlierRun(checkpoint, TransitionData), Warnings()
    state = OfflineState(data.spaces(), REWARDS, TrainedRows({"a": record}, {"b": record}), is_withheld=True)
    state.write_into(checkpoint)
    assert OfflineState.of(checkpoint) == state
    assert run.trained_rows(warnings) == TrainedRows(earlier={"a": record, "b": record})

    replace(state, trained_rows=TrainedRows()).write_into(checkpoint)  # so that its log is read again
    torch.testing.assert_close(run.trained_rows(warnings).earlier, {fingerprint: record})
    assert not warnings
    table(episodes(count=31)).to_csv("log.csv", index=False)
    assert run.trained_rows(warnings) == TrainedRows()
    assert "may have been trained on" in warnings[0]


@pytest.mark.parametrize("bounds", [(None, None), ([10.0, -1.0], [20.0, 0.0])], ids=["discrete", "continuous"])
def test_a_policy_acts_the_same_when_it_is_loaded_and_in_onnx(bounds):
    torch.manual_seed(0)
    spaces = Spaces(["x", "y", "z"], ["a", "b"], *bounds)
    policy = Policy.of(MLPs(2, [3, 16, 2]), 1, torch.randn(3), torch.rand(3) + 1, spaces)
    save_policy(policy, Path(), "IQL", REWARDS, {})
    x = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32) * 50  # far enough out to be clipped
    actions = policy.act(x)
    assert len(np.unique(actions)) > 1
    assert (load_policy(".").act(x) == actions).all()
    (in_onnx,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"observation": x})
    np.testing.assert_allclose(in_onnx, actions, atol=1e-4)
    Path("scaler.npz").unlink()
    with pytest.raises(UsageError, match="not a complete export"):
        load_policy(".")
