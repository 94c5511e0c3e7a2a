import re
import subprocess
import sys

import pytest

from support.running import ROOT, cli

PROGRAM = f"""
import runpy, sys
try:
    runpy.run_path({str(ROOT / "cli.py")!r}, run_name="__main__")
finally:
    print("Imported:", sorted({{"torch", "lightning"}} & set(sys.modules)))
"""
STORED = ROOT / "tests/stored/v1"


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ([], 0, "compare"),
        (["--help"], 0, "preview"),
        (["export", "--config", "absent.yaml", "-h"], 0, "--export.merge_lora"),
        (["help", "compare"], 0, "--output FILE.html"),
        (["fti", "--config", "iql.yaml"], 2, "Did you mean fit?"),
        (["train"], 2, "Did you mean fit?"),
        (["zzz"], 2, "The commands are: preview, fit"),
        (["compare", STORED / "grpo", STORED / "ppo", "--output", "page.html"], 0, "sampled_reward"),
    ],
)
def test_it_is_answered_without_torch(arguments, status, expected):
    result = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert expected in result.stdout + result.stderr
    assert "Imported: []" in result.stdout


@pytest.mark.parametrize("command", ["preview", "fit", "validate", "test", "predict", "export"])
def test_the_short_help_names_only_flags_that_exist(command, capsys):
    def flags(asked):
        with pytest.raises(SystemExit, match="0"):
            cli(command, asked)
        return set(re.findall(r"--[\w.]+", capsys.readouterr().out))

    of_a_class = {"--data.path", "--model.lr"}
    assert flags("--help") - flags("--help_all") - of_a_class == {"--help_all"}
