"""The GPU workloads: models of random weights in the published shapes, and their rows."""

import json
import random
import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from harness import workloads

_QWEN = {"num_hidden_layers": 28, "max_position_embeddings": 32768, "bos_token_id": 0, "eos_token_id": 0}
QWEN_1_5B = _QWEN | {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 151_936, "tie_word_embeddings": True}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2}
QWEN_7B = _QWEN | {"hidden_size": 3584, "intermediate_size": 18944, "vocab_size": 152_064, "tie_word_embeddings": False}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TOY = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 512, "num_hidden_layers": 2}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Job:
    shape: dict
    rows: int  # in an update
    peer_batch: int
    rank: int | None = None  # of LoRA
    temperature: float = 1.0
    prompt: int = 400
    new_tokens: int = 256


JOBS = {
    "grpo-7b": Job(QWEN_7B, rows=1, peer_batch=8, rank=128, temperature=0.5),
    "grpo-1.5b": Job(QWEN_1_5B, rows=8, peer_batch=16, rank=16),
    "sft-schema-1.5b": Job(QWEN_1_5B, rows=32, peer_batch=32),
}


def job_named(name, toy):
    job = JOBS[name]
    if not toy:
        return job
    return replace(job, shape=job.shape | TOY, rows=min(job.rows, 2), peer_batch=2, prompt=20, new_tokens=4)


def write_model(job):
    """A folder with a config and a tokenizer in which each of the workloads' words is one token, and no weights."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    settings = {"special_tokens": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings)
    backend.train_from_iterator([workloads.words(random.Random(0), 2000), "system\nuser\nassistant"], trainer)
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **ends)
    tokenizer.save_pretrained("model")
    transformers.Qwen2Config(**job.shape, architectures=["Qwen2ForCausalLM"]).save_pretrained("model")
    return "model"


def make_weights_instead_of_reading_them():
    """Straight on the GPU, since writing and reading 15 GB would take most of the time."""

    def random_model(name, config=None, dtype=None, output_loading_info=False, **options):
        config = config or transformers.AutoConfig.from_pretrained(name)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        return (model, {"missing_keys": []}) if output_loading_info else model

    transformers.AutoModelForCausalLM.from_pretrained = random_model


def write_rows(job, updates):
    rng = random.Random(0)

    def row():
        return workloads.schema_row(rng) if job.rank is None else {"prompt": workloads.words(rng, job.prompt)}

    Path("rows.json").write_text(json.dumps([row() for _ in range(job.rows * updates)]))
    return Path("rows.json")


class Stopwatch:
    """The seconds of an update after warm-up, and the peak memory."""

    def __init__(self, warm_up, together=1):
        self.warm_up, self.together, self.updates = warm_up, together, 0
        self.started, self.marks = time.perf_counter(), []

    def update_ended(self):
        self.updates += 1
        if self.updates >= self.warm_up and (self.updates - self.warm_up) % self.together == 0:
            torch.cuda.synchronize()
            self.marks.append(time.perf_counter())

    def results(self):
        seconds = [(end - start) / self.together for start, end in pairwise(self.marks)]
        return {
            "seconds_per_update": statistics.median(seconds),
            "timed": seconds,
            "warm_up_seconds": round(self.marks[0] - self.started, 1),
            "peak_gigabytes": torch.cuda.max_memory_allocated() / 1e9,
            "reserved_gigabytes": torch.cuda.max_memory_reserved() / 1e9,
        }


def iql_schedule(toy):
    """A stopwatch for IQL's short updates, and how many to make."""
    warm_up, together = (4, 2) if toy else (50, 200)
    return Stopwatch(warm_up, together), warm_up + 3 * together
