"""From the entries of `model.rewards` to functions."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from litpolicy.errors import UsageError, brief, require, summarise
from litpolicy.runtime.formats import without_secrets

from .guard import as_failure, restoring_the_process, what_happened
from .models import ClassifierReward, ModuleReward
from .signature import Named, Reward

_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")


def describe(entry: Any) -> Any:
    """An entry as plain values, for a checkpoint or a report, which must hold neither code nor keys."""
    if isinstance(entry, str | dict):
        return without_secrets(json.loads(json.dumps(entry, default=describe)))
    named = entry if hasattr(entry, "__qualname__") else type(entry)
    return f"{named.__module__}.{named.__qualname__}"


def find_rewards(entries: Sequence[Any], weights: Sequence[float] | None, tokenizer: Callable[[], Any]) -> list[Named]:
    """Import each entry, and give each a name of its own. The tokenizer is fetched only if one asks for it."""
    weights = [1.0] * len(entries) if weights is None else weights
    require(len(weights) == len(entries), f"model.reward_weights has {len(weights)} for {len(entries)} rewards.")
    require(all(map(math.isfinite, weights)), "model.reward_weights must be finite numbers.")
    modules = dict[Path, ModuleType]()
    found = dict[str, Named]()
    for entry, weight in zip(entries, weights, strict=True):
        function, folder = _guarded(entry, tokenizer, modules)
        inner = getattr(function, "func", function)  # of a partial
        name = stem = re.sub(r"[^\w.-]", "", getattr(inner, "__name__", type(inner).__name__))
        while name in found:
            name = f"{stem}_{sum(other.startswith(stem) for other in found) + 1}"
        found[name] = Named(name, function, weight, folder)
    return list(found.values())


def _guarded(entry: Any, tokenizer: Callable[[], Any], modules: dict[Path, ModuleType]) -> tuple[Reward, str | None]:
    """An entry's function, and any working folder that its code changed to while it was imported or made."""
    start = os.getcwd()
    try:
        with restoring_the_process():
            function = _function(entry, tokenizer, modules)
            return function, None if os.getcwd() == start else os.getcwd()
    except UsageError:
        raise
    except BaseException as error:
        failure = as_failure(error)
        if failure is error:
            summarise(failure, f"model.rewards: loading {brief(describe(entry))} raised {what_happened(failure)}.")
            raise
        raise UsageError(f"model.rewards: loading {brief(describe(entry))} raised {what_happened(failure)}.") from None


def _function(entry: Any, tokenizer: Callable[[], Any], modules: dict[Path, ModuleType]) -> Reward:
    target = entry
    arguments = dict[str, Any]()
    if isinstance(entry, dict):
        well_formed = isinstance(entry.get("class_path"), str) and set(entry) <= {"class_path", "init_args"}
        arguments = entry.get("init_args") or {}
        require(well_formed and isinstance(arguments, dict), "model.rewards: an entry holds class_path and init_args.")
        target = _imported(entry["class_path"], modules)
        require(inspect.isclass(target), f"model.rewards: the class_path {entry['class_path']} is not a class.")
    elif isinstance(entry, str):
        name, _, label = entry.rpartition(":") if ":" in entry[2:] else (entry, "", "")
        folder = Path(name).expanduser()
        if folder.is_dir() and (folder / "config.json").exists():
            return ClassifierReward(str(folder), label or None)
        if not name.endswith(".py") and not _IMPORT_PATH.fullmatch(entry):
            require(re.search("[/-]", name), f"model.rewards: give '{entry}' as file.py:name, or by its import path.")
            return ClassifierReward(name, label or None)
        target = _imported(entry, modules)
    if inspect.isclass(target):
        signature = inspect.signature(target)
        if "tokenizer" in signature.parameters and "tokenizer" not in arguments:
            arguments = {**arguments, "tokenizer": tokenizer()}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise UsageError(f"model.rewards: the init_args of {target.__name__} do not fit: {error}.") from error
        target = target(**arguments)
    require(callable(target), f"model.rewards: {describe(entry)} is not a function, a class or a module.")
    if isinstance(target, nn.Module):
        return ModuleReward(target, tokenizer().pad_token_id or tokenizer().eos_token_id or 0)
    function: Reward = target
    return function


def _imported(path: str, modules: dict[Path, ModuleType]) -> Any:
    require(not path.endswith(".py"), f"model.rewards: name the function too, as in {path}:my_reward.")
    where, _, name = path.rpartition(":" if ":" in path else ".")
    require(where, f"model.rewards: give '{path}' as file.py:name, or by its import path.")
    try:
        if where.endswith(".py"):
            file = Path(where).expanduser().resolve()
            require(file.is_file(), f"model.rewards: the file {where} does not exist.")
            module = modules[file] = modules.get(file) or _run_file(file)
        else:
            _search_in(Path.cwd())
            module = importlib.import_module(where)
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"model.rewards: {path} cannot be imported: {brief(error)}.") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"model.rewards: {where} has no '{name}'.") from None


def _run_file(file: Path) -> ModuleType:
    """Under a name of its own, so that a file called math.py or rewards.py shadows nothing."""
    _search_in(file.parent)  # for the files beside it that it imports
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
