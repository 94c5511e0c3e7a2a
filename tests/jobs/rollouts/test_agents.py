"""Agents through the real CLI."""

import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpolicy.datamodules import TextData
from litpolicy.lightning_modules import GRPO, PPO
from litpolicy.lightning_modules import ppo as ppo_module
from support.lm.templates import source
from support.models import CHATML, chat, grpo_line, ppo_line, prompts, save_model, sft_line, write_rows
from support.rollouts import trl_manual
from support.rollouts.agents import REWRITING, Uneven, agent_line
from support.running import QUIET, cli, events, fit, report, rollouts, scalars, weights

TEMPLATES = pytest.mark.parametrize("template", [CHATML, REWRITING], ids=["appends", "rewrites"])


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_random_model_learns_an_answer_that_only_the_first_observation_holds(algorithm):
    rows = write_rows([{"prompt": "the answer is", "number": i} for i in range(200)])
    line = {"grpo": grpo_line, "ppo": ppo_line}[algorithm](save_model(), rows)
    own = {"grpo": ("--model.num_generations=8", "--data.batch_size=8"), "ppo": ("--data.batch_size=64",)}[algorithm]
    flags = "--model.lora=null", "--model.lr=3e-3", "--model.max_new_tokens=1", "--model.kl_coef=0", *own
    length = "--trainer.max_steps=80", "--trainer.val_check_interval=40", "--model.temperature=1"
    run = fit(*line, *flags, *length, "--model.rewards=null", "--model.environment=support.rollouts.agents.Secret")
    results = report(run)["results"]
    assert results["test_before"]["reward"] < 0.7  # no policy that ignores the observation does much better
    assert results["test"]["reward/Secret"] > 0.9


def one_update(kind, template, **settings):
    """Train for one update at a negligible rate, and return the module."""
    settings |= {"environment": Uneven, "max_new_tokens": 5, "lr": 1e-12, "evaluate_before": False}
    module = kind(save_model(template=template), num_generations=3, **settings)
    data = TextData(write_rows(prompts(4)), batch_size=4, val_fraction=0, test_fraction=0)
    Trainer(max_steps=1, accelerator="cpu", **QUIET).fit(module, data)
    return module


@TEMPLATES
@pytest.mark.parametrize("family_budget", [None, 1])
def test_an_episodes_log_probabilities_equal_a_plain_forward_over_each_turn(template, family_budget):
    module = one_update(GRPO, template, max_tokens_per_pass=family_budget)
    rollout, model = module.latest_rollout, AutoModelForCausalLM.from_pretrained("model")
    expected = []
    for tokens in (tokens for sample in rollout.samples for tokens in sample.sequences):
        ids = torch.tensor(tokens.ids)
        log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        expected.append(log_probs[torch.tensor(tokens.is_target[1:])])
    trained = module.log_probs(rollout, module.pieces(rollout, torch.arange(len(rollout.samples))))
    for found in (trained, rollout.sampled):
        torch.testing.assert_close(found, torch.cat(expected), rtol=0, atol=1e-4)
    has_forks = any(
        len(sample.sequences) > 1 and len(set(sample.sequences[0].ids[-2:])) > 1 for sample in rollout.samples
    )
    assert has_forks == (template == REWRITING)


def test_ppo_pays_each_steps_reward_at_the_last_token_of_its_turn(monkeypatch):
    seen = []
    plain = ppo_module.gae
    monkeypatch.setattr(ppo_module, "gae", lambda rewards, *others: seen.append(rewards) or plain(rewards, *others))
    module = one_update(PPO, REWRITING, kl_coef=0, rewards=lambda completions: [10.0] * len(completions))
    expected = []
    for sample in module.latest_rollout.samples:
        turns = [message["content"] for message in sample.answer.episode.messages if message["role"] == "assistant"]
        for text, length in zip(turns, sample.answer.episode.turn_lengths, strict=True):
            expected += [0] * (length - 1) + [sum(map(ord, text)) % 7 / 7]
        expected[-1] += 10
    assert seen[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_what_a_run_of_episodes_logs_and_leaves():
    run = fit(*agent_line(), "--model.max_turns=3")
    lines = rollouts(run)
    assert {line["ended"] for line in lines} == {"done", "max_turns"}
    assert all("[user]\nheard" in line["answer"] and re.search(r"\(\d\)", line["prompt"]) for line in lines)
    assert all(line["reward/Uneven"] == pytest.approx(sum(line["step_rewards"])) for line in lines)
    first = [line for line in lines if line["update"] == 1]
    for metric, column in (("turns", "turns"), ("completion_length", "tokens")):
        assert scalars(run, f"train/{metric}")[1] == pytest.approx(sum(line[column] for line in first) / len(first))
    assert report(run)["results"]["train"]["ended/max_turns"] + report(run)["results"]["test"]["ended/done"] > 0
    for tag in ("train/best", "val/answers"):
        assert b"heard" in events(run).Tensors(f"{tag}/text_summary")[-1].tensor_proto.string_val[0]
    assert "[user]\nheard" in (run / "report.html").read_text()

    cli("test", f"--config={run}/config.yaml", "--output=scored.jsonl")
    cli("predict", f"--config={run}/config.yaml", "--output=answers.jsonl")
    scored, predicted = (pd.read_json(name, lines=True, dtype=False) for name in ("scored.jsonl", "answers.jsonl"))
    assert list(predicted["answer"][scored["row"]]) == list(scored["answer"])
    assert predicted["answer"].str.contains("heard").all()


ENVIRONMENTS = """
class Asks:
    made = 0
    def __init__(self): Asks.made += 1
    def reset(self, **row):
        assert list(row) == ["number"]
        self.number = row["number"]
        if self.number == 5: raise OSError("key=hunter2")
        return "!" * 2000 if self.number == 7 else f"ask {self.number}"
    def get_reward(self): return self.number

class Tells(Asks):
    def get_reward(self): return -1

def same(environments, number, prompts):
    assert Asks.made <= 24
    assert [prompt[-1]["content"] for prompt in prompts] == [f"ask {n}" for n in number]
    return [float(environment.number == n) for environment, n in zip(environments, number)]
"""


@pytest.mark.parametrize("line", [grpo_line, ppo_line])
def test_rows_without_prompts_choose_their_environment_and_one_that_cannot_start_is_counted(line):
    Path("mine.py").write_text(ENVIRONMENTS)
    rows = write_rows([{"environment": "ab"[i % 2], "number": i} for i in range(16)])
    factories = "--model.environment_factory={a: 'mine.py:Asks', b: 'mine.py:Tells'}"
    splits = "--data.val_fraction=0", "--data.test_fraction=0", "--model.kl_coef=0.1"
    run = fit(*line(save_model(), rows, "mine.py:same"), factories, *splits)
    lines = rollouts(run)
    for found in lines:
        if found["row"] in (5, 7):
            assert (found["reward"], found["ended"]) == (None, {5: "error", 7: "context"}[found["row"]])
        else:
            assert found["reward"] == 1 + (-1 if found["row"] % 2 else found["row"])
    assert len({found["row"] for found in lines}) == 16
    assert any("reset raised OSError at mine.py" in warning for warning in report(run)["warnings"])
    assert not [file for file in run.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert all(weight.isfinite().all() for weight in weights(run).values())


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("tools=mine.py:bare", "The tool bare has no schema"),
        (
            "tools=[support.rollouts.trl_manual.multiply, support.rollouts.trl_manual.multiply]",
            "Two tools have the name multiply",
        ),
        ("tools=mine.py:missing", "model.tools: mine.py has no 'missing'"),
        ("environment=support.rollouts.trl_manual.Tally", "Tally has no method `step`"),
        ("environment=mine.py:Needy", "reset needs the column level"),
        ("environment=support.rollouts.trl_manual.SEEN", "is not a class"),
        ("environment_factory={a: support.rollouts.trl_manual.Tally}", "`environment` column must be one of a"),
        ("environment_factory=support.rollouts.trl_manual.Tally", "reset fails: KeyError: 'target'"),
        ("max_turns=0", "max_turns must be at least 1"),
    ],
)
def test_mistakes_are_refused_before_training(refused, flag, expected):
    Path("mine.py").write_text("def bare(x): ...\nclass Needy:\n def reset(self, level): ...\n def step(self, t): ...")
    assert expected in refused("fit", *grpo_line(save_model(), write_rows(prompts())), f"--model.{flag}")
    assert not list(Path().glob("runs/**/*.ckpt"))


def test_rows_whose_prompt_is_in_an_unknown_column_are_refused_where_reset_gives_none(refused):
    line = grpo_line(save_model(), write_rows([{"question": f"{i}?", "number": i} for i in range(30)]))
    assert "data.columns.instruction" in refused("fit", *line, "--model.environment=support.rollouts.agents.Secret")


def test_tools_are_refused_with_a_string_prompt_or_a_template_that_hides_them(refused):
    tool = "--model.tools=support.rollouts.trl_manual.multiply"
    assert "tools need a chat" in refused("fit", *grpo_line(save_model(), write_rows([{"prompt": "a"}] * 9)), tool)
    line = grpo_line(save_model(template=source("smollm2")), write_rows(prompts()))
    assert "cannot show tools" in refused("fit", *line, tool)
    assert report(fit(*line, tool, "--model.chat_template=chatml_tools"))["results"]["test"]["tool_calls"] == 0


def test_a_tool_and_an_environment_run_unchanged_under_trl_and_here():
    from datasets import Dataset
    from transformers.utils import get_json_schema
    from trl import GRPOConfig, GRPOTrainer

    def exchange(name, result, **arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}, {
            "role": "tool",
            "name": name,
            "content": result,
        }

    turns = [*exchange("multiply", "6", a=2, b=3), *exchange("add", "6", step=6), chat("", "yes")[1]]
    tools = [get_json_schema(tool) for tool in (trl_manual.multiply, trl_manual.Tally().add)]
    demonstration = write_rows([{"messages": chat("go Reach 6.") + turns, "tools": tools}], "shown.jsonl")
    model = save_model(template=source("qwen2_5"), max_position_embeddings=2048, eos_token_id=2)
    AutoTokenizer.from_pretrained(model, eos_token="<|im_end|>").save_pretrained(model)
    learning = "--trainer.max_steps=220", "--data.val_fraction=0", "--data.test_fraction=0"
    export = str(fit(*sft_line(model, demonstration), *learning, name="warm") / "export")

    rows = [{"prompt": chat("go"), "target": 6}] * 2
    code = {"tools": [trl_manual.multiply], "environment_factory": trl_manual.Tally}
    shared = {"num_generations": 2, "temperature": 0.05}
    settings = {"max_completion_length": 500, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}
    config = GRPOConfig("trl", max_steps=1, report_to=[], save_strategy="no", **shared, **settings)
    trl_manual.SEEN.clear()
    GRPOTrainer(export, trl_manual.reached, config, train_dataset=Dataset.from_list(rows), **code).train()
    module = GRPO(export, rewards=trl_manual.reached, **shared, **code)
    data = TextData(write_rows(rows), batch_size=1, val_fraction=0, test_fraction=0)
    Trainer(max_steps=1, accelerator="cpu", **QUIET).fit(module, data)
    assert [(chat("go Reach 6."), turns, 6)] * 4 == trl_manual.SEEN
    assert module.latest_rollout.samples[0].reward.parts == {"reached": 1, "Tally": 6}


def test_the_sql_agent_trains_on_a_users_database_and_only_reads_it(capsys):
    with closing(sqlite3.connect("pets.db")) as connection, connection:
        connection.execute("CREATE TABLE animals (nickname TEXT, kilos REAL)")
        connection.executemany("INSERT INTO animals VALUES (?, ?)", [(f"pet{i}", i / 3) for i in range(20)])
    before = Path("pets.db").read_bytes()
    rows = [
        {"question": f"How heavy is pet{i}?", "sql": f"SELECT kilos FROM animals WHERE nickname = 'pet{i}'"}
        for i in range(20)
    ]
    rows.append({"question": "Who is there?", "sql": "SELECT nickname FROM animals"})
    data = f"--data.path={write_rows(rows)}", "--data.database=pets.db", "--data.batch_size=2"
    small = *data, "--trainer.max_steps=2", "--trainer.val_check_interval=2", "--model.max_new_tokens=4"
    model = save_model(max_position_embeddings=2048)
    warm = fit("--config=sft_sql_agent.yaml", f"--model.model_name_or_path={model}", *small, name="warm")
    assert "1 row: their answer has more than data.max_answer_rows=5 rows" in capsys.readouterr().out
    run = fit("--config=sql_agent.yaml", f"--model.model_name_or_path={warm}/export", *small)
    for facts in (report(warm), report(run)):
        assert facts["results"]["test"]["answer_accuracy"] == 0
    assert all('"name": "query"' in line["prompt"] and "animals" not in line["prompt"] for line in rollouts(run))
    write_rows([{"question": "How heavy is pet3?"}], "new.jsonl")
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.jsonl", "--output=answers.jsonl")
    assert list(pd.read_json("answers.jsonl", lines=True)["ended"]) in (["answer"], ["cut_off"])
    assert (Path("pets.db").read_bytes(), os.listdir().count("pets.db-journal")) == (before, 0)


@pytest.mark.parametrize("parallel", [True, False])
def test_a_get_reward_that_hangs_is_skipped_and_its_instance_is_not_used_again(parallel):
    Path("mine.py").write_text(
        "import time\n"
        "class Slow:\n"
        "    def reset(self, number): self.number = number\n"
        "    def get_reward(self): time.sleep(60 * (self.number == 0)); return 1\n"
    )
    flags = "--model.environment_factory=mine.py:Slow", "--model.reward_timeout=0.4", "--model.on_reward_error=skip"
    data = "--data.val_fraction=0", "--data.test_fraction=0", "--data.batch_size=1", "--model.tool_timeout=5"
    run = fit(*grpo_line(save_model(), write_rows(prompts(2))), *flags, *data, f"--model.parallel_tools={parallel}")
    assert {(line["row"], line.get("reward/Slow")) for line in rollouts(run)} == {(0, None), (1, 1)}
    assert "error" not in {line["ended"] for line in rollouts(run)}
