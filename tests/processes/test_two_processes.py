"""Each feature gives on two processes what it gives on one."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from support.callbacks import SAVE_STEPS, assert_same_steps, terminate_after
from support.hub import TOKEN
from support.jobs import finish, on_two_processes, plain_sft, start
from support.lm.grammars import held_to
from support.models import chats, grpo_line, ppo_line, prompts, save_model, sft_line, write_rows
from support.rollouts.agents import REWRITING, agent_line
from support.running import (
    ROOT,
    SMALL_IQL,
    UNSCORED,
    cli,
    fit,
    in_subprocess,
    last_update,
    report,
    rollouts,
    run_folder,
    scalars,
    stops,
    weights,
)


def test_sft_trains_alike_even_when_one_process_has_no_rows():
    line = (*sft_line(save_model(), write_rows(chats(21))), "--model.lora.r=2", "--model.gradient_checkpointing=true")
    alone = fit(*line)
    assert report(alone)["dataset"]["splits"] == {"train": 19, "val": 1, "test": 1}
    on_two_processes("fit", *line, "--data.batch_size=4", "--trainer.strategy=ddp")
    shared = run_folder("sft")
    torch.testing.assert_close(weights(shared), weights(alone), rtol=0, atol=1e-4)
    for split in ("train", "val", "test"):
        assert report(shared)["results"][split] == pytest.approx(report(alone)["results"][split], rel=1e-3)


def test_validation_writes_the_same_rows():
    line = *sft_line(save_model(), write_rows(chats(30))), "--data.val_fraction=0.4", "--model.max_tokens_per_pass=90"
    cli("validate", *line, "--output=one.jsonl")
    on_two_processes("validate", *line, "--output=two.jsonl")
    pd.testing.assert_frame_equal(*(pd.read_json(f"{name}.jsonl", lines=True) for name in ("one", "two")), atol=1e-4)


def test_a_weighted_mix_draws_the_same_rows():
    save_model(), write_rows(chats(10), "a.jsonl"), write_rows(chats(30)[10:], "b.jsonl")
    line = *sft_line(rows="[{path: a.jsonl, weight: 3}, {path: b.jsonl, weight: 1}]"), "--trainer.max_steps=6"
    line += ("--model.lr=1e-3", "--model.val_answers=0", "--model.test_answers=0")
    alone = fit(*line)
    on_two_processes("fit", *line, "--data.batch_size=4", "--name=two")
    torch.testing.assert_close(weights(run_folder("two")), weights(alone), rtol=0, atol=1e-4)


def test_grpo_draws_and_logs_the_same_samples_and_takes_the_same_gradients():
    line = grpo_line(save_model())
    # The epoch's 17 prompts leave the second process without one in the fifth update.
    options = ("--model.kl_coef=0.1", "--model.num_minibatches=2", "--model.max_resamples=1", "--model.lr=1e-3")
    splits = ["val"] * 4 + ["test"] * 3 + ["train"] * 17
    write_rows([row | {"split": split} for row, split in zip(prompts(), splits, strict=True)])
    line = (*line, *options, "--model.rewards=support.rewards.patchy", SAVE_STEPS)
    line = (
        *line,
        "--trainer.max_steps=5",
        "--trainer.val_check_interval=5",
        "--model.scale_rewards=batch",
        "--model.gradient_checkpointing=true",
    )
    one = fit(*line, name="one")
    on_two_processes("fit", *line, "--data.batch_size=2", "--trainer.strategy=ddp", "--name=two")
    two = run_folder("two")
    assert report(one)["dataset"]["splits"]["train"] == 17
    assert_same_steps(one, run_folder("two"))
    assert report(two)["results"]["test"] == pytest.approx(report(one)["results"]["test"])
    assert scalars(two, "train/reward") == pytest.approx(scalars(one, "train/reward"))
    first = [[sample for sample in rollouts(run) if sample["update"] == 1] for run in (one, two)]
    assert first[0] == first[1] != []


def test_ppo_takes_the_same_gradients_with_accumulation_and_small_passes():
    line = ppo_line(save_model(), write_rows(prompts()))
    # The epoch's 17 prompts leave the second process without one in the fifth update.
    line = (*line, "--model.num_minibatches=2", "--model.lr=1e-4", "--data.test_fraction=0.125", SAVE_STEPS)
    line = (
        *line,
        "--trainer.max_steps=5",
        "--trainer.val_check_interval=5",
        "--model.critic=separate",
        "--model.gradient_checkpointing=true",
    )
    one = fit(*line, name="one")
    split = ("--data.batch_size=1", "--trainer.accumulate_grad_batches=2", "--model.max_tokens_per_pass=10")
    on_two_processes("fit", *line, *split, "--name=two")
    assert_same_steps(one, run_folder("two"))


@pytest.mark.parametrize(
    ("algorithm", "own"),
    [("grpo", ("--model.ratio_level=sequence", "--model.num_iterations=2")), ("ppo", ("--model.critic=separate",))],
)
def test_episodes_give_the_same_gradients_in_smaller_passes(algorithm, own):
    line = *agent_line(algorithm, REWRITING), *own, "--model.lr=1e-4", "--trainer.max_steps=2", SAVE_STEPS
    one = fit(*line, name="one")
    on_two_processes("fit", *line, "--data.batch_size=2", "--model.max_tokens_per_pass=20", "--name=two")
    two = run_folder("two")
    assert_same_steps(one, run_folder("two"))
    assert report(two)["results"]["test"] == pytest.approx(report(one)["results"]["test"])


def test_a_users_own_algorithm_is_the_same():
    shutil.copy(ROOT / "examples/rloo.py", ".")
    line = (*grpo_line(save_model(), write_rows(prompts())), "--model=rloo.RLOO", "--model.kl_coef=0.1")
    one = fit(*line, "--model.lr=1e-4")
    on_two_processes("fit", *line, "--model.lr=1e-4", "--data.batch_size=2", "--name=two")
    two = run_folder("two")
    assert scalars(two, "train/grad_norm") == pytest.approx(scalars(one, "train/grad_norm"), rel=1e-3)
    assert scalars(two, "train/sequence_kl")[4] == pytest.approx(scalars(one, "train/sequence_kl")[4], abs=1e-4)
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=1e-4)


def test_overlapped_updates_are_the_same_in_shards_that_were_stopped_and_go_on_unsharded():
    line = *grpo_line(save_model(), write_rows(prompts())), "--model.max_staleness=1", "--model.lr=1e-3", *UNSCORED
    line += ("--model.max_resamples=1", "--model.rewards=support.rewards.patchy", "--ckpt_path=last")
    one = fit(*line, name="one")
    line = "fit", *line, "--data.batch_size=2", "--name=two"
    assert finish(start(*line, "--trainer.strategy=fsdp", *terminate_after(2), processes=2)) == [143, 143]
    on_two_processes(*line, "--trainer.strategy=ddp")
    assert rollouts(run_folder("two")) == rollouts(one)
    assert scalars(run_folder("two"), "train/grad_norm") == pytest.approx(scalars(one, "train/grad_norm"), rel=1e-3)


def test_a_grammar_gives_the_same_samples_and_gradients():
    line = *grpo_line(save_model(), write_rows(prompts())), *held_to("json_schema"), "--model.kl_coef=0.1", SAVE_STEPS
    line += ("--trainer.max_steps=2", "--model.lr=1e-4", *UNSCORED)
    one = fit(*line, "--data.batch_size=4")
    on_two_processes("fit", *line, "--data.batch_size=2", "--model.max_tokens_per_pass=70", "--name=two")
    assert_same_steps(one, run_folder("two"))


def test_a_4_bit_run_that_was_stopped_goes_on_alike():
    line = *plain_sft(), "--trainer.max_steps=4", "--model.quantization=nf4"
    save_model(hidden_size=64, intermediate_size=128)
    cli(*line, "--name=one")
    stops(143, *line, *terminate_after(2), "--name=two")
    on_two_processes(*line, "--data.batch_size=4", "--name=two")
    torch.testing.assert_close(weights(run_folder("two")), weights(run_folder("one")), rtol=0, atol=1e-5)


def test_a_reward_that_fails_on_one_stops_both_with_a_checkpoint(monkeypatch):
    monkeypatch.setenv("BREAK", "rank 1")
    line = grpo_line(save_model(), write_rows(prompts()), "support.rewards.breaks")
    assert finish(start("fit", *line, "--trainer.limit_val_batches=0", processes=2)) == [1, 1]
    assert "ZeroDivisionError: the user's own bug" in Path("process0.log").read_text()
    assert last_update(run_folder("grpo")) == 2


def test_one_private_commit_is_made_with_the_test_results(hub):
    output = in_subprocess("fit", *SMALL_IQL, "--export.repo_id=policy", "--trainer.devices=2")
    assert (hub.commits, hub.private) == (["tester/policy"], {"tester/policy": True})
    assert hub.requests.count("/api/repos/create") == 1
    results = json.loads(hub.files["tester/policy"]["train_report.json"])["results"]
    assert results == report(run_folder("iql"))["results"]
    assert "verdict" in results
    assert TOKEN not in output.stdout + output.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in Path("runs").rglob("*") if file.is_file())
