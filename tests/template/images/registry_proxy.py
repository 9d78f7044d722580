"""A door in front of the tests' registry, which counts requests, asks for tokens, or fails."""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.template.images.registry import PASSWORD, USERNAME

TOKEN = "a-token-for-the-reader"


class Gate(ThreadingHTTPServer):
    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.upstream = httpx.Client(base_url=f"http://{registry.address}")
        self.wants_token = False
        self.paths = []
        # For a piece of a path, what its next requests meet: a status, "cut" or "hang".
        self.faults = {}
        self.hanging = threading.Event()

    def count(self, piece):
        return sum(piece in path for path in self.paths)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        gate, given = self.server, self.headers["Authorization"]
        if self.path.startswith("/token"):
            basic = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
            if given != f"Basic {basic}":
                return self._reply(401)
            return self._reply(200, json.dumps({"token": TOKEN}).encode())
        if gate.wants_token and given != f"Bearer {TOKEN}":
            challenge = f'Bearer realm="http://{gate.address}/token",service="tests"'
            return self._reply(401, headers={"WWW-Authenticate": challenge})

        gate.paths.append(self.path)
        due = [faults for piece, faults in gate.faults.items() if piece in self.path and faults]
        fault = due[0].pop(0) if due else None
        if isinstance(fault, int):
            return self._reply(fault, headers={"Retry-After": "0"})
        accept = ", ".join(self.headers.get_all("Accept", ["*/*"]))
        reply = gate.upstream.get(self.path, headers={"Accept": accept})
        kind = {"Content-Type": reply.headers["Content-Type"]}
        self._reply(reply.status_code, reply.content, kind, half=bool(fault))
        if fault == "hang":
            gate.hanging.set()
            with suppress(ConnectionError):
                self.rfile.read()
        return None

    def _reply(self, status, content=b"", headers=None, half=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if half else content)

    def log_message(self, *arguments):
        """Quietly."""


@contextmanager
def open_gate(registry):
    with Gate(registry) as gate:
        threading.Thread(target=gate.serve_forever, args=[0.02]).start()
        try:
            yield gate
        finally:
            gate.shutdown()
