"""Write docs/keys.md, the reference of config keys, from the constructors' signatures and docstrings.

    python docs/keys.py

Each key has one entry, under a heading that names the classes that take it. Where those classes differ in its default
or its meaning, the entry says how.
"""

import contextlib
import inspect
import io
import json
import os
import re
import runpy
import typing
from collections import defaultdict
from pathlib import Path
from unittest import mock

import docstring_parser

PAGE = Path(__file__).resolve().with_suffix(".md")
OPENING = """\
# Keys

`make docs` generates this page from the constructors. Each key stands once, under the classes that take it, with its
default in parentheses. A [shipped config](running/configs.md) may override that, and "unset" means `null`.
"""
ONLY_TO_SUBCLASS = ("OfflineAlgorithm", "RolloutAlgorithm")
# Lightning supplies this key, and describes it in terms of its own functions.
SEED_MEANING = "The run's seed. `true` picks one at random."


class Setting(typing.NamedTuple):
    """What one class says of a key."""

    default: str
    meaning: str


def parameters_of(cls):
    """Collect a class's arguments, following `**settings` into its base classes. The most derived default wins."""
    found = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        _self, *parameters = inspect.signature(base.__init__, eval_str=True).parameters.values()
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                found.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return list(found.values())


def descriptions_of(cls):
    """Map each argument to its description in the most derived class that has one."""
    found = {}
    for base in cls.__mro__:
        if base.__module__.startswith("litpolicy."):
            for docstring in (base.__doc__, base.__init__.__doc__):
                for parameter in docstring_parser.parse(docstring or "").params:
                    found.setdefault(parameter.arg_name, " ".join(parameter.description.split()))
    return found


def choices_of(annotation):
    """List the values of a `Literal`, also of one inside a union or a list."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return list(dict.fromkeys(choice for part in typing.get_args(annotation) for choice in choices_of(part)))


def as_yaml(default):
    """Show a default as a config would state it."""
    if default is inspect.Parameter.empty:
        return "required"
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def listed(words):
    """Join words as a sentence lists them."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def settings_of(cls):
    """Map each of a class's arguments to its default and its meaning."""
    descriptions, settings = descriptions_of(cls), {}
    for parameter in parameters_of(cls):
        if parameter.name not in descriptions:
            raise ValueError(f"No docstring of {cls.__name__} describes its argument {parameter.name}.")
        choices = [as_yaml(choice) for choice in choices_of(parameter.annotation)]
        ending = f" The choices are {listed(choices)}." if len(choices) > 1 else ""
        settings[parameter.name] = Setting(as_yaml(parameter.default), descriptions[parameter.name] + ending)
    return settings


def top_level_settings():
    """Do the same for the keys that belong to no class, which are the first section of `fit --help_all`."""
    from litpolicy.cli import main

    output = io.StringIO()
    wide_terminal = mock.patch.dict(os.environ, COLUMNS="1000")
    with wide_terminal, contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        main(["fit", "--help_all"])
    options = output.getvalue().partition("\noptions:\n")[2].partition("\n\n")[0]
    return {
        key: Setting(f"`{default}`", SEED_MEANING if key == "seed_everything" else meaning)
        for key, meaning, default in re.findall(r"--(\w+)\+? [A-Z_]+\s+(.*) \(type: .*, default: (.*)\)", options)
    }


def variants(values):
    """From a value for each class, return the value that most classes have, if any, and the classes of each other."""
    classes = defaultdict(list)
    for name, value in values.items():
        classes[value].append(name)
    usual = [value for value, names in classes.items() if len(names) > len(values) / 2]
    return usual, {value: listed(names) for value, names in classes.items() if value not in usual}


def entry(key, settings):
    """Write a key's entry from each class's setting: what most of them say, and then the others."""
    default, other_defaults = variants({name: setting.default for name, setting in settings.items()})
    meaning, other_meanings = variants({name: setting.meaning for name, setting in settings.items()})
    defaults = "; ".join([*default, *(f"{value} in {names}" for value, names in other_defaults.items())])
    opening = " ".join([f"- `{key}` ({defaults}):", *meaning])
    return "\n".join([opening, *(f"  - In {names}: {text}" for text, names in other_meanings.items())])


def entries(settings, prefix=""):
    """Write the entries of keys that no other class shares."""
    return "\n".join(entry(prefix + key, {"": setting}) for key, setting in settings.items())


def shared_section(prefix, classes):
    """Write the keys of all the classes that one section of a config can name, grouped by who takes them."""
    by_key = defaultdict(dict)
    for cls in classes:
        for key, setting in settings_of(cls).items():
            by_key[key][cls.__name__] = setting
    groups = defaultdict(list)
    for key, settings in by_key.items():
        groups[tuple(settings)].append(entry(prefix + key, settings))
    widest_first = sorted(groups, key=len, reverse=True)
    return "\n\n".join(f"### {listed(names)}\n\n" + "\n".join(groups[names]) for names in widest_first)


def configurable_classes(package, base):
    """List a package's public subclasses of `base` that a config can name."""
    members = [getattr(package, name) for name in package.__all__ if name not in ONLY_TO_SUBCLASS]
    return [member for member in members if inspect.isclass(member) and issubclass(member, base)]


def reference():
    """Return the text of the page."""
    from lightning.pytorch import LightningDataModule, LightningModule

    from litpolicy import callbacks, datamodules, lightning_modules
    from litpolicy.tasks.rewards import ClassifierReward, Judge

    of_every_run = (
        entries(top_level_settings()),
        entries(settings_of(callbacks.EarlyStopping), "early_stopping."),
        entries(settings_of(callbacks.Checkpoints), "checkpoints."),
        entries(settings_of(callbacks.Export), "export."),
    )
    sections = {
        "Every run": "\n".join(of_every_run),
        "Algorithms": shared_section("model.", configurable_classes(lightning_modules, LightningModule)),
        "Data": shared_section("data.", configurable_classes(datamodules, LightningDataModule)),
    }
    for cls in (callbacks.TrackioLogger, ClassifierReward, Judge):
        sections[cls.__name__] = f"These go under `init_args`.\n\n{entries(settings_of(cls))}"
    return OPENING + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


if __name__ == "__main__":
    runpy.run_path(str(PAGE.parent.parent / "cli.py"))  # makes this checkout the package `litpolicy`
    PAGE.write_text(reference(), encoding="utf-8")
