"""Looking at the data before a run, watching it, and scoring it row by row."""

import itertools
import json
import math
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpolicy.rollouts import LocalSampler
from litpolicy.tasks.sql import shop
from support.callbacks import terminate_after
from support.models import chat, chats, grpo_line, prompts, save_model, sft_line, write_rows
from support.running import SMALL_IQL, UNSCORED, cli, fit, report, rollouts, stops
from support.tables.logs import SMALL_LOGS
from support.tables.markets import table

REWARDS = """
def exact(final_answers, answer):
    return [float(text == gold) for text, gold in zip(final_answers, answer)]
def by_prompt(completions, number):
    return [n / 100 for n in number]
"""


@pytest.fixture
def no_weights():
    Path(save_model(folder="bare"), "model.safetensors").unlink()
    Path("mine.py").write_text(REWARDS)
    return "bare"


def test_preview_shows_rows_whole_with_what_is_trained_and_why_one_is_dropped(no_weights, capsys, refused):
    long = "word " * 400 + "\x1b[2J"
    rows = [*chats(20), {"messages": chat("Q", long)}, {"messages": chat("Q", " ")}]
    line = ("preview", *sft_line(no_weights, write_rows(rows)), "--data.max_length=null")
    cli(*line, "--rows=[1,20,21]", "--data.over_length=cut")
    shown = capsys.readouterr().out
    assert "Input: 22 rows read, 21 used, 1 dropped" in shown
    assert re.search(r"Trained tokens: least \d+, median \d+", shown)
    one, cut, dropped = re.split(r"\nRow \d+ ", shown)[1:]
    assert one.startswith("(rows.jsonl, line 2), in the ")
    assert re.findall(">>>(.*)<<<", one.partition("\n  |")[2]) == ["no<|im_end|>", "yes<|im_end|>"]
    assert cut.count("word") > 200
    assert "lose their end" in cut
    assert "not used\n  Note: an answer is empty." in dropped
    assert not Path("runs").exists()
    assert "rows 0 to 21" in refused(*line, "--rows=[22]")


def test_preview_hides_no_character_and_lets_none_steer_the_terminal(no_weights, capsys):
    cli(
        "preview",
        *sft_line(no_weights, write_rows([*chats(9), {"messages": chat("Q", "a\x1b[2J\xa0b")}])),
        "--rows=[9]",
    )
    shown = capsys.readouterr().out
    assert r">>>a\x1b[2J\xa0b" in shown
    assert "\x1b" not in shown


def test_preview_tries_the_rewards_on_a_reference_answer(no_weights, capsys):
    rows = write_rows([{**row, "answer": "yes"} for row in prompts()])
    cli("preview", *grpo_line(no_weights, rows, "[mine.py:exact,mine.py:by_prompt]"), "--rows=[7]")
    shown = capsys.readouterr().out
    assert (
        "Its reference answer:\n  | yes\n  The reward exact gives it 1.\n  The reward by_prompt gives it 0.07." in shown
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [(SMALL_IQL, "Actions: stay_out, up_0.005"), ((*SMALL_LOGS, "--data.generated_steps=500"), "Actions: 0, 1")],
    ids=["market", "log"],
)
def test_preview_shows_a_tables_features_actions_and_splits(line, words, capsys):
    cli("preview", *line)
    shown = capsys.readouterr().out
    assert all(part in shown for part in (words, "Features: ", "Splits: train ", "Training row 1: action "))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "plan"),
    [
        ([], "16 updates, which is 2 epochs of 971 training rows; validation every 8 updates, and after the last."),
        (["--trainer.max_steps=4", "--trainer.accumulate_grad_batches=2"], "4 updates, which is 1 epochs"),
        (["--trainer.check_val_every_n_epoch=5"], "validation after the last update only."),
        (["--trainer.limit_val_batches=0"], "; no validation."),
    ],
)
def test_the_plan_gives_updates_epochs_and_validations(flags, plan, capsys):
    stops(143, "fit", *SMALL_IQL, *flags, *terminate_after(1))
    assert plan in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Plan: "))


def test_every_rollout_is_written_once_however_the_run_is_stopped():
    line = (*grpo_line(save_model(), write_rows(prompts()), "support.rewards.patchy"), "--model.max_resamples=1")
    line += ("--model.eval_generations=0", "--trainer.limit_test_batches=0")
    whole = rollouts(fit(*line, name="whole"))
    kept = [sample for sample in whole if not sample["replaced"]]
    assert [sum(sample["update"] == update for sample in kept) for update in (1, 2, 3, 4)] == [12] * 4
    assert len(whole) > len(kept)
    assert all(f"say {sample['row']}" in sample["prompt"] for sample in whole)
    assert all(sample["reward"] == sample.get("reward/patchy") for sample in whole)
    assert {len(list(group)) for _, group in itertools.groupby(whole, lambda s: (s["update"], s["group"]))} == {3}

    with pytest.raises(SystemExit):
        fit(*line, *terminate_after(2))
    (file,) = Path("runs/run/version_0/rollouts").iterdir()
    later = "".join(json.dumps(sample) + "\n" for sample in whole if sample["update"] == 3)
    file.write_text(file.read_text() + later[:-40])  # as after a kill, which leaves no newer checkpoint
    assert rollouts(fit(*line, "--ckpt_path=last")) == whole


def test_the_log_of_rollouts_can_be_bounded_or_turned_off():
    line = *grpo_line(save_model(), write_rows(prompts())), *UNSCORED
    bounded = fit(*line, "--model.rollout_log_mb=0.01")
    assert 0 < sum(file.stat().st_size for file in bounded.glob("rollouts/*")) <= 10_000
    assert len(rollouts(bounded)) in (12, 24, 36)
    assert sum("model.rollout_log_mb=0.01" in warning for warning in report(bounded)["warnings"]) == 1
    off = fit(*line, "--model.rollout_log_mb=0", name="off")
    assert (report(off)["warnings"], (off / "rollouts").exists()) == ([], False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], []),
        (["--model.rewards=support.rewards.constant"], ["the reward was constant"]),
        (["--model.rewards=mine.py:by_prompt"], ["most groups had equal rewards"]),
        (["--model.stop_token_ids=null"], ["most answers were cut off"]),
        (["--model.temperature=0.001"], ["most groups had equal rewards", "entropy has collapsed"]),
    ],
)
def test_a_run_that_learns_nothing_is_told_why_once(no_weights, flags, words):
    line = (*grpo_line(save_model(), write_rows(prompts())), "--model.stop_token_ids=[]", "--model.lr=1e-4")
    run = fit(*line, "--trainer.max_steps=13", *UNSCORED, *flags)
    warnings = report(run)["warnings"]
    assert len(warnings) == len(words)
    assert all(part in warning and "model." in warning for part, warning in zip(words, warnings, strict=True))


def test_scored_rows_give_the_reports_means_standard_errors_and_changes(capsys):
    line = (*grpo_line(save_model(), write_rows(prompts(60))), "--data.test_fraction=0.4", "--model.pass_reward=0.6")
    run = fit(*line)
    cli("test", *line, "--output=before.jsonl")
    cli("test", f"--config={run}/config.yaml", "--output=after.csv")
    before, after, results = pd.read_json("before.jsonl", lines=True), pd.read_csv("after.csv"), report(run)["results"]
    assert len(after) == results["rows"]["test"] == 22
    assert all(f"say {row}" in prompt for row, prompt in zip(after["row"], after["prompt"], strict=True))
    for name in ("reward", "reward/even_share", "pass_at_1", "pass_at_2"):
        assert after[name].mean() == pytest.approx(results["test"][name])
        assert before[name].sem() == pytest.approx(results["standard_errors"]["test_before"][name])
    change = after["reward"] - before["reward"]
    expected = {"mean": change.mean(), "standard_error": change.sem(), "rows": 22}
    assert results["changes"]["test"]["reward"] == pytest.approx(
        expected | {"higher": (change > 1e-6).sum(), "lower": (change < -1e-6).sum()}
    )
    assert f"{results['test']['reward']:.4g} ± {after['reward'].sem():.2g}" in capsys.readouterr().out
    page = (run / "report.html").read_text()
    sections = {part.partition("</h2>")[0]: part for part in page.split("<h2>")}
    assert change.abs().max() > 0.1
    for title, moves in (("Rows that gained the most", change), ("Rows that lost the most", -change)):
        shown = [int(row) for row in re.findall(r"say (\d+)", sections.get(title, ""))]
        assert moves.set_axis(after["row"])[shown].tolist() == pytest.approx(moves[moves > 1e-6].nlargest(4).tolist())
    assert "Row by row, test reward changed" in sections["Held-out scores"]
    assert list(sections)[1] == "Held-out scores"


def test_sft_scores_and_answers_each_row_as_plain_transformers_does():
    rows = chats(30)
    line = (*sft_line(save_model(), write_rows(rows)), "--data.val_fraction=0.4", "--model.max_tokens_per_pass=90")
    cli("validate", *line, "--output=one.jsonl")
    scored = pd.read_json("one.jsonl", lines=True)
    assert len(scored) == 14
    assert scored["answer"].str.len().min() > 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    row = next(row for row in scored["row"] if len(rows[row]["messages"]) == 3)
    messages = rows[row]["messages"]
    ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"][:-1])
    start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=True)["input_ids"])
    loss = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, start - 1 : -1], ids[start:])
    assert scored.set_index("row")["loss"][row] == pytest.approx(loss.item(), rel=1e-4)


def test_the_standard_errors_of_validation_are_those_of_the_best_weights():
    line = (*sft_line(save_model(), write_rows(chats(40))), "--data.val_fraction=0.3", "--early_stopping.mode=max")
    results = report(fit(*line, "--early_stopping.monitor=val/loss"))["results"]
    shorter = report(fit(*line, "--trainer.max_steps=2", "--model.lr_decay=constant", name="short"))["results"]
    same = report(fit(*line, "--early_stopping.monitor=val/loss", "--model.lr_decay=constant", name="same"))["results"]
    assert same["standard_errors"]["val"] == shorter["standard_errors"]["val"] != results["standard_errors"]["val"]


def test_each_source_has_its_own_validation():
    write_rows([{"prompt": f"a{n}", "completion": "yes"} for n in range(30)], "short.jsonl")
    write_rows([{"prompt": f"b{n}", "completion": "zq" * 4} for n in range(30)], "long.jsonl")
    val = report(fit(*sft_line(save_model(), "[short.jsonl,long.jsonl]"), "--data.val_fraction=0.2"))["results"]["val"]
    losses = sorted(val[f"sources/{name}/loss"] for name in ("short", "long"))
    assert losses[0] < val["loss"] < losses[1]


@pytest.mark.usefixtures("brief_estimates")
def test_offline_runs_write_a_line_for_each_scored_row(refused):
    table(900)[::-1].to_csv("market.csv", index=False)
    run = fit(*SMALL_IQL, "--data.path=market.csv")
    cli("test", f"--config={run}/config.yaml", "--output=rows.csv")
    rows, facts = pd.read_csv("rows.csv"), report(run)
    assert rows["row"].tolist() == list(range(facts["dataset"]["splits"]["test"]["rows"]))
    assert sum(map(math.log1p, rows["profit"])) == pytest.approx(facts["results"]["test"]["log_return"], abs=1e-5)
    assert "is the input" in refused("test", f"--config={run}/config.yaml", "--output=market.csv")
    log = fit(*SMALL_LOGS, "--data.generated_steps=500", name="log")
    cli("validate", f"--config={log}/config.yaml", "--output=log.csv")
    assert set(pd.read_csv("log.csv")) == {"row", "logged_action", "logged_reward", "action"}
    assert len(pd.read_csv("log.csv")) > 10


def test_validation_writes_only_brief_answers_where_nothing_is_scored_by_them(monkeypatch):
    own, limits = LocalSampler.session, []
    monkeypatch.setattr(
        LocalSampler, "session", lambda self, how: limits.append(how.stops.max_new_tokens) or own(self, how)
    )
    fit(*sft_line(save_model(), write_rows(chats())), "--model.max_new_tokens=40")
    assert limits == [40, 32, 32, 40]  # the test before training, two validations, and the test


def test_a_whole_test_file_is_answered_whole_for_the_tasks_metrics(capsys):
    rows = write_rows(itertools.islice(shop.questions(), 5), "test.jsonl")
    task = ("--data=SQLData", f"--data.path={rows}", "--data.database=shop", "--model.test_answers=2")
    cli("test", *sft_line(save_model(max_position_embeddings=2048)), *task)
    shown = capsys.readouterr().out
    assert "first 2" not in shown
    assert re.search(r"\nrows +5\n", shown)
