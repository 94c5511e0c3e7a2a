"""Find a model, and read the small files that describe it, before any weights are downloaded."""

import copy
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.messages import Warnings, bar_options
from litpolicy.runtime.storage.migrations import upgrade, upgrade_generation_config
from litpolicy.runtime.types import Json

from .fingerprints import stored_fingerprint
from .location import Location, locate
from .multimodal import has_text_class, is_image_text_only
from .quantisation import is_stored_in_4_bits

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

    GivenTokenizer: TypeAlias = str | os.PathLike[str] | PreTrainedTokenizerBase | ProcessorMixin | None
else:  # the parser reads this one, and a config cannot hold an object
    GivenTokenizer = str | None

EXPORT_FILE = "litpolicy.json"
SENTENCEPIECE_FILE = "tokenizer.model"
_OUR_TEMPLATE = Path(__file__).parents[1] / "chat" / "chatml_tools.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    _PROCESSOR_TEMPLATE,
)


@dataclass(frozen=True)
class ModelSource:
    """A Hub id, a model folder or an earlier export."""

    named: Location  # what the user named: the adapter, or else the base
    weights: Location  # where the full weights are
    adapter_settings: Json | None  # of a PEFT adapter on top of them
    exported_by: str | None  # the algorithm, if it is one of our exports
    config: "PreTrainedConfig"
    tokenizer: "PreTrainedTokenizerBase"
    stop_token_ids: list[int]
    trust_remote_code: bool
    generation: Json  # how its makers would have it sample, which an export passes on
    processor_files: dict[str, bytes]  # of a multimodal model; as bytes, since loading them may need torchvision
    sentencepiece: bytes | None = None  # the tokenizer's own file, which transformers does not write again
    is_reward_model: bool = False  # one of our exports, which has no head to write text with
    is_quantised: bool = False  # whether the full weights are stored in 4 bits
    adapter_needs_4_bits: bool = False  # whether it is one of our exports, and was trained on such a base
    rounds_experts: bool = True  # whether 4 bits are for stacked experts too, as an adapter's were
    adapter_base: str | None = None  # the `base_fingerprint` that it was trained on, if it says
    grammar: Json | None = None  # if it is one of our exports, what its answers were held to
    unsaved_base: str | None = None  # the hash of a loaded model whose weights no files are known to hold
    _fingerprints: dict[str, str | None] = field(default_factory=dict, compare=False)  # which changed copies share

    @property
    def base(self) -> str:
        """The Hub id or the folder of the full weights."""
        return self.weights.name

    @property
    def base_fingerprint(self) -> str | None:
        """Identifies the full weights, as their files were when this was first asked for. It fetches them."""
        if self.base not in self._fingerprints:
            with loading(self.base):
                self._fingerprints[self.base] = stored_fingerprint(self.weights)
        return self._fingerprints[self.base]

    @property
    def adapter(self) -> str | None:
        """The Hub id or the folder of the adapter, if there is one."""
        return None if self.adapter_settings is None else self.named.name

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each Hub repository that is used."""
        return {place.name: place.commit for place in (self.named, self.weights) if place.commit}

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that the model takes, where it says."""
        config = self.config.get_text_config()
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len"))
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


@contextmanager
def quiet_bars() -> Iterator[None]:
    """Show transformers' bars for reading and writing weights only when that takes long."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda bar, arguments, options: bar(*arguments, **options | bar_options()))
    try:
        yield
    finally:
        set_tqdm_hook(before)


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Keep transformers from fetching kernels from the Hub, as it does on CUDA. They are remote code."""
    before = os.environ.get("USE_HUB_KERNELS")
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        yield
    finally:
        del os.environ["USE_HUB_KERNELS"]
        if before is not None:
            os.environ["USE_HUB_KERNELS"] = before


@contextmanager
def loading(name: str, key: str = "model.model_name_or_path") -> Iterator[None]:
    """Turn a library's failure to load something into the short error."""
    from safetensors import SafetensorError

    try:
        with quiet_bars(), without_hub_kernels():
            yield
    except UsageError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            hint = "It needs code of its own; if you trust that code, set model.trust_remote_code."
            raise UsageError(f"{key}: {name} cannot be loaded. {hint}") from error
        raise UsageError(
            f"{key}: {name} cannot be found or loaded ({brief(error, 160)}). Give a Hub id, a "
            "model folder or a run's export/; for a gated model, run `hf auth login`."
        ) from error


def find_source(
    name: str,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    chat_template: str | None = None,
    tokenizer: GivenTokenizer = None,
    warnings: Warnings | None = None,
) -> ModelSource:
    """Read a model's config, tokenizer and stop tokens."""
    from transformers import AutoConfig

    _check_name(name, revision)
    warnings = Warnings() if warnings is None else warnings
    with loading(name):
        named = locate(name, revision, warnings)
        export = named.json(EXPORT_FILE)
        if export is not None:
            upgrade("export", export, name)
        adapter = named.json("adapter_config.json")
        require(adapter is None or adapter.get("peft_type") == "LORA", f"{name} is an adapter, but not a LoRA one.")
    base = name if adapter is None else str(adapter.get("base_model_name_or_path"))
    with loading(base if adapter is None else f"{base}, the base of the adapter {name},"):
        weights = named if adapter is None else locate(base, adapter.get("revision"), warnings)
        config = AutoConfig.from_pretrained(weights.name, trust_remote_code=trust_remote_code, **weights.options)
        require_causal(config, base, trust_remote_code=trust_remote_code)
        if has_text_class(config) and getattr(config.get_text_config(), "tie_word_embeddings", False):
            config.tie_word_embeddings = True  # the whole class reads only this one, and would make up a head
        is_quantised = is_stored_in_4_bits(config, base)
        files = read_text_files(named, weights, config, tokenizer, chat_template, trust_remote_code, warnings)
        stated = named.json("generation_config.json") or weights.json("generation_config.json") or {}
        generation = _generation_settings(weights) | _generation_settings(named)
    stops = stop_token_ids(files.tokenizer.eos_token_id, stated.get("eos_token_id"))
    exported_by = None if export is None else export.get("algorithm")
    return ModelSource(
        named=named,
        weights=weights,
        adapter_settings=adapter,
        exported_by=exported_by,
        config=config,
        tokenizer=files.tokenizer,
        stop_token_ids=stops,
        trust_remote_code=trust_remote_code,
        generation=generation,
        processor_files=files.processor_files,
        sentencepiece=files.sentencepiece,
        is_reward_model="reward_format" in (export or {}),
        is_quantised=is_quantised,
        adapter_needs_4_bits=adapter is not None and "quantization" in (export or {}),
        rounds_experts=adapter is None or (export or {}).get("rounds_experts", True),
        adapter_base=(export or {}).get("base_fingerprint"),
        grammar=(export or {}).get("grammar"),
    )


def require_causal(config: "PreTrainedConfig", name: str, *, trust_remote_code: bool) -> None:
    """Refuse a kind of model that does not write text from left to right."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    require(
        type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_image_text_only(config) or trust_remote_code,
        f"model.model_name_or_path: {name} is a {config.model_type} model, which is not a causal language model.",
    )


class TextFiles(NamedTuple):
    """What turns text and pictures into a model's inputs. `ModelSource` describes each."""

    tokenizer: "PreTrainedTokenizerBase"
    processor_files: dict[str, bytes]
    sentencepiece: bytes | None


def read_text_files(
    named: Location,
    weights: Location,
    config: "PreTrainedConfig",
    given: GivenTokenizer,
    chat_template: str | None,
    trust_remote_code: bool,
    warnings: Warnings,
) -> TextFiles:
    """Read the tokenizer that is given, or else the model's own, and give it its chat template."""
    from transformers import AutoTokenizer

    def read(place: Location) -> "PreTrainedTokenizerBase":
        found: Any = AutoTokenizer.from_pretrained(place.name, trust_remote_code=trust_remote_code, **place.options)
        return cast("PreTrainedTokenizerBase", found)

    own = named if "tokenizer_config.json" in named.files else weights
    processor_files = _processor_files(weights) | _processor_files(named)
    pieces = named.file(SENTENCEPIECE_FILE) or weights.file(SENTENCEPIECE_FILE)
    if given is None:
        tokenizer = read(own)
        require(
            tokenizer.encode("a", add_special_tokens=False), f"model.model_name_or_path: {named.name} has no tokenizer."
        )
    elif isinstance(given, str | os.PathLike):
        with loading(os.fspath(given), "model.tokenizer"):
            _check_name(os.fspath(given), None, "model.tokenizer")
            place = locate(os.fspath(given), None, warnings)
            tokenizer, pieces = read(place), place.file(SENTENCEPIECE_FILE)
        require(tokenizer.encode("a", add_special_tokens=False), f"model.tokenizer: {given} has no tokenizer.")
    else:
        tokenizer, of_processor = _copy_of_tokenizer(given)
        processor_files = of_processor or processor_files
        file = Path(str(getattr(tokenizer, "vocab_file", "")))
        pieces = file if file.name == SENTENCEPIECE_FILE and file.is_file() else None
    room = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)
    if given is not None and len(tokenizer) > room:  # some models' own tokenizers have a spare token
        require(
            "tokenizer_config.json" in own.files and len(tokenizer) <= len(read(own)),
            f"model.tokenizer has {len(tokenizer):,} tokens, and the model has room for {room:,}. Call its "
            "resize_token_embeddings first.",
        )
    if not tokenizer.chat_template and _PROCESSOR_TEMPLATE in processor_files:
        tokenizer.chat_template = json.loads(processor_files[_PROCESSOR_TEMPLATE]).get("chat_template")
    if chat_template is not None or given is not None:
        processor_files.pop(_PROCESSOR_TEMPLATE, None)  # a processor would prefer it to the one that was trained
    if chat_template is not None:
        template = Path(chat_template).expanduser()
        if chat_template == _OUR_TEMPLATE.stem and not template.is_file():
            template = _OUR_TEMPLATE
        require(template.is_file(), f"model.chat_template: the file {chat_template} does not exist.")
        tokenizer.chat_template = template.read_text("utf-8-sig")
    return TextFiles(tokenizer, processor_files, None if pieces is None else pieces.read_bytes())


def _copy_of_tokenizer(given: Any) -> tuple["PreTrainedTokenizerBase", dict[str, bytes]]:
    """Copy a loaded tokenizer, or that of a processor, whose files are returned too."""
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    is_processor = isinstance(given, ProcessorMixin)
    tokenizer = copy.deepcopy(getattr(given, "tokenizer", None) if is_processor else given)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UsageError(f"model.tokenizer takes a tokenizer or a processor, not {type(given).__name__}.")
    if hasattr(tokenizer, "backend_tokenizer"):  # it remembers the arguments of its last call
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    if not is_processor:
        return tokenizer, {}
    tokenizer.chat_template = given.chat_template or tokenizer.chat_template
    with tempfile.TemporaryDirectory() as folder:
        given.save_pretrained(folder)
        return tokenizer, _processor_files(Location(folder, frozenset(os.listdir(folder))))


def _generation_settings(place: Location) -> Json:
    """Read a model's generation config. Old models keep those settings in their `config.json`."""
    from transformers import GenerationConfig

    settings = place.json("generation_config.json")
    if settings is None:
        settings = GenerationConfig.from_model_config(place.json("config.json") or {}).to_diff_dict()
    upgrade_generation_config(settings, place.json(EXPORT_FILE))
    settings.pop("_from_model_config", None)
    return settings


def _processor_files(place: Location) -> dict[str, bytes]:
    files = {name: place.file(name) for name in _PROCESSOR_FILES}
    return {name: file.read_bytes() for name, file in files.items() if file is not None}


def stop_token_ids(end_of_text: int | None, stated: int | list[int] | None) -> list[int]:
    """Join the tokenizer's end of text and the generation config's stop tokens, without repeats."""
    others = stated if isinstance(stated, list) else [stated]
    return [token for token in dict.fromkeys([end_of_text, *others]) if token is not None]


def _check_name(name: str, revision: str | None, key: str = "model.model_name_or_path") -> None:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        is_path = name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1
        require(not is_path, f"{key}: the folder {name} does not exist.")
        return
    require(
        not (folder / "export").is_dir() or (folder / "config.json").exists(),
        f"{key}: {folder} is a run's folder. Use {folder / 'export'}.",
    )
    require(revision is None, f"model.revision is for a model on the Hub, and {name} is a folder. Leave it out.")
