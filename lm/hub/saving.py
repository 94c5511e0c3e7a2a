"""Export a language model as a folder that transformers or peft loads."""

import copy
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.kernels.four_bits import is_quantised
from litpolicy.lm.pictures import card
from litpolicy.lm.pictures.processor import PictureProcessor
from litpolicy.lm.sampling.requests import Stops
from litpolicy.runtime.display.markup import block, code
from litpolicy.runtime.internals.transformers_internals import kept_in_fp32
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.formats import VERSIONS, write_json
from litpolicy.runtime.types import Json

from .loading import set_noise
from .location import WEIGHTS_INDEX, Location
from .lora import copy_on_host, is_adapter, merged
from .multimodal import has_text_class, is_image_text_only
from .source import EXPORT_FILE, SENTENCEPIECE_FILE, ModelSource, quiet_bars

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

ADAPTER_FILE = "adapter_model.safetensors"
UNDER_A_GRAMMAR = (
    "**This model was {use} under a grammar**, which is the key `grammar` of `{file}`. Its scores are those "
    "of answers held to that grammar. litpolicy applies it by itself. The code above does not, so its answers may be "
    "malformed: give the grammar to llguidance, or to a server with structured outputs."
)


def save_model(
    model: "PreTrainedModel",
    source: ModelSource,
    stops: Stops,
    folder: Path,
    *,
    algorithm: str,
    merge_lora: bool,
    dtype: torch.dtype = torch.float32,
    grammar: Json | None = None,
) -> None:
    """Write the weights or the adapter, the tokenizer, any processor, and the settings for generating."""
    if is_adapter(model) and merge_lora:
        # A copy, since the model is still to be tested; in fp32, since bf16 would round a small adapter away.
        model = merged(copy_on_host(model))
    save_weights(model, source, folder, dtype)
    if not is_adapter(model):
        _add_draft_layers(source, folder, dtype)
    write_json(folder / "generation_config.json", _generation_settings(source, stops))
    save_tokenizer(source.tokenizer, source, folder)
    # Stop strings stay out of the generation config: there they would break every `generate` without a tokenizer.
    facts: Json = {"algorithm": algorithm, "stop_strings": stops.strings, "max_new_tokens": stops.max_new_tokens}
    if any(map(is_quantised, model.modules())):
        facts |= {"quantization": "nf4", "rounds_experts": source.rounds_experts}
    if is_adapter(model):
        facts["base_fingerprint"] = source.base_fingerprint
    if grammar is not None:
        facts["grammar"] = grammar
    write_facts(folder, source, facts)


def save_tokenizer(tokenizer: "PreTrainedTokenizerBase", source: ModelSource, folder: Path) -> None:
    """Write a tokenizer and any processor's files, in a form that llama.cpp's converter reads too.

    That runs on transformers 4, which knows two settings only by their older names. Beside a SentencePiece model, it
    looks for the added tokens in the config alone.
    """
    tokenizer.save_pretrained(folder)
    with _editing(folder / "tokenizer_config.json") as settings:
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if source.sentencepiece is not None:
            (folder / SENTENCEPIECE_FILE).write_bytes(source.sentencepiece)
            added = tokenizer.added_tokens_decoder
            settings["added_tokens_decoder"] = {str(number): token.__getstate__() for number, token in added.items()}
    for name, content in source.processor_files.items():
        (folder / name).write_bytes(content)


@contextmanager
def _editing(file: Path) -> Iterator[Json]:
    """Yield the settings in a file that transformers has written, and write them back in its style."""
    settings = json.loads(file.read_text("utf-8"))
    yield settings
    file.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")


def write_facts(folder: Path, source: ModelSource, facts: Json) -> None:
    """Write the export's own file, with its version and the commits that it started from."""
    commits = {"hub_commits": source.commits} if source.commits else {}
    write_json(folder / EXPORT_FILE, {"format_version": VERSIONS["export"], **facts, **commits})


def base_name(source: ModelSource) -> str:
    """Name the base model without any path on this machine, since a card may be uploaded."""
    return Path(source.base).name if Path(source.base).is_absolute() else source.base


def rounded(
    weights: Mapping[str, Tensor], dtype: torch.dtype, is_kept: Callable[[str], object] = lambda name: False
) -> dict[str, Tensor]:
    """Round weights to an export's dtype, as copies on the host. Tied ones stay tied.

    Integers stay as they are, and so do the weights that `is_kept` names and those that are narrower than `dtype`.
    """
    copies: dict[object, Tensor] = {}
    result = dict(weights)
    too_large = []
    for name, weight in weights.items():
        if not weight.is_floating_point() or weight.itemsize < dtype.itemsize or weight.dtype == dtype or is_kept(name):
            continue
        place = weight.device, weight.data_ptr(), weight.shape
        if place not in copies:
            on_host = weight.detach().cpu()
            copies[place] = on_host.to(dtype)
            if (copies[place].isinf() & on_host.isfinite()).any():
                too_large.append(name)
        result[name] = copies[place]
    require(
        not too_large,
        f"export.dtype: {dtype_name(dtype)} cannot hold the values beyond ±{torch.finfo(dtype).max:,g} in "
        f"{listing(too_large, 3)}. Choose another dtype. The checkpoints are intact.",
    )
    return result


def dtype_name(dtype: torch.dtype | str) -> str:
    """Name a dtype as configs do."""
    return str(dtype).removeprefix("torch.")


def save_whole(model: "PreTrainedModel", folder: Path, dtype: torch.dtype) -> None:
    """Write a plain model in a dtype, which its config and those of its parts then state. The model stays as it is."""
    model.save_pretrained(folder, state_dict=rounded(model.state_dict(), dtype, kept_in_fp32(model, dtype)))
    with _editing(folder / "config.json") as stored:
        _state_dtype(stored, model.config, dtype_name(dtype))


def _state_dtype(stored: Json, config: "PreTrainedConfig", name: str) -> None:
    stored["dtype"] = name
    for key in config.sub_configs:
        if isinstance(stored.get(key), dict) and "dtype" in stored[key]:
            _state_dtype(stored[key], getattr(config, key), name)


def _save_adapter(model: "PreTrainedModel", folder: Path, dtype: torch.dtype) -> None:
    from safetensors.torch import load, save_file

    # The vocabulary never changes, so an adapter needs no copy of the embeddings.
    model.save_pretrained(folder, save_embedding_layers=False)
    if dtype != torch.float32:  # only PEFT knows which tensors belong to the adapter
        file = folder / ADAPTER_FILE
        save_file(rounded(load(file.read_bytes()), dtype), file, {"format": "pt"})


def save_weights(model: "PreTrainedModel", source: ModelSource, folder: Path, dtype: torch.dtype) -> None:
    """Write a model's config and weights, or an adapter's."""
    from transformers import GenerationConfig

    in_training = copy.deepcopy(model.config)
    own = model.generation_config
    save = _save_adapter if is_adapter(model) else save_whole
    try:
        set_noise(model.config, source.config)  # dropout is the next user's choice
        model.generation_config = GenerationConfig()  # transformers refuses to save some settings that it loads
        with warnings.catch_warnings(), quiet_bars():
            warnings.filterwarnings("ignore", ".*save_embedding_layers")
            save(model, folder, dtype)
    finally:
        set_noise(model.config, in_training)
        model.generation_config = own


def _add_draft_layers(source: ModelSource, folder: Path, dtype: torch.dtype) -> None:
    """Add the base's layers for multi-token prediction as a last shard, untrained.

    transformers drops them as it loads, but the config still names them, so converters and servers ask for them.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    export = Location(str(folder), frozenset(os.listdir(folder)))
    files = export.tensor_files()
    try:
        drafts = {name: tensor for name, tensor in _draft_layers(source).items() if name not in files}
    except (OSError, ValueError, SafetensorError, UsageError) as error:  # the trained weights matter more
        log.warning(f"Any layers for multi-token prediction in {source.base} are not exported: {brief(error)}")
        return
    if not drafts:
        return
    written = sorted(set(files.values()))
    shards = [f"model-{number + 1:05}-of-{len(written) + 1:05}.safetensors" for number in range(len(written) + 1)]
    for old, new in zip(written, shards, strict=False):
        (folder / old).rename(folder / new)
    save_file(rounded(drafts, dtype), folder / shards[-1], {"format": "pt"})
    places = {name: shards[written.index(file)] for name, file in files.items()} | dict.fromkeys(drafts, shards[-1])
    size = sum((folder / shard).stat().st_size for shard in shards)
    write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def _draft_layers(source: ModelSource) -> dict[str, Tensor]:
    """Read them. Qwen calls them `mtp`, while DeepSeek and GLM number them on from the last layer."""
    config = source.config.get_text_config()
    extra = range(getattr(config, "num_nextn_predict_layers", None) or 0)
    numbered = "".join(rf"|^model\.(?:language_model\.)?layers\.{config.num_hidden_layers + i}\." for i in extra)
    is_draft = re.compile(rf"^(?:model\.)?mtp[._]{numbered}").search
    base = source.weights
    return {name: base.tensor(name, file) for name, file in base.tensor_files().items() if is_draft(name)}


def _generation_settings(source: ModelSource, stops: Stops) -> Json:
    """Return the base's settings with our stop tokens. Special tokens that it does not name are the tokenizer's."""
    pad = source.tokenizer.pad_token_id
    defaults = {
        "bos_token_id": source.tokenizer.bos_token_id,
        "pad_token_id": next(iter(stops.token_ids), None) if pad is None else pad,
    }
    stated = {key: value for key, value in source.generation.items() if value is not None}
    return defaults | stated | {"eos_token_id": stops.token_ids or None}


def usage(
    source: ModelSource,
    stops: Stops,
    *,
    adapter: bool,
    in_4_bits: bool,
    chat: Json | None,
    prompt_format: str,
    grammar_use: str | None = None,
    pictures: PictureProcessor | None = None,
) -> str:
    """Write the model card's section on loading and prompting. It shows no row of the data.

    `chat` holds the variables of the chat template, and is None where prompts are plain strings. With `pictures`, the
    code shows the model a picture.
    """
    base = base_name(source)
    if pictures or is_image_text_only(source.config) or has_text_class(source.config):
        library, loader = "transformers", "AutoModelForImageTextToText"
    elif adapter:
        library, loader = "peft", "AutoPeftModelForCausalLM"
    else:
        library, loader = "transformers", "AutoModelForCausalLM"
    reader = "AutoProcessor" if pictures else "AutoTokenizer"
    imports = [f"from transformers import {reader}, GenerationConfig", f"from {library} import {loader}"]
    quantising = ""
    if adapter and in_4_bits and not source.is_quantised:  # the adapter has learnt to make up for that rounding
        imports.append("from transformers import BitsAndBytesConfig")
        settings = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'
        quantising = f", quantization_config=BitsAndBytesConfig({settings})"
    encode = 'tokenizer(prompt, return_tensors="pt")'
    if chat is not None:
        options = 'add_generation_prompt=True, return_dict=True, return_tensors="pt"'
        variables = f", **{chat!r}" if chat else ""
        encode = f"tokenizer.apply_chat_template(messages, {options}{variables})"
    strings = f", stop_strings={stops.strings!r}, tokenizer=tokenizer" if stops.strings else ""
    lines = [
        *([card.IMPORT] if pictures else []),
        *imports,
        "",
        *(card.LOADING if pictures else ['tokenizer = AutoTokenizer.from_pretrained("export")']),
        f'model = {loader}.from_pretrained("export"{quantising})',
        'model.generation_config = GenerationConfig.from_pretrained("export")  # it has the stop tokens',
        *(card.encoding_lines(pictures, chat) if pictures else [f"inputs = {encode}"]),
        f"output = model.generate(**inputs, max_new_tokens={stops.max_new_tokens}{strings})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n\n".join(
        [
            f"{'A LoRA adapter for' if adapter else 'Fine-tuned from'} {code(base)}. `export` is this folder."
            + (f" {card.GIVEN}." if pictures else ""),
            block("\n".join(lines), "python"),
            "The run's greedy answers are those of `do_sample=False`, without any penalty in the generation config.",
            *([UNDER_A_GRAMMAR.format(use=grammar_use, file=EXPORT_FILE)] if grammar_use else []),
            f"The prompt, as the model sees it{', without its pictures' if pictures else ''}:",
            block(prompt_format),
        ]
    )
