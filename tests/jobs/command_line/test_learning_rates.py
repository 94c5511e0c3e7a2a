"""The learning rate follows what is trained."""

import pytest

from litpolicy.lightning_modules import DPO, GRPO, KTO, PPO, SFT, RewardModel
from support.models import grpo_line, prompts, save_model, write_rows
from support.running import UNSCORED, fit, scalars


@pytest.mark.parametrize("algorithm", [SFT, DPO, KTO, RewardModel, GRPO, PPO])
def test_all_weights_get_at_most_a_tenth_of_an_adapters_rate(algorithm):
    assert algorithm("model").lr <= algorithm("model", lora={}).lr / 10 * 1.001


def test_a_configs_rate_for_its_adapter_is_not_applied_to_all_weights():
    line = [flag for flag in grpo_line(save_model(), write_rows(prompts())) if "model.lr" not in flag]
    brief = "--trainer.max_steps=1", "--trainer.val_check_interval=1", "--model.max_new_tokens=1", *UNSCORED

    def rate(*flags):
        return pytest.approx(*scalars(fit(*flags, *brief), "train/lr").values())

    assert rate(*line) == 3e-4
    assert rate(*line, "--model.lora=null") == 2e-6
    assert rate(*line, "--model.lr=1e-3") == 1e-3
    assert rate("--config=runs/run/version_2/config.yaml", "--model.lora=null") == 2e-6
    assert rate(*line, "--model.lr=1e-3", "--model.lora=null") == 1e-3
