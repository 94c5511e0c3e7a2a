"""The same workloads under TRL and TorchRL, where they are installed."""

import importlib.metadata
import importlib.util
from pathlib import Path

import torch
import transformers

from gpu import jobs
from harness import workloads
from peers import speed_peers

SETTINGS = {"bf16": True, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
UPDATES = 2  # each takes a quarter of a minute, and nothing is compiled


def trl(name, toy):
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    job, stopwatch = jobs.job_named(name, toy), jobs.Stopwatch(warm_up=1)
    jobs.make_weights_instead_of_reading_them()
    folder = jobs.write_model(job)
    dtype = torch.float32 if job.rank is None else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    updates = 4 if job.rank is None else UPDATES
    given = {"processing_class": transformers.AutoTokenizer.from_pretrained(folder)}
    given["train_dataset"] = speed_peers.rows(jobs.write_rows(job, updates))
    if job.rank is None:
        settings = SFTConfig("run", max_steps=updates, **speed_peers.split(job.rows, job.peer_batch), **SETTINGS)
        trainer_class, arguments = SFTTrainer, (model, settings)
    else:
        sampling = {"max_completion_length": job.new_tokens, "generation_kwargs": {"min_new_tokens": job.new_tokens}}
        sampling |= {"num_generations": workloads.GENERATIONS, "temperature": job.temperature}
        batches = speed_peers.split(job.rows * workloads.GENERATIONS, job.peer_batch)
        settings = GRPOConfig("run", max_steps=updates, **sampling, **batches, **SETTINGS)
        layers = {"target_modules": workloads.PROJECTIONS, "task_type": "CAUSAL_LM"}
        given["peft_config"] = LoraConfig(r=job.rank, lora_alpha=2 * job.rank, **layers)
        trainer_class, arguments = GRPOTrainer, (model, workloads.reward, settings)
    settings._n_gpu = 1  # or else it would spread the batch over every GPU
    speed_peers.train(trainer_class(*arguments, **given), stopwatch.update_ended)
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


def measure(name, toy):
    peer = "torchrl" if name == "iql" else "trl"
    if importlib.util.find_spec(peer) is None:
        return {"status": "skipped", "reason": f"{peer} is not installed."}
    try:
        results = torchrl(toy) if name == "iql" else trl(name, toy)
    except torch.OutOfMemoryError:
        return {"status": "skipped", "reason": f"{peer} runs out of memory on this GPU."}
    reason = f"{results['seconds_per_update']:.3g} s an update"
    return {"status": "passed", "reason": reason, "peer": f"{peer} {importlib.metadata.version(peer)}", **results}
