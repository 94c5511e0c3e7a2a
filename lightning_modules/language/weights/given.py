"""What an algorithm takes from Python beside names and settings: a loaded model, a tokenizer and a `LoraConfig`."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from litpolicy.errors import require
from litpolicy.lm.hub.fingerprints import weights_fingerprint
from litpolicy.lm.hub.source import GivenTokenizer
from litpolicy.lm.hub.unsaved.loaded import BY_NAME, LoadedModel, is_label, label
from litpolicy.lm.hub.unsaved.lora_config import plain_lora, require_usable
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.types import Json

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from transformers import PreTrainedModel

    ModelOrName: TypeAlias = str | os.PathLike[str] | PreTrainedModel | PeftModel
    GivenLora: TypeAlias = Json | LoraConfig | None
else:  # the parser reads these, and a config cannot hold an object
    ModelOrName = str
    GivenLora = Json | None


def with_given(
    settings: ModelSettings, model: ModelOrName, tokenizer: GivenTokenizer, lora: GivenLora, task_type: str
) -> ModelSettings:
    """Complete a model's settings with the arguments that may be objects. `task_type` is as in `plain_lora`."""
    for key, name in (("model_name_or_path", model), ("tokenizer", tokenizer)):
        require(
            not (isinstance(name, str) and is_label(name)),
            f"The checkpoint's run was given {name}, which no checkpoint holds. Give it again, as {key}=.",
        )
    settings = replace(settings, tokenizer=tokenizer, lora=plain_lora(lora, task_type=task_type))
    if isinstance(model, str | os.PathLike):
        return replace(settings, name_or_path=os.fspath(model))
    loaded = LoadedModel(model)
    require(settings.revision is None, "model.revision has no effect on a loaded model. Leave it out.")
    require(settings.quantization is None, f"Weights are put into 4 bits as they are read. {BY_NAME}.")
    require(
        loaded.lora is None or settings.lora in (None, loaded.lora),
        "The PeftModel has an adapter of its own, which goes on training. Leave out model.lora, or give what "
        "merge_and_unload returns to start a new one on top.",
    )
    return replace(
        settings,
        name_or_path=loaded.label,
        loaded=loaded,
        lora=loaded.lora or settings.lora,
        gradient_checkpointing=settings.gradient_checkpointing or loaded.checkpoints_gradients,
    )


def stored_arguments(settings: ModelSettings) -> Json:
    """Return those arguments as checkpoints and the report hold them, without any object."""
    tokenizer = settings.tokenizer
    if tokenizer is not None:
        tokenizer = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else label(tokenizer)
    return {"model_name_or_path": settings.name_or_path, "tokenizer": tokenizer, "lora": settings.lora}


def check_new_adapter(lm: LanguageModel, task_type: str) -> None:
    """Refuse to begin training an adapter whose settings are not honoured. A stored run that has such still opens."""
    settings = lm.settings
    is_given = lm.source.adapter is not None or (settings.loaded is not None and settings.loaded.lora is not None)
    if settings.lora is not None and not is_given:
        require_usable(settings.lora, task_type)


def check_loaded(lm: LanguageModel, processes: int) -> None:
    """Once a loaded model has been copied, require the same one in every process, and warn if it has no files."""
    if lm.settings.loaded is None:
        return
    own = lm.source.unsaved_base, weights_fingerprint(lm.network, new_adapter=False)
    require(
        all(other == own for other in all_gather(own, processes)),
        "The processes were given models with different weights. Call seed_everything before making the model.",
    )
    if lm.must_be_merged:
        lm.warnings.add(
            "No folder or Hub id is known to hold the loaded model's weights as they are now, so an export has the "
            "adapter merged into them. To export the adapter alone, save the model and load it again first."
        )
