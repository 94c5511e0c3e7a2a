"""A port on loopback in front of a stand-in or a real server, which records the calls and can spoil them."""

import atexit
import json
import os
import shutil
import socket
import tempfile
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from support.models import save_model
from support.rollouts.servers.real import RealVllm
from support.rollouts.servers.stand_in import StandIn

INSTALLED = os.environ.get("LITPOLICY_TEST_VLLM")
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SHORT = 3.0 if INSTALLED else 1.0  # seconds, for a test that must see the time limit pass
HANG_UP = None  # what a rule returns to close the connection without a reply


@cache
def served_model():
    """The folder of the model that every server starts with."""
    folder = Path(tempfile.mkdtemp()).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_model(folder=folder / "model", tie_word_embeddings=True, **SHAPE)


@cache
def engines():
    """Two servers, which all tests share."""
    return [RealVllm(INSTALLED, served_model()) if INSTALLED else StandIn(served_model()) for _ in range(2)]


class Call(NamedTuple):
    method: str
    path: str
    body: dict | None
    authorization: str | None = None

    @property
    def route(self):
        return self.path.partition("?")[0]

    @property
    def is_sampling(self):
        """Whether it asks for an answer, and is none of the checks."""
        return self.route == "/v1/completions" and "stop" in self.body


class Front:
    """Passes each call to `rule`, which by default is `forward`. `released` is set when the test ends."""

    def __init__(self, engine):
        if isinstance(engine, RealVllm):
            engine.start()
            engine.wait()
        self.engine = engine
        self.rule = self.forward
        self.calls = []
        self.released = threading.Event()
        self._port = 0
        self._sockets = set()
        self._server = None
        self.restart()
        self.url = f"http://127.0.0.1:{self._port}"

    def forward(self, call):
        return self.engine(*call[:3])

    def hang(self, call):
        self.released.wait(120)
        return HANG_UP

    def spoil(self, route, change):
        """Have `change` alter each good reply on a route, in place. The route `sampling` is that of answers."""

        def rule(call):
            status, reply = self.forward(call)
            if status == 200 and route == ("sampling" if call.is_sampling else call.route):
                change(reply)
            return status, reply

        self.rule = rule

    def bodies(self, route):
        return [call.body for call in self.calls if route == ("sampling" if call.is_sampling else call.route)]

    def adapters(self):
        return [card["id"] for card in self.engine("GET", "/v1/models", None)[1]["data"] if card["parent"]]

    def version(self):
        return self.engine("GET", "/weight_info", None)[1]["weight_version"]

    def forget(self):
        """Put the engine back as a new process would be."""
        for name in self.adapters():
            self.engine("POST", "/v1/unload_lora_adapter", {"lora_name": name})
        if self.version() != "default":
            self.engine("POST", "/update_weight_version", {"new_version": "default"})
            reload = {"method": "reload_weights", "kwargs": {"weights_path": served_model()}}
            self.engine("POST", "/collective_rpc", reload)
            self.engine("POST", "/resume", None)

    def kill(self):
        server, self._server = self._server, None
        if server is not None:
            server.shutdown()
            server.server_close()
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def restart(self):
        self.kill()
        self.forget()
        self._server = _Listener(("127.0.0.1", self._port), _Handler)
        self._server.front = self
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.released.set()
        self.kill()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def process_request(self, request, address):
        self.front._sockets.add(request)
        super().process_request(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def answer(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(self.command, self.path, json.loads(content or "null"), self.headers.get("Authorization"))
        self.server.front.calls.append(call)
        result = self.server.front.rule(call)
        if result is HANG_UP:
            self.close_connection = True
            return
        status, reply = result
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *arguments):
        pass
