import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.running import ROOT, SMALL_IQL, report


def test_a_library_of_one_task_is_imported_only_when_that_task_runs_and_bitsandbytes_asks_the_hub_for_no_kernel():
    Path("kernels.py").write_text("open('asked', 'w')")
    program = f"import runpy, sys; runpy.run_path({str(ROOT / 'cli.py')!r}); import litpolicy.command_line.commands"
    program += "; print(*sys.modules); import litpolicy.lm.hub.quantisation as q; q.import_bitsandbytes()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"gymnasium", "h5py", "onnx", "peft", "datasets"} & set(result.stdout.split())
    assert not Path("asked").exists()
    assert "kernels" not in result.stderr


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def product_files(root):
    """Every file of the subpackages: source, configs, templates and C."""
    files = (file for init in root.glob("*/__init__.py") for file in init.parent.rglob("*") if file.is_file())
    return {file.relative_to(root) for file in files if "__pycache__" not in file.parts}


@pytest.mark.parametrize(("source", "processes"), [("wheel", 1), ("git", 2)])
def test_an_installed_copy_trains_away_from_the_checkout(source, processes):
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
    run(python, "-m", "pip", "install", "--no-compile", "--ignore-installed", *offline, target)
    shutil.rmtree(copy if source == "wheel" else "repository")
    assert "/env/lib/" in run(python, "-c", "import litpolicy; print(litpolicy.__file__)")
    assert product_files(next(Path("env").glob("lib/*/site-packages/litpolicy"))) == product_files(ROOT)
    program = [python, "-m", "litpolicy"] if source == "git" else [python.with_name("litpolicy")]
    run(*program, "fit", *SMALL_IQL, f"--trainer.devices={processes}", "--trainer.max_epochs=1")
    assert report(Path("runs/iql/version_0"))["processes"] == processes
    assert "Held-out scores" in Path("runs/iql/version_0/report.html").read_text()
