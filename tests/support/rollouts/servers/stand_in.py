"""What vLLM 0.32 does with the calls that we make, in plain transformers. `make vllm-check` compares the two."""

import copy
import json
import threading
import uuid
from pathlib import Path

import llguidance
import llguidance.hf
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_LENGTH = 1024
MAX_RANK = 16


def error(status, message):
    return status, {"error": {"message": message, "code": status}}


class StandIn:
    """Is called with a method, a path and a body, and returns a status and JSON or text."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.vocabulary = llguidance.hf.from_tokenizer(self.tokenizer, self.model.config.vocab_size)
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
        model = copy.deepcopy(self.model)
        for name, down in tensors.items():
            if name.endswith(".lora_A.weight"):
                layer = model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
                scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
                layer.weight += scale * tensors[name.replace("lora_A", "lora_B")] @ down
        self.adapters[lora_name] = model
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
                self.model.get_parameter(name).copy_(tensor)
        return {"results": [None]}

    def post_completions(self, model, prompt, max_tokens, **options):
        network = self.model if model == self.folder else self.adapters.get(model)
        if network is None:
            return error(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > MAX_LENGTH or options["temperature"] > 2 or len(options.get("stop", ())) > 4:
            return error(400, "The request is out of range.")
        self.running.wait(60)
        with torch.no_grad():
            choice = self._write(network, prompt, max_tokens, options) | {"prompt_token_ids": prompt}
            if "prompt_logprobs" in options:
                scores = network(torch.tensor([prompt])).logits[0].log_softmax(-1)
                places = [
                    {str(token): {"logprob": row[token].item()}} for row, token in zip(scores, prompt[1:], strict=False)
                ]
                choice["prompt_logprobs"] = [None, *places]
        return {"model": model, "choices": [choice]}

    def _write(self, network, prompt, max_tokens, options):
        random = torch.Generator().manual_seed(options.get("seed", 0))
        stops = [*options.get("stop_token_ids", ()), *([] if options["ignore_eos"] else [self.tokenizer.eos_token_id])]
        matcher = None
        if "structured_outputs" in options:
            source = llguidance.grammar_from("grammar", options["structured_outputs"]["grammar"])
            matcher = llguidance.LLMatcher(self.vocabulary, source)
        ids, log_probs, listed, reason = [], [], [], "length"
        while len(ids) < max_tokens and reason == "length":
            logits = network(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
            allowed = options.get("allowed_token_ids", range(len(logits)))
            if matcher is not None:
                mask = int.from_bytes(matcher.compute_bitmask(), "little")
                allowed = [token for token in allowed if mask >> token & 1]
            scores = _processed(logits, list(allowed), options)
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
