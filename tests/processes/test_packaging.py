import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from support.running import ROOT, SMALL_IQL, report


def source_files():
    packages = [top for top in ROOT.iterdir() if (top / "__init__.py").is_file()]
    return [*ROOT.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]


def test_every_subpackage_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    tops = [folder for folder in ROOT.iterdir() if (folder / "__init__.py").is_file()]
    found = [file.parent.relative_to(ROOT) for top in tops for file in top.rglob("__init__.py")]
    assert sorted(listed) == sorted(["litpolicy", *(".".join(("litpolicy", *folder.parts)) for folder in found)])


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = [*project["dependencies"], *project["optional-dependencies"]["trackio"]]
    declared = {re.split(r"[\[<>=]", name)[0].replace("-", "_") for name in named} | {"litpolicy", "yaml"}
    nodes = [node for file in source_files() for node in ast.walk(ast.parse(file.read_text()))]
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {name.split(".")[0] for name in imported} - declared - sys.stdlib_module_names == set()


def test_a_library_of_one_task_is_imported_only_when_that_task_runs():
    program = f"import runpy, sys; runpy.run_path({str(ROOT / 'cli.py')!r}); import litpolicy.command_line.commands"
    imported = run(sys.executable, "-c", f"{program}; print(*sys.modules)").split()
    assert not {"gymnasium", "h5py", "onnx", "peft", "datasets"} & set(imported)


def test_no_source_reads_lightnings_copy_of_the_settings():
    nodes = [node for file in source_files() for node in ast.walk(ast.parse(file.read_text()))]
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and "hparams" in node.attr]


def test_the_oldest_peft_that_is_allowed_is_one_that_transformers_loads_our_adapters_with():
    from packaging.version import Version
    from transformers.integrations.peft import MIN_PEFT_VERSION

    (bound,) = re.findall(r'"peft>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    assert Version(bound) >= Version(MIN_PEFT_VERSION)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_on_two_processes_away_from_the_checkout(source):
    unwanted = shutil.ignore_patterns(".*", "runs", "build", "dist", "venv", "tests", "__pycache__", "*.egg-info")
    copy = shutil.copytree(ROOT, Path("some name").resolve(), ignore=unwanted)
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python, offline = Path("env/bin/python").absolute(), ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *offline, copy)
        (target,) = Path().glob("litpolicy-*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
            run("git", *arguments, cwd=copy)
        target = "git+" + copy.rename("repository").resolve().as_uri()
    # The dependencies are borrowed. A plain path does not bring along this checkout's own editable install.
    (next(Path("env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, target)
    shutil.rmtree(copy if source == "wheel" else "repository")
    assert "/env/lib/" in run(python, "-c", "import litpolicy; print(litpolicy.__file__)")
    program = [python, "-m", "litpolicy"] if source == "git" else [python.with_name("litpolicy")]
    run(*program, "fit", *SMALL_IQL, "--trainer.devices=2", "--trainer.strategy=ddp")
    assert report(Path("runs/iql/version_0"))["processes"] == 2
    assert "Held-out scores" in Path("runs/iql/version_0/report.html").read_text()
