"""Lets a script use the tests' tiny jobs, in a scratch folder."""

import importlib
import os
import tempfile
from contextlib import chdir, contextmanager

from harness.processes import ROOT


@contextmanager
def scratch_jobs():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        os.environ.update(OMP_NUM_THREADS="1", PYTHONPATH=path, HF_DATASETS_CACHE=f"{folder}/cache")
        importlib.import_module("support.preload")
        yield importlib.import_module("support.jobs")
