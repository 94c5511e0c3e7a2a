"""Programs written against the first release, and runs that it stored, in `tests/stored/v1-programs`.

`make_runs.py` there says how they were made.
"""

import importlib
import inspect
import json
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest

from support.running import ROOT, cli, report

STORED = ROOT / "tests/stored/v1-programs"
MAKER = runpy.run_path(str(STORED / "make_runs.py"))


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/stored/v1/model", "model")
    for name in MAKER["INPUTS"]:
        shutil.copy(ROOT / "tests/stored/v1" / name, name)


@pytest.mark.parametrize("name", MAKER["RUNS"])
def test_a_run_predicts_and_trains_on_as_that_release_did(stored, name):
    run = Path(name)
    cli("predict", f"--config={run}/config.yaml", "--output=now.jsonl")
    now, then = (pd.read_json(file, lines=True) for file in ("now.jsonl", run / "predicted.jsonl"))
    pd.testing.assert_frame_equal(now.filter(regex="^(?!value_)"), then, atol=1e-5)
    cli("fit", f"--config={run}/config.yaml", *MAKER["LONGER"])
    expected = json.loads((run / "resumed.json").read_text())
    assert {key: report(run)["results"]["train"][key] for key in expected} == pytest.approx(expected, 1e-3, 1e-5)


def test_every_public_name_takes_its_arguments():
    for path, arguments in json.loads((STORED / "names.json").read_text()).items():
        module, _, name = path.rpartition(".")
        found = getattr(importlib.import_module(module), name)
        functions = [kind.__init__ for kind in found.__mro__] if inspect.isclass(found) else [found]
        taken = {key for function in functions if arguments for key in inspect.signature(function).parameters}
        assert set(arguments) <= taken, path
