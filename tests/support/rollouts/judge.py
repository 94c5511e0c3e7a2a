"""A stand-in for a judge's server, on loopback."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def saying(content, finish_reason="stop"):
    """A reply's status, body and headers."""
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}, {}


def refusing(status, message="no", retry_after=None):
    return status, {"error": {"message": message}}, {} if retry_after is None else {"Retry-After": retry_after}


def by_length(case):
    length = len(str(case["answer"]))
    return saying(json.dumps({"reason": f"It has {length} characters.", "score": length % 11}))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case = json.loads(body["messages"][-1]["content"])
        with server.lock:
            server.requests.append(body)
            server.cases.append(case)
            server.times.append(time.monotonic())
            is_refused = server.refuse_every and len(server.requests) % server.refuse_every == 0
            server.refused += bool(is_refused)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        if urlsplit(self.path).path != "/v1/chat/completions" or body["model"] != "grader":
            reply = refusing(404, "no such model or path")
        elif self.headers["Authorization"] != (server.key and f"Bearer {server.key}"):
            reply = refusing(401, f"bad key {self.headers['Authorization']}")
        else:
            reply = refusing(429, retry_after="0") if is_refused else server.reply(case)
        with server.lock:
            server.in_flight -= 1
        if reply is not None:  # or else the connection is dropped
            with suppress(ConnectionError):
                self.answer(*reply)

    def answer(self, status, body, headers):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class JudgeServer(ThreadingHTTPServer):
    """Serves the model `grader`, which answers with `reply(case)`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.lock = threading.Lock()
        self.reply, self.key = by_length, None
        self.requests, self.cases, self.times = [], [], []
        self.refuse_every = self.refused = self.in_flight = self.most_in_flight = 0


@contextmanager
def judge_server():
    with JudgeServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
