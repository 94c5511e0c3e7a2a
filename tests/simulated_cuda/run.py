"""Run a command so that each Python process that it starts has two simulated GPUs.

python tests/simulated_cuda/run.py python cli.py fit --config iql.yaml --trainer.devices 2

It needs a C++ compiler and a CPU build of torch. Without them it says so, and the command runs on the real hardware,
unless CI is set.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMPILER = os.environ.get("CXX", "c++")


def what_is_missing():
    if sys.platform != "linux" or (TORCH / "lib/libtorch_cuda.so").exists():
        return "Simulated CUDA needs Linux and a CPU build of torch."
    if shutil.which(COMPILER) is None:
        return f"Simulated CUDA needs a C++ compiler, and there is no {COMPILER}."
    return None


def built_shim():
    source = HERE / "shim.cpp"
    key = hashlib.sha256(source.read_bytes() + bytes(TORCH) + importlib.metadata.version("torch").encode())
    shim = HERE / "__pycache__" / f"shim-{key.hexdigest()[:12]}.so"
    if not shim.exists():
        shim.parent.mkdir(exist_ok=True)
        scratch = shim.with_suffix(f".{os.getpid()}")
        libraries = f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"
        subprocess.run([COMPILER, "-std=c++20", "-shared", "-fPIC", source, *libraries, "-o", scratch], check=True)
        scratch.replace(shim)
    return shim


def main():
    command = sys.argv[1:]
    if not command:
        raise SystemExit(__doc__)
    missing = what_is_missing()
    if missing and os.environ.get("CI"):
        raise SystemExit(missing)
    if missing:
        print(missing, file=sys.stderr)
        os.environ["SIMULATED_CUDA_MISSING"] = missing
    else:
        os.environ["SIMULATED_CUDA_SHIM"] = str(built_shim())
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
    if command[0] == "python":
        command[0] = sys.executable
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
