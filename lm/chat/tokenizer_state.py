"""All that decides which tokens a tokenizer and its chat template make of a text."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING

from litpolicy.runtime.storage.formats import checksum

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def tokenizer_state(tokenizer: "PreTrainedTokenizerBase") -> tuple[object, ...]:
    """Describe a tokenizer, for the key under which its tokens are cached."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (
        backend.to_str() if backend else _rules_in_python(tokenizer),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,  # a template may print any of these, and a reward model looks for the padding
        tokenizer.split_special_tokens,
        _code_of(type(tokenizer)),
    )


def _rules_in_python(tokenizer: "PreTrainedTokenizerBase") -> tuple[object, ...]:
    """Describe a tokenizer that has no backend to ask. Its merges or its scores are only in its files."""
    settings = tokenizer.init_kwargs
    paths = [Path(str(settings.get(name) or getattr(tokenizer, name, ""))) for name in tokenizer.vocab_files_names]
    files = [checksum(path) for path in paths if path.is_file()]
    return sorted(tokenizer.get_vocab().items()), tokenizer.added_tokens_decoder, settings, files


def _code_of(kind: type) -> list[object]:
    """Name a tokenizer's class, with the checksum of any code that it has from outside transformers."""
    modules = [inspect.getmodule(base) for base in kind.__mro__ if not base.__module__.startswith("transformers.")]
    paths = [Path(getattr(module, "__file__", None) or "") for module in modules]
    return [kind.__qualname__, *(checksum(path) for path in paths if path.is_file())]
