import base64
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from litpolicy.lightning_modules import PPO
from litpolicy.lm.sampling.requests import Answer
from litpolicy.tasks.symbolic.task import FormulaSearch
from support.models import ppo_line, prompts, save_model, write_rows
from support.running import UNSCORED, cli, fit, report, scalars, weights

FREE_ANSWERS = "--data.grammar=false", "--data.search=false", "--data.control=false", "--data.repeat_cost=0"
FREE_ANSWERS += ("--data.mutations=0",)


@pytest.fixture
def line():
    return ppo_line(save_model(), write_rows(prompts()))


def test_the_smoke_setting_on_real_gpt2():
    write_rows([{"query": '{"vars": ["x_1"], "ops": ["+", "sin"], "cons": null, "expr": "'}] * 4)
    data = ("--data=TextData", "--data.path=rows.jsonl", "--data.batch_size=2", "--trainer.max_epochs=1")
    model = ("--model.lr=1e-5", "--model.ppo_epochs=1", "--model.max_new_tokens=6")
    quick = ("--trainer.enable_checkpointing=false", "--trainer.log_every_n_steps=1", "--trainer.accelerator=cpu")
    run = fit("--config=ppo.yaml", *data, *model, "--model.rewards=support.rewards.Length", *quick)
    assert report(run)["updates"] == 2
    assert scalars(run, "train/kl")[1] == 0 != scalars(run, "train/kl")[2]
    assert scalars(run, "train/ratio")[1] == pytest.approx(1, abs=1e-5)
    assert scalars(run, "train/sampler_gap")[2] < 1e-4
    assert not any("generate" in warning for warning in report(run)["warnings"])


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_a_random_model_learns_a_rule_and_the_critic_learns_what_a_prompt_is_worth(critic):
    rows = [{"prompt": f"case {i} is {('yes', 'no')[i % 2]}", "number": i} for i in range(200)]
    rows = [row | {"split": "train" if i < 140 else "val" if i < 170 else "test"} for i, row in enumerate(rows)]
    flags = ("--model.lr=2e-3", "--model.max_new_tokens=2", "--model.kl_coef=0.01", f"--model.critic={critic}")
    length = ("--data.batch_size=70", "--trainer.max_steps=60", "--trainer.val_check_interval=20")
    Path("bonus.py").write_text("def odd(number): return [n % 2 for n in number]")  # which no answer can change
    rewards = "[support.rewards.parity, 'bonus.py:odd']"
    run = fit(*ppo_line(save_model(), write_rows(rows), rewards), *flags, *length)
    results = report(run)["results"]
    assert results["test_before"]["reward/parity"] < 0.65
    assert results["test"]["reward/parity"] > 0.9
    assert results["train"]["explained_variance"] > 0.5


@pytest.mark.parametrize(("lora", "critic"), [("null", "shared"), ("{r: 2}", "separate")])
def test_the_export_is_a_plain_model_and_its_value_head_goes_on(line, capsys, lora, critic):
    line = (*line, f"--model.lora={lora}", f"--model.critic={critic}", "--trainer.max_steps=2")
    run = fit(*line)
    module = PPO.load_from_checkpoint(run / "checkpoints/best.ckpt")
    ids, exported = torch.tensor([[5, 6, 7]]), AutoModelForCausalLM.from_pretrained(run / "export")
    torch.testing.assert_close(exported(ids).logits, module.model(ids).logits)
    stored = {name.removeprefix("critic."): w for name, w in weights(run, "best").items() if name.startswith("critic.")}
    torch.testing.assert_close(load_file(run / "export/value_head.safetensors"), stored)
    assert stored["head.weight"].abs().sum() > 0
    if critic == "separate":  # one base serves the policy, the reference and the critic
        embeddings = [model.get_input_embeddings().weight for model in (module.model, module.critic.backbone)]
        assert embeddings[0] is embeddings[1]
    again = fit(*line, f"--model.model_name_or_path={run}/export", "--model.lr=0", *UNSCORED, name="again")
    torch.testing.assert_close(load_file(again / "export/value_head.safetensors"), stored)


@pytest.mark.parametrize(("target", "direction"), [(1e-4, 1), (100, -1)])
def test_the_kl_controller_moves_the_coefficient_towards_its_target(line, target, direction):
    controller = f"--model.kl_target={target}", "--model.kl_horizon=8", "--model.num_minibatches=2"
    run = fit(*line, *controller, "--trainer.max_steps=7", *UNSCORED)
    assert direction * (scalars(run, "train/kl_coef")[7] - 0.05) > 0.005


@pytest.mark.plots
def test_symbolic_regression_from_a_warm_start_with_ppo_and_grpo(capsys):
    Path("table.csv").write_text("Speed (m/s),y\n" + "".join(f"{x / 9},{x / 9 + (x / 9) ** 2}\n" for x in range(40)))
    data = ("--data.path=table.csv", "--data.operators=[+, '*']", "--data.rows=256", "--trainer.accelerator=cpu")
    start = f"--model.model_name_or_path={save_model()}"
    warm = fit("--config=sft_symbolic.yaml", *data, start, "--model.lr=2e-2", "--trainer.max_steps=120", name="warm")
    data = (*data, f"--model.model_name_or_path={warm}/export", "--model.lr=1e-3", "--model.max_new_tokens=24")
    run = fit("--config=ppo.yaml", *FREE_ANSWERS, *data, "--trainer.max_steps=12")
    results = report(run)["results"]
    assert results["test_before"]["valid_fraction"] > 0.6
    assert results["test"]["sampled_reward"] > results["test_before"]["sampled_reward"] + 0.2
    assert (results["test"]["best_r2"], results["test"]["exact"]) == (pytest.approx(1), 1)
    found = json.loads((run / "export/expressions.json").read_text())
    assert found["variables"] == {"x_1": "speed_m_s"}
    assert found["expressions"][0]["expression"] in ("x_1 + x_1 * x_1", "x_1 * x_1 + x_1")
    assert (run / "export/fit.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((run / "export/litpolicy.json").read_text())["stop_strings"] == ['"']
    cli("test", f"--config={run}/config.yaml", "--model.eval_generations=0", "--model.max_new_tokens=1")
    assert ["exact", "1"] in [text.split() for text in capsys.readouterr().out.splitlines()[-9:]]  # from the checkpoint

    grpo = fit("--config=grpo.yaml", "--data=SymbolicData", *data, "--trainer.max_steps=3", name="grpo")
    assert report(grpo)["results"]["test"]["best_r2"] > 0.5


@pytest.mark.plots
def test_an_expression_that_only_the_test_sampled_is_exported(monkeypatch):
    def observe(search, split, answers):
        tests.append(split == "test")
        text = 'x_1 + x_1**2"' if split == "test" and sum(tests) == 2 else 'x_1"'  # the first comes before training
        return own(search, split, [Answer(text, text, True)])

    own, tests = FormulaSearch.observe, []
    monkeypatch.setattr(FormulaSearch, "observe", observe)
    line = ("--config=ppo.yaml", f"--model.model_name_or_path={save_model()}", "--data.rows=4")
    run = fit(*line, *FREE_ANSWERS, "--model.max_new_tokens=2", "--trainer.max_steps=1", "--trainer.accelerator=cpu")
    best, shorter = json.loads((run / "export/expressions.json").read_text())["expressions"]
    assert best["test_r2"] == pytest.approx(report(run)["results"]["test"]["best_r2"])
    assert best["test_r2"] > shorter["test_r2"]
    assert base64.b64encode((run / "export/fit.png").read_bytes()).decode() in (run / "report.html").read_text()


def test_a_resumed_run_notices_another_table(refused):
    line = ("--config=ppo.yaml", f"--model.model_name_or_path={save_model()}", "--data.rows=4", "--ckpt_path=last")
    line = (*line, *FREE_ANSWERS, "--model.max_new_tokens=2", "--trainer.max_steps=1", "--trainer.accelerator=cpu")
    assert report(fit(*line))["results"]["test"]["best_r2"] == -1
    assert "data or its settings have changed" in refused("fit", *line, "--name=run", "--data.nguyen=2")
