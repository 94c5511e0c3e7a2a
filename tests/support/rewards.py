"""Rewards that tests name on the command line."""

import os
import time
from types import SimpleNamespace

import torch


def even_share(completion_ids, **columns):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def parity(completion_ids, number, **columns):
    return [sum(t % 2 == n % 2 for t in ids) / len(ids) for ids, n in zip(completion_ids, number, strict=True)]


def patchy(completion_ids, number, **columns):
    """Tied for some prompts, and absent for some answers."""
    shares = even_share(completion_ids)
    return [
        0.1 if n % 3 == 0 else None if ids[0] % 5 == 0 else share
        for ids, n, share in zip(completion_ids, number, shares, strict=True)
    ]


def constant(completions):
    return [0.1] * len(completions)


def breaks(completion_ids, trainer_state, **columns):
    """Fails in the third update, in the way that the environment names."""
    way = os.environ.get("BREAK") if trainer_state.global_step == 2 and len(completion_ids) % 3 == 0 else None
    if way == "raise" or (way == "rank 1" and os.environ.get("LOCAL_RANK") == "1"):
        raise ZeroDivisionError("the user's own bug")
    if way == "hang":
        time.sleep(60)
    shares = even_share(completion_ids)
    return {"short": shares[1:], "nan": [float("nan"), *shares[1:]]}.get(way, shares)


class Length(torch.nn.Module):
    def forward(self, input_ids, attention_mask):
        return SimpleNamespace(logits=(attention_mask * (input_ids % 3)).sum(1, keepdim=True).float())


class Mentions:
    def __init__(self, tokenizer, letter, api_key=None):
        self.decode, self.letter = tokenizer.decode, letter

    def __call__(self, completion_ids):
        return [self.decode(ids).count(self.letter) for ids in completion_ids]
