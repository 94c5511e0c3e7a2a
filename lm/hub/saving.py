"""Export a language model as a folder that transformers or peft loads."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from litpolicy.lm.kernels.four_bits import is_quantised
from litpolicy.lm.sampling.requests import Stops
from litpolicy.runtime.display.markup import block, code
from litpolicy.runtime.storage.formats import VERSIONS, write_json
from litpolicy.runtime.types import Json

from .loading import noise_settings, with_towers
from .lora import copy_on_host, is_adapter, merged
from .multimodal import is_image_text_only, lacks_its_towers
from .source import EXPORT_FILE, ModelSource, quiet_bars

if TYPE_CHECKING:
    from transformers import PreTrainedModel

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
    grammar: Json | None = None,
) -> None:
    """Write the weights or the adapter, the tokenizer, any processor, and the settings for generating."""
    if is_adapter(model) and merge_lora:
        # A copy, since the model is still to be tested; in fp32, since bf16 would round a small adapter away.
        model = merged(copy_on_host(model))
    if not is_adapter(model) and lacks_its_towers(model, source.config):
        model = with_towers(model, source)
    _save_weights(model, source, folder)
    write_json(folder / "generation_config.json", _generation_settings(source, stops))
    source.tokenizer.save_pretrained(folder)
    for name, content in source.processor_files.items():
        (folder / name).write_bytes(content)
    # Stop strings stay out of the generation config: there they would break every `generate` without a tokenizer.
    facts: Json = {"algorithm": algorithm, "stop_strings": stops.strings, "max_new_tokens": stops.max_new_tokens}
    if any(map(is_quantised, model.modules())):
        facts["quantization"] = "nf4"
    if is_adapter(model):
        facts["base_fingerprint"] = source.base_fingerprint
    if grammar is not None:
        facts["grammar"] = grammar
    write_facts(folder, source, facts)


def write_facts(folder: Path, source: ModelSource, facts: Json) -> None:
    """Write the export's own file, with its version and the commits that it started from."""
    commits = {"hub_commits": source.commits} if source.commits else {}
    write_json(folder / EXPORT_FILE, {"format_version": VERSIONS["export"], **facts, **commits})


def base_name(source: ModelSource) -> str:
    """Name the base model without any path on this machine, since a card may be uploaded."""
    return Path(source.base).name if Path(source.base).is_absolute() else source.base


def _save_weights(model: "PreTrainedModel", source: ModelSource, folder: Path) -> None:
    from transformers import GenerationConfig

    config = model.config.get_text_config()
    in_training = noise_settings(config)
    own = model.generation_config
    # The vocabulary never changes, so an adapter needs no copy of the embeddings.
    options: Json = {"save_embedding_layers": False} if is_adapter(model) else {}
    try:
        config.update(noise_settings(source.config.get_text_config()))  # dropout is the next user's choice
        model.generation_config = GenerationConfig()  # transformers refuses to save some settings that it loads
        with warnings.catch_warnings(), quiet_bars():
            warnings.filterwarnings("ignore", ".*save_embedding_layers")
            model.save_pretrained(folder, **options)
    finally:
        config.update(in_training)
        model.generation_config = own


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
) -> str:
    """Write the model card's section on loading and prompting. It shows no row of the data.

    `chat` holds the variables of the chat template, and is None where prompts are plain strings.
    """
    base = base_name(source)
    if is_image_text_only(source.config):
        library, loader = "transformers", "AutoModelForImageTextToText"
    elif adapter:
        library, loader = "peft", "AutoPeftModelForCausalLM"
    else:
        library, loader = "transformers", "AutoModelForCausalLM"
    imports = ["from transformers import AutoTokenizer, GenerationConfig", f"from {library} import {loader}"]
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
        *imports,
        "",
        'tokenizer = AutoTokenizer.from_pretrained("export")',
        f'model = {loader}.from_pretrained("export"{quantising})',
        'model.generation_config = GenerationConfig.from_pretrained("export")  # it has the stop tokens',
        f"inputs = {encode}",
        f"output = model.generate(**inputs, max_new_tokens={stops.max_new_tokens}{strings})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n\n".join(
        [
            f"{'A LoRA adapter for' if adapter else 'Fine-tuned from'} {code(base)}. `export` is this folder.",
            block("\n".join(lines), "python"),
            "The run's greedy answers are those of `do_sample=False`, without any penalty in the generation config.",
            *([UNDER_A_GRAMMAR.format(use=grammar_use, file=EXPORT_FILE)] if grammar_use else []),
            "The prompt, as the model sees it:",
            block(prompt_format),
        ]
    )
