import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from litpolicy.lightning_modules import ppo
from litpolicy.lightning_modules.ppo import gae, kl_step, token_rewards, value_loss, whitened
from support.callbacks import SAVE_STEPS
from support.models import VOCABULARY, ppo_line, prompts, save_model, write_rows
from support.running import ROOT, fit, report, scalars

OLD_TRL = Path(sys.prefix, "trl-1.12")
NO_EVALUATION = ("--data.val_fraction=0", "--data.test_fraction=0")


def test_the_worked_values_and_the_score_at_the_last_real_token():
    lengths = torch.tensor([1, 3])
    rewards = token_rewards(torch.tensor([5.0, 1.0]), torch.zeros(4), lengths, 0.05)
    assert rewards.tolist() == [5, 0, 0, 1]
    advantages = gae(rewards, torch.tensor([2, 0.1, 0.2, 0.3]), lengths, 1, 0.95)
    assert advantages.tolist() == pytest.approx([3, 0.82675, 0.765, 0.7])
    assert token_rewards(torch.ones(2), torch.arange(4.0), lengths, 0.5).tolist() == [1, -0.5, -1, -0.5]
    assert value_loss(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2).tolist() == pytest.approx(
        [0.32, 2]
    )
    assert whitened(torch.tensor([7.0])).tolist() == [0]
    assert [kl_step(kl, 6, 100, 1000) for kl in (0, 6.6, 60)] == pytest.approx([0.98, 1.01, 1.02])


@pytest.mark.parametrize("seed", range(5))
def test_gae_equals_its_definition_on_ragged_sequences(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 9, (6,), generator=generator)
    rewards, values = torch.randn(2, int(lengths.sum()), generator=generator)
    expected = []
    for r, v in zip(rewards.split(lengths.tolist()), values.split(lengths.tolist()), strict=True):
        surprises = r + 0.9 * torch.cat([v[1:], torch.zeros(1)]) - v
        expected += [sum((0.9 * 0.8) ** k * s for k, s in enumerate(surprises[t:])) for t in range(len(r))]
    torch.testing.assert_close(gae(rewards, values, lengths, 0.9, 0.8), torch.stack(expected))


@pytest.mark.skipif(not OLD_TRL.is_dir(), reason="`make test` installs TRL 1.12 for this")
@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_advantages_losses_and_gradients_equal_trl_on_the_same_rollout(monkeypatch, critic):
    unwhitened = []
    monkeypatch.setattr(ppo, "whitened", lambda values: unwhitened.append(values) or whitened(values))
    line = ppo_line(save_model(), write_rows([{"query": f"{letter} the answer"} for letter in "ABCDEF"]))
    flags = ("--model.stop_token_ids=[]", "--model.ppo_epochs=3", "--model.kl_coef=0.3", "--model.gamma=0.9")
    flags = (*flags, "--model.value_clip=0.02", "--model.lr=2e-3", "--data.batch_size=6", "--trainer.max_steps=2")
    run = fit(*line, *flags, *NO_EVALUATION, f"--model.critic={critic}", SAVE_STEPS)
    steps, train = torch.load(run / "steps.pt")[3:], report(run)["results"]["train"]  # by now KL and values are not 0
    settings = {"temperature": 0.7, "kl_coef": 0.3, "gamma": 0.9, "cliprange_value": 0.02, "response_length": 6}
    torch.save({"steps": steps, "settings": settings, "shared": critic == "shared"}, "job.pt")
    command = [sys.executable, "-P", ROOT / "tests/support/rollouts/trl_ppo.py", "job.pt", "result.pt"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OLD_TRL)}, check=True, timeout=300)

    peer = torch.load("result.pt")
    torch.testing.assert_close(unwhitened[1], peer["advantages"].flatten(), rtol=0, atol=1e-5)
    names = {"policy_loss": "loss/policy_avg", "value_loss": "loss/value_avg", "sequence_kl": "objective/kl"}
    for ours, theirs in {**names, "clipped": "policy/clipfrac_avg", "ratio": "val/ratio"}.items():
        assert train[ours] == pytest.approx(peer["logs"][theirs], abs=1e-5)
    assert min(train["clipped"], peer["logs"]["val/clipfrac_avg"]) > 0
    for step, expected in zip(steps, peer["gradients"], strict=True):
        torch.testing.assert_close({name: step["gradients"][name] for name in expected}, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("family", "lora"), [("gpt2", "null"), ("gpt2", "{dropout: 0.5}"), ("mamba", "null")])
def test_at_the_first_minibatch_the_ratio_is_one_and_the_kl_zero(family, lora):
    line = ppo_line(save_model(family), write_rows(prompts()))
    run = fit(*line, "--model.ppo_epochs=1", f"--model.lora={lora}", "--trainer.max_steps=2", *NO_EVALUATION)
    assert list(scalars(run, "train/ratio").values()) == pytest.approx([1, 1], abs=1e-6)
    assert scalars(run, "train/kl")[1] == 0 != scalars(run, "train/kl")[2]
    assert scalars(run, "train/sampler_gap")[2] < 1e-4


@pytest.mark.parametrize(
    "flags",
    [
        ("--data.batch_size=1", "--model.num_minibatches=4"),
        ("--model.rewards=support.rewards.constant", "--model.kl_coef=0"),
        (f"--model.stop_token_ids={list(range(VOCABULARY))}", "--data.batch_size=1"),
        ("--model.rewards=support.rewards.patchy", "--data.batch_size=1", "--trainer.max_steps=20"),
        ("--trainer.precision=bf16-mixed", "--model.lora={}", "--model.critic=separate"),
    ],
    ids=["one", "equal", "empty", "none", "bf16"],
)
def test_awkward_batches_give_finite_losses(flags):
    run = fit(*ppo_line(save_model(), write_rows(prompts())), *NO_EVALUATION, *flags)
    assert report(run)["skipped_updates"] == 0
    for name in ("policy_loss", "value_loss", "grad_norm"):
        assert all(map(math.isfinite, scalars(run, f"train/{name}").values()))


def test_an_offset_in_the_rewards_changes_nothing():
    Path("offset.py").write_text("def five(number): return [-5] * len(number)")
    line = (*ppo_line(save_model(), write_rows(prompts())), *NO_EVALUATION, SAVE_STEPS, "--trainer.max_steps=1")
    plain, offset = fit(*line), fit(*line, "--model.rewards=[support.rewards.even_share, 'offset.py:five']", name="b")
    gradients = [torch.load(run / "steps.pt")[0]["gradients"] for run in (plain, offset)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


def test_the_penalty_for_not_stopping_teaches_stopping():
    flags = ("--model.rewards=support.rewards.constant", "--model.missing_eos_penalty=1", "--model.kl_coef=0")
    flags = (*flags, f"--model.stop_token_ids={list(range(20))}", "--data.batch_size=24", "--trainer.max_steps=10")
    truncated = scalars(fit(*ppo_line(save_model(), write_rows(prompts())), *NO_EVALUATION, *flags), "train/truncated")
    assert truncated[1] > 0.5 > 0.1 > truncated[10]
