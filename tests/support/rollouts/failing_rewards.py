"""Rewards that fail or misbehave where the environment says, as in FAULT="exit, validation, 4"."""

import asyncio
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from lightning.pytorch import Callback

from support.jobs import job
from support.rewards import even_share

PHASES = "--trainer.callbacks+=support.rollouts.failing_rewards.Phases"
_now = {"phase": "before"}
RUN = Path("runs/run/version_0")
WHOLE = Path("runs/whole/version_0")


def line_for(algorithm="grpo", reward="plain", processes=1):
    short = "--trainer.max_steps=6", "--trainer.val_check_interval=3", "--trainer.log_every_n_steps=2"
    rewards = f"--model.rewards=support.rollouts.failing_rewards.{reward}", "--model.reward_timeout=2", PHASES
    return *job(algorithm, processes), *short, *rewards, "--name=run"


class Phases(Callback):
    """Lets the rewards know what they are called for."""

    def setup(self, trainer, module, stage):
        _now["phase"] = "test" if stage == "test" else "before"

    def on_train_batch_start(self, *arguments):
        _now["phase"] = "training"

    def on_validation_start(self, *arguments):
        _now["phase"] = "validation"


def _way(trainer_state):
    way, phase, update, *rank = os.environ.get("FAULT", ", , ").split(", ")
    is_here = rank in ([], [os.environ.get("LOCAL_RANK", "0")])
    return way if is_here and (phase, update) == (_now["phase"], str(trainer_state.global_step)) else None


def _misbehave(way):
    if way == "raise":
        raise ZeroDivisionError("the user's own bug")
    if way == "exit":
        sys.exit()
    if way == "interrupt":
        raise KeyboardInterrupt
    if way == "hang":
        time.sleep(600)
    if way == "hang in a pool":
        ThreadPoolExecutor().submit(time.sleep, 600).result()
    if way == "signal":
        signal.raise_signal(signal.SIGTERM)
        raise AssertionError("the signal was put off")
    if way == "meddle":
        os.chdir("/")
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        sys.stdout = None


def plain(completion_ids, trainer_state):
    way = _way(trainer_state)
    _misbehave(way)
    return [None] * len(completion_ids) if way == "abstain" else even_share(completion_ids)


async def in_a_task(completion_ids, trainer_state):
    async def score():
        return plain(completion_ids, trainer_state)

    return (await asyncio.gather(score()))[0]
