"""From the entries of `model.rewards` to functions."""

import inspect
import math
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from torch import nn

from litpolicy.errors import UsageError, require
from litpolicy.rollouts.user_code.importing import Importer, describe, loading

from .models import ClassifierReward, ModuleReward
from .signature import NamedReward, Reward

KEY = "model.rewards"
_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")


def find_rewards(
    entries: Sequence[object],
    weights: Sequence[float] | None = None,
    importer: Importer | None = None,
    extra: Sequence[Reward] = (),
) -> list[NamedReward]:
    """Turn entries into rewards, each with a name of its own.

    Args:
        entries: Functions, classes and torch modules, or whatever names one in `model.rewards`.
        weights: One for each entry. Unset: 1.
        importer: Needed only to share imported files with tools, or to give a reward the tokenizer.
        extra: Further rewards of weight 1, such as an environment's own.
    """
    importer = importer or Importer()
    weights = [1.0] * len(entries) if weights is None else weights
    require(len(weights) == len(entries), f"model.reward_weights has {len(weights)} for {len(entries)} rewards.")
    require(all(map(math.isfinite, weights)), "model.reward_weights must be finite numbers.")
    found: dict[str, NamedReward] = {}
    start = os.getcwd()
    for entry, weight in zip([*entries, *extra], [*weights, *[1.0] * len(extra)], strict=True):
        with loading(KEY, entry):
            function = _function(entry, importer)
            folder = None if os.getcwd() == start else os.getcwd()  # which its code changed to
        name = _free_name(function, found)
        found[name] = NamedReward(name, function, weight, folder)
    return list(found.values())


def _free_name(function: Reward, taken: Collection[str]) -> str:
    inner = getattr(function, "func", function)  # of a partial
    stem = re.sub(r"[^\w.-]", "", getattr(inner, "__name__", type(inner).__name__))
    name = stem
    number = sum(other.startswith(stem) for other in taken)
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def _function(entry: object, importer: Importer) -> Reward:
    classifier = _classifier(entry) if isinstance(entry, str) else None
    target, arguments = importer.resolve(KEY, classifier or entry)
    if inspect.isclass(target):
        target = importer.constructor(KEY, target, arguments)()
    if isinstance(target, nn.Module):
        tokenizer = importer.tokenizer()
        return ModuleReward(target, tokenizer.pad_token_id or tokenizer.eos_token_id or 0)
    if not callable(target):
        raise UsageError(f"{KEY}: {describe(entry)} is not a function, a class or a module.")
    return target


def _classifier(entry: str) -> ClassifierReward | None:
    """Load the reward model that an entry names, as a folder or a Hub id, perhaps with a label after a colon."""
    name = entry
    label = None
    if ":" in entry[2:]:  # before that, it is a Windows drive's
        name, _, label = entry.rpartition(":")
    folder = Path(name).expanduser()
    if folder.is_dir() and (folder / "config.json").exists():
        return ClassifierReward(str(folder), label or None)
    if name.endswith(".py") or _IMPORT_PATH.fullmatch(entry):
        return None
    require(re.search("[/-]", name), f"model.rewards: give '{entry}' as file.py:name, or by its import path.")
    return ClassifierReward(name, label or None)
