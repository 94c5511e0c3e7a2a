"""The command line's arguments and config files: where they are found, and what a mistake in them says."""

import difflib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, Union, get_args, get_origin

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from litpolicy import datamodules, lightning_modules  # short class names resolve only once imported
from litpolicy.datamodules.readers.encodings import encoding_of
from litpolicy.datamodules.readers.records import MAX_NESTING
from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.formats import check_version

SHIPPED = Path(__file__).parents[1] / "configs"
MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_VALUES = 100_000
OTHER_NAMES = {  # what TRL and transformers call our keys
    "learning_rate": "lr",
    "beta": "kl_coef",
    "max_completion_length": "max_new_tokens",
    "response_length": "max_new_tokens",
    "reward_funcs": "rewards",
    "peft_config": "lora",
    "lr_scheduler_type": "lr_decay",
    "num_ppo_epochs": "ppo_epochs",
    "num_train_epochs": "max_epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulate_grad_batches",
    "output_dir": "default_root_dir",
    "resume_from_checkpoint": "ckpt_path",
}


def prepare(arguments: list[str]) -> tuple[list[str], dict[Path, dict[str, Any]]]:
    """The arguments with each config replaced by its text, and the config files among them with their content."""
    prepared = []
    configs = {}
    for flag, value in _pairs(arguments):
        if flag in ("--config", "-c") and value is not None:
            file = _find_config(value)
            value, configs[file] = _read_config(file, value)
        elif flag in ("--model", "--data") and value is not None:
            flag += ":keep"  # switching class keeps what both classes have, such as batch_size
        prepared += [flag] if value is None else [flag, value]
    if prepared and prepared[0] in ("fit", "validate", "test", "predict") and not configs:
        told = any(argument.startswith(("--model", "--data.help", "-h", "--help", "--print")) for argument in prepared)
        require(told, f"Name a config, as in: {prepared[0]} --config iql.yaml. See --help.")
    return prepared, configs


def _pairs(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    rest = iter(arguments)
    for argument in rest:
        flag, equals, value = argument.partition("=")
        if flag in ("--config", "-c", "--model", "--data"):
            yield flag, value if equals else next(rest, None)
        else:
            yield argument, None


def _find_config(name: str) -> Path:
    candidates = [Path(name).expanduser(), SHIPPED / name]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        shipped = listing(sorted(config.name for config in SHIPPED.glob("*.yaml")))
        raise UsageError(f"The config {name} does not exist. The shipped ones are: {shipped}.")
    return file


class _Loader(yaml.SafeLoader):
    """Refuses what YAML would let pass in silence, or would blow up on."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        node: Any = super().compose_node(parent, index)
        if not hasattr(node, "size"):  # an alias counts as often as it is used
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            children = [part for child in children for part in (child if isinstance(child, tuple) else [child])]
            node.size = 1 + sum(child.size for child in children)
            node.depth = 1 + max((child.depth for child in children), default=0)
        problem = None
        if node.size > MAX_CONFIG_VALUES or node.depth > MAX_NESTING:
            problem = f"it is over the limit of {MAX_CONFIG_VALUES:,} values or {MAX_NESTING} levels"
        elif isinstance(node, yaml.MappingNode):
            keys = Counter(str(key.value) for key, _ in node.value)
            problem = next((f"the key {key} is given twice" for key, count in keys.items() if count > 1), None)
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node


def _read_config(file: Path, name: str) -> tuple[str, dict[str, Any]]:
    require(file.stat().st_size <= MAX_CONFIG_BYTES, f"{name} is over the limit of 1 MiB for a config.")
    try:
        text = (raw := file.read_bytes()).decode(encoding_of([raw], name))
        # Copied from a web page or a word processor, indentation and the gap after a colon may be no-break spaces.
        text = re.sub(r"(?m)^[ \xa0]+|:\xa0", lambda found: found[0].replace("\xa0", " "), text)
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = {"'\\t'": " Indent with spaces, not tabs.", "escape": " Put a Windows path in single quotes."}
        hint = next((hint for sign, hint in hints.items() if sign in str(error.problem)), "")
        raise UsageError(f"{name}{line} is not valid YAML: {brief(error.problem)}.{hint}") from error
    except RecursionError as error:
        raise UsageError(f"{name} is over the limit of {MAX_NESTING} levels.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{name} is not valid YAML: {brief(error)}") from error
    require(isinstance(content, dict), f"{name} must hold keys such as model, data and trainer.")
    empty = [
        key
        for key in ("model", "data", "trainer", "early_stopping", "checkpoints", "export")
        if content.get(key, {}) is None
    ]
    require(not empty, f"{name}: {listing(empty)} has nothing under it. Remove that line, or indent its keys.")
    check_version("config", content.get("format_version", 1), name)
    return text + "\n", content


class Parser(LightningArgumentParser):
    """Turns the parser's pages of usage into the short error."""

    def add_class_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        """Keep whole numbers whole: to the Trainer, 1 is one batch and 1.0 is all of them.

        The parser takes the first type of a union that fits, and typing's cache lets earlier imports decide the order.
        """
        added: list[str] = super().add_class_arguments(*args, **kwargs)
        for action in self._actions:
            hint = getattr(action, "_typehint", None)
            if get_origin(hint) is Union and {int, float} <= set(get_args(hint)):
                vars(action)["_typehint"] = Union[tuple(sorted(get_args(hint), key=lambda kind: kind is not int))]  # noqa: UP007
        return added

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Name the key, and the nearest one that exists. An inner parser's message passes through here again."""
        keys = re.findall(r'(?:[Kk]ey "|^ *- (?=[\w.]+: (?:Expected|Does not)))([\w.]+)', message, re.MULTILINE)
        unknown = re.search(
            r"(?:Option|option|Key|key) '([^']+)' is not|not accept [\w ]+ '([^']+)'|Unknown key (\S+)\.(?: |$)"
            r"|nrecognized arguments: -*([^\s=]+)",
            message,
        )
        if unknown:
            key = ".".join([*keys, next(filter(None, unknown.groups()))]).replace("init_args.", "")
            known = self._known_keys()
            word = key.rpartition(".")[2]
            elsewhere = [name for name in known if name.rpartition(".")[2] == OTHER_NAMES.get(word, word)]
            nearest = [key] if key in known else elsewhere or difflib.get_close_matches(key, known, 1, 0.7)
            hint = f"Did you mean {nearest[0]}?" if nearest and nearest[0] != key else "See --help for the keys."
            raise UsageError(f"Unknown key {key}. {hint}")
        if name := re.search(r"Expected a dot import path string: (\S+)", message):
            message = f"there is no class {name[1]}. See --help for the classes."
        elif reasons := re.findall(
            r"^ *- (?:[\w.]+: (?=Expected))?(?!Expected a <class 'NoneType'>)(.*)", message, re.MULTILINE
        ):
            given = re.search(r"Given value: (.{1,40})$", message)
            message = " or ".join(reasons) + (f". Got value: {given[1]}" if given and "Got" not in message else "")
        message = re.sub(r"<class '(\w+)'>", r"\1", re.sub(r'Parser key "[\w.]+":', "", message))
        raise UsageError(brief(f"{'.'.join(keys)}: {message}" if keys else message, 300))

    def _known_keys(self) -> list[str]:
        parsers: list[Any] = [self]
        for action in self._actions:
            parsers += action.choices.values() if isinstance(action.choices, dict) else []
        keys = [action.dest for parser in parsers for action in parser._actions]
        for section, package in (("model", lightning_modules), ("data", datamodules)):
            for name in package.__all__:
                for cls in getattr(getattr(package, name), "__mro__", ()):
                    keys += [f"{section}.{key}" for key in inspect.signature(cls.__init__).parameters]
        return keys
