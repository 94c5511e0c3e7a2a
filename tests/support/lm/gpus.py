"""Tiny jobs and engines on a GPU, real or simulated."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from litpolicy.lm.kernels.attention import flex
from support.jobs import job
from support.lm.engines import engine_for
from support.models import chats, prompts, save_model, write_rows
from support.running import ROOT

WIDE_HEADS = {"hidden_size": 64, "head_dim": 16}  # the narrowest that FlexAttention takes
GPU = ("--trainer.accelerator=cuda", "--trainer.devices=1")
BF16 = "--trainer.precision=bf16-mixed"


def gpu_job(algorithm, devices=1, layers=1):
    """A job of `support.jobs`, cut down: a simulated GPU takes long over each operation, however small."""
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    if not Path("model").exists():
        save_model(**WIDE_HEADS, num_hidden_layers=layers)
        write_rows(chats(45), "chats.jsonl"), write_rows(prompts())
    length = ("--trainer.max_steps=3", "--trainer.val_check_interval=2", "--model.max_new_tokens=4")
    length = ("--trainer.max_steps=6",) if algorithm == "iql" else length
    return *job(algorithm, devices), *GPU, f"--trainer.devices={devices}", *length


def gpu_engine(family="qwen2", changes=None, **options):
    engine, notes = engine_for(family, WIDE_HEADS | (changes or {}), device="cuda", **options)
    assert notes == []
    return engine


class SpoilFlex(Callback):
    """On the last process, FlexAttention stops compiling for training."""

    def on_train_start(self, trainer, module):
        kernel = flex._kernel("cuda")

        def fails(query, *arguments, **options):
            if query.requires_grad:
                raise RuntimeError("out of resource: shared memory")
            return kernel(query, *arguments, **options)

        if trainer.global_rank == trainer.world_size - 1:
            flex._kernel = lambda device_type: fails

    def on_train_end(self, trainer, module):
        Path(f"flex{trainer.global_rank}").write_text(str(module.lm.engine.flex))


class RunOutOfMemory(Callback):
    """The last process does, within the third update, while the others are in a collective."""

    def on_train_batch_start(self, trainer, module, *arguments):
        def too_much(*arguments, **options):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        if trainer.global_step == 2 and trainer.global_rank == trainer.world_size - 1:
            module.lm.engine.score = too_much
        Path(f"pid{trainer.global_rank}").write_text(str(os.getpid()))


def part_of_the_check(name, cache):
    """Run a part of `make gpu-check` at toy sizes. It alters transformers, so it needs a process of its own."""
    import datasets

    sys.path.insert(0, str(ROOT / "benchmarks"))
    datasets.config.HF_DATASETS_CACHE = cache
    return importlib.import_module("gpu.part").run(name, toy=True)


class NoteCollectives(Callback):
    """Writes down how long collectives may wait, and which groups a checkpoint's plans are gathered in."""

    def on_train_start(self, trainer, module):
        gather, self.in_default_group = dist.gather_object, []

        def noting(*arguments, group=None, **options):
            self.in_default_group.append(group in (None, dist.group.WORLD))
            return gather(*arguments, group=group, **options)

        dist.gather_object = noting

    def on_train_end(self, trainer, module):
        wait = dist.group.WORLD._get_backend(torch.device("cuda")).options._timeout
        facts = {"hours": wait.total_seconds() / 3600, "in_default_group": sorted(set(self.in_default_group))}
        Path(f"collectives{trainer.global_rank}.json").write_text(json.dumps(facts))
