"""Every algorithm through the real CLI. A feature that touches a device adds its case here."""

import gc
import io
import json
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from simulated_cuda.state import STATE
from transformers import AutoModelForCausalLM

from litpolicy.command_line.chat import printable
from litpolicy.datamodules import MarketData, TextData
from litpolicy.lightning_modules import IQL, SFT
from support.callbacks import terminate_after
from support.jobs import finish, start
from support.lm.gpus import BF16, GPU, WIDE_HEADS, gpu_job
from support.lm.grammars import GRAMMARS, held_to
from support.models import CHATML, chat, chats, config, grpo_line, prompts, save_model, sft_line, tokenizer, write_rows
from support.rollouts.agents import REWRITING
from support.running import QUIET, SMALL_EDGE, SMALL_IQL, UNSCORED, cli, command, fit, report, run_folder, weights
from support.tables.logs import SMALL_LOGS, offers

ABOUT_THE_DATA = "data.path is not set", "The model may have learnt little but length"


def succeeds(*arguments, devices):
    statuses = finish(start(*arguments, processes=devices), 400)
    assert statuses == [0] * devices, Path("process0.log").read_text()
    return Path("process0.log").read_text()


def other_warnings(facts):
    return [warning for warning in facts["warnings"] if not warning.startswith(ABOUT_THE_DATA)]


def assert_same_weights(first, second):
    tolerance = 0 if STATE.installed else 5e-3  # a real GPU adds up in an order of its own
    torch.testing.assert_close(weights(run_folder(first)), weights(run_folder(second)), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("algorithm", "devices", "commands"),
    [
        ("iql", 2, ["validate", "predict"]),
        ("sft", 2, ["test", "predict"]),
        ("grpo", 2, ["validate"]),
        ("ppo", 2, []),
        ("dpo", 2, ["test"]),
        ("kto", 2, []),
        ("reward", 2, ["predict"]),
        ("iql", 1, ["test", "predict"]),
        ("dpo", 1, ["predict"]),
        ("reward", 1, ["validate"]),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_a_job_trains_resumes_tests_exports_and_predicts_with_every_fast_path_open(algorithm, devices, commands):
    """SFT, GRPO and PPO run on one GPU further down."""
    line = *gpu_job(algorithm, devices), BF16
    output = succeeds(*line, "--name=whole", devices=devices)
    facts = report(run_folder("whole"))
    assert other_warnings(facts) == []
    assert (facts["processes"], facts["precision"]) == (devices, "bf16-mixed")
    assert facts["updates"] == facts["config"]["trainer"]["max_steps"]
    assert f"Running on {devices} of {torch.cuda.device_count()} GPU" in output
    assert f"with {facts['rows_per_update']} rows in an update" in output
    assert facts["results"]["val"]
    assert report(run_folder("whole") / "export")["results"]["test"] == facts["results"]["test"] != {}
    assert list(run_folder("whole").glob("export/*.safetensors"))

    earlier = run_folder("whole") / "checkpoints/previous.ckpt"
    assert 0 < torch.load(earlier, weights_only=True)["global_step"] < facts["updates"]
    succeeds(*line, f"--ckpt_path={earlier}", "--trainer.limit_test_batches=0", "--name=again", devices=devices)
    assert_same_weights("again", "whole")
    assert other_warnings(report(run_folder("again"))) == []

    for command_name in commands:
        output = succeeds(command_name, f"--config={run_folder('whole')}/config.yaml", devices=devices)
        assert "Weights: " in output
        assert all(text.removeprefix(": ").startswith(ABOUT_THE_DATA) for text in output.split("Warning")[1:])
    if "predict" in commands:
        rows = pd.read_json(run_folder("whole") / "predictions.jsonl", lines=True)["row"]
        assert list(rows) == list(range(facts["dataset"]["rows"]))


def test_chat_and_samples_run_on_a_gpu_and_chat_answers_as_predict_does(monkeypatch, capsys):
    run = fit(*gpu_job("sft", 1)[1:], BF16, "--trainer.devices=1", "--trainer.max_steps=1", *UNSCORED)
    asked = f"--config={run}/config.yaml", f"--data.path={write_rows([{'messages': chat('hi')}], 'hi.jsonl')}"
    cli("predict", *asked, "--samples=3")
    assert pd.read_json(run / "predictions.jsonl", lines=True)["answer"].nunique() == 3
    cli("predict", *asked)
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    capsys.readouterr()
    cli("chat", asked[0])
    assert capsys.readouterr().out == printable(json.loads((run / "predictions.jsonl").read_text())["answer"]) + "\n"


def test_a_model_that_is_loaded_on_the_cpu_trains_and_answers_on_a_gpu():
    model = AutoModelForCausalLM.from_pretrained(save_model(**WIDE_HEADS))
    algorithm = SFT(model, lr=1e-2, max_new_tokens=3, evaluate_before=False)
    trainer = Trainer(max_steps=1, limit_val_batches=0, accelerator="gpu", devices=1, precision="bf16-mixed", **QUIET)
    trainer.fit(algorithm, datamodule=TextData(chats()))
    assert len(algorithm.generate("hi", samples=2)) == 2
    assert not algorithm.model.use_kernels
    assert (model.device.type, algorithm.model.device.type) == ("cpu", "cuda")
    torch.testing.assert_close(model.lm_head.weight, algorithm.model.lm_head.weight.cpu())


def test_overlapped_updates_stop_and_resume_with_every_fast_path_open():
    line = *gpu_job("grpo"), BF16, "--model.max_staleness=1", "--model.num_iterations=1", "--model.kl_coef=0"
    line += ("--model.evaluate_before=false", "--model.eval_generations=0", "--trainer.limit_test_batches=0")
    succeeds(*line, "--name=whole", devices=1)
    facts = report(run_folder("whole"))
    assert other_warnings(facts) == []
    assert facts["results"]["train"]["staleness"] == 1
    assert finish(start(*line, *terminate_after(1), "--name=stopped"), 400) == [143]
    succeeds(*line, "--name=stopped", devices=1)
    assert_same_weights("stopped", "whole")


@pytest.mark.parametrize(
    ("algorithm", "devices", "template"), [("grpo", 1, CHATML), ("ppo", 2, REWRITING)], ids=["grpo", "ppo"]
)
def test_an_agent_trains_stops_resumes_and_predicts_with_every_fast_path_open(algorithm, devices, template):
    line = (
        *gpu_job(algorithm, devices),
        BF16,
        "--model.environment=support.rollouts.agents.Uneven",
        "--model.parallel_tools=false",  # in bf16, other batches would draw other tokens
        "--trainer.max_steps=2",
    )
    line = *line, "--model.max_turns=3", "--model.evaluate_before=false", "--model.eval_generations=0"
    save_model(template=template, **WIDE_HEADS, num_hidden_layers=1)
    succeeds(*line, "--name=whole", devices=devices)
    facts = report(run_folder("whole"))
    assert other_warnings(facts) == []
    assert facts["results"]["test"]["turns"] >= 2
    assert finish(start(*line, *terminate_after(1), "--name=stopped", processes=devices), 400) == [143] * devices
    succeeds(*line, "--trainer.limit_test_batches=0", "--name=stopped", devices=devices)
    assert_same_weights("stopped", "whole")
    new = f"--data.path={write_rows(prompts(5), 'new.jsonl')}"
    succeeds("predict", f"--config={run_folder('whole')}/config.yaml", new, devices=devices)
    answers = pd.read_json(run_folder("whole") / "predictions.jsonl", lines=True)["answer"]
    assert list(answers.str.contains("heard")) == [True] * 5


def test_a_one_step_log_trains_on_a_gpu_as_on_a_cpu(brief_estimates):
    offers(1000)[0].drop(columns="Customer ID").to_csv("offers.csv")
    line = (*SMALL_LOGS, "--data.path=offers.csv", "--data.one_step=true", "--data.test_fraction=0.2")
    on_cpu, on_gpu = report(fit(*line, name="cpu")), report(fit(*line, *GPU, name="gpu"))
    assert other_warnings(on_gpu) == []  # so its updates were replayed as graphs
    assert on_gpu["results"]["train"] == pytest.approx(on_cpu["results"]["train"], rel=1e-2, abs=1e-3)
    assert on_gpu["results"]["baselines"]["best_single_action"] == on_cpu["results"]["baselines"]["best_single_action"]


def test_iql_learns_on_a_gpu_what_it_learns_on_a_cpu():
    line = (*SMALL_IQL, "--model.dropout=0")
    on_cpu, on_gpu = report(fit(*line, name="cpu")), report(fit(*line, *GPU, name="gpu"))
    assert other_warnings(on_gpu) == []  # so its updates were replayed as graphs
    assert other_warnings(on_cpu) == [
        "A GPU is there, but this run is on the CPU. To use it, set trainer.accelerator to gpu."
    ]
    assert on_gpu["results"]["train"] == pytest.approx(on_cpu["results"]["train"], rel=1e-2, abs=1e-3)


def test_sparse_iql_on_all_actions_finds_the_edge_with_every_fast_path_open():
    gpu_job("iql", 2)
    line = (*SMALL_EDGE, *GPU, "--trainer.max_steps=40", "--trainer.check_val_every_n_epoch=4", "--model.lr=3e-2")
    succeeds("fit", *line, "--data.batch_size=256", devices=2)
    facts = report(run_folder("iql"))
    assert [warning for warning in other_warnings(facts) if "too few" not in warning] == []
    assert (facts["processes"], facts["results"]["verdict"]) == (2, "edge")
    assert next(iter(facts["results"]["inputs"])) == "order_flow:value[0]"


@pytest.mark.parametrize(
    ("family", "precision", "tolerance"), [("qwen2", "32-true", 1e-3), ("gemma2", "bf16-mixed", 5e-2)]
)
def test_sft_with_flex_attention_learns_what_it_learns_on_a_cpu(family, precision, tolerance):
    line = (*sft_line(save_model(family, **WIDE_HEADS), write_rows(chats())), "--model.lora.r=4")
    line += ("--trainer.max_steps=2", "--model.max_new_tokens=2", "--model.evaluate_before=false")
    on_cpu = report(fit(*line, name="cpu"))
    on_gpu = fit(*line, *GPU, f"--trainer.precision={precision}", "--export.merge_lora=true", name="gpu")
    assert report(on_gpu)["warnings"] == []
    assert report(on_gpu)["results"]["test"]["loss"] == pytest.approx(on_cpu["results"]["test"]["loss"], rel=tolerance)
    assert AutoModelForCausalLM.from_pretrained(on_gpu / "export").dtype == torch.float32


def test_grpo_with_captured_decoding_draws_what_it_draws_on_a_cpu():
    line = *grpo_line(save_model("qwen2", **WIDE_HEADS), write_rows(prompts())), "--trainer.max_steps=2"
    on_cpu = report(fit(*line, name="cpu"))
    on_gpu = report(fit(*line, *GPU, "--trainer.precision=32-true", name="gpu"))
    assert on_gpu["warnings"] == []
    assert on_gpu["results"]["test_before"] == pytest.approx(on_cpu["results"]["test_before"])
    assert on_gpu["results"]["train"]["sampler_gap"] < 1e-4


def test_a_reward_model_fetches_no_kernel_from_the_hub():
    from transformers import AutoModelForSequenceClassification

    AutoModelForSequenceClassification.from_config(config("llama", num_labels=1)).save_pretrained("judge")
    tokenizer().save_pretrained("judge")
    cli(*gpu_job("ppo"), "--model.rewards=./judge", "--model.critic=separate", "--trainer.max_steps=1", "--name=run")
    assert report(run_folder("run"))["warnings"] == []
    assert report(run_folder("run"))["precision"] == "bf16-mixed"


def test_the_real_market_table_runs_through_on_two_gpus(real_data):
    gpu_job("iql", 2)
    table = real_data / "polymarket_btc_5m/polymarket_btc_5m_enriched.csv"
    succeeds("fit", "--config=iql.yaml", f"--data.path={table}", "--trainer.max_steps=4", devices=2)
    assert report(run_folder("iql") / "export")["results"]["verdict"] == "no edge"


def test_a_users_algorithm_may_sum_a_tensor_from_the_host():
    Path("mine.py").write_text(
        "import torch\nfrom litpolicy.lightning_modules import SFT\n"
        "class Mine(SFT):\n"
        "    def update(self, batches):\n"
        "        self.log_mean({'processes': self.global_sum(torch.ones(()))}, 1)\n"
        "        super().update(batches)\n"
    )
    succeeds(*gpu_job("sft", 2), "--model=mine.Mine", "--trainer.max_steps=1", "--name=run", devices=2)
    assert report(run_folder("run"))["results"]["train"]["processes"] == 2


def test_a_path_that_fails_on_one_process_closes_on_both_with_one_warning():
    line = *gpu_job("sft", 2), BF16, "--trainer.max_steps=2", "--trainer.callbacks+=support.lm.gpus.SpoilFlex"
    output = succeeds(*line, "--name=run", devices=2)
    (warning,) = report(run_folder("run"))["warnings"]
    assert warning.startswith("FlexAttention is not used")
    assert "shared memory" in warning
    assert output.count(warning) == 1
    assert [Path(f"flex{rank}").read_text() for rank in (0, 1)] == ["False", "False"]


def test_devices_auto_takes_every_gpu_and_one_that_runs_out_of_memory_ends_the_others_that_wait_for_it():
    line = *gpu_job("sft", 2), "--trainer.devices=auto", "--trainer.callbacks+=support.lm.gpus.RunOutOfMemory"
    result = subprocess.run(command(*line), capture_output=True, text=True, timeout=240, check=False)
    count = torch.cuda.device_count()
    assert f"trainer.devices is auto, so all {count} GPUs train" in result.stdout
    assert f"with {4 * count} rows in an update (data.batch_size 4 x {count} processes)" in result.stdout
    assert result.returncode == 2
    assert f"Error: Process {count - 1} failed: Out of memory." in result.stderr
    assert "Traceback" not in result.stderr
    assert not psutil.pid_exists(int(Path(f"pid{count - 1}").read_text()))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_ends_the_other_and_the_same_line_resumes(victim):
    line = *gpu_job("iql", 2), "--trainer.max_steps=400", "--trainer.max_epochs=400", "--name=run"
    ranks = start(*line, processes=2)
    while not (run_folder("run") / "checkpoints/last.ckpt").exists():
        assert all(rank.is_alive() for rank in ranks)
        time.sleep(0.01)
    ranks[victim].kill()
    assert finish(ranks, 60) == [-signal.SIGKILL if rank == victim else 1 for rank in (0, 1)]
    assert f"Error: Process {victim} is gone" in Path(f"process{1 - victim}.log").read_text().splitlines()[-1]
    saved = torch.load(run_folder("run") / "checkpoints/last.ckpt", weights_only=True)["global_step"]
    assert "Continuing from" in succeeds(*line, f"--trainer.max_steps={saved + 2}", devices=2)


def test_a_launcher_that_leaves_a_gpu_idle_is_warned_of(simulated, monkeypatch):
    for name in ("NTASKS", "NNODES", "JOB_ID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    for name in ("PROCID", "LOCALID", "NODEID", "STEP_ID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    cli(*(flag for flag in gpu_job("iql") if "trainer.devices" not in flag), "--name=run")
    assert "has 2 GPUs, but the launcher started processes for 1" in other_warnings(report(run_folder("run")))[0]


def test_the_model_stays_on_its_device_when_a_stage_ends(simulated):
    save_model(**WIDE_HEADS, intermediate_size=4096), write_rows(chats(45), "chats.jsonl")
    cli(*gpu_job("sft"), "--trainer.max_steps=1", "--name=run")
    assert simulated.bytes_to_host < Path("model/model.safetensors").stat().st_size / 4  # adapters, in bf16 or not


def test_iqls_graphs_are_freed_when_training_ends_and_not_by_the_collector(simulated):
    class CountGraphs(Callback):
        def on_train_batch_end(self, *arguments):
            self.alive = len(simulated.graphs)

    counter, before = CountGraphs(), len(simulated.graphs)
    trainer = Trainer(max_steps=6, accelerator="cuda", devices=1, callbacks=[counter], limit_val_batches=0, **QUIET)
    gc.disable()
    try:
        data = MarketData(generated_rows=1500, history_length=3, batch_size=64)
        trainer.fit(IQL(hidden_dim=16, policy_update_freq=2), datamodule=data)  # with the policy, and without
        assert (counter.alive, len(simulated.graphs)) == (before + 2, before)
    finally:
        gc.enable()


@pytest.mark.parametrize(("algorithm", "kind", "devices"), [("grpo", "json_schema", 1), ("ppo", "lark", 2)])
def test_answers_keep_to_a_grammar_with_every_fast_path_open(algorithm, kind, devices):
    short = "--trainer.max_steps=2", "--model.evaluate_before=false", "--trainer.limit_test_batches=0"
    succeeds(*gpu_job(algorithm, devices), *held_to(kind), *short, "--name=held", devices=devices)
    drawn = pd.read_json(next(run_folder("held").glob("rollouts/*.jsonl")), lines=True, dtype={"answer": str})
    assert drawn["stopped"].mean() > 0.6
    assert all(map(GRAMMARS[kind][1], drawn["answer"][drawn["stopped"]]))
    assert other_warnings(report(run_folder("held"))) == []


def test_a_formula_search_draws_the_same_on_a_gpu_as_on_a_cpu():
    line = "--config=formula.yaml", "--data.nguyen=7", "--data.rows=4", "--model.num_generations=8", "--model.lr=0.03"
    line = *line, "--trainer.max_steps=2", "--trainer.precision=32-true", "--model.max_new_tokens=20"
    on_cpu, on_gpu = fit(*line), fit(*line, *GPU)
    found = [torch.load(one / "checkpoints/last.ckpt")["SymbolicData"] for one in (on_cpu, on_gpu)]
    assert found[0] == found[1]
