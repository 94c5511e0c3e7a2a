"""The same workloads under TRL and TorchRL, where they are installed."""

import importlib.metadata
import importlib.util
from pathlib import Path

import torch
import transformers

from gpu import jobs, server
from harness import workloads
from peers import speed_peers

SETTINGS = {"bf16": True, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
UPDATES = 2  # each takes a quarter of a minute, and nothing is compiled
SERVED_UPDATES = 12  # so that the median is past the asynchronous trainer's filling of its queue
STALENESS = 4  # its default


def trl(name, toy, rival):
    from trl import GRPOTrainer, SFTConfig, SFTTrainer

    job = jobs.job_named(name, toy)
    jobs.make_weights_instead_of_reading_them()
    folder = jobs.write_model(job)
    if job.rank is None:
        settings = SFTConfig("run", max_steps=4, **speed_peers.split(job.rows, job.peer_batch), **SETTINGS)
        return timed(SFTTrainer, job, folder, settings)
    if rival == "peer":
        whole_answers = {"min_new_tokens": job.new_tokens}
        settings = grpo_settings(job, UPDATES, generation_kwargs=whole_answers)
        return timed(GRPOTrainer, job, folder, settings, reward_funcs=workloads.reward)
    return with_server(job, folder, rival)


def with_server(job, folder, rival):
    """Random weights seldom draw the stop token, so nearly all answers are of full length here too."""
    from trl import AsyncGRPOTrainer, GRPOTrainer

    flags = ["--max-model-len", str(2 * (job.prompt + job.new_tokens))]
    if rival == "async":
        flags += ["--enable-lora", "--max-lora-rank", str(job.rank), "--max-loras", str(STALENESS + 2)]
    with server.serving(folder, flags) as url:
        trainer_class = AsyncGRPOTrainer if rival == "async" else GRPOTrainer
        settings = served_settings(job, rival, url)
        return timed(trainer_class, job, folder, settings, reward_funcs=workloads.uneven_reward) | {"gpus": 2}


def served_settings(job, rival, url):
    from trl import AsyncGRPOConfig

    if rival == "served":
        return grpo_settings(job, SERVED_UPDATES, use_vllm=True, vllm_mode="server", vllm_server_base_url=url)
    # Its batches are counted in distinct tokens, so each is given room for one prompt's answers.
    batches = {"token_budget": job.prompt + workloads.GENERATIONS * job.new_tokens}
    batches |= {"gradient_accumulation_steps": job.rows, "max_steps": SERVED_UPDATES, "max_staleness": STALENESS}
    return AsyncGRPOConfig("run", vllm_server_base_url=url, **sampling(job), **batches, **SETTINGS)


def grpo_settings(job, updates, **others):
    from trl import GRPOConfig

    batches = speed_peers.split(job.rows * workloads.GENERATIONS, job.peer_batch)
    return GRPOConfig("run", max_steps=updates, **sampling(job), **batches, **SETTINGS, **others)


def sampling(job):
    lengths = {"max_completion_length": job.new_tokens, "num_generations": workloads.GENERATIONS}
    return lengths | {"temperature": job.temperature}


def timed(trainer_class, job, folder, settings, **given):
    from peft import LoraConfig

    stopwatch = jobs.Stopwatch(warm_up=1)
    dtype = torch.float32 if job.rank is None else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    given["processing_class"] = transformers.AutoTokenizer.from_pretrained(folder)
    given["train_dataset"] = speed_peers.rows(jobs.write_rows(job, settings.max_steps))
    if job.rank is not None:
        layers = {"target_modules": workloads.PROJECTIONS, "task_type": "CAUSAL_LM"}
        given["peft_config"] = LoraConfig(r=job.rank, lora_alpha=2 * job.rank, **layers)
    settings._n_gpu = 1  # or else it would spread the batch over every GPU
    speed_peers.train(trainer_class(model, args=settings, **given), stopwatch.update_ended)
    return stopwatch.results() | {"batch": job.peer_batch}


def torchrl(toy):
    """Compiled, and captured as a graph."""
    from tensordict.nn import CudaGraphModule

    stopwatch, updates = jobs.iql_schedule(toy)
    file = workloads.transitions(Path(), updates)
    data, update = speed_peers.torchrl_update(file, compiled=True, whole_step=True, device="cuda")
    update = CudaGraphModule(update, warmup=3, in_keys=[], out_keys=[])
    for _ in range(updates):
        update(data[torch.randint(len(data), (workloads.BATCH,), device="cuda")])
        stopwatch.update_ended()
    return stopwatch.results()


def measure(name, rival, toy):
    peer = "torchrl" if name == "iql" else "trl"
    if importlib.util.find_spec(peer) is None:
        return {"status": "skipped", "reason": f"{peer} is not installed."}
    if rival != "peer" and (importlib.util.find_spec("vllm") is None or torch.cuda.device_count() < 2):
        return {"status": "skipped", "reason": "It needs vLLM beside TRL, and two GPUs."}
    try:
        results = torchrl(toy) if name == "iql" else trl(name, toy, rival)
    except torch.OutOfMemoryError:
        return {"status": "skipped", "reason": f"{peer} runs out of memory on this GPU."}
    reason = f"{results['seconds_per_update']:.3g} s an update"
    return {"status": "passed", "reason": reason, "peer": f"{peer} {importlib.metadata.version(peer)}", **results}
