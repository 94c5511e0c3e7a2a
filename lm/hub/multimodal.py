"""Models that also take images or sound. Only their text part is trained; the other parts are called towers."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def is_image_text_only(config: "PreTrainedConfig") -> bool:
    """Whether transformers has no causal class for a model, but an image-text class that is causal on text alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    text = config.get_text_config()
    has_image_positions = "mrope_section" in (getattr(text, "rope_parameters", None) or {})  # as in Qwen's
    model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return (
        model_class.main_input_name == "input_ids"
        and (type(text) in MODEL_FOR_CAUSAL_LM_MAPPING or has_image_positions)
        and not config.is_encoder_decoder
        and not getattr(text, "use_bidirectional_attention", False)
    )


def auto_class(config: "PreTrainedConfig") -> Any:
    """Return the class of transformers that loads a model for writing text."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if is_image_text_only(config) else AutoModelForCausalLM


def towers(model: "PreTrainedModel") -> list[str]:
    """Name the largest parts of a model that text never passes through, such as an image encoder and its projector."""
    if model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    text_parts = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}

    def outside(module: torch.nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if text_parts.isdisjoint(child.modules()):
                yield prefix + name
            elif child not in text_parts:
                yield from outside(child, f"{prefix}{name}.")

    return [] if decoder is model else list(outside(model, ""))


def tower_weights(model: "PreTrainedModel", names: Iterable[str]) -> set[str]:
    """Pick the names that belong to a model's towers, whatever wrappers have put before them."""
    unwrap = getattr(model, "get_base_model", None)
    parts = towers(model if unwrap is None else unwrap())
    return {name for name in names if any(f".{part}." in f".{name}" for part in parts)}


def lacks_its_towers(model: "PreTrainedModel", config: "PreTrainedConfig") -> bool:
    """Whether transformers has loaded only the text part of the checkpoint with this config, as it does for Qwen3.5."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(model.config) is not type(config)


def put_text_part(whole: "PreTrainedModel", text: "PreTrainedModel") -> None:
    """Give a whole model, on the host, the weights of a text part that was trained by itself."""
    decoder = next(module for module in whole.modules() if type(module) is type(text.base_model))
    for target, trained in ((decoder, text.base_model), (whole.get_output_embeddings(), text.get_output_embeddings())):
        target.load_state_dict({name: weight.cpu() for name, weight in trained.state_dict().items()}, assign=True)
    if text.get_output_embeddings().weight is text.get_input_embeddings().weight:
        whole.get_output_embeddings().weight = whole.get_input_embeddings().weight
    else:
        whole.config.tie_word_embeddings = False
        whole.config.get_text_config().tie_word_embeddings = False
    whole.float()
