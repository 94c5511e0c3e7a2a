"""Learn at once that another process of the run has failed or died. NCCL would wait for it until its time limit.

Each process holds a TCP connection to the main one, and says on it how it ended. The kernel closes the connection of
a process that is killed, and keep-alive probes find a node that is gone. A busy process is never taken for a dead one.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from lightning.pytorch import Trainer

CONNECT_SECONDS = 20
MAX_LINE = 4096
KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}  # so a silent node is lost after 40 seconds


class Ending(NamedTuple):
    """How a process ended."""

    status: int
    message: str = ""


class Peers:
    """The connections of one process. `on_failure` is called once, from another thread.

    Attributes:
        failure: The first that was heard of.
    """

    def __init__(self, on_failure: Callable[[Ending], None]) -> None:
        self.failure: Ending | None = None
        self._on_failure = on_failure
        self._heard = threading.Event()
        self._lock = threading.Lock()
        self._connections: dict[int, socket.socket] = {}
        self._ended = False

    def connect(self, trainer: Trainer) -> bool:
        """Connect the processes, which must all call this together. Returns whether this one has its connections."""
        one_node = trainer.num_nodes == 1
        if trainer.is_global_zero:
            with _listen(one_node=one_node) as server:
                _, token = trainer.strategy.broadcast((server.getsockname()[1], secrets.token_hex(16)))
                self._accept(server, token, trainer.world_size - 1)
        else:
            port, token = trainer.strategy.broadcast((0, ""))
            with suppress(OSError):
                address = "127.0.0.1" if one_node else os.environ["MASTER_ADDR"]
                self._connections[0] = socket.create_connection((address, port), CONNECT_SECONDS)
                self._connections[0].sendall(f"{token}{trainer.global_rank:8}".encode())
        for rank, connection in self._connections.items():
            _keep_alive(connection)
            threading.Thread(target=self._watch, args=(rank, connection), daemon=True).start()
        if hasattr(os, "register_at_fork"):  # a forked helper would hold the connection open after our death
            os.register_at_fork(after_in_child=self._forget)
        return len(self._connections) == (trainer.world_size - 1 if trainer.is_global_zero else 1)

    def wait_for_failure(self, seconds: float) -> Ending | None:
        """Return the first failure, if one is heard of within so long."""
        self._heard.wait(seconds)
        return self.failure

    def end(self, ending: Ending) -> None:
        """Tell the others how this process ends. It listens to them no longer."""
        self._ended = True
        self._tell(ending)

    def _accept(self, server: socket.socket, token: str, count: int) -> None:
        deadline = time.monotonic() + CONNECT_SECONDS
        while len(self._connections) < count:
            left = deadline - time.monotonic()
            if left <= 0:
                return
            with suppress(OSError, ValueError):
                server.settimeout(left)
                connection, _ = server.accept()
                connection.settimeout(left)
                greeting = connection.recv(len(token) + 8)
                if greeting.startswith(token.encode()):
                    self._connections[int(greeting[len(token) :])] = connection

    def _watch(self, rank: int, connection: socket.socket) -> None:
        ending = Ending(1, f"Process {rank} is gone: it was killed, perhaps for lack of memory, or its node was lost.")
        with suppress(OSError, ValueError):
            ending = Ending(*json.loads(_read_line(connection)))
        with self._lock:
            if not ending.status or self._ended or self.failure is not None:
                return
            self.failure = ending
        self._tell(ending)  # the main process passes it on
        self._heard.set()
        self._on_failure(ending)

    def _tell(self, ending: Ending) -> None:
        for connection in self._connections.values():
            with suppress(OSError):
                connection.sendall(json.dumps(ending).encode() + b"\n")

    def _forget(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()


def _read_line(connection: socket.socket) -> bytes:
    """Read one line. A file object would keep the connection open in a forked child."""
    received = b""
    while b"\n" not in received:
        part = connection.recv(MAX_LINE)
        if not part:
            break
        received += part
    return received.partition(b"\n")[0]


def _listen(*, one_node: bool) -> socket.socket:
    if one_node:
        return socket.create_server(("127.0.0.1", 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _keep_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
