"""Reasoning models, the account of the input and changed data, through the command line."""

import json
import sqlite3
from pathlib import Path

import pandas as pd
import pytest
import torch

from litpolicy.lm.sampling.answers import AnswerRules
from support.lm.templates import stock_tokenizer
from support.models import chat, chats, grpo_line, prompts, save_model, sft_line, write_rows
from support.running import SMALL_IQL, cli, fit, report

SEEN = """
import json
def seen(prompts, completions, final_answers, reasonings, prompt_ids, number):
    with open("seen.jsonl", "a") as file:
        for row in zip(completions, final_answers, reasonings, prompt_ids, number):
            print(json.dumps(row), file=file)
    return [0.0] * len(prompts)
"""


def model_with(template, **attributes):
    tokenizer = stock_tokenizer(template)
    folder = save_model(vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    settings = Path(folder, "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | attributes))
    return folder


@pytest.fixture
def always_writes(monkeypatch):
    """Make every answer the same text, which no random model would write."""
    own = AnswerRules.answer

    def arrange(text):
        def answer(rules, request, ids, log_probs, entropy, *, stopped):
            ids = rules.tokeniser.tokenizer.encode(text, add_special_tokens=False)
            return own(rules, request, ids, [-1.0] * len(ids), entropy, stopped=stopped)

        monkeypatch.setattr(AnswerRules, "answer", answer)

    return arrange


def rewards_saw(model, rows, *flags):
    Path("mine.py").write_text(SEEN)
    run = fit(*grpo_line(model, write_rows(rows), "mine.py:seen"), "--trainer.max_steps=1", *flags)
    return run, [json.loads(line) for line in Path("seen.jsonl").read_text().splitlines()]


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>10<|return|>"


@pytest.mark.parametrize(
    ("template", "written", "completion", "reasoning", "answer"),
    [
        ("gptoss", HARMONY, "analysisHm.assistantfinal10", "Hm.", "10"),
        ("qwen3_5_think", "Hm.\n</think>\n\n10<|im_end|>", "Hm.\n</think>\n\n10", "Hm.", "10"),
        ("qwen3_5_think", "It may be 10", "It may be 10", "It may be 10", ""),
        ("qwen2_5", "<think>Hm.</think> 10<|im_end|>", "<think>Hm.</think> 10", "Hm.", "10"),
        ("qwen2_5", " 10<|im_end|>", " 10", "", " 10"),
    ],
)
def test_rewards_get_the_answer_and_the_reasoning_apart(
    always_writes, template, written, completion, reasoning, answer
):
    always_writes(written)
    run, seen = rewards_saw(model_with(template), prompts())
    assert {json.dumps(row[:3]) for row in seen} == {
        json.dumps([[{"role": "assistant", "content": completion}], answer, reasoning])
    }
    cli("predict", f"--config={run}/config.yaml", "--output=out.jsonl")
    table = pd.read_json("out.jsonl", lines=True, dtype=False)
    assert set(table.get("final_answer", [answer])) == {answer}
    assert ("reasoning" in table) == (template != "qwen2_5")


def test_completions_are_parsed_as_trl_parses_them_where_the_tokenizer_says_how(always_writes):
    from trl.chat_template_utils import add_response_schema, parse_response

    tokenizer = add_response_schema(stock_tokenizer.__wrapped__("qwen3"))
    written = "<think>\nHm.\n</think>\n\n10<|im_end|>"
    always_writes(written)
    _, seen = rewards_saw(model_with("qwen3", response_template=tokenizer.response_template), prompts())
    expected = parse_response(tokenizer, tokenizer.encode(written, add_special_tokens=False), seen[0][3])
    assert seen[0][0] == [expected]
    assert (expected["content"], seen[0][1]) == ("10", "10")


def test_template_variables_keep_their_text_and_can_be_set_one_by_one():
    flags = '--model.chat_template_kwargs={"a": "no", "b": ["007"]}', "--model.chat_template_kwargs.c=false"
    run = fit(*sft_line(save_model(), write_rows(chats())), *flags, "--trainer.max_steps=1")
    cli("export", f"--config={run}/config.yaml", "--output=again")
    for folder in (run / "export", Path("again")):
        assert "'a': 'no', 'b': ['007'], 'c': False" in (folder / "README.md").read_text()


def test_template_variables_reach_the_prompts_and_a_rows_own_win():
    rows = [
        {**row, "chat_template_kwargs": {"enable_thinking": True} if row["number"] % 2 else None} for row in prompts()
    ]
    flag = '--model.chat_template_kwargs={"enable_thinking": false, "typo": 1}'
    run, seen = rewards_saw(model_with("qwen3"), rows, flag)
    closed = {(row[4] % 2, stock_tokenizer("qwen3").decode(row[3]).endswith("</think>\n\n")) for row in seen}
    assert closed == {(0, True), (1, False)}
    assert any("chat_template_kwargs.typo has no effect" in warning for warning in report(run)["warnings"])
    assert "'enable_thinking': False" in (run / "export/README.md").read_text()
    assert report(run)["input"]["unread"] == []


@pytest.mark.parametrize(
    ("written", "right"),
    [("<think>SELECT 2?</think>\nSELECT n FROM t<|im_end|>", 1), ("<think>\n```sql\nSELECT n FROM t\n```", 0)],
)
def test_a_query_is_graded_after_its_reasoning(always_writes, written, right):
    with sqlite3.connect("d.sqlite") as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (7)")
    always_writes(written)
    rows = write_rows([{"question": f"{number}?", "sql": "SELECT n FROM t"} for number in range(12)])
    task = (f"--model.model_name_or_path={model_with('qwen3')}", f"--data.path={rows}", "--data.database=d.sqlite")
    results = report(fit("--config=grpo.yaml", *task, "--trainer.max_steps=1", "--trainer.accelerator=cpu"))["results"]
    assert (results["test"]["reward"], results["test"]["execution_accuracy"]) == (right, right)


def test_the_account_is_printed_before_the_weights_are_read_and_kept_in_the_report(capsys):
    rows = [{**row, "note": "<b>"} for row in chats(17)] + [{"messages": chat("Q" * 200, "A")}] * 3
    run = fit(*sft_line(save_model(), write_rows(rows)), "--data.max_length=150")
    printed = capsys.readouterr()
    assert printed.out.index("Input: 20 rows read, 17 used, 3 dropped") < printed.out.index("Model:")
    assert (printed.out + printed.err).count("3 of 20 rows (15%) are not used") == 1
    account = report(run)["input"]
    assert (account["read"], account["used"], account["unread"]) == (20, 17, ["note"])
    assert [(entry["count"], entry["first"]) for entry in account["dropped"]] == [(3, "rows.jsonl, line 18")]
    assert any("15%" in warning and "Raise data.max_length" in warning for warning in report(run)["warnings"])
    assert "20 rows read" in (run / "report.html").read_text()


def test_a_run_whose_rows_are_now_read_differently_says_so_and_can_go_on(refused):
    line = sft_line(save_model(), write_rows(chats()))
    run = fit(*line)
    write_rows(chats(12))
    resume = ("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=7")
    assert "have changed since the checkpoint" in refused(*resume)
    file = run / "checkpoints/last.ckpt"
    checkpoint = torch.load(file, weights_only=True)
    checkpoint["litpolicy"]["readers_version"] -= 1
    torch.save(checkpoint, file)
    message = refused(*resume)
    assert "earlier release" in message
    assert "--model.allow_changed_data=true" in message
    cli(*resume, "--model.allow_changed_data=true")
    assert report(run)["updates"] == 7
    assert any("other rows than it began with" in warning for warning in report(run)["warnings"])


def test_an_offline_run_goes_on_with_other_rows_and_its_own_scaler(refused):
    run = fit(*SMALL_IQL)
    before = torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]["scaler.mean"]
    resume = ("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_epochs=4")
    resume += ("--data.generated_rows=900",)
    assert "allow_changed_data" in refused(*resume)
    cli(*resume, "--model.allow_changed_data=true")
    assert torch.equal(
        torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]["scaler.mean"], before
    )
    assert report(run)["results"]["test"]
