"""Let a run's config find the run's files from any working folder."""

import glob
from pathlib import Path

from jsonargparse import Namespace

from litpolicy.runtime.messages import log
from litpolicy.runtime.types import Json

CODE_KEYS = ("rewards", "tools", "environment_factory", "environment")
PATH_KEYS = {"model": ("model_name_or_path", "chat_template", "init_from", *CODE_KEYS), "data": ("path", "database")}


def starting_folders(file: Path, config: Json) -> list[Path]:
    """List where the run that a config records may have been started, the likeliest first."""
    folders = []
    trainer = config.get("trainer")
    root = Path(trainer.get("default_root_dir") or "runs") if isinstance(trainer, dict) else Path("runs")
    runs = file.resolve().parent.parent
    inside = (*root.parts, config.get("name"))
    if file.name == "config.yaml" and not root.is_absolute() and runs.parts[-len(inside) :] == inside:
        folders.append(runs.parents[len(inside) - 1])  # still right after the whole project has moved
    if isinstance(config.get("working_folder"), str):
        folders.append(Path(config["working_folder"]))
    return folders


def relocate(settings: Namespace, config: Json, folders: list[Path]) -> None:
    """Change the config's relative paths that lead nowhere from here, but somewhere from one of the folders."""
    for section, keys in PATH_KEYS.items():
        arguments = settings[section].get("init_args")
        stored = config.get(section)
        if not folders or arguments is None or not isinstance(stored, dict):
            continue
        for key in keys:
            value = arguments.get(key)
            if value and value == stored.get("init_args", {}).get(key):  # a flag's path is meant from here
                arguments[key] = _found(value, folders)
                if arguments[key] != value:
                    log.info(f"{section}.{key}: found where the run was started, as {arguments[key]}")


def _found(value: object, folders: list[Path]) -> object:
    if isinstance(value, list):
        return [_found(entry, folders) for entry in value]
    if isinstance(value, dict) and "class_path" in value:
        return value | {"class_path": _found(value["class_path"], folders)}
    if isinstance(value, dict) and "path" in value:  # one of several sources
        return value | {"path": _found(value["path"], folders)}
    if isinstance(value, dict):  # environments by name
        return {name: _found(entry, folders) for name, entry in value.items()}
    if not isinstance(value, str) or value.startswith("~") or _exists(value, Path()):
        return value
    return next((str(folder / value) for folder in folders if _exists(value, folder)), value)


def _exists(value: str, folder: Path) -> bool:
    """Whether a value names something in a folder. It may be a glob, or a file with a name after a colon."""
    paths = filter(None, (value, value.rpartition(":")[0]))
    return any((folder / path).exists() or glob.glob(path, root_dir=folder, recursive=True) for path in paths)
