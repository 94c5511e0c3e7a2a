"""A workload through our real CLI: its fast paths, its memory beside the estimate, and its speed."""

import io
from contextlib import redirect_stderr
from pathlib import Path

from lightning.pytorch import Callback

from litpolicy.cli import main
from litpolicy.lightning_modules import RolloutAlgorithm
from litpolicy.lm.kernels.decoding.layout import is_worth_compiling

from gpu import jobs
from harness import workloads
from harness.clock import phase_seconds

COMMON = ("--data.val_fraction=0", "--data.test_fraction=0", "--trainer.accelerator=cuda", "--trainer.devices=1")
COMMON += ("--trainer.enable_checkpointing=false", "--trainer.strategy=auto", "--trainer.callbacks+=gpu.ours.Watch")
UPDATES = 4  # the first compiles and captures


class FinishedError(Exception):
    """Ends the run before it exports gigabytes of random weights."""


class Watch(Callback):
    stopwatch = None

    def on_train_batch_end(self, trainer, module, *arguments):
        self.stopwatch.update_ended()
        if trainer.global_step == trainer.max_steps:
            raise FinishedError(self.stopwatch.results() | facts_of(module))


def facts_of(module):
    facts = {"precision": module.trainer.precision, "warnings": list(module.warnings)}
    if not hasattr(module, "lm"):
        return facts | {"fast_paths": {"replays": module.captured.is_enabled}}
    engine, plan = module.lm.engine, module.lm.memory_plan
    decoding = ("decodes", "static_decoding", "replays") if isinstance(module, RolloutAlgorithm) else ()
    paths = {name: bool(getattr(engine, name)) for name in ("fused", "head", "packs", "flex", *decoding)}
    if decoding and is_worth_compiling(engine.config):
        paths["compiles"] = engine.compiles and engine.compiles_whole_steps
    parts = {name: size / 1e9 for name, size in plan.as_json().items() if name != "total"}
    facts |= {"fast_paths": paths, "estimated_gigabytes": plan.total / 1e9, "estimate": parts, "pass": plan.budget}
    return facts | {"seconds_of_last_update": phase_seconds(module)}


def line_of(name, toy):
    if name == "iql":
        Watch.stopwatch, updates = jobs.iql_schedule(toy)
        return *workloads.IQL, f"--data.path={workloads.transitions(Path(), updates)}", f"--trainer.max_steps={updates}"
    job, Watch.stopwatch = jobs.job_named(name, toy), jobs.Stopwatch(warm_up=1)
    jobs.make_weights_instead_of_reading_them()
    shared = f"--model.model_name_or_path={jobs.write_model(job)}", f"--data.path={jobs.write_rows(job, UPDATES)}"
    shared += (f"--data.batch_size={job.rows}", f"--trainer.max_steps={UPDATES}", "--trainer.precision=bf16-mixed")
    if job.rank is None:
        return *workloads.SFT, *shared
    lora = f"--model.lora.r={job.rank}", f"--model.lora.alpha={2 * job.rank}"
    sampling = f"--model.max_new_tokens={job.new_tokens}", f"--model.temperature={job.temperature}"
    return "--config=grpo_qwen.yaml", *workloads.RL, *lora, *sampling, *shared


def measure(name, toy):
    errors = io.StringIO()
    try:
        with redirect_stderr(errors):
            main(["fit", *line_of(name, toy), *COMMON])
    except FinishedError as finished:
        (results,) = finished.args
        closed = [path for path, is_enabled in results["fast_paths"].items() if not is_enabled]
        if closed:
            return {"status": "failed", "reason": f"Closed: {', '.join(closed)}.", **results}
        return {"status": "passed", "reason": f"{results['seconds_per_update']:.3g} s an update", **results}
    except SystemExit:
        message = errors.getvalue().rpartition("Error: ")[2].strip()
        return {"status": "skipped" if "billion weights" in message else "failed", "reason": message}
    finally:
        print(errors.getvalue())
    raise AssertionError("the run ended before its last update")
