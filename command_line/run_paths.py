"""Let a stored config mean its own run and that run's files, from any working folder."""

import filecmp
import glob
import re
from pathlib import Path

from litpolicy.callbacks.run.folder import is_a_runs_config
from litpolicy.callbacks.run.outputs import paths_within
from litpolicy.errors import UsageError, require
from litpolicy.lightning_modules.language.rollout_algorithm import CODE_KEYS
from litpolicy.runtime.messages import log
from litpolicy.runtime.types import Json

from .configs import read_config

PATH_KEYS = {
    "model": ("model_name_or_path", "tokenizer", "chat_template", "init_from", *CODE_KEYS),
    "data": ("path", "database"),
}
_IMPORT_PATH = re.compile(r"([^\W\d]\w*)([.:][^\W\d]\w*)+")


def is_stored(config: Json) -> bool:
    """Whether `fit` wrote a config. Unlike one from `--print_config`, it has every key but `ckpt_path`."""
    has_every_key = "fast_dev_run" in _trainer(config) and config.get("name") and "ckpt_path" not in config
    return bool(has_every_key or isinstance(config.get("working_folder"), str))


def own_config(file: Path, config: Json, asked: object) -> Path:
    """Find the run whose weights a stored config means. `asked` is the value of `--ckpt_path`."""
    if is_a_runs_config(file) or asked not in (None, "best", "last"):
        return file
    if file.is_symlink() and is_a_runs_config(file.resolve()):
        return file.resolve()
    is_begun = file.name == "config.yaml" and re.fullmatch(r"version_\d+", file.resolve().parent.name)
    require(not is_begun, f"{file.parent} has no checkpoint yet. Train it with fit --ckpt_path last.")
    folders = [Path(), *starting_folders(file, config)]
    runs = [folder / _root(config).expanduser() / str(config.get("name")) for folder in folders]
    stored = {own.resolve() for folder in runs for own in folder.glob("version_*/config.yaml") if is_a_runs_config(own)}
    originals = [own for own in stored if own.read_bytes() == file.read_bytes()] or list(stored if asked else ())
    require(
        len(originals) == 1,
        f"{file} is a copy of a run's config, and does not tell which run's weights it means. Give that run's own "
        "RUN/config.yaml first, or --ckpt_path RUN/checkpoints/best.ckpt.",
    )
    return originals[0]


def starting_folders(file: Path, config: Json) -> list[Path]:
    """List where the run that a config records may have been started, the likeliest first."""
    folders = []
    runs = file.resolve().parent.parent
    inside = (*_root(config).parts, config.get("name"))
    if file.name == "config.yaml" and not _root(config).is_absolute() and runs.parts[-len(inside) :] == inside:
        folders.append(runs.parents[len(inside) - 1])  # still right after the whole project has moved
    if isinstance(config.get("working_folder"), str):
        folders.append(Path(config["working_folder"]).expanduser().resolve())
    return list(dict.fromkeys(folders))


def data_of_run(run: Path) -> list[str]:
    """List the paths that a run's training data may have from here."""
    file = run / "config.yaml"
    if not file.is_file():
        return []
    config = read_config(file, str(file))[1]
    paths = paths_within(config.get("data", {}).get("init_args", {}))
    return [
        str(folder / Path(path).expanduser()) for folder in starting_folders(file, config) or [Path()] for path in paths
    ]


class RunFiles:
    """Finds the files that a stored config names by relative paths. One of the same name that is here is not taken.

    Args:
        folders: Where the run may have been started.
    """

    def __init__(self, file: Path, folders: list[Path]) -> None:
        self._folders = folders
        here = Path.cwd().resolve()
        # A run that has moved within the folder that it was started in has no other trace of that folder.
        is_in_place = any(file.resolve().parent.parent.parent.parent == folder for folder in folders)
        self._may_be_here = not folders or (file.resolve().is_relative_to(here) and not is_in_place)

    def relocate(self, config: Json, overridden: Json) -> Json:
        """Return the config with paths that lead to the run's files from here. Later keys are meant from here."""
        for key, value in overridden.items():
            self._require_one_module(key.removesuffix(".class_path"), value)
        config = dict(config)
        for section, keys in PATH_KEYS.items():
            content = config.get(section)
            if not isinstance(content, dict) or not isinstance(content.get("init_args"), dict):
                continue
            if f"{section}.class_path" not in overridden:
                self._found(section, content.get("class_path"))
            arguments = dict(content["init_args"])
            for key in (key for key in keys if arguments.get(key) and f"{section}.{key}" not in overridden):
                arguments[key] = self._found(f"{section}.{key}", arguments[key])
                if arguments[key] != content["init_args"][key]:
                    log.info(f"{section}.{key}: taken from where the run was started")
            config[section] = content | {"init_args": arguments}
        return config

    def _require_one_module(self, key: str, value: object) -> None:
        """Refuse a later key's import path that would lead to the run's module, and not to the one that is here."""
        for entry in value if isinstance(value, list) else [value]:
            name = entry.get("class_path") if isinstance(entry, dict) else entry
            paths = _module_files(key, name) if isinstance(name, str) else []
            for folder in self._folders if _matches(paths, Path()) else ():
                require(
                    not _matches(paths, folder) or not _differ(paths, folder, Path()),
                    f"{key}: {name} is both here and in {folder}, where the run was started. Give yours another name.",
                )

    def _found(self, key: str, value: object) -> object:
        if isinstance(value, list):
            return [self._found(key, entry) for entry in value]
        if isinstance(value, dict) and "class_path" in value:
            return {
                name: self._with_files(key, item) if isinstance(item, dict) else self._found(key, item)
                for name, item in value.items()
            }
        if isinstance(value, dict) and "path" in value:  # one of several sources
            return value | {"path": self._found(key, value["path"])}
        if isinstance(value, dict):  # environments by name
            return {name: self._found(key, entry) for name, entry in value.items()}
        if not isinstance(value, str) or value.startswith("~") or Path(value).is_absolute():
            return value
        self._folder_of(key, _module_files(key, value))  # the import path leads there
        folder = self._folder_of(key, [path for path in (value, value.rpartition(":")[0]) if path])
        return value if folder is None else str(folder / value)

    def _with_files(self, key: str, arguments: Json) -> Json:
        """Find those of a class's own arguments that name a file, or a folder by more than a bare word."""
        return {
            name: self._found(f"{key}.{name}", value) if isinstance(value, str) and _is_like_a_path(value) else value
            for name, value in arguments.items()
        }

    def _folder_of(self, key: str, paths: list[str]) -> Path | None:
        """Find the starting folder that has one of some paths. None stands for this folder, or for nowhere."""
        having = [folder for folder in self._folders if _matches(paths, folder)]
        if len(having) > 1 and _differ(paths, *having):
            raise UsageError(
                f"{key}: {_matches(paths, having[0])[0]} differs between {having[0]} and {having[1]}, where the run "
                "was started. Name the folder that is meant with --working_folder."
            )
        if not having and not self._may_be_here and _matches(paths, Path()):
            raise UsageError(
                f"{key}: the run's own {_matches(paths, Path())[0]} is gone, and the one here may be another. "
                "If the run's files have moved, name their folder with --working_folder."
            )
        return having[0] if having and having[0] != Path.cwd().resolve() else None


def _module_files(key: str, value: str) -> list[str]:
    """List the files that a key's value may lead to, if it is an import path of the user's."""
    module = _IMPORT_PATH.fullmatch(value)
    is_code = key in ("model", "data") or key.removeprefix("model.") in CODE_KEYS
    if not is_code or module is None or module[1] == "litpolicy" or ".py:" in value:
        return []
    return [f"{module[1]}/*.py", f"{module[1]}.py"]


def _is_like_a_path(text: str) -> bool:
    return re.fullmatch(r"\w[\w -]{0,100}([./][\w -]{1,100}){1,20}", text) is not None


def _matches(paths: list[str], folder: Path) -> list[str]:
    """List what some paths or globs name within a folder."""
    patterns = [pattern for path in paths for pattern in (glob.escape(path), path)]
    return sorted({name for pattern in patterns for name in glob.glob(pattern, root_dir=folder, recursive=True)})


def _differ(paths: list[str], first: Path, second: Path) -> bool:
    """Whether two folders have other contents under some paths. Hidden files and compiled code do not count."""
    listed = [
        {name for name in _matches([*paths, f"{paths[-1]}/**"], folder) if "__pycache__" not in name}
        for folder in (first, second)
    ]
    files = [name for name in listed[0] if (first / name).is_file()]
    return listed[0] != listed[1] or not all(filecmp.cmp(first / name, second / name) for name in files)


def _trainer(config: Json) -> Json:
    return config["trainer"] if isinstance(config.get("trainer"), dict) else {}


def _root(config: Json) -> Path:
    return Path(_trainer(config).get("default_root_dir") or "runs")
