"""From a config's entry, such as file.py:name, to the object that it names."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from litpolicy.errors import UsageError, brief, require, summarise
from litpolicy.runtime.storage.redaction import remember_environment, remember_texts
from litpolicy.runtime.storage.secrets import name_of, public, usable
from litpolicy.runtime.time_limits import as_failure
from litpolicy.runtime.types import Json

from .guard import restoring_the_process, what_happened

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def describe(entry: object) -> object:
    """Turn an entry into plain values, for a checkpoint or a report, which must hold neither code nor keys."""
    if isinstance(entry, str | dict):
        return public(json.loads(json.dumps(entry, default=name_of)))
    return name_of(entry)


def listed(entries: object) -> list[object]:
    """Turn a key that takes none, one or a list into a list."""
    if entries is None:
        return []
    return list(entries) if isinstance(entries, list | tuple) else [entries]


@contextmanager
def loading(key: str, entry: object) -> Iterator[None]:
    """Name the key and the entry in whatever an entry's own code raises while it is imported or made."""
    try:
        with restoring_the_process():
            yield
    except UsageError:
        raise
    except BaseException as error:
        failure = as_failure(error)
        message = f"{key}: loading {brief(describe(entry))} raised {what_happened(failure)}."
        if failure is error:
            summarise(failure, message)
            raise
        raise UsageError(message) from None


def _no_tokenizer() -> NoReturn:
    raise UsageError("This reward, tool or environment needs a tokenizer. Pass importer=Importer(lambda: tokenizer).")


@dataclass(frozen=True)
class Importer:
    """Imports a run's entries. A file runs once, so that its rewards and tools share its state.

    Attributes:
        tokenizer: Called only for a class whose constructor takes a `tokenizer`, or a reward that is a torch module.
    """

    tokenizer: Callable[[], "PreTrainedTokenizerBase"] = _no_tokenizer
    _modules: dict[Path, ModuleType] = field(default_factory=dict)

    def resolve(self, key: str, entry: object) -> tuple[object, Json]:
        """Return what an entry names, and its init_args. An object from Python stands for itself."""
        remember_environment()
        if isinstance(entry, str):
            return self._imported(key, entry), {}
        if not isinstance(entry, dict):
            remember_texts(entry)
            return entry, {}
        well_formed = isinstance(entry.get("class_path"), str) and set(entry) <= {"class_path", "init_args"}
        arguments = entry.get("init_args") or {}
        require(well_formed and isinstance(arguments, dict), f"{key}: an entry holds class_path and init_args.")
        target = self._imported(key, entry["class_path"])
        require(inspect.isclass(target), f"{key}: the class_path {entry['class_path']} is not a class.")
        return target, arguments

    def constructor(self, key: str, kind: type, arguments: Json) -> Callable[[], object]:
        """Bind a class to its init_args, which must fit it. Each `${env:NAME}` in them is read now."""
        arguments = usable(f"{key}, {kind.__name__}", arguments)
        signature = inspect.signature(kind)
        if "tokenizer" in signature.parameters and "tokenizer" not in arguments:
            arguments = {**arguments, "tokenizer": self.tokenizer()}
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise UsageError(f"{key}: the init_args of {kind.__name__} do not fit: {error}.") from error
        return partial(kind, **arguments)

    def _imported(self, key: str, path: str) -> object:
        example = "my_" + key.removeprefix("model.").removesuffix("s")
        require(not path.endswith(".py"), f"{key}: name the function too, as in {path}:{example}.")
        where, _, name = path.rpartition(":" if ":" in path else ".")
        require(where, f"{key}: give '{path}' as file.py:name, or by its import path.")
        try:
            if where.endswith(".py"):
                file = Path(where).expanduser().resolve()
                require(file.is_file(), f"{key}: the file {where} does not exist.")
                if file not in self._modules:
                    self._modules[file] = _run_file(file)
                module = self._modules[file]
            else:
                search_in(Path.cwd())
                module = pkgutil.resolve_name(f"{where}:")
        except (ImportError, SyntaxError) as error:
            raise UsageError(f"{key}: {path} cannot be imported: {brief(error)}.") from error
        try:
            return attrgetter(name)(module)
        except AttributeError:
            raise UsageError(f"{key}: {where} has no '{name}'.") from None


def _run_file(file: Path) -> ModuleType:
    """Import a file under a name of its own, so that a file called math.py or rewards.py shadows nothing."""
    search_in(file.parent)  # for the files beside it that it imports
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def search_in(folder: Path) -> None:
    """Let imports find a folder's modules: after the libraries, but before their namesakes in the current folder."""
    here = [index for index, entry in enumerate(sys.path) if entry in ("", str(Path.cwd()))]
    if str(folder) not in sys.path[: min(here, default=len(sys.path)) + 1]:
        sys.path.insert(min(here, default=len(sys.path)), str(folder))
    importlib.invalidate_caches()
