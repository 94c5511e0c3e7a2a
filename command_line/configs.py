"""Find and read config files, with a short error for each common mistake in them."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from litpolicy.data.readers.encodings import encoding_of
from litpolicy.data.readers.records import MAX_NESTING
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Json

SHIPPED = Path(__file__).parents[1] / "configs"
MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_VALUES = 100_000
SECTIONS = ("model", "data", "trainer", "early_stopping", "checkpoints", "export")
YAML_HINTS = {"'\\t'": " Indent with spaces, not tabs.", "escape": " Put a Windows path in single quotes."}


def find_config(name: str) -> Path:
    """Find a config by its path, or else among the shipped ones."""
    for candidate in (Path(name).expanduser(), SHIPPED / name):
        if candidate.is_file():
            return candidate
    shipped = listing(sorted(config.name for config in SHIPPED.glob("*.yaml")))
    raise UsageError(f"The config {name} does not exist. The shipped ones are: {shipped}.")


def read_config(file: Path, name: str) -> tuple[str, Json]:
    """Return a config's text, for the parser, and its content."""
    require(file.stat().st_size <= MAX_CONFIG_BYTES, f"{name} is over the limit of 1 MiB for a config.")
    raw = file.read_bytes()
    try:
        text = raw.decode(encoding_of([raw], name, Warnings()))
        # Copied from a web page or a word processor, indentation and the gap after a colon may be no-break spaces.
        text = re.sub(r"(?m)^[ \xa0]+|:\xa0", lambda found: found[0].replace("\xa0", " "), text)
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = next((hint for sign, hint in YAML_HINTS.items() if sign in str(error.problem)), "")
        raise UsageError(f"{name}{line} is not valid YAML: {brief(error.problem)}.{hint}") from error
    except RecursionError as error:
        raise UsageError(f"{name} is over the limit of {MAX_NESTING} levels.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{name} is not valid YAML: {brief(error)}") from error
    require(isinstance(content, dict), f"{name} must hold keys such as model, data and trainer.")
    empty = [key for key in SECTIONS if content.get(key, {}) is None]
    require(not empty, f"{name}: {listing(empty)} has nothing under it. Remove that line, or indent its keys.")
    dotted = [key for key in content if "." in str(key) and str(key).partition(".")[0] in content]
    require(not dotted, f"{name}: {listing(dotted)} stands beside its section. Move it under that section.")
    if content.get("format_version", VERSIONS["config"]) != VERSIONS["config"]:
        upgrade("config", content, name)
        text = as_yaml(content)
    return text + "\n", content


def as_yaml(content: Json) -> str:
    """Write a config's content as text for the parser."""
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


class _Loader(yaml.SafeLoader):
    """Refuses what YAML would let pass in silence, or would blow up on."""

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        node: Any = super().compose_node(parent, index)
        if not hasattr(node, "size"):  # an alias counts as often as it is used
            children = _children(node)
            node.size = 1 + sum(child.size for child in children)
            node.depth = 1 + max((child.depth for child in children), default=0)
        if node.size > MAX_CONFIG_VALUES or node.depth > MAX_NESTING:
            problem = f"it is over the limit of {MAX_CONFIG_VALUES:,} values or {MAX_NESTING} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        if isinstance(node, yaml.MappingNode):
            for key, count in Counter(str(key.value) for key, _ in node.value).items():
                if count > 1:
                    raise yaml.MarkedYAMLError(problem=f"the key {key} is given twice", problem_mark=node.start_mark)
        composed: yaml.Node = node
        return composed


def _children(node: yaml.Node) -> list[Any]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []
