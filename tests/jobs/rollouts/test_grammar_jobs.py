import json
from pathlib import Path

import pandas as pd
import pytest

from support.lm.grammars import GRAMMARS, held_to
from support.models import CHATML, chats, grpo_line, ppo_line, prompts, save_model, sft_line, write_rows
from support.rollouts.agents import REWRITING, agent_line
from support.running import UNSCORED, cli, fit, report, scalars

KL = "--model.kl_coef=0.1", "--trainer.max_steps=2"


def rollouts(run):
    return pd.read_json(next(run.glob("rollouts/*.jsonl")), lines=True, dtype={"answer": str})


@pytest.mark.parametrize(("make_line", "kind"), [(grpo_line, "json_schema"), (ppo_line, "regex"), (grpo_line, "lark")])
def test_a_run_keeps_to_its_grammar_and_so_does_its_export(make_line, kind):
    spec, is_valid = GRAMMARS[kind]
    line = *make_line(save_model(), write_rows(prompts())), *held_to(kind), *KL, "--model.lr=1e-4"
    run = fit(*line, "--data.batch_size=4", *UNSCORED)
    drawn = rollouts(run)
    assert drawn["stopped"].mean() > 0.7
    assert all(map(is_valid, drawn["answer"][drawn["stopped"]]))
    assert max(scalars(run, "train/sampler_gap").values()) < 1e-5
    assert scalars(run, "train/kl")[1] == 0 != scalars(run, "train/kl")[2]

    assert json.loads((run / "export/litpolicy.json").read_text())["grammar"] == spec
    assert "trained under a grammar" in (run / "export/README.md").read_text()
    write_rows(prompts(6), "new.jsonl")
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.jsonl", "--output=run.jsonl")
    exported = *make_line(f"{run}/export", "new.jsonl"), "--model.lora=null", "--model.max_new_tokens=32"
    cli("predict", *exported, "--output=export.jsonl")
    cli("predict", *exported, "--model.grammar={}", "--output=free.jsonl")
    held, carried, free = (pd.read_json(f"{name}.jsonl", lines=True, dtype=False) for name in ("run", "export", "free"))
    assert all(map(is_valid, held["answer"][held["stopped"]]))
    assert list(carried["answer"]) == list(held["answer"]) != list(free["answer"])


def test_each_turn_of_an_episode_is_held_to_the_grammar():
    run = fit(*agent_line("ppo", REWRITING), *held_to("regex"), *KL, *UNSCORED)
    turns = [turn["content"] for chat in rollouts(run)["messages"] for turn in chat if turn["role"] == "assistant"]
    assert len(turns) >= 16
    assert all(map(GRAMMARS["regex"][1], turns))
    assert max(scalars(run, "train/sampler_gap").values()) < 1e-5


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model.grammar={regex: '('}"], "model.grammar does not compile"),
        (["--model.grammar={lark: 'start: nothing'}"], "model.grammar does not compile"),
        (["--model.grammar={json_schema: {type: colour}}"], "model.grammar does not compile"),
        (["--model.grammar={json_schema: {$ref: 'file:///schema.json'}}"], "model.grammar does not compile"),
        (["--model.grammar={json_schema: '{type'}"], "must be a mapping or JSON text"),
        (["--model.grammar={regex: [0-9]}"], "model.grammar"),
        (["--model.grammar={regex: a, lark: b}"], "exactly one of the keys regex, json_schema, lark"),
        (["--model.grammar={ebnf: a}"], "exactly one of the keys"),
        (["--model.grammar={regex: '[a&&b]'}"], "allows no answer at all"),
        (["--model.grammar={regex: '[0-9]{6}'}"], "the shortest that was found has 7 tokens"),
        (["--model.grammar={regex: a}", "--model.stop_strings=[x]"], "would cut an answer short"),
        (["--model.grammar={regex: a}", "--model.stop_token_ids=[]"], "needs a token that ends an answer"),
        (["--model.top_share=0"], "model.top_share must be above 0"),
        (["--model.model_name_or_path=scratch", "--model.lora=null"], "a task with symbols of its own"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(refused, flags, expected):
    line = grpo_line(save_model(), write_rows(prompts()))
    Path("model/model.safetensors").unlink()
    assert expected in refused("fit", *line, *flags)


def test_risk_seeking_prefers_the_answer_that_is_sometimes_best_to_the_one_that_is_best_on_average():
    Path("bet.py").write_text(
        "def pay(final_answers): return [0.6 if text[0] == 'Q' else float(text[-1] in '07') for text in final_answers]"
    )
    line = *grpo_line(save_model(), write_rows(prompts()), "bet.py:pay"), "--model.grammar={regex: '[QZ][0-9]'}"
    line = *line, "--model.num_generations=64", "--data.batch_size=1", "--trainer.max_steps=6", "--model.lr=1e-3"
    shares = {}
    for top_share in ("null", "0.2"):
        run = fit(*line, f"--model.top_share={top_share}", "--model.lora=null", *UNSCORED, name=f"top_{top_share}")
        assert report(run)["skipped_updates"] == 0
        shares[top_share] = rollouts(run).query("update == 6")["answer"].str.startswith("Z").mean()
    assert shares["0.2"] > shares["null"] + 0.25


@pytest.mark.parametrize(("pattern", "warns"), [("[0-9]+", True), ("[a-z]</think>[0-9]", False)])
def test_a_grammar_that_never_closes_the_reasoning_is_warned_of(pattern, warns):
    Path("thinking.jinja").write_text(CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}")
    line = *grpo_line(save_model(), write_rows(prompts())), "--model.chat_template=thinking.jinja"
    run = fit(*line, f"--model.grammar.regex={pattern}", "--model.max_new_tokens=16", "--trainer.max_steps=1")
    assert any("never closes it with </think>" in warning for warning in report(run)["warnings"]) == warns


def test_a_run_under_a_grammar_is_used_on_files_without_training_rows():
    run = fit(*sft_line(save_model(), write_rows(chats())), *held_to("regex"), "--trainer.max_steps=1")
    stored = f"--config={run}/config.yaml"
    cli("predict", stored, f"--data.path={write_rows(prompts()[:2], 'asked.jsonl')}", "--output=out.jsonl")
    answers = pd.read_json("out.jsonl", lines=True, dtype=False)["answer"]
    assert [bool(GRAMMARS["regex"][1](answer)) for answer in answers] == [True, True]
    cli("test", stored, f"--data.path={write_rows(chats(26)[24:], 'test.jsonl')}", "--output=scored.jsonl")
    assert len(pd.read_json("scored.jsonl", lines=True)) == 2
