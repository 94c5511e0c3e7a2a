"""The slow imports, done once: by each test process, and by the fork server of `jobs.start`."""

import gc
import importlib
import runpy
from pathlib import Path

MODULES = (
    *("litpolicy.command_line.commands", "datasets", "peft", "onnx", "torch.utils.tensorboard"),
    *("matplotlib.figure", "matplotlib.backends.backend_svg", "matplotlib.backends.backend_agg"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto", "support.callbacks"),
    *("litpolicy.command_line.terminal", "support.jobs", "support.rewards", "transformers.training_args"),
)

runpy.run_path(str(Path(__file__).parents[2] / "cli.py"))  # makes this checkout the package `litpolicy`
gc.disable()
for name in MODULES:
    importlib.import_module(name)
gc.freeze()
gc.set_threshold(20_000)  # a job makes many objects and little garbage
gc.enable()
