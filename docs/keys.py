"""Rewrite the manual's tables of config keys from the constructors' signatures and docstrings.

    python docs/keys.py

A page asks for a table with the lines `<!-- keys: GRPO -->` and `<!-- end -->`. The name is that of a public class, or
`top level` for the keys that belong to no class.
"""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import runpy
import typing
from pathlib import Path
from unittest import mock

import docstring_parser

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"(<!-- keys: (?P<name>[\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
TOP_LEVEL = "top level"
# What stands before a key in a config. The other classes take their keys under `init_args`.
PACKAGE_PREFIXES = {"lightning_modules": "model.", "datamodules": "data.", "callbacks": "", "tasks.rewards": ""}
CLASS_PREFIXES = {"EarlyStopping": "early_stopping.", "Checkpoints": "checkpoints.", "Export": "export."}
# Lightning supplies this key, and describes it in terms of its own functions.
SEED_MEANING = "The run's seed. `true` picks one at random."


def public_classes():
    """Map each public class's name to the class and the prefix of its keys."""
    classes = {}
    for package_name, prefix in PACKAGE_PREFIXES.items():
        package = importlib.import_module(f"litpolicy.{package_name}")
        for name in package.__all__:
            if inspect.isclass(getattr(package, name)):
                classes[name] = (getattr(package, name), CLASS_PREFIXES.get(name, prefix))
    return classes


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


def description_of(cls, key):
    """Find an argument's description in the most derived class that has one."""
    for base in cls.__mro__:
        for docstring in (base.__doc__, base.__init__.__doc__):
            for parameter in docstring_parser.parse(docstring or "").params:
                if parameter.arg_name == key and parameter.description:
                    return parameter.description
    raise ValueError(f"No docstring of {cls.__name__} describes its argument {key}.")


def choices_of(annotation):
    """List the values of a `Literal`, also of one inside a union."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices_of(part)]


def as_yaml(default):
    """Show a default as a config would state it."""
    if default is inspect.Parameter.empty:
        return "required"
    if isinstance(default, str):
        return f"`{default}`"
    return f"`{json.dumps(default)}`"


def class_rows(cls, prefix):
    """Yield the key, the default and the meaning of each of a class's arguments."""
    for parameter in parameters_of(cls):
        meaning = description_of(cls, parameter.name)
        choices = [as_yaml(choice) for choice in choices_of(parameter.annotation)]
        if len(choices) > 1:
            meaning += f" The choices are {', '.join(choices[:-1])} and {choices[-1]}."
        yield prefix + parameter.name, as_yaml(parameter.default), meaning


def top_level_rows():
    """Yield the same for the keys that belong to no class, which are the first section of `fit --help_all`."""
    from litpolicy.cli import main

    output = io.StringIO()
    wide_terminal = mock.patch.dict(os.environ, COLUMNS="1000")
    with wide_terminal, contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        main(["fit", "--help_all"])
    options = output.getvalue().partition("\noptions:\n")[2].partition("\n\n")[0]
    for key, meaning, default in re.findall(r"--(\w+)\+? [A-Z_]+\s+(.*) \(type: .*, default: (.*)\)", options):
        yield key, f"`{default}`", SEED_MEANING if key == "seed_everything" else meaning


def table(name):
    """Build the Markdown table that a marker names."""
    rows = top_level_rows() if name == TOP_LEVEL else class_rows(*public_classes()[name])
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, default, meaning in rows:
        cell = " ".join(meaning.split()).replace("|", r"\|")
        lines.append(f"| `{key}` | {default} | {cell} |")
    return "\n".join(lines)


def with_current_tables(text):
    """Return a page's text with each of its tables generated anew."""
    return BLOCK.sub(lambda block: f"{block[1]}\n{table(block['name'])}\n\n{block[3]}", text)


def rewrite_pages():
    """Rewrite the pages whose tables are stale, and name them."""
    for page in sorted(DOCS.glob("*.md")):
        text = page.read_text(encoding="utf-8")
        current = with_current_tables(text)
        if current != text:
            page.write_text(current, encoding="utf-8")
            print(f"Rewrote docs/{page.name}")


if __name__ == "__main__":
    runpy.run_path(str(DOCS.parent / "cli.py"))  # makes this checkout the package `litpolicy`
    rewrite_pages()
