"""Whole jobs that sample on servers."""

import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from support.callbacks import SAVE_STEPS, assert_same_steps
from support.jobs import FSDP, finish, on_two_processes, start
from support.rollouts.servers.front import HANG_UP, SHORT
from support.rollouts.servers.lines import (
    ADAPTER,
    ALL_WEIGHTS,
    MAX_GAP,
    assert_nothing_is_left,
    served_line,
    worst_gap,
)
from support.running import ROOT, UNSCORED, cli, fit, last_update, report, run_folder, scalars, weights

TWO_UPDATES = "--trainer.max_steps=2", *UNSCORED
ANSWERS_IN_AN_UPDATE = 12


def after_answers(server, count, event):
    """Have something happen in place of each answer past the first few."""

    def rule(call):
        if call.is_sampling and len(server.bodies("sampling")) > count:
            event()
            return HANG_UP
        return server.forward(call)

    server.rule = rule


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [("grpo", [ADAPTER]), ("ppo", [ALL_WEIGHTS, "--model.environment=support.rollouts.agents.Secret"])],
    ids=["grpo with an adapter", "ppo with all weights and episodes"],
)
def test_a_run_trains_tests_and_predicts_on_servers_as_it_would_without(servers, algorithm, flags, capsys):
    run = fit(*served_line(*servers, algorithm=algorithm), *flags, "--trainer.max_steps=2")
    assert worst_gap(run) < MAX_GAP
    assert not [warning for warning in report(run)["warnings"] if "vLLM" in warning]
    assert_nothing_is_left(run, *servers)
    assert all(server.bodies("sampling") for server in servers)

    for server in servers:
        server.calls.clear()
    cli("test", f"--config={run}/config.yaml")
    assert (
        re.findall(r"\breward +(\S+) ± ", capsys.readouterr().out)[-1]
        == f"{report(run)['results']['test']['reward']:.4g}"
    )
    assert servers[0].bodies("sampling")

    texts = []
    for where in ((), ("--model.vllm_url=null",)):
        servers[0].calls.clear()
        cli("predict", f"--config={run}/config.yaml", "--trainer.limit_predict_batches=1", *where)
        assert bool(servers[0].bodies("sampling")) == (not where)
        texts.append(pd.read_json(run / "predictions.jsonl", lines=True))
    pd.testing.assert_frame_equal(*texts)


@pytest.mark.parametrize("flags", [(ADAPTER,), (ALL_WEIGHTS, FSDP)], ids=["ddp", "fsdp"])
def test_two_processes_draw_what_one_does(server, flags):
    line = *served_line(server), *TWO_UPDATES, flags[0]
    one = fit(*line)
    on_two_processes("fit", *line, *flags, "--data.batch_size=2", "--name=two")
    two = run_folder("two")
    assert worst_gap(two) < MAX_GAP
    for name in ("train/reward", "train/grad_norm"):
        assert scalars(two, name) == pytest.approx(scalars(one, name), rel=1e-3)
    assert_nothing_is_left(two, server)


def test_log_probabilities_that_top_p_has_renormalised_are_never_compared_by_a_users_algorithm(server):
    shutil.copy(ROOT / "examples/rloo.py", ".")
    line = *served_line(server), *TWO_UPDATES, "--model=rloo.RLOO", "--model.top_p=0.3", SAVE_STEPS
    corrected = fit(*line)
    assert {body["top_p"] for body in server.bodies("sampling")} == {0.3}
    assert report(corrected)["results"]["train"]["grad_norm"] > 0
    assert_same_steps(corrected, fit(*line, "--model.importance_cap=0"))


def test_importance_ratios_are_of_single_tokens_and_so_do_not_vanish_on_long_answers(server):
    def overstate(reply):
        log_probs = reply["choices"][0]["logprobs"]["token_logprobs"]
        log_probs[:] = [log_prob + 0.5 for log_prob in log_probs]

    line = *served_line(server), *UNSCORED, "--trainer.max_steps=1", "--data.batch_size=1"
    line += "--model.max_new_tokens=30", "--model.stop_token_ids=[]", "--model.temperature=2"
    exact = scalars(fit(*line), "train/grad_norm")[1]
    server.spoil("sampling", overstate)
    assert scalars(fit(*line), "train/grad_norm")[1] == pytest.approx(exact * math.exp(-0.5), rel=1e-3)


def test_no_update_is_lost_with_a_server_or_with_all_of_them_or_with_the_trainer(servers, refused):
    first, second = servers
    line = *served_line(*servers), ALL_WEIGHTS, "--model.lr=1e-3", "--trainer.val_check_interval=1"
    line += "--trainer.limit_val_batches=0", "--ckpt_path=last"
    unbroken = fit(*line, name="unbroken")
    first.calls.clear(), second.calls.clear()

    after_answers(first, 2, first.kill)
    after_answers(second, 2 * ANSWERS_IN_AN_UPDATE, second.kill)
    message = refused("fit", *line, "--name=broken", f"--model.vllm_timeout={2 * SHORT}", status=1)
    assert f"{first.url}, {second.url} cannot be reached" in message
    broken = run_folder("broken")
    assert last_update(broken) == 2

    second.restart()
    second.calls.clear()
    after_answers(second, 2, lambda: ranks[0].kill())
    ranks = start("fit", *line, "--name=broken")
    assert finish(ranks) == [-9], Path("process0.log").read_text()
    assert second.version() != "default"

    second.rule = second.forward
    cli("fit", *line, "--name=broken")
    torch.testing.assert_close(weights(broken), weights(unbroken), rtol=0, atol=1e-4)
    assert_nothing_is_left(broken, second)


def test_a_password_in_an_address_reaches_only_the_private_config(servers, capsys):
    servers[1].kill()
    for server in servers:
        server.url = server.url.replace("//", "//me:hunter2@")
    run = fit(*served_line(*servers), *UNSCORED, "--trainer.max_steps=1")
    assert [warning for warning in report(run)["warnings"] if "cannot be reached" in warning]
    assert [file.name for file in run.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()] == [
        "config.yaml"
    ]
    assert "hunter2" not in "".join(capsys.readouterr())


def test_the_slurm_script_starts_the_servers_that_its_run_asks_for(monkeypatch):
    for program in ("vllm", "curl", "srun"):
        Path(program).write_text(f'#!/bin/sh\necho "$@" >> {program}.txt\n')
        Path(program).chmod(0o755)
    Path("curl").write_text('#!/bin/sh\nuntil [ "$(cat vllm.txt | wc -l)" = 4 ]; do sleep 0.01; done 2> /dev/null\n')
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    variables = {name: value for name, value in os.environ.items() if name not in ("VLLM", "MODEL")}
    script = ["bash", ROOT / "examples/grpo_vllm.sbatch", "--name=mine"]
    subprocess.run(script, env=variables | {"SLURM_JOB_ID": "1"}, check=True, timeout=60)
    recipe = yaml.safe_load((ROOT / "configs/grpo_qwen.yaml").read_text())["model"]["init_args"]
    started, trained = Path("vllm.txt").read_text(), Path("srun.txt").read_text()
    assert started.count(f"serve {recipe['model_name_or_path']} --host 127.0.0.1 ") == 4
    assert started.count(f"--max-lora-rank {recipe['lora']['r']}\n") == 4
    urls = [f"http://127.0.0.1:{port}" for port in sorted(re.findall(r"--port (\d+)", started))]
    assert yaml.safe_load(re.search(r"--model.vllm_url (\S+)", trained)[1]) == urls
    assert trained.endswith("--name=mine --ckpt_path last\n")


def test_a_server_that_is_too_short_is_refused_before_the_weights_load(server, refused, monkeypatch):
    monkeypatch.setattr("litpolicy.lm.model.load_model", None)
    server.spoil("/server_info", lambda info: info["vllm_config"]["model_config"].update(max_model_len=100))
    message = refused("fit", *served_line(server), "--model.max_new_tokens=90")
    assert "takes 100 tokens" in message
    assert "vllm serve" in message
