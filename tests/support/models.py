"""Tiny random language models, with a tokenizer trained on the spot."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = ["the answer is yes, the answer is no\n\nuser assistant system thought action direction state signals"] * 9
VOCABULARY = 336

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
FAST = {
    "llama": _GROUPED,
    "qwen2": {**_GROUPED, "tie_word_embeddings": True},
    "qwen3": {**_GROUPED, **_MIXED, "use_sliding_window": True},
    "gemma": {**_GROUPED, "head_dim": 8},
    "gemma2": {**_GROUPED, **_MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_GROUPED, **_MIXED},
    "mistral": {**_GROUPED, "sliding_window": 6},
    "phi3": {**_GROUPED, "resid_pdrop": 0.3},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gpt_neox": _SHAPE,
    "mixtral": {**_GROUPED, "num_local_experts": 4, "router_jitter_noise": 0.1},
    "phimoe": {**_GROUPED, "num_local_experts": 4},
    "cohere": {**_GROUPED, "logit_scale": 0.25},
    "granite": {**_GROUPED, "logits_scaling": 4.0},
}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {**_GROUPED, "head_dim": 16, "num_hidden_layers": 3}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_STATES = {**_GROUPED, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
HYBRID = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},
    "bamba": {**_STATES, "attn_layer_indices": [1]},
    "falcon_h1": {**_STATES, "mamba_d_ssm": 64, "head_dim": 8},
    "mamba2": {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_heads": 4,
        "head_dim": 16,
        "state_size": 8,
        "n_groups": 1,
    },
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_LATENT |= {**_SHAPE, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_LOCAL = {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {  # beside those above
    "qwen3_moe": {**_GROUPED, **_EXPERTS, "head_dim": 8},
    "qwen3_5_moe_text": HYBRID["qwen3_next"],
    "granitemoe": _LOCAL,
    "gpt_oss": {**_LOCAL, **_MIXED},
    "olmoe": {**_GROUPED, "num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {**_LATENT, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "llama4_text": {**_LOCAL, "head_dim": 8, "intermediate_size_mlp": 48},
}
PADDED = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def tokenizer(template=CHATML, bos=False, spaces="bytes"):
    backend = Tokenizer(models.BPE())
    if spaces == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:  # as SentencePiece, which opens every text with a space
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"], pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=VOCABULARY, **options))
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "bos_token": "<s>" if bos else None}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **ends)


def config(family, **changes):
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 3, "eos_token_id": 0, "pad_token_id": None}
    shape = {**FAST, **HYBRID, **MIXTURES, **PADDED}.get(family, _GROUPED)
    settings = {**shape, **ids, "initializer_range": 0.1, **changes}
    return transformers.AutoConfig.for_model(family, **settings)


def save_model(family="llama", folder="model", template=CHATML, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config(family, **changes)).to(dtype).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [*([{"role": "system", "content": system}] if system else []), *turns]


def chats(count=24):
    """Conversations of unlike lengths that share their opening."""
    return [
        {
            "messages": chat(
                f"is {i} even?", "no" if i % 2 else "yes it is", *(["sure?", "yes"] * (i % 3)), system="be brief"
            )
        }
        for i in range(count)
    ]


def sft_line(model="model", rows="rows.jsonl"):
    return (
        *("--config=sft.yaml", f"--model.model_name_or_path={model}", "--data=TextData", f"--data.path={rows}"),
        *("--trainer.max_steps=4", "--trainer.val_check_interval=2", "--early_stopping.patience=null"),
        *("--model.max_new_tokens=6", "--model.lr=1e-2", "--model.warmup_steps=0", "--trainer.accelerator=cpu"),
    )


def grpo_line(model="model", rows="rows.jsonl", reward="support.rewards.even_share"):
    return (
        *("--config=grpo.yaml", f"--model.model_name_or_path={model}", "--data=TextData", f"--data.path={rows}"),
        *("--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.log_every_n_steps=1"),
        *("--model.max_new_tokens=6", "--model.lr=1e-2", "--model.num_generations=3", "--trainer.accelerator=cpu"),
        *("--model.eval_generations=2", "--data.val_fraction=0.15", "--data.test_fraction=0.15"),
        f"--model.rewards={reward}",
    )


def ppo_line(*arguments):
    shared = (flag for flag in grpo_line(*arguments)[1:] if "num_generations" not in flag)
    return "--config=ppo.yaml", *shared, "--data.batch_size=4"


def prompts(count=24):
    return [{"prompt": chat(f"say {i}" + "!" * (i % 4), system="be brief"), "number": i} for i in range(count)]


def pairs(count=24):
    """Pairs of unlike lengths, of which some share their prompt."""
    return [
        {
            "prompt": chat(f"say {i // 2}" + "!" * (i // 2 % 3), system="be brief"),
            "chosen": "yes" + " it is" * (i % 3),
            "rejected": "no" + " way" * (i % 4),
        }
        for i in range(count)
    ]


def thumbs(count=24):
    """Single answers of unlike lengths, of which a third are good. Some share their prompt."""
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if i % 3 else "chosen"], "label": not i % 3}
        for i, row in enumerate(pairs(count))
    ]


def pair_line(config, model="model", rows="pairs.jsonl"):
    return (
        *(f"--config={config}.yaml", f"--model.model_name_or_path={model}", f"--data.path={rows}"),
        *("--trainer.max_steps=4", "--trainer.val_check_interval=2", "--model.max_new_tokens=6"),
        *("--model.lr=1e-2", "--model.warmup_steps=0", "--trainer.accelerator=cpu"),
    )
