"""A proxy in front of the tests' registry, which counts requests, asks for tokens, or fails."""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.template.images.registry import PASSWORD, USERNAME

TOKEN = "a-token-for-the-reader"


class RegistryProxy(ThreadingHTTPServer):
    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.upstream = httpx.Client(base_url=f"http://{registry.address}")
        self.wants_token = False
        self.paths = []
        # By substring of a path, the faults for its next requests: a status, "cut" or "hang".
        self.faults = {}
        self.is_hanging = threading.Event()

    def count(self, piece):
        return sum(piece in path for path in self.paths)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, given = self.server, self.headers["Authorization"]
        if self.path.startswith("/token"):
            basic = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
            if given != f"Basic {basic}":
                return self._reply(401)
            return self._reply(200, json.dumps({"token": TOKEN}).encode())
        if proxy.wants_token and given != f"Bearer {TOKEN}":
            challenge = f'Bearer realm="http://{proxy.address}/token",service="tests"'
            return self._reply(401, headers={"WWW-Authenticate": challenge})

        proxy.paths.append(self.path)
        due = [faults for piece, faults in proxy.faults.items() if piece in self.path and faults]
        fault = due[0].pop(0) if due else None
        if isinstance(fault, int):
            return self._reply(fault, headers={"Retry-After": "0"})
        accept = ", ".join(self.headers.get_all("Accept", ["*/*"]))
        reply = proxy.upstream.get(self.path, headers={"Accept": accept})
        kind = {"Content-Type": reply.headers["Content-Type"]}
        self._reply(reply.status_code, reply.content, kind, half=bool(fault))
        if fault == "hang":
            proxy.is_hanging.set()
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
        """Log nothing."""


@contextmanager
def open_proxy(registry):
    with RegistryProxy(registry) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
