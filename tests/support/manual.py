"""The files that the manual's commands name, and the flags that make those commands small."""

import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from litpolicy.tasks.sql import shop

from .logs import SMALL_LOGS, offers
from .markets import bars
from .models import chat, chats, pairs, save_model, write_rows
from .running import ROOT, SMALL_IQL

LANGUAGE = ("--trainer.max_steps=1", "--trainer.val_check_interval=1", "--model.max_new_tokens=4")
LANGUAGE += ("--trainer.limit_val_batches=1", "--trainer.limit_test_batches=1", "--data.batch_size=2")


def write_named_files():
    save_model(max_position_embeddings=2048)
    shutil.copytree("model", "teacher")
    shutil.copytree(ROOT / "examples", "examples")
    write_rows(chats(), "chat.jsonl")
    write_rows(pairs(40), "pairs.jsonl")
    write_rows([{"messages": chat(f"say {i}")} for i in range(30)], "prompts.jsonl")
    write_rows([{"question": f"{i} + 1?", "answer": str(i + 1)} for i in range(30)], "train.jsonl")
    write_rows([{"question": f"{i} + 2?", "answer": str(i + 2)} for i in range(3)], "test.jsonl")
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
    if "--config" not in arguments:
        return arguments
    config = arguments[arguments.index("--config") + 1]
    if config.startswith("runs/"):
        return arguments
    if config.startswith("iql"):
        flags = (*SMALL_LOGS[1:], "--data.generated_steps=500") if "logs" in config else SMALL_IQL[2:]
    elif config == "formula.yaml":
        flags = "--trainer.max_steps=2", "--model.num_generations=20"
    else:
        flags = (
            LANGUAGE if "--model.model_name_or_path" in arguments else (*LANGUAGE, "--model.model_name_or_path=model")
        )
        if config == "ppo.yaml" and "TextData" not in arguments:
            flags += ("--model.max_new_tokens=8",)  # the shortest formula has five
        if "verdict.yaml" in arguments:
            flags += ("--model.max_new_tokens=40",)
    return [*arguments, *flags, "--trainer.accelerator=cpu"]
