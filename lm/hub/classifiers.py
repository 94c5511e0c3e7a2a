"""Read and write reward models in the form that transformers loads as a sequence classifier."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from litpolicy.errors import require
from litpolicy.runtime.display.markup import block, code

from .loading import set_noise
from .lora import copy_on_host, is_adapter, merged
from .reward_format import RewardFormat, pad_token_id
from .saving import base_name, copy_small_files, write_facts
from .source import ModelSource, loading, quiet_bars

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

HEAD = "score.weight"


def empty_classifier(config: "PreTrainedConfig", source: ModelSource) -> "PreTrainedModel":
    """Make a model's classifier on the meta device, or refuse a model that has none of the usual form."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

    refusal = (
        f"model.model_name_or_path: transformers has no sequence classifier with a plain head for {config.model_type} "
        "models, so nothing could load this reward model. Choose another family, such as Llama or Qwen."
    )
    require(type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, refusal)
    config = copy.deepcopy(config)
    config.num_labels = 1
    config.pad_token_id = config.get_text_config().pad_token_id = pad_token_id(source.tokenizer)
    with loading(source.base), torch.device("meta"):
        classifier: PreTrainedModel = AutoModelForSequenceClassification.from_config(config)
    head = getattr(classifier, "score", None)
    require(isinstance(head, nn.Linear) and head.bias is None, refusal)
    return classifier


def stored_head(source: ModelSource) -> Tensor | None:
    """Read the head of a model that is a classifier with one output already."""
    kinds = source.config.architectures or ()
    if source.config.num_labels != 1 or not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        return None
    with loading(source.base):
        file = source.weights.tensor_files().get(HEAD, "")
        require(file, f"model.model_name_or_path: the classifier {source.base} must have {HEAD} in safetensors.")
        return source.weights.tensor(HEAD, file)


def save_classifier(
    model: "PreTrainedModel", head: Tensor, source: ModelSource, form: RewardFormat, folder: Path, algorithm: str
) -> None:
    """Write a whole classifier. An adapter is merged, since transformers would give its base two outputs."""
    if is_adapter(model):
        model = merged(copy_on_host(model))
    classifier = empty_classifier(model.config, source)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    classifier.get_submodule("score").weight = nn.Parameter(head.detach().clone())
    set_noise(classifier.config, source.config)
    with quiet_bars():
        classifier.save_pretrained(folder)
    tokenizer = copy.deepcopy(source.tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    copy_small_files(source, folder)
    write_facts(folder, source, {"algorithm": algorithm, "reward_format": asdict(form)})


def classifier_usage(source: ModelSource, form: RewardFormat) -> str:
    """Write the model card's section on scoring a text."""
    encode = 'tokenizer(prompt + answer + tokenizer.eos_token, return_tensors="pt")'
    given = "`prompt` and `answer` are strings"
    if form.prompts != "text":
        variables = f", **{form.chat_template_kwargs!r}" if form.chat_template_kwargs else ""
        encode = f'tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt"{variables})'
        given = "`messages` is a conversation that ends with the answer"
    lines = [
        "from transformers import AutoModelForSequenceClassification, AutoTokenizer",
        "",
        'tokenizer = AutoTokenizer.from_pretrained("export")',
        'model = AutoModelForSequenceClassification.from_pretrained("export")',
        f"inputs = {encode}",
        "print(model(**inputs).logits.item())",
    ]
    return "\n\n".join(
        [
            f"A reward model, fine-tuned from {code(base_name(source))}. `export` is this folder, and {given}.",
            block("\n".join(lines), "python"),
            "A higher score is better. Only differences between answers to one prompt have a meaning.",
            "To train a policy against it, give this folder as `model.rewards`.",
        ]
    )
