"""Read and write reward models in the form that transformers loads as a sequence classifier.

For most models that take pictures it has no such class. Those are stored whole, with the head in a file beside them.
"""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from litpolicy.errors import require
from litpolicy.lm.pictures import card
from litpolicy.lm.pictures.processor import PictureProcessor
from litpolicy.runtime.display.markup import block, code

from .loading import set_noise
from .location import Location
from .lora import copy_on_host, is_adapter, merged
from .reward_format import RewardFormat, pad_token_id
from .saving import base_name, save_tokenizer, save_weights, save_whole, write_facts
from .source import ModelSource, loading, quiet_bars

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

HEAD = "score.weight"
HEAD_FILE = "score_head.safetensors"


def has_head_beside(config: "PreTrainedConfig") -> bool:
    """Whether a model takes pictures, and transformers has no sequence classifier for it."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    kind = type(config)
    return kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def require_exportable(source: ModelSource) -> None:
    """Refuse a model whose export as a reward model nothing could load."""
    if not has_head_beside(source.config):
        empty_classifier(source.config, source)


def read_head(place: Location) -> Tensor | None:
    """Read a head that is one matrix, from its own file or from among the weights: (labels, width)."""
    files = {HEAD: HEAD_FILE} if HEAD_FILE in place.files else place.tensor_files()
    return place.tensor(HEAD, files[HEAD]) if HEAD in files and "score.bias" not in files else None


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
    is_classifier = source.config.num_labels == 1 and any(kind.endswith("ForSequenceClassification") for kind in kinds)
    if not is_classifier and not source.is_reward_model:
        return None
    with loading(source.base):
        head = read_head(source.weights)
    require(
        head is not None, f"model.model_name_or_path: the classifier {source.base} must have {HEAD} in safetensors."
    )
    return head


def save_classifier(
    model: "PreTrainedModel",
    head: Tensor,
    source: ModelSource,
    form: RewardFormat,
    folder: Path,
    algorithm: str,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write a whole classifier. An adapter is merged, since transformers would give its base two outputs."""
    from safetensors.torch import save_file

    if is_adapter(model):
        model = merged(copy_on_host(model))
    if has_head_beside(model.config):
        save_weights(model, source, folder, dtype)
        save_file({HEAD: head.detach().cpu()}, folder / HEAD_FILE, {"format": "pt"})
    else:
        _save_as_classifier(model, head, source, folder, dtype)
    tokenizer = copy.deepcopy(source.tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    save_tokenizer(tokenizer, source, folder)
    write_facts(folder, source, {"algorithm": algorithm, "reward_format": asdict(form)})


def _save_as_classifier(
    model: "PreTrainedModel", head: Tensor, source: ModelSource, folder: Path, dtype: torch.dtype
) -> None:
    classifier = empty_classifier(model.config, source)
    setattr(classifier, classifier.base_model_prefix, model.base_model)
    classifier.get_submodule("score").weight = nn.Parameter(head.detach().clone())
    set_noise(classifier.config, source.config)
    with quiet_bars():
        save_whole(classifier, folder, dtype)


def classifier_usage(source: ModelSource, form: RewardFormat, pictures: PictureProcessor | None = None) -> str:
    """Write the model card's section on scoring a text. With `pictures`, the text follows a picture."""
    if pictures is None:
        given, encoding = _text_encoding(form)
    else:
        given = f"{card.GIVEN}. `answer` is what is scored"
        chat = None if form.prompts == "text" else form.chat_template_kwargs
        encoding = card.encoding_lines(pictures, chat, with_answer=True)
    loader = "AutoModelForSequenceClassification"
    scoring = ["print(model(**inputs).logits.item())"]
    if has_head_beside(source.config):
        loader = "AutoModelForImageTextToText"
        scoring = [
            'last = (inputs["input_ids"][0] != tokenizer.pad_token_id).nonzero().max()',
            "state = model.base_model(**inputs).last_hidden_state[0, last]",
            f'print((load_file("export/{HEAD_FILE}")["{HEAD}"] @ state.float()).item())',
        ]
    lines = [
        *([card.IMPORT] if pictures else []),
        *(["from safetensors.torch import load_file"] if has_head_beside(source.config) else []),
        f"from transformers import {loader}, {'AutoProcessor' if pictures else 'AutoTokenizer'}",
        "",
        *(card.LOADING if pictures else ['tokenizer = AutoTokenizer.from_pretrained("export")']),
        f'model = {loader}.from_pretrained("export")',
        *encoding,
        *scoring,
    ]
    return "\n\n".join(
        [
            f"A reward model, fine-tuned from {code(base_name(source))}. `export` is this folder, and {given}.",
            block("\n".join(lines), "python"),
            "A higher score is better. Only differences between answers to one prompt have a meaning.",
            "To train a policy against it, give this folder as `model.rewards`.",
        ]
    )


def _text_encoding(form: RewardFormat) -> tuple[str, list[str]]:
    """Return what the card's code is given, and its lines that make `inputs` of that."""
    if form.prompts == "text":
        encode = 'tokenizer(prompt + answer + tokenizer.eos_token, return_tensors="pt")'
        return "`prompt` and `answer` are strings", [f"inputs = {encode}"]
    variables = f", **{form.chat_template_kwargs!r}" if form.chat_template_kwargs else ""
    encode = f'tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt"{variables})'
    return "`messages` is a conversation that ends with the answer", [f"inputs = {encode}"]
