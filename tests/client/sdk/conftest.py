import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aenv.client import Sandbox


@pytest.fixture
def source(node, tidy):
    return Sandbox.create(timeout=3600, metadata={"run": "client"})


@pytest.fixture
def relay(node):
    """Stands before the node's API. `before_fork` and `after_fork` run around each fork.

    If the second returns True, the reply is lost.
    """

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if is_fork := self.path.endswith("/fork"):
                server.before_fork()
            reply = node.api.request(self.command, self.path, content=body)
            if is_fork and server.after_fork():
                return
            self.send_response_only(reply.status_code)
            self.send_header("Content-Length", str(len(reply.content)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.before_fork = server.after_fork = lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()
