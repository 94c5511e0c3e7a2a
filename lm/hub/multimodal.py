"""Models that also take images or sound. Each is loaded whole, with its towers.

For some, such as Qwen3.5, transformers' causal class is the text model alone. That text class has other names for the
same weights, and adapters and checkpoints that were made with it are read by renaming them.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from litpolicy.lm.pictures.towers import towers, unwrapped, within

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


def has_text_class(config: "PreTrainedConfig") -> bool:
    """Whether transformers' causal class for a model is only its text part."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return all(type(config) in one for one in mappings) and len({one[type(config)] for one in mappings}) > 1


def auto_class(config: "PreTrainedConfig") -> Any:
    """Return the class of transformers that loads a whole model for writing text."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if is_image_text_only(config) or has_text_class(config) else AutoModelForCausalLM


def text_class_paths(model: "PreTrainedModel") -> dict[str, str]:
    """Map the text class's path of each part of the text model to its path in the whole model, where they differ."""
    if not towers(model):
        return {}
    paths = {module: name for name, module in model.named_modules()}
    decoder = model.get_decoder()
    head = model.get_output_embeddings()
    prefix = "" if head in decoder.children() else "model."  # Llama 4's decoder is the text class itself
    found = {prefix + name: paths[part] for name, part in decoder.named_children()} | {"lm_head": paths[head]}
    return {theirs: ours for theirs, ours in found.items() if theirs not in paths.values()}


def moved(name: str, paths: Mapping[str, str]) -> str:
    """Replace the path that a name begins with, if it is among these."""
    return next((new + name.removeprefix(old) for old, new in paths.items() if f"{name}.".startswith(f"{old}.")), name)


def names_as_stored(model: "PreTrainedModel", names: Iterable[str], stored: Collection[str]) -> dict[str, str]:
    """Map each weight's name to the one that a file has for it, which is the text class's if that wrote the file."""
    found = {name: name for name in names}
    if all(name in stored for name in found):
        return found
    for theirs, ours in text_class_paths(unwrapped(model)).items():
        for name in within([ours], found):
            other = f".{name}".replace(f".{ours}.", f".{theirs}.", 1)[1:]
            found[name] = other if other in stored else name
    return found
