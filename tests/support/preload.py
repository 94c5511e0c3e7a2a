"""What the fork server of `jobs.start` imports once."""

import importlib
import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[2] / "cli.py"))  # makes this checkout the package `litpolicy`
for name in (
    "litpolicy.command_line.commands",
    "datasets",
    "peft",
    "matplotlib.figure",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
