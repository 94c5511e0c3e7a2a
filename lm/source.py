"""Find a model, and read the small files that describe it, before any weights are downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError, brief, require
from ..formats import check_version
from ..notices import bar_options

EXPORT_FILE = "litpolicy.json"


@dataclass(frozen=True)
class Source:
    """A Hub id, a model folder or an earlier export."""

    base: str  # where the full weights are
    adapter: str | None  # a PEFT adapter on top of them
    config: Any
    tokenizer: Any
    stop_token_ids: list[int]
    trust_remote_code: bool

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the model takes, where it says."""
        config = self.config.get_text_config()
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


@contextmanager
def quiet_bars() -> Iterator[None]:
    """transformers draws a bar for reading or writing weights, however short that is."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | bar_options()))
    try:
        yield
    finally:
        set_tqdm_hook(before)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a library's failure to load something into the short error."""
    from safetensors import SafetensorError

    try:
        with quiet_bars():
            yield
    except UsageError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            hint = "It needs code of its own; if you trust that code, set model.trust_remote_code."
            raise UsageError(f"model.model_name_or_path: {name} cannot be loaded. {hint}") from error
        raise UsageError(
            f"model.model_name_or_path: {name} cannot be found or loaded ({brief(error, 160)}). Give a Hub id, a "
            "model folder or a run's export/; for a gated model, run `hf auth login`."
        ) from error


def find_source(name: str, *, trust_remote_code: bool = False, chat_template: str | None = None) -> Source:
    """Read a model's config, tokenizer and stop tokens."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

    folder = Path(name).expanduser()
    if folder.is_dir():
        name = str(folder.resolve())  # an adapter must find its base from any working folder
        require(
            not (folder / "export").is_dir() or (folder / "config.json").exists(),
            f"model.model_name_or_path: {folder} is a run's folder. Use {folder / 'export'}.",
        )
    else:
        is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
        require(not is_path, f"model.model_name_or_path: the folder {name} does not exist.")
    with loading(name):
        if (export := _json(name, EXPORT_FILE)) is not None:
            check_version("export", export.get("format_version"), name)
        adapter = _json(name, "adapter_config.json")
        require(adapter is None or adapter.get("peft_type") == "LORA", f"{name} is an adapter, but not a LoRA one.")
        base = name if adapter is None else str(adapter.get("base_model_name_or_path"))
    with loading(base if adapter is None else f"{base}, the base of the adapter {name},"):
        config = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
        require(
            type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or trust_remote_code,
            f"model.model_name_or_path: {base} is a {config.model_type} model, which is not a causal language model.",
        )
        has_tokenizer = adapter is None or _json(name, "tokenizer_config.json") is not None
        tokenizer = AutoTokenizer.from_pretrained(name if has_tokenizer else base, trust_remote_code=trust_remote_code)
        require(tokenizer.encode("a", add_special_tokens=False), f"model.model_name_or_path: {name} has no tokenizer.")
        generation = _json(name, "generation_config.json") or _json(base, "generation_config.json") or {}
    if chat_template is not None:
        template = Path(chat_template).expanduser()
        require(template.is_file(), f"model.chat_template: the file {chat_template} does not exist.")
        tokenizer.chat_template = template.read_text("utf-8-sig")
    stated = generation.get("eos_token_id")
    stops = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    stops = [token for token in dict.fromkeys(stops) if token is not None]
    return Source(base, None if adapter is None else name, config, tokenizer, stops, trust_remote_code)


def _json(name: str, file: str) -> dict[str, Any] | None:
    """A small file of a model, or None. Why a whole model is missing shows when its config is read."""
    from transformers.utils.hub import cached_file

    try:
        found = cached_file(name, file)
    except OSError:
        return None
    return dict(json.loads(Path(found).read_text("utf-8"))) if found else None
