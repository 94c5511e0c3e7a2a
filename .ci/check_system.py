"""Say, before anything is downloaded, where this machine does not suit the pinned versions.

It uses nothing that is newer than Python 3.6, since that may be what is wrong.
"""

import platform
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

PYTHON = (3, 11)
GLIBC = (2, 31)  # of llguidance's wheel
DRIVER = (580,)  # the first for CUDA 13, which the pinned torch is built for


def numbers(version):
    """Read the first two numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def driver_version():
    """Return the NVIDIA driver's version, or an empty text if none is working."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        found = re.match(r"\d+\.\d+", subprocess.check_output(query, stderr=subprocess.DEVNULL, timeout=30).decode())
    except (OSError, subprocess.SubprocessError):
        return ""
    return found.group() if found else ""


def main():
    """Stop where the installation would fail, and warn where it could not use the GPUs."""
    if numbers(platform.python_version()) < PYTHON:
        sys.exit(
            f"Error: litpolicy needs Python 3.11 or later, and this is {platform.python_version()}. Delete .venv "
            "and name another, as in `make setup PYTHON=python3.12`."
        )
    library, version = platform.libc_ver()
    if library == "glibc" and numbers(version) < GLIBC and not (find_spec("llguidance") or shutil.which("cargo")):
        sys.exit(
            f"Error: llguidance's wheel needs glibc 2.31, and this system has {version}. Install Rust, so that pip can "
            "build it, or use a container with a newer system."
        )
    driver = driver_version()
    if driver and numbers(driver) < DRIVER and not find_spec("torch"):
        sys.stderr.write(
            f"Warning: the pinned torch needs NVIDIA driver 580 or later, and this one is {driver}, so runs will be on "
            "the CPU. Once this has finished, update the driver or install a CUDA 12 build of torch into .venv.\n"
        )


if __name__ == "__main__":
    main()
