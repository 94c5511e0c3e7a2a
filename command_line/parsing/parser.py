"""The argument parser, with a short error in place of its pages of usage."""

import difflib
import inspect
import re
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from litpolicy import datamodules, lightning_modules  # short class names resolve only once imported
from litpolicy.errors import UsageError, brief

from .jsonargparse_internals import keys_of, prefer_whole_numbers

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
# What jsonargparse's messages look like.
_KEY = re.compile(r'(?:[Kk]ey "|^ *- (?=[\w.]+: (?:Expected|Does not)))([\w.]+)', re.MULTILINE)
_UNKNOWN_KEY = re.compile(
    r"(?:Option|option|Key|key) '([^']+)' is not|not accept [\w ]+ '([^']+)'|Unknown key (\S+)\.(?: |$)"
    r"|nrecognized arguments: -*([^\s=]+)"
)
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (\S+)")
_REASON = re.compile(r"^ *- (?:[\w.]+: (?=Expected))?(?!Expected a <class 'NoneType'>)(.*)", re.MULTILINE)
_GIVEN_VALUE = re.compile(r"Given value: (.{1,40})$")


class Parser(LightningArgumentParser):
    """Raises `UsageError` for a mistake, and keeps whole numbers whole."""

    def add_class_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        """Add the keys of a class."""
        added: list[str] = super().add_class_arguments(*args, **kwargs)
        prefer_whole_numbers(self)
        return added

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Name the key, and the nearest one that exists. An inner parser's message passes through here again."""
        path = _KEY.findall(message)
        unknown = _UNKNOWN_KEY.search(message)
        if unknown:
            name = next(filter(None, unknown.groups()))
            key = ".".join([*path, name]).replace("init_args.", "")
            raise UsageError(f"Unknown key {key}. {self._hint(key)}")
        reason = _reason(message)
        raise UsageError(brief(f"{'.'.join(path)}: {reason}" if path else reason, 300))

    def _hint(self, key: str) -> str:
        known = self._known_keys()
        word = key.rpartition(".")[2]
        elsewhere = [name for name in known if name.rpartition(".")[2] == OTHER_NAMES.get(word, word)]
        nearest = elsewhere or difflib.get_close_matches(key, known, 1, 0.7)
        if not nearest or (key in known and word not in OTHER_NAMES):  # another class may have that key
            return "See --help_all for the keys."
        return f"Did you mean {nearest[0]}?"

    def _known_keys(self) -> list[str]:
        keys = keys_of(self)
        for section, package in (("model", lightning_modules), ("data", datamodules)):
            for name in package.__all__:
                for kind in getattr(getattr(package, name), "__mro__", ()):
                    keys += [f"{section}.{key}" for key in inspect.signature(kind.__init__).parameters]
        return keys


def _reason(message: str) -> str:
    """Shorten a message about a value to what is wrong with it."""
    unknown_class = _UNKNOWN_CLASS.search(message)
    if unknown_class:
        return f"there is no class {unknown_class[1]}. See --help_all for the classes."
    reasons = _REASON.findall(message)
    if reasons:
        given = _GIVEN_VALUE.search(message)
        value = f". Got value: {given[1]}" if given and "Got" not in message else ""
        message = " or ".join(reasons) + value
    message = re.sub(r'Parser key "[\w.]+":', "", message)
    return re.sub(r"<class '(\w+)'>", r"\1", message)
