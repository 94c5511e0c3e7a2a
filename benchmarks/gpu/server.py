"""A vLLM server of random weights on the second GPU, started as TRL's trainers need it."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx2


def command_for(folder, port, flags):
    """TRL's own command line. Its trainers then send the server their weights."""
    from trl.scripts.vllm_serve import ScriptArguments, build_command

    settings = ScriptArguments(model=folder, host="127.0.0.1", port=port, dtype="bfloat16", enable_prefix_caching=True)
    return build_command(settings, ["--load-format", "dummy", *flags])


@contextmanager
def serving(folder, flags):
    """Yield the server's address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]}
    env |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1"}
    with subprocess.Popen(command_for(folder, port, flags), env=os.environ | env, stdout=sys.stderr) as server:
        try:
            while not _answers(url):
                if server.poll() is not None:
                    raise RuntimeError(f"vLLM ended with status {server.returncode}")
                time.sleep(1)
            yield url
        finally:
            server.terminate()


def _answers(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    return False
