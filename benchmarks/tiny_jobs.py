"""Lets a script use the tests' tiny jobs, in a scratch folder."""

import importlib
import os
import sys
import tempfile
from contextlib import chdir, contextmanager

from harness import ROOT


@contextmanager
def scratch_jobs():
    sys.path.insert(0, str(ROOT / "tests"))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT / "tests"), HF_DATASETS_CACHE=f"{folder}/cache")
        importlib.import_module("support.preload")
        yield importlib.import_module("support.jobs")
