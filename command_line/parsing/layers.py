"""How configs and flags add up, where a later key does more than replace the same key.

A limit on a run's length replaces the other limits, which would otherwise end the run before it. A config's
settings for its own data hold only for as long as that data is used, and its adapter's rate only with an adapter.
"""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import yaml

from litpolicy.command_line.configs import SECTIONS, SHIPPED
from litpolicy.errors import require
from litpolicy.runtime.types import Json

FOR_DEMO_DATA = "for_demo_data"  # keys that hold until data.path is set, or another class of data is chosen
FOR_THIS_TASK = "for_this_task"  # keys that hold until another class of data is chosen
LENGTHS = ("trainer.max_steps", "trainer.max_epochs")
NO_LIMIT = {"trainer.max_steps": -1, "trainer.max_epochs": None, "trainer.max_time": None}


@dataclass(frozen=True)
class Layer:
    """One config or one flag.

    Attributes:
        keys: What it sets, by names such as `model.lr`. A section's class is `model.class_path`.
        file: The config's file. A flag has none.
    """

    keys: Json
    file: Path | None = None

    @classmethod
    def of_config(cls, file: Path, content: Json) -> "Layer":
        """Make the layer of a config."""
        return cls(_flat(content), file)

    @classmethod
    def of_flag(cls, flag: str, text: str) -> "Layer":
        """Make the layer of a flag. A value that is no YAML is left for the parser to refuse."""
        value: object = text
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            value = yaml.safe_load(text)
        name = flag.removeprefix("--")
        in_full = [key for key in (*NO_LIMIT, "ckpt_path", "working_folder") if key.startswith(name)]
        return cls(_flat({in_full[0] if len(in_full) == 1 else name: value}))  # the parser takes abbreviations

    @property
    def is_shipped(self) -> bool:
        """Whether it is one of litpolicy's own configs."""
        return self.file is not None and self.file.resolve().parent == SHIPPED.resolve()

    @property
    def limits(self) -> list[str]:
        """The limits that it puts on the run."""
        return [key for key in NO_LIMIT if self.keys.get(key) not in (None, -1)]


def _flat(content: Json, section: str = "") -> Json:
    keys: Json = {}
    for key, value in content.items():
        parts = [part.rstrip("+") for part in f"{section}.{key}".split(".") if part not in ("", "init_args")]
        name = ".".join(parts[:2])
        if name in SECTIONS and isinstance(value, str) and value.endswith((".yaml", ".yml", ".json")):
            with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # a section may have a file of its own
                value = yaml.safe_load(Path(value).read_bytes())
        if name not in SECTIONS:
            keys[name] = value
        elif isinstance(value, dict):
            keys |= _flat(value, name)
        else:
            keys[f"{name}.class_path"] = value
    return keys


def final(layers: list[Layer], key: str) -> object:
    """Return the value that the last layer to set a key gives it."""
    return next((layer.keys[key] for layer in reversed(layers) if key in layer.keys), None)


def flags_for_limits(layers: list[Layer]) -> list[str]:
    """Write the flags that lift each limit which a user's own limit replaces.

    A shipped config's limits give way to any limit of the user's. Those of another config give way to a later length,
    except that its `max_time` stays, as the cap that it is. Limits that are given as flags all hold.
    """
    values = {key: final([layer for layer in layers if not layer.is_shipped], key) for key in NO_LIMIT}
    lifted = {}
    for key, no_limit in NO_LIMIT.items():
        place = max((index for index, layer in enumerate(layers) if key in layer.limits), default=None)
        if place is None or layers[place].file is None or any(key in layer.keys for layer in layers[place + 1 :]):
            continue
        later = [limit for layer in layers[place + 1 :] for limit in layer.limits]
        flagged = [limit for layer in layers if layer.file is None for limit in layer.limits]
        if layers[place].is_shipped and (later or flagged):
            lifted[key] = values[key] if key in flagged else no_limit
        elif key in LENGTHS and set(later) & set(LENGTHS):
            lifted[key] = no_limit
    return _flags(lifted)


def flags_for_rate(layers: list[Layer]) -> list[str]:
    """Write the flag that unsets a config's rate for its adapter, where all weights are to be trained after all."""
    place = max((index for index, layer in enumerate(layers) if "model.lr" in layer.keys), default=None)
    if place is None or layers[place].file is None:
        return []
    was_for_an_adapter = final(layers[: place + 1], "model.lora") is not None
    is_own = not layers[place].is_shipped and "model.lora" not in layers[place].keys  # it may be meant for either
    is_lifted = was_for_an_adapter and not is_own and final(layers, "model.lora") is None
    return _flags({"model.lr": None}) if is_lifted else []


def flags_for_its_data(config: Layer, layers: list[Layer]) -> list[str]:
    """Write the flags for a config's `for_this_task` and `for_demo_data`, if the run's data is still the config's."""
    names = {
        str(name).rpartition(".")[2] for name in (config.keys.get("data.class_path"), final(layers, "data.class_path"))
    }
    has_its_task = len(names) == 1
    holds = {FOR_THIS_TASK: has_its_task, FOR_DEMO_DATA: has_its_task and final(layers, "data.path") is None}
    settings: Json = {}
    for section, is_in_force in holds.items():
        content = config.keys.get(section) or {}
        require(isinstance(content, dict), f"{config.file}: {section} must hold keys, such as model.max_new_tokens.")
        settings |= _flat(content) if is_in_force else {}
    given = {key for layer in layers if layer is config or not layer.is_shipped for key in layer.keys}
    return _flags({key: value for key, value in settings.items() if key not in given})


def _flags(settings: Json) -> list[str]:
    return [f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
