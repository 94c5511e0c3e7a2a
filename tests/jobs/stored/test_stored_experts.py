"""Runs of format 1 on mixtures of experts, whose default adapter had other layers, and whose 4 bits had no experts."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from litpolicy.lm.hub.loading import LoadOptions, load_model
from litpolicy.lm.hub.source import find_source
from litpolicy.lm.kernels.four_bits import is_quantised_stack
from support.running import ROOT, cli, fit, report, weights

STORED = ROOT / "tests/stored/v1-experts"
MAKER = runpy.run_path(str(STORED / "make_runs.py"))


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for file in [*Path().glob("*/export/adapter_config.json"), *Path().glob("*/config.yaml")]:
        file.write_text(file.read_text().replace("/tmp/project", str(tmp_path)))


@pytest.mark.parametrize("name", MAKER["RUNS"])
def test_the_line_that_started_a_run_resumes_it_as_that_release_did_and_so_does_its_config(name, capsys):
    run = Path("runs", name, "version_0")
    shutil.copytree(name, run)
    expected = json.loads((run / "resumed.json").read_text())
    cli("fit", *MAKER["RUNS"][name], f"--name={name}", *MAKER["LONGER"])
    cli("fit", f"--config={name}/config.yaml", *MAKER["LONGER"])
    for folder in (run, Path(name)):
        assert {key: report(folder)["results"]["train"][key] for key in expected} == pytest.approx(expected, 1e-4)
    adapted = "attention" if name == "granitemoe" else "attention, experts, routers"
    assert capsys.readouterr().out.count(f"Adapted: {adapted}. ") >= 2
    cli("predict", f"--config={run}/config.yaml", "--output=now.jsonl")
    assert Path("now.jsonl").read_text()
    assert name == "granitemoe" or not find_source(str(run / "export")).rounds_experts


def test_a_stored_config_trains_its_own_layers_anew_and_a_stored_adapter_keeps_its_base():
    again = fit("--config=granitemoe/config.yaml", "--trainer.default_root_dir=runs", name="again")
    assert weights(again).keys() == weights(Path("granitemoe")).keys()
    continued = load_model(find_source("qwen3_moe/export"), LoadOptions(lora={}))
    assert continued.is_loaded_in_4bit
    assert not any(map(is_quantised_stack, continued.parameters()))
