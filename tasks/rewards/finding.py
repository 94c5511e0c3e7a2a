"""From the entries of `model.rewards` to functions."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import math
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from torch import nn

from litpolicy.errors import UsageError, brief, require, summarise
from litpolicy.runtime.formats import without_secrets
from litpolicy.runtime.types import Json

from .guard import as_failure, restoring_the_process, what_happened
from .models import ClassifierReward, ModuleReward
from .signature import NamedReward, Reward

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

GetTokenizer = Callable[[], "PreTrainedTokenizerBase"]
_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")


def describe(entry: object) -> object:
    """Turn an entry into plain values, for a checkpoint or a report, which must hold neither code nor keys."""
    if isinstance(entry, str | dict):
        return without_secrets(json.loads(json.dumps(entry, default=describe)))
    named = entry if hasattr(entry, "__qualname__") else type(entry)
    return f"{named.__module__}.{named.__qualname__}"


def find_rewards(
    entries: Sequence[object], weights: Sequence[float] | None, tokenizer: GetTokenizer
) -> list[NamedReward]:
    """Import each entry, and give each a name of its own. The tokenizer is fetched only if one asks for it."""
    weights = [1.0] * len(entries) if weights is None else weights
    require(len(weights) == len(entries), f"model.reward_weights has {len(weights)} for {len(entries)} rewards.")
    require(all(map(math.isfinite, weights)), "model.reward_weights must be finite numbers.")
    modules: dict[Path, ModuleType] = {}  # so that a file with two rewards runs once
    found: dict[str, NamedReward] = {}
    for entry, weight in zip(entries, weights, strict=True):
        function, folder = _guarded(entry, tokenizer, modules)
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


def _guarded(entry: object, tokenizer: GetTokenizer, modules: dict[Path, ModuleType]) -> tuple[Reward, str | None]:
    """Return an entry's function, and any working folder that its code changed to while it was imported or made."""
    start = os.getcwd()
    try:
        with restoring_the_process():
            function = _function(entry, tokenizer, modules)
            return function, None if os.getcwd() == start else os.getcwd()
    except UsageError:
        raise
    except BaseException as error:
        failure = as_failure(error)
        message = f"model.rewards: loading {brief(describe(entry))} raised {what_happened(failure)}."
        if failure is error:
            summarise(failure, message)
            raise
        raise UsageError(message) from None


def _function(entry: object, tokenizer: GetTokenizer, modules: dict[Path, ModuleType]) -> Reward:
    target = entry
    arguments: Json = {}
    if isinstance(entry, dict):
        well_formed = isinstance(entry.get("class_path"), str) and set(entry) <= {"class_path", "init_args"}
        arguments = entry.get("init_args") or {}
        require(well_formed and isinstance(arguments, dict), "model.rewards: an entry holds class_path and init_args.")
        target = _imported(entry["class_path"], modules)
        require(inspect.isclass(target), f"model.rewards: the class_path {entry['class_path']} is not a class.")
    elif isinstance(entry, str):
        target = _classifier(entry) or _imported(entry, modules)
    if inspect.isclass(target):
        target = _instance(target, arguments, tokenizer)
    if isinstance(target, nn.Module):
        return ModuleReward(target, tokenizer().pad_token_id or tokenizer().eos_token_id or 0)
    if not callable(target):
        raise UsageError(f"model.rewards: {describe(entry)} is not a function, a class or a module.")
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


def _instance(kind: type, arguments: Json, tokenizer: GetTokenizer) -> object:
    signature = inspect.signature(kind)
    if "tokenizer" in signature.parameters and "tokenizer" not in arguments:
        arguments = {**arguments, "tokenizer": tokenizer()}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(f"model.rewards: the init_args of {kind.__name__} do not fit: {error}.") from error
    return kind(**arguments)


def _imported(path: str, modules: dict[Path, ModuleType]) -> object:
    require(not path.endswith(".py"), f"model.rewards: name the function too, as in {path}:my_reward.")
    where, _, name = path.rpartition(":" if ":" in path else ".")
    require(where, f"model.rewards: give '{path}' as file.py:name, or by its import path.")
    try:
        if where.endswith(".py"):
            file = Path(where).expanduser().resolve()
            require(file.is_file(), f"model.rewards: the file {where} does not exist.")
            if file not in modules:
                modules[file] = _run_file(file)
            module = modules[file]
        else:
            _search_in(Path.cwd())
            module = pkgutil.resolve_name(f"{where}:")
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"model.rewards: {path} cannot be imported: {brief(error)}.") from error
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"model.rewards: {where} has no '{name}'.") from None


def _run_file(file: Path) -> ModuleType:
    """Import a file under a name of its own, so that a file called math.py or rewards.py shadows nothing."""
    _search_in(file.parent)  # for the files beside it that it imports
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
