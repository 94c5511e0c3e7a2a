"""Tiny random models that take images or sound as well as text, saved with their processors' files."""

import json
from pathlib import Path

import torch
import transformers

from support.models import CHATML, VOCABULARY, tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURES = {**_TOWER, "image_size": 8, "patch_size": 4}
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "vocab_size": VOCABULARY,
    "bos_token_id": 3,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4, "global_head_dim": 8}
_QWEN_PICTURES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TEXT = {**_TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
SHAPES = {
    "gemma3": {"text_config": {**_TEXT, **_WINDOWS}, "vision_config": _PICTURES, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": {**_TEXT, **_WINDOWS, **_PER_LAYER},
        "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
    },
    "mistral3": {"text_config": {**_TEXT, "model_type": "mistral"}, "vision_config": {**_PICTURES, "head_dim": 8}},
    "llava": {"text_config": {**_TEXT, "model_type": "llama"}, "vision_config": _PICTURES},
    "llama4": {
        "text_config": {**_TEXT, "intermediate_size_mlp": 48, "num_local_experts": 2},
        "vision_config": {**_PICTURES, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "paligemma": {"text_config": {**_TEXT, "model_type": "gemma"}, "vision_config": _PICTURES},
    "qwen2_5_vl": {"text_config": _QWEN_TEXT, "vision_config": _QWEN_PICTURES},
    "qwen3_5": {  # of which transformers loads only the text part as a causal model
        "text_config": {
            **_TEXT,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        "vision_config": {**_QWEN_PICTURES, "num_position_embeddings": 16},
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SHAPES["qwen3_5_moe"] = SHAPES["qwen3_5"] | {"text_config": SHAPES["qwen3_5"]["text_config"] | _EXPERTS}
PROCESSOR = {
    "processor_config.json": {"processor_class": "LlavaProcessor", "patch_size": 4},
    "preprocessor_config.json": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 8}},
}


def save_multimodal(family, folder="model", template=CHATML):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SHAPES[family])))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    for name, settings in PROCESSOR.items():
        Path(folder, name).write_text(json.dumps(settings))
    return str(folder)
