"""The benchmarks take too long to run here, but each must still load and be found by its name."""

import importlib
import re
import runpy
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
