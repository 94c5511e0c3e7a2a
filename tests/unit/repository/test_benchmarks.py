"""The benchmarks take too long to run here, but each must still load and be found by its name."""

import importlib
import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.running import ROOT

FOLDER = ROOT / "benchmarks"
OWN_ENVIRONMENT = {"peers.d3rlpy_peer"}
runner = SimpleNamespace(**runpy.run_path(str(FOLDER / "run.py")))
PAGE = """# Results

## Speed

`python benchmarks/run.py speed` takes a while.

### Text-to-SQL

`python cli.py fit --config
grpo.yaml` starts cold, and these start warm:

```bash
DATA="--data SQLData"
python cli.py fit --config sft.yaml $DATA
```
"""


def test_every_module_imports(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    names = {".".join(file.relative_to(FOLDER).with_suffix("").parts) for file in FOLDER.rglob("[!_]*.py")}
    assert len(names) > 30
    for name in sorted(names - OWN_ENVIRONMENT):
        importlib.import_module(name)


def test_every_script_is_listed_and_the_manual_names_no_other(capsys):
    runner.main()
    listed = re.findall(r"^  (\w+) ", capsys.readouterr().out, re.MULTILINE)
    assert len(listed) == len(set(listed))
    files = (file for file in FOLDER.glob("*/*.py") if file.parent.name not in ("gpu", "peers"))
    assert {file.stem for file in files if '__name__ == "__main__"' in file.read_text()} <= set(listed)
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    assert set(re.findall(r"benchmarks/run\.py\s+([a-z]\w+)", manual)) <= set(listed)


def test_a_section_with_commands_is_a_benchmark():
    commands = 'python cli.py fit --config grpo.yaml\nDATA="--data SQLData"\npython cli.py fit --config sft.yaml $DATA'
    assert runner.recipes(PAGE) == {"text_to_sql": commands}


def test_an_unknown_name_is_refused_with_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        runner.main("sped")
    assert "Did you mean speed?" in capsys.readouterr().err


@pytest.fixture
def gpu_check(monkeypatch):
    """Run `make gpu-check`'s script, with a stand-in for each part's process. Returns its exit status."""
    monkeypatch.syspath_prepend(FOLDER)
    script = importlib.import_module("gpu_check")

    def run(*arguments, **parts):
        monkeypatch.setattr(script, "run_part", lambda name, seconds, toy: dict(parts[name]))
        monkeypatch.setattr("sys.argv", ["gpu_check.py", *arguments])
        with pytest.raises(SystemExit) as stop:
            script.main()
        return stop.value.code

    return run


def test_the_gpu_check_passes_on_our_own_parts_and_gives_the_ratio_to_a_peer(gpu_check):
    parts = {"versions": {"status": "passed", "devices": [{}]}, "iql": {"status": "passed", "seconds_per_update": 2}}
    assert gpu_check("iql", "iql-peer", **parts, **{"iql-peer": {"status": "failed"}}) == 0
    assert gpu_check("iql", "iql-peer", **parts, **{"iql-peer": {"status": "passed", "seconds_per_update": 3}}) == 0
    assert json.loads(Path("gpu-check.json").read_text())["parts"]["iql"]["times_as_fast_as_peer"] == 1.5


def test_an_unknown_part_of_the_gpu_check_is_named_with_the_known_ones(gpu_check, capsys):
    assert gpu_check("speed") == 2
    assert "there is no part speed. The parts are: versions, tests" in capsys.readouterr().err
    assert not Path("gpu-check.json").exists()
