"""Tiny random models that take pictures, with real processors and templates of their families' kinds."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from support.lm.multimodal import SHAPES
from support.models import VOCABULARY, tokenizer

FAMILIES = ("idefics3", "llava", "gemma3", "qwen2_5_vl", "qwen3_5")  # the first is SmolVLM's
SLOW_FAMILIES = ("qwen3_vl", "llava_next")
_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {**SHAPES["llava"]["vision_config"], "image_size": 16, "initializer_range": 0.2}
_QWEN_TOWER = {**SHAPES["qwen3_5"]["vision_config"], "patch_size": 4, "initializer_range": 0.2}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_IMAGES = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "merge_size": 2,
    "size": {"shortest_edge": 64, "longest_edge": 4096},
}
_CLIP = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
_LLAVA = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_LLAMA = SHAPES["llava"]["text_config"]
_THREE_D = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}


def _qwen(processor, text, tower):
    shape = {"text_config": {**text, "rope_parameters": _THREE_D}, "vision_config": {**_QWEN_TOWER, **tower}}
    return shape, _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", processor, {}, _QWEN_IMAGES


# The config, the special tokens, what the template writes, and the processor's class, settings and image settings.
_PARTS = {
    "idefics3": (
        {"text_config": _LLAMA, "vision_config": _TOWER, "scale_factor": 2, "pad_token_id": 0},
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "end_token": "<end_of_utterance>"},
        "<image>",
        "Idefics3Processor",
        {"image_seq_len": 4},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    ),
    "llava": (
        {"text_config": _LLAMA, "vision_config": _TOWER, "vision_feature_layer": -1},
        {"image_token": "<image>"},
        "<image>\n",
        "LlavaProcessor",
        _LLAVA,
        {"image_processor_type": "CLIPImageProcessor", **_CLIP},
    ),
    "llava_next": (
        {
            "text_config": _LLAMA,
            "vision_config": _TOWER,
            "vision_feature_layer": -1,
            "image_grid_pinpoints": [[16, 32]],
        },
        {"image_token": "<image>"},
        "<image>\n",
        "LlavaNextProcessor",
        _LLAVA,
        {"image_processor_type": "LlavaNextImageProcessor", **_CLIP, "image_grid_pinpoints": [[16, 32]]},
    ),
    "gemma3": (
        {**SHAPES["gemma3"], "vision_config": _TOWER},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        "Gemma3Processor",
        {"image_seq_length": 4},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
    ),
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor", SHAPES["qwen2_5_vl"]["text_config"], {"window_size": 16}),
    "qwen3_5": _qwen("Qwen3VLProcessor", SHAPES["qwen3_5"]["text_config"], {}),
    "qwen3_vl": _qwen("Qwen3VLProcessor", SHAPES["qwen2_5_vl"]["text_config"], {"deepstack_visual_indexes": [0]}),
}


def save_picture_model(family="idefics3", folder="model", head_size=8):
    shape, tokens, place, processor, settings, images = json.loads(json.dumps(_PARTS[family]))
    words = tokenizer(_TEMPLATE.replace("PLACE", "{{ " + json.dumps(place) + " }}"))
    words.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    words.save_pretrained(folder)
    stored = Path(folder, "tokenizer_config.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | tokens))
    text = shape["text_config"]
    text |= {"vocab_size": VOCABULARY + 8, "head_dim": head_size, "hidden_size": 4 * head_size}
    if "rope_parameters" in text:
        text["rope_parameters"]["mrope_section"] = [head_size // 4, head_size // 8, head_size // 8]
        shape["vision_config"]["out_hidden_size"] = text["hidden_size"]
    config = transformers.AutoConfig.for_model(family, **shape)
    for name, token in tokens.items():
        if hasattr(config, f"{name}_id"):
            setattr(config, f"{name}_id", words.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "projector" in name or "connector" in name or "merger" in name:  # Gemma's starts at zero
            torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(folder)
    Path(folder, "processor_config.json").write_text(json.dumps({"processor_class": processor, **settings}))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(images))
    return str(folder)


def noise(seed, size=(24, 16)):
    """A picture of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def picture_rows(count=24, folder="pictures"):
    """Rows in TRL's layout with one, no or two pictures of unlike sizes, whose files are written to a folder."""
    Path(folder).mkdir(exist_ok=True)
    rows = []
    for number in range(count):
        files = [f"{folder}/{number}-{place}.png" for place in range((1, 1, 0, 2)[number % 4])]
        for place, file in enumerate(files):
            noise(10 * number + place, (24, 16 + 8 * (number % 3))).save(file)
        parts = [*({"type": "image"} for _ in files), {"type": "text", "text": f"is {number} even?"}]
        prompt = [{"role": "user", "content": parts}]
        answer = [{"role": "assistant", "content": "no" if number % 2 else "yes it is"}]
        rows.append({"prompt": prompt, "completion": answer, "images": files})
    return rows
