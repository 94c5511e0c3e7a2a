"""Export a language model as a folder that transformers or peft loads."""

import copy
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from litpolicy.lm.sampling.requests import Stops
from litpolicy.runtime.formats import VERSIONS, write_json
from litpolicy.runtime.markup import block, code
from litpolicy.runtime.types import Json

from .loading import noise_settings
from .lora import is_adapter, merged
from .source import EXPORT_FILE, Source, quiet_bars

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def save_model(
    model: "PreTrainedModel", source: Source, stops: Stops, folder: Path, *, algorithm: str, merge_lora: bool
) -> None:
    """Write the weights or the adapter, the tokenizer, and settings that decode as the evaluation did."""
    from transformers import GenerationConfig

    if is_adapter(model) and merge_lora:
        # A copy, since the model is still to be tested; in fp32, since bf16 would round a small adapter away.
        model = merged(_copy_on_host(model))
    config = model.config.get_text_config()
    in_training = noise_settings(config)
    pad = source.tokenizer.pad_token_id
    generation = GenerationConfig(
        bos_token_id=source.tokenizer.bos_token_id,
        eos_token_id=stops.token_ids or None,
        pad_token_id=next(iter(stops.token_ids), None) if pad is None else pad,
        max_new_tokens=stops.max_new_tokens,
    )
    try:
        config.update(noise_settings(source.config.get_text_config()))  # dropout is the next user's choice
        with warnings.catch_warnings(), quiet_bars():
            warnings.filterwarnings("ignore", ".*save_embedding_layers")
            # The vocabulary never changes, so an adapter needs no copy of the embeddings.
            options: Json = {"save_embedding_layers": False} if is_adapter(model) else {}
            model.save_pretrained(folder, **options)
    finally:
        config.update(in_training)
    generation.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)
    # Stop strings stay out of the generation config: there they would break every `generate` without a tokenizer.
    facts = {"format_version": VERSIONS["export"], "algorithm": algorithm, "stop_strings": stops.strings}
    if source.commits:
        facts["hub_commits"] = source.commits
    write_json(folder / EXPORT_FILE, facts)


def _copy_on_host(model: torch.nn.Module) -> torch.nn.Module:
    """Copy a model to the host in fp32, weight by weight, since a GPU may have no room for a second model."""
    copies = {
        id(weight): torch.nn.Parameter(weight.detach().to("cpu", torch.float32, copy=True), weight.requires_grad)
        for weight in model.parameters()
    }
    on_host: torch.nn.Module = copy.deepcopy(model, copies)
    return on_host.to("cpu", torch.float32)


def usage(base: str, stops: Stops, *, adapter: bool, chat: bool, prompt_format: str) -> str:
    """Write the model card's section on loading and prompting. It shows no row of the data."""
    base = Path(base).name if Path(base).is_absolute() else base  # the card may be uploaded
    loader = "AutoPeftModelForCausalLM" if adapter else "AutoModelForCausalLM"
    imports = [
        "from transformers import AutoTokenizer, GenerationConfig",
        f"from {'peft' if adapter else 'transformers'} import {loader}",
    ]
    encode = (
        'tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")'
        if chat
        else 'tokenizer(prompt, return_tensors="pt")'
    )
    strings = f", stop_strings={stops.strings!r}, tokenizer=tokenizer" if stops.strings else ""
    lines = [
        *imports,
        "",
        f'model, tokenizer = {loader}.from_pretrained("export"), AutoTokenizer.from_pretrained("export")',
        'model.generation_config = GenerationConfig.from_pretrained("export")',
        f"inputs = {encode}",
        f"output = model.generate(**inputs{strings})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n\n".join(
        [
            f"{'A LoRA adapter for' if adapter else 'Fine-tuned from'} {code(base)}. `export` is this folder.",
            block("\n".join(lines), "python"),
            "The prompt, as the model sees it:",
            block(prompt_format),
        ]
    )
