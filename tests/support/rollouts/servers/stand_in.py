"""What vLLM 0.32 does with the calls that we make, for one small Llama. `make vllm-check` compares the two."""

import json
import threading
import uuid
from pathlib import Path

import llguidance
import llguidance.hf
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoConfig, AutoTokenizer

MAX_LENGTH = 1024
MAX_RANK = 16


def error(status, message):
    return status, {"error": {"message": message, "code": status}}


class StandIn:
    """Is called with a method, a path and a body, and returns a status and JSON or text."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.config = AutoConfig.from_pretrained(folder)
        self.weights = load_file(Path(folder, "model.safetensors"))
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.vocabulary = llguidance.hf.from_tokenizer(self.tokenizer, self.config.vocab_size)
        self.instance = uuid.uuid4().hex
        self.adapters = {}
        self.version = "default"
        self.generated = 0
        self.running = threading.Event()
        self.running.set()

    def __call__(self, method, path, body):
        handler = getattr(self, f"{method.lower()}_{path.partition('?')[0].rpartition('/')[2]}", None)
        if handler is None:
            return 404, {"detail": "Not Found"}
        result = handler(**body or {})
        return result if isinstance(result, tuple) else (200, result)

    def get_health(self):
        return ""

    def get_metrics(self):
        return f'vllm:generation_tokens_total{{engine="0",model_name="{self.folder}"}} {self.generated:.1f}\n'

    def get_models(self):
        adapters = [{"id": name, "parent": self.folder} for name in list(self.adapters)]
        return {"data": [{"id": self.folder, "parent": None}, *adapters]}

    def get_server_info(self):
        model = {"model": self.folder, "revision": None, "dtype": "torch.float32", "quantization": None}
        config = {
            "instance_id": self.instance,
            "model_config": model | {"max_model_len": MAX_LENGTH, "logprobs_mode": "processed_logprobs"},
            "parallel_config": {"data_parallel_size": 1, "_api_process_count": 1},
            "device_config": {"device": "cpu"},
            "scheduler_config": {"enable_chunked_prefill": False},
            "lora_config": {"max_lora_rank": MAX_RANK},
        }
        return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}}

    def post_detokenize(self, model, tokens):
        return {"prompt": self.tokenizer.decode(tokens)}

    def post_load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            return error(400, f"The lora adapter '{lora_name}' has already been loaded.")
        if not Path(lora_path).is_dir():
            return error(404, f"No adapter found for {lora_path}")
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        tensors = load_file(Path(lora_path, "adapter_model.safetensors"))
        weights = dict(self.weights)
        for name, down in tensors.items():
            if name.endswith(".lora_A.weight"):
                adapted = name.removeprefix("base_model.model.").replace(".lora_A", "")
                scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
                weights[adapted] = weights[adapted] + scale * tensors[name.replace("lora_A", "lora_B")] @ down
        self.adapters[lora_name] = weights
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def post_unload_lora_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            return error(404, f"The lora adapter '{lora_name}' cannot be found.")
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def get_weight_info(self):
        return {"weight_version": self.version}

    def post_update_weight_version(self, new_version):
        self.version = new_version
        return {"success": True, "new_version": new_version}

    def post_pause(self):
        self.running.clear()
        return {"status": "paused"}

    def post_resume(self):
        self.running.set()
        return {"status": "resumed"}

    def post_reset_prefix_cache(self):
        return {"success": True}

    def post_collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        files = list(Path(kwargs["weights_path"]).glob("*.safetensors"))
        if not files:
            return error(500, "Cannot find any model weights")
        for file in files:
            for name, tensor in load_file(file).items():
                self.weights[name] = tensor.to(torch.float32, copy=True)
        return {"results": [None]}

    def post_completions(self, model, prompt, max_tokens, **options):
        weights = self.weights if model == self.folder else self.adapters.get(model)
        if weights is None:
            return error(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > MAX_LENGTH or options["temperature"] > 2 or len(options.get("stop", ())) > 4:
            return error(400, "The request is out of range.")
        self.running.wait(60)
        choice = self._write(weights, prompt, max_tokens, options) | {"prompt_token_ids": prompt}
        if "prompt_logprobs" in options:
            rows = zip(_logits(self.config, weights, prompt).log_softmax(-1), prompt[1:], strict=False)
            choice["prompt_logprobs"] = [None, *({str(token): {"logprob": row[token].item()}} for row, token in rows)]
        return {"model": model, "choices": [choice]}

    def _write(self, weights, prompt, max_tokens, options):
        random = torch.Generator().manual_seed(options.get("seed", 0))
        stops = [*options.get("stop_token_ids", ()), *([] if options["ignore_eos"] else [self.tokenizer.eos_token_id])]
        matcher = None
        if "structured_outputs" in options:
            source = llguidance.grammar_from("grammar", options["structured_outputs"]["grammar"])
            matcher = llguidance.LLMatcher(self.vocabulary, source)
        ids, log_probs, listed, reason = [], [], [], "length"
        while len(ids) < max_tokens and reason == "length":
            logits = _logits(self.config, weights, prompt + ids)[-1]
            allowed = options.get("allowed_token_ids", slice(None))
            if matcher is not None:
                mask = int.from_bytes(matcher.compute_bitmask(), "little")
                allowed = [token for token in range(len(logits)) if mask >> token & 1]
            scores = _processed(logits, allowed, options)
            token = int(
                torch.multinomial(scores.exp(), 1, generator=random) if options["temperature"] else scores.argmax()
            )
            ids.append(token)
            self.generated += 1
            scores = scores.clamp(min=-9999)
            log_probs.append(scores[token].item())
            top = [token, *scores.topk(options["logprobs"]).indices.tolist()]
            listed.append({f"token_id:{one}": scores[one].item() for one in top})
            if token in stops or any(string in self.tokenizer.decode(ids) for string in options.get("stop", ())):
                reason = "stop"
            elif matcher is not None:
                matcher.consume_token(token)
        logprobs = {"token_logprobs": log_probs, "top_logprobs": listed}
        return {"token_ids": ids, "logprobs": logprobs, "finish_reason": reason}


def _logits(config, weights, ids):
    """A Llama with a tied head. Unlike transformers' own, it can run in any thread, and is quick at this size."""

    def normed(x, name):
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"])

    def turned(x):
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    size = config.head_dim
    angles = torch.arange(len(ids))[:, None] * config.rope_parameters["rope_theta"] ** (
        -torch.arange(0, size, 2) / size
    )
    cos, sin = angles.cos(), angles.sin()
    x = weights["model.embed_tokens.weight"][torch.tensor(ids)]
    for layer in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
        h = normed(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{n}_proj").unflatten(1, (-1, size)).transpose(0, 1)[None] for n in "qkv"
        )
        h = functional.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(h[0].transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")
        h = normed(x, f"{layer}.post_attention_layernorm")
        h = functional.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(h, f"{layer}.mlp.down_proj")
    return linear(normed(x, "model.norm"), "model.embed_tokens")


def _processed(logits, allowed, options):
    """The log-probabilities that a token is drawn from."""
    kept = torch.full_like(logits, -torch.inf)
    kept[allowed] = logits[allowed] / (options["temperature"] or 1)
    if options["temperature"] and options["top_k"] > 0:
        kept[kept < kept.topk(options["top_k"]).values[-1]] = -torch.inf
    if options["temperature"] and options["top_p"] < 1:
        probs, order = kept.softmax(-1).sort(descending=True)
        kept[order[probs.cumsum(0) - probs >= options["top_p"]]] = -torch.inf
    return kept.log_softmax(-1)
