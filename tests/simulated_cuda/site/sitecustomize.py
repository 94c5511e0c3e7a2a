"""Python imports this at start-up, and so before torch, wherever `run.py` has put this folder on the path."""

import os
import sys
from pathlib import Path

NEED_NO_TORCH = ("resource_tracker", "gpu_check.py")

if "SIMULATED_CUDA_SHIM" in os.environ and not any(name in " ".join(sys.orig_argv) for name in NEED_NO_TORCH):
    sys.path.append(str(Path(__file__).parents[2]))
    from simulated_cuda.install import install

    install()
