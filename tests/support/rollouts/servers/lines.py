"""Command lines that sample on servers."""

from support.models import grpo_line, ppo_line, prompts, write_rows
from support.rollouts.servers.front import served_model
from support.running import scalars

ADAPTER, ALL_WEIGHTS = "--model.lora={r: 16}", "--model.lora=null"
MAX_GAP = 1e-3


def on(*servers):
    return f"--model.vllm_url=[{', '.join(server.url for server in servers)}]"


def served_line(*servers, algorithm="grpo", rows=24):
    line = {"grpo": grpo_line, "ppo": ppo_line}[algorithm](served_model(), write_rows(prompts(rows)))
    brief = "--model.max_new_tokens=3", "--model.eval_generations=0", "--model.evaluate_before=false"
    return *line, *brief, "--trainer.enable_progress_bar=false", on(*servers)


def worst_gap(run):
    return max(scalars(run, "train/sampler_gap").values())


def assert_nothing_is_left(run, *servers):
    assert [(server.adapters(), server.version()) for server in servers] == [([], "default")] * len(servers)
    assert list(run.glob(".vllm*")) == []
