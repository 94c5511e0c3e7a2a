"""Environments and rewards that an answer with a digit can break, and a quick way to train on them."""

import json
from pathlib import Path

from lightning.pytorch import Callback, Trainer

from litpolicy.datamodules import TextData
from support.models import save_model, write_rows
from support.running import QUIET


def has_digit(text):
    return any(character.isdigit() for character in text)


class Fragile:
    """Each of four turns costs 1, and a digit raises."""

    def reset(self, **row):
        self.turns = 0

    def step(self, text):
        if has_digit(text):
            raise ValueError("cannot read that")
        self.turns += 1
        return ".", -1.0, self.turns == 4


class Wordy(Fragile):
    """A digit gets a reply that fills the context."""

    def step(self, text):
        self.turns += 1
        return "?" * (300 if has_digit(text) else 1), -1.0, self.turns == 4


def strict(completions):
    """Cost 1 or 2, and raise on a digit."""
    if any(map(has_digit, completions)):
        raise ValueError("cannot read that")
    return [-1.0 - len(text) % 2 for text in completions]


def silent(completions):
    """Cost 1 or 2, and give None for a digit."""
    return [None if has_digit(text) else -1.0 - len(text) % 2 for text in completions]


class Rollouts(Callback):
    """Keeps the rollout of each update."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, *arguments):
        self.seen.append(module.latest_rollout)


def train(kind, updates=1, prompts=8, batch_size=8, val_fraction=0, accumulate=1, **settings):
    """Train a random model on plain prompts. Returns the module and its rollouts."""
    if not Path("model").exists():
        save_model()
    rows = write_rows([{"prompt": f"case {'abcdefgh'[i % 8]}{'!' * (i // 8)}", "number": i} for i in range(prompts)])
    data = TextData(rows, batch_size=batch_size, val_fraction=val_fraction, test_fraction=0, max_length=200)
    module = kind("model", **{"lr": 3e-3, "max_new_tokens": 4, "temperature": 1.0, "kl_coef": 0.0, **settings})
    rollouts = Rollouts()
    limits = {
        "max_steps": updates,
        "accumulate_grad_batches": accumulate,
        "limit_val_batches": int(val_fraction > 0) * 1.0,
    }
    Trainer(accelerator="cpu", callbacks=[rollouts], num_sanity_val_steps=0, **limits, **QUIET).fit(module, data)
    return module, rollouts.seen


def logged(run):
    return [json.loads(line) for file in sorted(run.glob("rollouts/*")) for line in file.read_text().split("\n")[:-1]]
