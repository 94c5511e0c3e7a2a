"""Run what a page of the manual shows, on the files that it names and with flags that make its jobs small."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path
from string import Template
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from litpolicy.tasks.sql import shop
from support.jobs import on_two_processes
from support.lm.pictures import picture_rows, save_picture_model
from support.models import chat, chats, pairs, save_model, thumbs, write_rows
from support.running import ROOT, SMALL_IQL, cli
from support.sandbox import OBSTACLE
from support.tables.logs import SMALL_LOGS, offers
from support.tables.markets import bars

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These are the checks themselves, are run by other tests, or only set up the environment.
NOT_RUN = ("make gpu-check", "make test", "python tests/simulated_cuda/", "source .venv/bin/activate", "torchrun ")
PICTURE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"  # a tiny one stands in, in a folder of that name
TWO_PROCESSES = "--trainer.devices 2"
LANGUAGE = ("--trainer.max_steps=1", "--trainer.val_check_interval=1", "--model.max_new_tokens=4")
LANGUAGE += ("--trainer.limit_val_batches=1", "--trainer.limit_test_batches=1", "--data.batch_size=2")


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if not line.startswith(NOT_RUN)]


def pages_with_commands(two_processes):
    """The pages that show commands, and that do or do not start a second process."""
    shown = {page: "".join(commands(page)) for page in PAGES}
    return [page for page, text in shown.items() if text and (TWO_PROCESSES in text) == two_processes]


def run_page(page):
    """Run a page's commands in order, and then its Python. A block whose first line names a file is that file."""
    if OBSTACLE and "code_tests" in "".join(commands(page)):
        pytest.skip(OBSTACLE)
    write_named_files()
    if PICTURE_MODEL in "".join(commands(page)):
        save_picture_model(folder=PICTURE_MODEL)
        write_rows(picture_rows(), "pictures.jsonl")
    for text in (*blocks(page, "yaml"), *blocks(page, "python")):
        if named := re.match(r"# (\w+\.\w+)\n", text):
            Path(named[1]).write_text(text)
    variables = {"HF_USER": "tester"}
    for line in commands(page):
        reports_before = len(list(Path("runs").glob("*/*/report.html")))
        run_line(line, variables)
        if line.startswith(("python cli.py fit", "make iql")) and "fast_dev_run" not in line:
            assert len(list(Path("runs").glob("*/*/report.html"))) == reports_before + 1, line
    for source in blocks(page, "python"):
        Path("shown.py").write_text(source)
        runpy.run_path("shown.py")


def run_line(line, variables):
    words = shlex.split(Template(line).safe_substitute(variables), comments=True)
    if "=" in words[0]:
        variables.update([words[0].split("=", 1)])
    elif words[0] == "make":
        recipe = ["make", "-s", "--dry-run", "--assume-old=.venv/product", "-C", ROOT, "ARGS=", *words[1:]]
        run_line("python" + subprocess.check_output(recipe, text=True).partition('/bin"/python')[2], variables)
    elif words[0] == "tensorboard":
        found = subprocess.check_output([sys.executable, "-m", "tensorboard.main", *words[1:], "--inspect"], text=True)
        assert "val/q_loss" in found
    elif words[:2] != ["python", "cli.py"]:
        subprocess.run(words, check=True)
    elif words[2] == "chat":
        with mock.patch("sys.stdin", io.StringIO("Hello\n")):
            cli(*words[2:])
    elif TWO_PROCESSES in line:
        on_two_processes(*small(words[2:]))
    else:
        cli(*small(words[2:]))


def write_named_files():
    save_model(max_position_embeddings=2048)
    shutil.copytree("model", "teacher")
    shutil.copytree(ROOT / "examples", "examples")
    write_rows(chats(), "chat.jsonl")
    write_rows(pairs(40), "pairs.jsonl")
    write_rows(thumbs(40), "thumbs.jsonl")
    write_rows([{"messages": chat(f"say {i}")} for i in range(30)], "prompts.jsonl")
    write_rows([{"question": f"{i} + 1?", "answer": str(i + 1)} for i in range(30)], "train.jsonl")
    write_rows([{"question": f"{i} + 2?", "answer": str(i + 2)} for i in range(3)], "test.jsonl")
    write_rows([{"prompt": f"f = {i}", "test": f"assert f == {i}"} for i in range(30)], "problems.jsonl")
    Path("mine.py").write_text("def reward(completions, **columns):\n    return [len(str(c)) for c in completions]\n")
    write_rows(islice(shop.questions(), 60, 100), "questions.jsonl")
    for name in ("shop.sqlite", "geography.sqlite"):
        shop.write_shop(Path(name))
    bars(900).to_csv("bars.csv", index=False)
    bars(50, seed=1).to_csv("new.csv", index=False)
    rng, step = np.random.default_rng(0), np.arange(200)
    x, reward, ends = rng.uniform(-1, 1, (200, 3)), rng.normal(size=200), step % 10 == 9
    pd.DataFrame({"x": x[:, 0], "y": x[:, 0] ** 2}).to_csv("table.csv", index=False)
    pd.DataFrame({"x": x[:5, 1]}).to_csv("points.csv", index=False)
    log = {"episode": step // 10, "obs_0": x[:, 0], "obs_1": x[:, 1], "action": step % 2}
    pd.DataFrame(log | {"reward": reward, "terminal": ends}).to_csv("log.csv", index=False)
    offers(300)[0].to_csv("offers.csv", index=False)
    np.savez("pendulum.npz", observations=x, actions=x[:, :1], rewards=reward, timeouts=ends)


def small(arguments):
    """A command as it is shown, with a tiny model and few updates. A stored config is small already."""
    config = arguments[arguments.index("--config") + 1] if "--config" in arguments else None
    if config is None or config.startswith("runs/"):
        return arguments
    if config.startswith("iql"):
        flags = (*SMALL_LOGS[1:], "--data.generated_steps=500") if "logs" in config else SMALL_IQL[2:]
    elif config == "positions.yaml":
        flags = "--trainer.max_steps=2", "--data.generated_rows=500"
    elif config == "formula.yaml":
        flags = "--trainer.max_steps=2", "--model.num_generations=20", "--data.mutations=20"
    else:
        flags = small_language_flags(config, arguments)
    return [*arguments, *flags, "--trainer.accelerator=cpu"]


def small_language_flags(config, arguments):
    flags = list(LANGUAGE)
    if config == "sft_images.yaml":
        flags += "--data.generated_pictures=20", "--data.max_image_size=16"
    elif "--model.model_name_or_path" not in arguments:
        flags.append("--model.model_name_or_path=model")
    if config.startswith(("sft", "dpo")):
        flags += "--model.val_answers=1", "--model.test_answers=1"
    if config in ("grpo.yaml", "sql_agent.yaml"):
        flags.append("--model.num_generations=2")
    if config in ("ppo.yaml", "sft_symbolic.yaml") and "TextData" not in arguments:
        flags += "--data.rows=8", "--model.max_new_tokens=8"  # the shortest formula has five tokens
    else:
        flags.append("--data.max_rows=40")
    if "verdict.yaml" in arguments:
        flags.append("--model.max_new_tokens=40")
    return flags
