"""Prepare the command line's arguments for the parser."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from litpolicy.callbacks.run.folder import is_a_runs_config
from litpolicy.errors import require
from litpolicy.runtime.storage.secrets import with_gaps_marked
from litpolicy.runtime.types import Json

from .configs import as_yaml, find_config, read_config
from .parsing.layers import (
    FOR_DEMO_DATA,
    FOR_THIS_TASK,
    Layer,
    final,
    flags_for_its_data,
    flags_for_limits,
    flags_for_rate,
)
from .run_paths import RunFiles, is_stored, own_config, starting_folders
from .usage import HELP_ALL

NEEDS_NO_CONFIG = ("--model", "--data.help", "-h", "--help", "--print")
CONFIG_FLAGS = ("--config", "-c")
TRAINING_COMMANDS = ("preview", "fit")  # the others use a run's weights


@dataclass
class Prepared:
    """What the parser is given, and where it came from.

    Attributes:
        arguments: The arguments, with each config replaced by its text.
        configs: The config files. A copy of a run's config is replaced by the original.
        starting_folders: Where the runs of the stored ones were started.
    """

    arguments: list[str] = field(default_factory=list)
    configs: list[Path] = field(default_factory=list)
    starting_folders: list[Path] = field(default_factory=list)


def prepare(arguments: list[str], commands: Collection[str]) -> Prepared:
    """Read the configs among the arguments, and add the flags that follow from all of them together."""
    pairs = list(_pairs(arguments))
    layers = []
    read: dict[Path, tuple[str, Json]] = {}
    for flag, value in pairs:
        if flag in CONFIG_FLAGS and value is not None:
            file = find_config(value)
            read[file] = read_config(file, value)
            layers.append(Layer.of_config(file, read[file][1]))
        else:
            layers.append(Layer({}) if value is None else Layer.of_flag(flag, value))
    command = arguments[0] if arguments and arguments[0] in commands else None
    uses_weights = command not in (None, *TRAINING_COMMANDS) and not any("--print" in flag for flag, _ in pairs)
    prepared = Prepared()
    for index, ((flag, value), layer) in enumerate(zip(pairs, layers, strict=True)):
        if value is None:
            prepared.arguments.append("--help" if flag == HELP_ALL else flag)
        elif layer.file is not None:
            _add_config(prepared, *read[layer.file], layers, index, command, uses_weights=uses_weights)
        elif flag in ("--model", "--data"):  # switching class keeps what both classes have, such as batch_size
            prepared.arguments += [f"{flag}:keep", value]
        else:
            prepared.arguments.append(f"{flag}={value}")
    prepared.arguments += flags_for_limits(layers) + flags_for_rate(layers)
    if command is not None and not prepared.configs:
        is_complete = any(argument.startswith(NEEDS_NO_CONFIG) for argument in prepared.arguments)
        example = "iql.yaml" if command in TRAINING_COMMANDS else "RUN/config.yaml"
        require(is_complete, f"Name a config, as in: {command} --config {example}. See --help.")
    return prepared


def _add_config(
    prepared: Prepared,
    text: str,
    content: Json,
    layers: list[Layer],
    index: int,
    command: str | None,
    *,
    uses_weights: bool,
) -> None:
    file = layers[index].file
    assert file is not None
    config = {key: value for key, value in content.items() if key not in (FOR_DEMO_DATA, FOR_THIS_TASK)}
    config = with_gaps_marked(config)
    if is_stored(content):
        if uses_weights and not any(map(is_a_runs_config, prepared.configs)):
            file = own_config(file, content, final(layers, "ckpt_path"))
        later = {key: value for layer in layers[index + 1 :] for key, value in layer.keys.items()}
        if command == "chat":  # it reads no rows, so their files may be gone
            later.setdefault("data.path", None)
        given = later.get("working_folder")
        folders = [Path(str(given)).expanduser().resolve()] if given else starting_folders(file, content)
        prepared.starting_folders += folders
        config = RunFiles(file, folders).relocate(config, later)
    prepared.configs.append(file)
    prepared.arguments += ["--config", text if config == content else as_yaml(config)]
    prepared.arguments += flags_for_its_data(layers[index], layers)


def _pairs(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Pair each flag with its value. The command, and a flag that takes none, stand alone."""
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        if not argument.startswith("--") and flag not in CONFIG_FLAGS:
            yield argument, None
        elif equals:
            yield flag, value
        else:
            has_value = rest and not rest[0].startswith("--") and rest[0] not in ("-c", "-h")
            yield flag, rest.pop(0) if has_value else None
