import re
from pathlib import Path

import pandas as pd
import pytest
import torch

from litpolicy.lm.sampling.requests import Answer
from litpolicy.rollouts.collector import Collector
from support.callbacks import SAVE_STEPS
from support.models import VOCABULARY, chat, chats, grpo_line, prompts, save_model, sft_line, write_rows
from support.running import UNSCORED, cli, events, fit, last_update, report, scalars, weights


@pytest.fixture
def line():
    return grpo_line(save_model(), write_rows(prompts()))


def test_a_random_model_learns_a_rule_that_depends_on_the_prompt():
    rows = [{"prompt": f"case {i} is {('yes', 'no')[i % 2]}", "number": i} for i in range(200)]
    flags = ("--model.lora=null", "--model.lr=3e-3", "--model.num_generations=8", "--model.max_new_tokens=2")
    length = ("--data.batch_size=8", "--trainer.max_steps=90", "--trainer.val_check_interval=30")
    run = fit(*grpo_line(save_model(), write_rows(rows), "support.rewards.parity"), *flags, *length)
    results = report(run)["results"]
    assert results["test_before"]["reward"] < 0.65  # no policy that ignores the prompt does much better
    assert results["test"]["reward"] > 0.9
    assert results["test"]["pass_at_k"] > results["test_before"]["pass_at_k"]
    assert scalars(run, "val/reward")[0] == pytest.approx(results["val_before"]["reward"])


def test_the_overlong_penalty_shortens_answers_and_stays_out_of_the_reward():
    line = grpo_line(save_model(), write_rows(prompts()), "support.rewards.constant")
    recipes = "--model.loss_type=cispo", "--model.mask_truncated=true", "--model.overlong_buffer=5"
    flags = f"--model.stop_token_ids={list(range(0, VOCABULARY, 6))}", "--model.lora=null", "--model.num_generations=8"
    run = fit(*line, *recipes, *flags, "--model.num_iterations=2", "--model.max_resamples=1", "--trainer.max_steps=8")
    lengths, penalties = scalars(run, "train/completion_length"), scalars(run, "train/overlong_penalty")
    assert lengths[8] < 0.6 * lengths[1]
    assert penalties[8] < 0.5 * penalties[1]
    assert set(scalars(run, "train/resampled").values()) == {1}  # the task's own rewards are tied
    results = report(run)["results"]
    reported = results["train"]["reward"], results["test"]["reward"], results["test_before"]["sampled_reward"]
    assert reported == pytest.approx([0.1] * 3)


def test_what_a_run_logs_and_leaves(line, capsys):
    Path("mine.py").write_text(
        "def noted(completions, log_metric, log_extra):\n"
        "    log_metric('calls', 1); log_extra('why', ['`<b>`'] * len(completions))\n"
        "    return [len(c[0]['content']) for c in completions]"
    )
    rewards = "--model.rewards=[support.rewards.even_share, 'mine.py:noted', {class_path: support.rewards.Length}]"
    run = fit(*line, rewards, "--model.reward_weights=[1,0.5,0]", "--model.kl_coef=0.1", "--model.max_resamples=1")
    train, test = (report(run)["results"][split] for split in ("train", "test"))
    names = "reward_std reward_std/noted reward/Length no_signal kl entropy clipped completion_length truncated lr"
    names += " sampler_gap seconds/sampling seconds/reward seconds/training grad_norm logged/calls resampled"
    assert all(list(scalars(run, f"train/{name}")) == [1, 2, 3, 4] for name in names.split())
    assert train["reward"] == pytest.approx(train["reward/even_share"] + train["reward/noted"] / 2)
    assert scalars(run, "train/kl")[1] == 0 < train["kl"]
    pages = {tag: events(run).Tensors(f"train/{tag}/text_summary")[-1].tensor_proto for tag in ("best", "worst")}
    best, worst = (float(re.search(rb"total: ([\d.]+)", page.string_val[0])[1]) for page in pages.values())
    assert worst < train["reward"] < best
    assert b"`` why: `<b>` ``" in pages["best"].string_val[0]
    assert re.search(r"val_before +val +test_before +test", capsys.readouterr().out)
    assert "test_before" in (run / "export/README.md").read_text()

    cli("test", f"--config={run}/config.yaml")
    assert re.search(rf"sampled_reward +{test['sampled_reward']:.4g} ± ", capsys.readouterr().out)
    cli("predict", f"--config={run}/config.yaml", "--model.rewards=null")
    assert len(pd.read_json(run / "predictions.jsonl", lines=True)) == 24


@pytest.mark.parametrize("lora", ["{}", "null"])
def test_the_reference_includes_an_sft_adapter(line, lora):
    adapter = "--model.lora={r: 16, dropout: 0.3}"
    warm = fit(*sft_line("model", write_rows(chats(), "chats.jsonl")), adapter, *UNSCORED, name="sft")
    brief = "--model.kl_coef=0.1", "--trainer.max_steps=2", *UNSCORED
    run = fit(*line, f"--model.model_name_or_path={warm}/export", f"--model.lora={lora}", *brief)
    kl = scalars(run, "train/kl")
    assert kl[1] == 0 < kl[2]


def test_a_rewards_key_reaches_no_file_and_no_log(line, capsys):
    Path("mine.py").write_text("def leaky(number): raise OSError('cannot reach judge?key=hunter2')")
    keyed = "{class_path: support.rewards.Mentions, init_args: {letter: a, api_key: hunter2}}"
    flags = (f"--model.rewards=[{keyed}, 'mine.py:leaky']", "--model.on_reward_error=skip")
    run = fit(*line, *flags, "--trainer.limit_val_batches=0", "--trainer.max_steps=1", "--model.eval_generations=0")
    assert "OSError at mine.py, line 1" in report(run)["warnings"][0]
    assert not [file for file in run.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert "hunter2" not in "".join(capsys.readouterr())


def test_dynamic_sampling_replaces_tied_groups(line):
    def tied_groups(resamples):
        flags = "--model.rewards=support.rewards.patchy", f"--model.max_resamples={resamples}", *UNSCORED
        run = fit(*line, *flags, SAVE_STEPS)
        totals = [total for step in torch.load(run / "steps.pt") for _, _, total in step["samples"]]
        assert scalars(run, "train/no_signal")[1] > 0  # as first drawn
        return sum(len(set(totals[at : at + 3]) - {None}) < 2 for at in range(0, len(totals), 3))

    assert tied_groups(9) == 0 < tied_groups(0)


def test_a_run_without_a_signal_says_what_to_try(line):
    flags = ("--model.rewards=support.rewards.constant", "--trainer.max_steps=10", *UNSCORED)
    facts = report(fit(*line, *flags, "--model.max_resamples=1"))
    assert any("warm-start with SFT" in warning for warning in facts["warnings"])
    assert [facts["results"]["train"][name] for name in ("no_signal", "resampled", "grad_norm")] == [1, 1, 0]


BREAKING = "--model.rewards=support.rewards.breaks", "--model.reward_timeout=1", "--model.max_new_tokens=3", *UNSCORED


@pytest.fixture(scope="module")
def unbroken():
    return weights(fit(*grpo_line(save_model(), write_rows(prompts())), *BREAKING))


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("raise", "own bug .at rewards.py, line"),
        ("hang", "reward_timeout=1"),
        ("short", "returned 11"),
        ("nan", "is nan"),
    ],
)
def test_a_failing_reward_stops_the_run_with_a_checkpoint_or_is_skipped(
    line, unbroken, refused, monkeypatch, way, expected
):
    monkeypatch.setenv("BREAK", way)
    skipping = fit(*line, *BREAKING, "--model.on_reward_error=skip", name="skip")
    assert scalars(skipping, "train/reward_failures") == {1: 0, 2: 0, 3: 0, 4: 0}  # each answer's own call succeeds
    torch.testing.assert_close(weights(skipping), unbroken, rtol=0, atol=0)
    message = refused("fit", *line, *BREAKING, "--name=run", status=1 if way == "raise" else 2)
    assert re.search(f"The reward breaks .*{expected}", message)
    assert last_update(Path("runs/run/version_0")) == 2
    monkeypatch.delenv("BREAK")
    torch.testing.assert_close(weights(fit(*line, *BREAKING, "--ckpt_path=last")), unbroken, rtol=0, atol=0)


def test_long_prompts_are_counted_and_never_cut():
    rows = [*prompts(12), {"prompt": chat("x" * 200)}, {"prompt": chat("x" * 50)}]
    model = save_model("gpt2", n_positions=70)
    run = fit(*grpo_line(model, write_rows(rows)), "--model.max_new_tokens=20", "--data.batch_size=16")
    warnings = " ".join(report(run)["warnings"])
    assert (
        "1 of 14 rows are dropped: their prompt alone fills data.max_length=70 tokens (first at rows.jsonl, line 13)"
        in warnings
    )
    assert "the prompt stays whole" in warnings


def test_every_text_data_set_works_with_its_own_reward_and_bf16():
    small = (f"--model.model_name_or_path={save_model('qwen2')}", "--model.max_new_tokens=2", "--trainer.max_steps=1")
    small = (*small, "--trainer.limit_val_batches=1", "--trainer.limit_test_batches=1", "--trainer.accelerator=cpu")
    warm = fit("--config=sft.yaml", "--data=SQLData", *small, name="warm")
    shop = fit("--config=grpo_qwen.yaml", *small, "--trainer.devices=1", "--trainer.strategy=auto", name="shop")
    assert {"reward/execution", "execution_accuracy", "pass_at_k"} < set(report(shop)["results"]["test"])
    assert report(shop)["dataset"]["splits"] == report(warm)["dataset"]["splits"]
    assert report(shop)["precision"] == "bf16-mixed"
    trader = fit(
        "--config=grpo.yaml", "--data=TraderData", "--data.generated_episodes=12", "--data.max_length=900", *small
    )
    assert {"reward/parses", "reward/right_direction", "direction_accuracy"} < set(report(trader)["results"]["test"])


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--model.rewards=null", "TextData brings no reward"),
        ("--model.rewards=absent.py:f", "absent.py does not exist"),
        ("--model.rewards=mine.py", "name the function too"),
        ("--model.rewards=mine.py:absent", "mine.py has no 'absent'"),
        ("--model.rewards=mine.py:LIMIT", "is not a function"),
        ("--model.rewards=typo.py:f", "(typo.py, line 1)"),
        ("--model.rewards=absent.module.f", "No module named 'absent'"),
        ("--model.rewards=accuracy", "as file.py:name"),
        ("--model.rewards=tester/absent", "cannot be loaded as a reward model"),
        ("--model.rewards=./bare", "not a sequence classifier"),
        ("--model.rewards=support.rewards.Mentions", "missing a required argument: 'letter'"),
        ("--model.rewards=mine.py:needy", "needs the column answer, but the data has: prompt, number"),
        ("--model.reward_weights=[1,2]", "has 2 for 1 rewards"),
        ("--model.num_generations=1", "at least 2"),
        ("--model.temperature=0", "model.temperature"),
        ("--model.top_p=0", "model.top_p"),
        ("--model.use_dropout=true", "Unknown key model.use_dropout"),
        ("--data.max_length=5", "No row is left"),
    ],
)
def test_mistakes_are_named_before_the_weights_are_read(refused, hub, flag, expected):
    Path("mine.py").write_text("LIMIT = 1\ndef needy(completions, answer, extra=None, **columns): ...")
    Path("typo.py").write_text("def f(:")
    Path(save_model(folder="bare"), "model.safetensors").unlink()
    assert expected in refused("fit", *grpo_line("bare", write_rows(prompts())), flag)
    assert not list(Path().glob("runs/*/*"))


def test_execution_accuracy_is_the_share_of_answers_with_the_gold_rows(monkeypatch):
    def gold_for_every_other_row(self, examples, max_new_tokens):
        texts = [example.columns["sql"] if index % 2 else "SELECT 1" for index, example in enumerate(examples)]
        return [Answer(text, text, stopped=True) for text in texts]

    monkeypatch.setattr(Collector, "answer_greedily", gold_for_every_other_row)
    small = (f"--model.model_name_or_path={save_model()}", "--trainer.max_steps=1", "--trainer.accelerator=cpu")
    run = fit("--config=sft.yaml", "--data=SQLData", "--data.max_rows=60", "--model.test_answers=8", *small)
    assert report(run)["results"]["test"]["execution_accuracy"] == 0.5
