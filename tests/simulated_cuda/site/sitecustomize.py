"""Python imports this at start-up, and so before torch, wherever `run.py` has put this folder on the path."""

import os
import sys
from pathlib import Path

if "SIMULATED_CUDA_SHIM" in os.environ and "resource_tracker" not in " ".join(sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[2]))
    from simulated_cuda.install import install

    install()
