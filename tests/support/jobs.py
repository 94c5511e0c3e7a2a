"""One tiny job for each algorithm, and a quick way to run it in processes of its own."""

import ctypes
import multiprocessing
import os
import runpy
import socket
from pathlib import Path

import pytest

from support.models import (
    chats,
    grpo_line,
    pair_line,
    pairs,
    ppo_line,
    prompts,
    save_model,
    sft_line,
    thumbs,
    write_rows,
)
from support.running import SHORTCUTS, SMALL_IQL, cli, report, take_shortcuts

FSDP = "--trainer.strategy=fsdp"
ALGORITHMS = ("iql", "sft", "grpo", "ppo", "dpo", "kto", "reward")


def job(algorithm, processes=1):
    """Twelve updates over more than one epoch, with every kind of state that a checkpoint must hold."""
    if not Path("model").exists():
        save_model(), write_rows(chats(45), "chats.jsonl"), write_rows(prompts())
    if not Path("pairs.jsonl").exists():
        write_rows(pairs(45), "pairs.jsonl")
    if algorithm == "kto" and not Path("thumbs.jsonl").exists():
        write_rows(thumbs(45), "thumbs.jsonl")
    lora = "--model.lora={r: 2}", "--model.gradient_checkpointing=true", "--model.lr=1e-3"
    line, batch = {
        "iql": ((*SMALL_IQL, "--model.dropout=0", "--model.policy_update_freq=2", "--trainer.max_epochs=9"), 256),
        "sft": ((*sft_line(rows="chats.jsonl"), *lora, "--model.val_answers=1"), 8),
        "grpo": ((*grpo_line(), *lora, "--model.kl_coef=0.1", "--model.num_iterations=2"), 4),
        "ppo": ((*ppo_line(), "--model.kl_target=0.01", "--model.kl_horizon=8", "--model.lr=1e-4"), 4),
        "dpo": ((*pair_line("dpo"), *lora, "--model.val_answers=1", "--model.loss_type=[sigmoid,sft]"), 8),
        # Its weight lifts the KL estimate above 0, where it changes the gradient.
        "kto": (
            (*pair_line("kto", rows="thumbs.jsonl"), *lora, "--model.val_answers=1", "--model.desirable_weight=9"),
            8,
        ),
        "reward": ((*pair_line("reward"), *lora), 8),
    }[algorithm]
    every = () if algorithm == "iql" else ("--trainer.val_check_interval=4",)
    length = "--trainer.max_steps=12", "--trainer.log_every_n_steps=1", "--trainer.enable_progress_bar=false"
    return ("fit", *line, *every, *length, f"--data.batch_size={batch // processes}", "--ckpt_path=last")


def plain_sft():
    """The job that costs least, for a test of what all algorithms share: eight updates, and no answers."""
    silent = "--model.val_answers=0", "--model.test_answers=0", "--model.gradient_checkpointing=false"
    return *job("sft"), *silent, "--trainer.max_steps=8"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def forking():
    """The context whose processes are forked from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preload"])
    return context


def start(*arguments, processes=1, log="process", privileged=True):
    """Fork the CLI, as a cluster's launcher would start it."""
    context, port = forking(), free_port()
    ranks = []
    for rank in range(processes):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_RANK": str(rank), "NODE_RANK": "0"}
        environment = dict(os.environ) | (shared if processes > 1 else {})
        line = (*map(str, arguments), f"--trainer.devices={processes}")
        ranks.append(context.Process(target=_run, args=(line, environment, f"{log}{rank}.log", privileged)))
        ranks[-1].start()
    return ranks


def finish(ranks, seconds=200):
    """Their exit statuses. One that is still running by then is killed, and gets None."""
    statuses = []
    for process in ranks:
        process.join(seconds)
        statuses.append(process.exitcode)
        process.kill()
    return statuses


def on_two_processes(*arguments):
    """Run a command to its end, as two processes of one job."""
    assert finish(start(*arguments, processes=2)) == [0, 0], Path("process0.log").read_text()


def in_a_fork(program):
    """Run Python text that would alter the test's own process. Returns all that it printed."""
    Path("script.py").write_text(program)
    process = forking().Process(target=_run_script, args=[dict(os.environ)])
    process.start()
    assert finish([process]) == [0], Path("script.log").read_text()
    return Path("script.log").read_text()


def outcome(run):
    """All that a finished run must share with an unbroken one: its export and its report, but for names and times."""
    facts = report(run)
    assert report(run / "export") == facts
    for key in ("config", "seconds_per_update", "training_time_seconds"):
        del facts[key]
    train = facts["results"]["train"]
    facts["results"]["train"] = {name: value for name, value in train.items() if not name.startswith("seconds/")}
    # PEFT writes a set of names in any order.
    files = (
        file for file in (run / "export").iterdir() if file.name not in ("train_report.json", "adapter_config.json")
    )
    return {"report": facts, "export": {file.name: file.read_bytes() for file in files if file.is_file()}}


def _obey_permissions():
    """Root may write anywhere, until it gives up its capabilities."""
    if os.geteuid() == 0:
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0


def _enter(environment, log):
    """Give a forked process the test's environment, where it would have the server's, and a file for its output."""
    import datasets

    os.environ.clear()
    os.environ.update(environment)
    if SHORTCUTS in environment:
        take_shortcuts(pytest.MonkeyPatch(), plots=environment[SHORTCUTS] == "plots")
    datasets.config.HF_DATASETS_CACHE = environment.get("HF_DATASETS_CACHE", datasets.config.HF_DATASETS_CACHE)
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


def _run(line, environment, log, privileged):
    _enter(environment, log)
    if not privileged:
        _obey_permissions()
    cli(*line)


def _run_script(environment):
    _enter(environment, "script.log")
    runpy.run_path("script.py", run_name="__main__")
