"""Each peer gets an environment of its own, which borrows torch and whatever else it does not pin from ours."""

import subprocess
import sys
import sysconfig
from pathlib import Path

PEERS = {
    "trl": ["trl==1.20.*"],
    "trl-ppo": ["trl==1.12.0"],  # the last release with PPO
    "torchrl": ["torchrl==0.15.*"],
    "llama.cpp": ["cmake", "gguf", "ninja", "scikit-build-core"],
    "pyoperon": ["pyoperon", "scikit-learn"],
    "d3rlpy": ["d3rlpy==2.8.1"],
    "door": ["d3rlpy==2.8.1", "gymnasium-robotics==1.3.1"],
}


def python_of(peer):
    """The interpreter of a peer's environment, which is built on first use."""
    folder = Path(sys.prefix, "peers", peer)
    python = folder / "bin" / "python"
    is_ready = (folder / "ready").exists()
    if not is_ready:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(str(Path(sysconfig.get_path("purelib")).resolve()))  # ours may have moved
    if not is_ready:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS[peer]], check=True, capture_output=True)
        (folder / "ready").touch()
    return python
