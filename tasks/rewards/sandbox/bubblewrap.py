"""Starting the harness under bubblewrap, with nothing of this machine but the interpreter."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from litpolicy.errors import UsageError, brief, require

from .channel import PASSED, UNTESTED
from .harness import FOLDER, READY
from .limits import MACHINES, Limits

_INSTALL = "Install it with `apt-get install bubblewrap`, `dnf install bubblewrap` or `conda install bubblewrap`."
_ISOLATION = "--unshare-all --unshare-user --uid 65534 --gid 65534 --cap-drop ALL --hostname sandbox"
_LIFETIME = "--die-with-parent --new-session --as-pid-1"


def require_sandbox() -> None:
    """Refuse unless a right answer passes in the sandbox."""
    _try_out(_bubblewrap())


def run_tests(answer: str, prompt: str, test: str, entry_point: str, limits: Limits) -> float | None:
    """Give 1 if an answer passes its tests and 0 if not, or None if they cannot run or never use it."""
    row = {"answer": answer, "prompt": prompt, "test": test, "entry_point": entry_point}
    try:
        done = subprocess.run(
            _command(limits),
            input=json.dumps(row).encode(),
            capture_output=True,
            timeout=limits.clock_seconds,
            env={},
            start_new_session=True,  # a Ctrl-C that lets the update finish must not fail its answers
        )
    except subprocess.TimeoutExpired as late:
        if late.stdout == READY:
            return 0.0
        raise UsageError(f"The sandbox of code_tests did not start in {limits.clock_seconds} seconds.") from None
    if done.stdout != READY:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise UsageError(
            f"The sandbox of code_tests does not start: {brief(said)}. It needs bubblewrap 0.8 or later, and a kernel "
            "and container that allow user namespaces. See docs/language/code-tests.md."
        )
    return None if done.returncode == UNTESTED else float(done.returncode == PASSED)


def _bubblewrap() -> str:
    is_supported = sys.platform == "linux" and platform.machine() in MACHINES
    require(is_supported, "The reward code_tests runs code only under bubblewrap, on Linux for x86-64 or Arm64.")
    program = shutil.which("bwrap")
    require(program, f"The reward code_tests runs code only in a sandbox, and bubblewrap is missing. {_INSTALL}")
    return str(program)


@cache
def _try_out(program: str) -> None:
    score = run_tests("def one(): return 1", "", "assert one() == 1", "", Limits())
    require(score == 1, f"A right answer fails in the sandbox of code_tests, which {program} started.")


def _command(limits: Limits) -> list[str]:
    """Write the command. It mounts no /proc and no /dev, whose files root could change even without capabilities."""
    python, interpreter = _interpreter()
    return [
        *(_bubblewrap(), *_ISOLATION.split(), *_LIFETIME.split()),
        *("--size", str(limits.disk_bytes), "--tmpfs", FOLDER, "--chdir", FOLDER),
        *interpreter,
        *("--ro-bind", str(Path(__file__).parent), "/harness/sandbox", "--remount-ro", "/"),
        *("--setenv", "PYTHONPATH", "/harness", "--setenv", "PYTHONHASHSEED", "0"),
        *(python, "-S", "-P", "-B", "-X", "utf8", "-m", "sandbox.harness", *map(str, limits)),
    ]


@cache
def _interpreter() -> tuple[str, list[str]]:
    """Return Python's path in the sandbox, and the options that bind it, its library and the shared objects they load.

    They go to new places, so that none lies in the writable folder.
    """
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    library = Path(sysconfig.get_path("stdlib")).resolve()
    inside = f"/python/{sys.platlibdir}/{library.name}"
    options = ["--ro-bind", str(python), "/python/bin/python", "--ro-bind", str(library), inside]
    options += ["--setenv", "PYTHONHOME", "/python", "--setenv", "LD_LIBRARY_PATH", "/python/shared"]
    if (library / "site-packages").is_dir() and not (library / "site-packages").is_symlink():
        options += ["--tmpfs", f"{inside}/site-packages", "--remount-ro", f"{inside}/site-packages"]
    require(shutil.which("ldd"), "The reward code_tests needs the program ldd, to find what Python loads.")
    modules = [file for file in sorted(library.glob("lib-dynload/*.so")) if not file.name.startswith(("_tk", "_test"))]
    listed = subprocess.run(["ldd", python, *modules], capture_output=True, text=True, timeout=120).stdout
    places: dict[str, str] = {}
    for name, file in re.findall(r"(?m)^\t(?:(\S+) => )?(/.*) \(0x\w+\)$", listed):
        # The loader is asked for by its path, and some builds name libpython relative to the program.
        place = name or file
        if "/../" in place:
            place = f"/python/lib/{os.path.basename(place)}"
        places.setdefault(place if place.startswith("/") else f"/python/shared/{place}", file)
    for place, file in places.items():
        options += ["--ro-bind", file, place]
    return "/python/bin/python", options
