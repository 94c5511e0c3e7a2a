"""`model.max_staleness`: later updates are sampled and rewarded while this one trains."""

import copy
import shutil
import threading
from collections import defaultdict

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from transformers import AutoModelForCausalLM

from litpolicy.datamodules import TextData
from litpolicy.lightning_modules import GRPO
from support import rewards
from support.callbacks import SAVE_STEPS, Steps, terminate_after
from support.jobs import finish, outcome, start
from support.lm.grammars import held_to
from support.models import VOCABULARY, grpo_line, ppo_line, prompts, save_model, write_rows
from support.rollouts.agents import agent_line
from support.running import (
    QUIET,
    ROOT,
    UNSCORED,
    fit,
    last_update,
    report,
    rollouts,
    run_folder,
    scalars,
    stops,
    weights,
)

STALE = "--model.max_staleness=1"


@pytest.fixture(autouse=True)
def files():
    save_model(), write_rows(prompts())


def plain_log_probs(model, step, samples):
    """Score each of some samples alone, under the weights that a step started from."""
    model.load_state_dict({name: step["weights"][name] for name in model.state_dict()})
    found = []
    for prompt, answer, _ in samples:
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        found.append(logits.log_softmax(-1)[range(len(answer)), answer])
    return found


def in_python(algorithm, *callbacks, updates=3):
    data = TextData("rows.jsonl", batch_size=2, val_fraction=0, test_fraction=0)
    Trainer(callbacks=list(callbacks), max_steps=updates, accelerator="cpu", **QUIET).fit(algorithm, datamodule=data)


def test_an_updates_number_decides_which_weights_write_it_and_the_rows_are_the_loaders():
    staleness = 2
    # An epoch has three updates, of which the last is short.
    line = *grpo_line(), "--trainer.max_steps=7", "--trainer.accumulate_grad_batches=2", "--data.batch_size=3"
    line += (
        "--model.lora=null",
        "--model.temperature=1",
        "--model.lr=3e-3",
        "--trainer.max_epochs=-1",
        "--data.max_rows=20",
    )
    run = fit(*line, f"--model.max_staleness={staleness}", SAVE_STEPS)
    steps = torch.load(run / "steps.pt")
    model = AutoModelForCausalLM.from_pretrained("model")
    for update, step in enumerate(steps):
        sampled = torch.tensor([value for own in step["sampled"] for value in own])
        gaps = [(torch.cat(plain_log_probs(model, other, step["samples"])) - sampled).abs().max() for other in steps]
        assert [number for number, gap in enumerate(gaps) if gap < 1e-4] == [max(0, update - staleness)]
    assert list(scalars(run, "train/staleness").values()) == [min(update, staleness) for update in range(7)]
    assert {f"seconds/{name}" for name in ("sync", "trainer_idle", "sampler_idle")} < set(
        report(run)["results"]["train"]
    )
    assert not any("max_staleness" in warning for warning in report(run)["warnings"])

    plain = fit(*line, *UNSCORED, name="plain")
    assert [(one["update"], one["row"]) for one in rollouts(run)] == [
        (one["update"], one["row"]) for one in rollouts(plain)
    ]
    assert len({len(step["samples"]) for step in steps}) == 2


def test_validation_is_written_by_the_latest_weights():
    run = fit(*grpo_line(), STALE, "--trainer.val_check_interval=4")
    again = fit(
        *grpo_line(model=run / "export"), "--trainer.max_steps=1", "--trainer.val_check_interval=1", name="again"
    )
    assert report(again)["results"]["val_before"] == pytest.approx(report(run)["results"]["val"])
    assert report(run)["results"]["val_before"] != report(run)["results"]["val"]


def test_tools_and_rewards_of_the_next_update_run_while_this_one_trains():
    has_begun = defaultdict(threading.Event)  # by the update whose rewards have
    is_stepping = defaultdict(threading.Event)
    played = []

    class Waits:
        def reset(self):
            self.update = len(played) // 4
            played.append(self)

        def step(self, text):
            assert self.update == 0 or is_stepping[self.update - 1].wait(60)
            return "", 0.0, len(text) > 2

    def reward(completion_ids, trainer_state):
        has_begun[trainer_state.global_step].set()
        return rewards.even_share(completion_ids)

    class HoldsTheStep(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            is_stepping[trainer.global_step].set()
            assert trainer.global_step == 2 or has_begun[trainer.global_step + 1].wait(60)

    settings = {"environment": Waits, "max_turns": 2, "num_generations": 2, "max_new_tokens": 4}
    algorithm = GRPO("model", rewards=reward, max_staleness=1, **settings)
    in_python(algorithm, HoldsTheStep())
    assert sorted(has_begun) == [0, 1, 2]  # and nothing is sampled for an update that never comes
    assert algorithm.record.results["train"]["ended/error"] == 0


@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "ppo"])
def test_each_token_is_weighed_by_its_capped_ratio_by_default(algorithm):
    shutil.copy(ROOT / "examples/rloo.py", ".")
    line = {
        "grpo": (*grpo_line(), "--model.scale_rewards=none"),
        "rloo": (*grpo_line(), "--model=rloo.RLOO"),
        "ppo": (
            *ppo_line(),
            "--model.ppo_epochs=1",
            "--model.num_minibatches=1",
            "--model.value_coef=0",
            "--model.lam=1",
        ),
    }[algorithm]
    line += (
        STALE,
        *UNSCORED,
        SAVE_STEPS,
        "--model.lora=null",
        "--trainer.max_steps=2",
        "--model.temperature=1",
        "--model.kl_coef=0",
    )
    line += ("--model.lr=3e-2", "--model.max_new_tokens=16")
    _, step = torch.load(fit(*line) / "steps.pt")
    model = AutoModelForCausalLM.from_pretrained("model")
    log_probs = plain_log_probs(model, step, step["samples"])
    ratios = [
        (own.detach() - torch.tensor(sampled)).exp() for own, sampled in zip(log_probs, step["sampled"], strict=True)
    ]
    assert torch.cat(ratios).min() < 0.5
    assert torch.cat(ratios).max() > 3

    totals = torch.tensor([total for *_, total in step["samples"]])
    lengths = torch.tensor([len(own) for own in log_probs])
    if algorithm == "ppo":  # whose values are still its first guess, the mean of the first rewards
        advantages = totals.repeat_interleave(lengths)
        advantages = (advantages - advantages.mean()) / advantages.std() / lengths.sum()
    else:
        centred = (totals.view(-1, 3) - totals.view(-1, 3).mean(1, keepdim=True)).flatten()
        advantages = centred / lengths.sum() if algorithm == "grpo" else 1.5 * centred / len(totals)
        advantages = advantages.repeat_interleave(lengths)
    (-(torch.cat(ratios).clamp(max=3) * advantages * torch.cat(log_probs)).sum()).backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(step["gradients"][name], weight.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "line",
    [
        (*grpo_line(), STALE, "--model.lora.r=2", "--model.kl_coef=0.1", *held_to("regex")),
        (*ppo_line(), "--model.max_staleness=2", "--model.lr=1e-3", "--model.ppo_epochs=1"),
    ],
    ids=["grpo", "ppo"],
)
def test_a_killed_run_resumes_to_the_unbroken_ones_result(line):
    line = (
        *line,
        "--trainer.max_steps=6",
        "--model.eval_generations=0",
        "--model.evaluate_before=false",
        "--ckpt_path=last",
    )
    whole = fit(*line, name="whole")
    assert finish(start("fit", *line, *terminate_after(3, "SIGKILL"), "--name=killed")) == [-9]
    assert last_update(run_folder("killed")) == 2
    stops(143, "fit", *line, *terminate_after(3), "--name=killed")
    assert last_update(run_folder("killed")) == 5
    resumed = fit(*line, name="killed")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert outcome(resumed) == outcome(whole)


def test_a_reward_that_fails_ahead_stops_the_run_at_its_own_update_and_loses_nothing(monkeypatch, capsys):
    line = *grpo_line(reward="support.rewards.breaks"), STALE, *UNSCORED, "--ckpt_path=last"
    whole = fit(*line, name="whole")
    monkeypatch.setenv("BREAK", "raise")
    stops(1, "fit", *line, "--name=broken")
    assert "the user's own bug" in capsys.readouterr().err
    assert last_update(run_folder("broken")) == 2
    monkeypatch.delenv("BREAK")
    torch.testing.assert_close(weights(fit(*line, name="broken")), weights(whole), rtol=0, atol=0)


def test_the_staleness_may_change_when_a_run_goes_on():
    line = *grpo_line(), *UNSCORED, "--ckpt_path=last"
    for updates, staleness in ((2, 0), (5, 2), (7, 1), (8, 0)):
        run = fit(*line, f"--trainer.max_steps={updates}", f"--model.max_staleness={staleness}")
    assert list(scalars(run, "train/staleness").values()) == [0, 0, 0, 1, 2, 1, 1, 0]


def test_an_algorithm_that_asks_for_other_rows_gets_them_from_the_same_weights_and_is_told():
    class FirstRowOnly(GRPO):
        def update(self, batches):
            super().update([batch[:1] for batch in batches])

    algorithm = FirstRowOnly("model", rewards=rewards.even_share, num_generations=2, max_new_tokens=4, max_staleness=1)
    seen = Steps()
    in_python(algorithm, seen)
    assert [len(step["samples"]) for step in seen.steps] == [2, 2, 2]
    assert {sample.update for sample in algorithm.latest_rollout.samples} == {1}
    assert any("model.max_staleness gains nothing" in warning for warning in algorithm.warnings)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("gpt2", ()), ("qwen3_next", ("--model.lora.r=2",)), ("llama", ("--model.lora.r=2", "--model.quantization=nf4"))],
)
def test_the_replica_of_any_model_samples_as_the_model_does(family, flags):
    sizes = {"hidden_size": 64, "intermediate_size": 128} if family == "llama" else {}
    line = *grpo_line(save_model(family, family, **sizes)), *flags, *UNSCORED, "--model.lr=0", "--trainer.max_steps=2"
    run = fit(*line, STALE, "--model.gradient_checkpointing=true")
    assert max(scalars(run, "train/sampler_gap").values()) < 1e-4
    assert report(run)["warnings"] == []


def test_what_would_depend_on_timing_is_refused(capsys, tmp_path):
    stops(2, "fit", "--config=formula.yaml", STALE)
    assert "Set model.max_staleness to 0" in capsys.readouterr().err
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "moves.py").write_text("import os\nos.chdir('elsewhere')\ndef one(completions): return [1]")
    stops(2, "fit", *grpo_line(reward="moves.py:one"), STALE)
    assert "changes the working folder" in capsys.readouterr().err
    stops(2, "fit", *agent_line(), STALE, "--model.parallel_tools=false")
    assert "cannot run beside training" in capsys.readouterr().err
    stops(2, "fit", *grpo_line(), "--model.max_staleness=-1")
    assert "model.max_staleness must be from 0 to 16" in capsys.readouterr().err


def test_a_reward_may_use_its_tokenizer_and_another_folder_as_it_likes(tmp_path):
    (tmp_path / "rough.py").write_text(
        "import os, tempfile\n"
        "class Rough:\n"
        "    def __init__(self, tokenizer):\n"
        "        self.tokenizer = tokenizer\n"
        "    def __call__(self, completion_ids):\n"
        "        self.tokenizer.add_tokens(['say'])\n"
        "        os.chdir(tempfile.gettempdir())\n"
        "        return [ids[0] for ids in completion_ids]\n"
    )
    run = fit(*grpo_line(reward="rough.py:Rough"), STALE, *UNSCORED, SAVE_STEPS)
    assert len(rollouts(run)) == 4 * 4 * 3
    assert last_update(run) == 4
    assert max(max(prompt) for step in torch.load(run / "steps.pt") for prompt, *_ in step["samples"]) < VOCABULARY


def test_a_trained_module_can_be_copied_and_trained_again():
    algorithm = GRPO("model", rewards=rewards.even_share, num_generations=2, max_new_tokens=4, max_staleness=1)
    in_python(algorithm, updates=2)
    assert copy.deepcopy(algorithm).state_dict().keys() == algorithm.state_dict().keys()
    in_python(algorithm)
    assert not any("max_staleness" in warning for warning in algorithm.warnings)
