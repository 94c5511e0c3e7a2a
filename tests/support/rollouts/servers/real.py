"""The real vLLM on a CPU, from the environment that install.sh makes."""

import atexit
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx2

from support.jobs import free_port

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "-1",  # when this is empty, vLLM expects a GPU to come later, and uses Triton
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}
FLAGS = (
    *("--logprobs-mode=processed_logprobs", "--generation-config=vllm", "--enable-lora", "--max-lora-rank=16"),
    *("--host=127.0.0.1", "--dtype=float32", "--enforce-eager"),
    *("--max-model-len=1024", "--no-enable-chunked-prefill", "--max-num-seqs=32"),
)
START_SECONDS = 600


class RealVllm:
    """One server's processes. They end with the tests'."""

    def __init__(self, installed, model):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(model).with_name(f"vllm-{port}.log")
        self.line = [Path(installed, "bin/vllm"), "serve", model, f"--port={port}", *FLAGS]
        self.client = httpx2.Client(timeout=120, trust_env=False, limits=httpx2.Limits(keepalive_expiry=1))
        self.process = None
        atexit.register(self.kill)
        self.start()

    def start(self):
        if self.process is None or self.process.poll() is not None:
            environment = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"} | ENVIRONMENT
            with self.log.open("a") as log:
                self.process = subprocess.Popen(
                    self.line, env=environment, cwd=self.log.parent, stdout=log, stderr=log, start_new_session=True
                )

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                return self("GET", "/server_info", None)  # which is slow the first time
            time.sleep(0.5)
        raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-3000:]}")

    def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.process = None

    def __call__(self, method, path, body):
        reply = self.client.request(method, self.url + path, json=body)
        is_json = reply.headers.get("content-type", "").startswith("application/json")
        return reply.status_code, reply.json() if is_json else reply.text
