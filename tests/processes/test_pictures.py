"""Rows with pictures give the same gradient however the work is split, and a killed run resumes exactly."""

import pytest
import torch

from support.callbacks import SAVE_STEPS, assert_same_steps, terminate_after
from support.jobs import FSDP, finish, on_two_processes, start
from support.lm.pictures import picture_rows, save_picture_model
from support.models import grpo_line, sft_line, write_rows
from support.running import UNSCORED, fit, last_update, run_folder, weights


def line_for(algorithm, family):
    line = {"sft": sft_line, "grpo": grpo_line}[algorithm](save_picture_model(family), write_rows(picture_rows(19)))
    return *line, "--model.lr=1e-4", "--trainer.max_steps=3", "--model.evaluate_before=false", *UNSCORED


@pytest.mark.parametrize(
    ("algorithm", "family", "flags"),
    [("sft", "gemma3", ("--model.train_vision=true",)), ("grpo", "qwen3_5", ("--model.kl_coef=0.1",))],
)
def test_two_processes_take_the_gradients_of_one(algorithm, family, flags):
    line = *line_for(algorithm, family), *flags, SAVE_STEPS
    one = fit(*line, "--data.batch_size=4", name="one")
    on_two_processes("fit", *line, "--data.batch_size=2", "--model.max_tokens_per_pass=60", "--name=two")
    assert_same_steps(one, run_folder("two"))


def test_shards_with_unlike_numbers_of_pictures_train_the_tower_alike():
    line = *line_for("sft", "idefics3"), "--model.train_vision=true", "--model.lora={r: 2}", "--trainer.max_steps=6"
    one = fit(*line, "--data.batch_size=2", name="one")
    on_two_processes("fit", *line, "--data.batch_size=1", FSDP, "--name=two")
    assert any("vision" in name and "lora_B" in name and weight.any() for name, weight in weights(one).items())
    torch.testing.assert_close(weights(run_folder("two")), weights(one), rtol=0, atol=3e-5)


def test_a_killed_run_resumes_exactly_though_it_has_lost_the_features_of_its_pictures():
    line = (
        *line_for("grpo", "idefics3"),
        "--trainer.max_steps=6",
        "--ckpt_path=last",
        "--checkpoints.every_minutes=1e-6",
    )
    whole = fit(*line, name="whole")
    assert finish(start("fit", *line, *terminate_after(5, "SIGKILL"), "--name=killed")) == [-9]
    assert 0 < last_update(run_folder("killed")) < 6
    assert finish(start("fit", *line, "--name=killed")) == [0]
    torch.testing.assert_close(weights(run_folder("killed")), weights(whole), rtol=0, atol=0)
