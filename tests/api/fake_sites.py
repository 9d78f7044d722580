"""Web sites and a SOCKS5 proxy for guests to reach, on the hosts of `fake_network`."""

import hashlib
import json
import select
import socket
import socketserver
import ssl
import threading
from contextlib import ExitStack, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import trustme
from websockets import ConnectionClosed
from websockets.sync.server import serve

from aenv.vm import linux
from tests.api.fake_network import serving
from tests.support.harness import WAIT_TIMEOUT

TLS_PORTS, WEBSOCKET_PORT, BANNER_PORT = (443, 8443), 9443, 2525
PROXY_PORT, TLS_PROXY_PORT = 1080, 1443


class Seen(NamedTuple):
    address: str  # That the request came to.
    path: str
    headers: dict[str, str]  # By names in lower case.


class _Site(SimpleHTTPRequestHandler):
    """Serves a folder, and a few paths of its own. No reply shows a header of the request."""

    protocol_version = "HTTP/1.1"

    def __init__(self, sites, *arguments):
        self.sites = sites
        with suppress(OSError):
            super().__init__(*arguments, directory=sites.folder)

    def log_message(self, *_):
        pass

    def do_GET(self):
        address = self.connection.getsockname()[0]
        headers = {name.lower(): ",".join(self.headers.get_all(name)) for name in self.headers}
        self.sites.seen.append(Seen(address, self.path, headers))
        if self.path == "/":
            self._reply(address)
        elif self.path == "/duplex":
            self._echo_chunks()
        elif self.command == "POST":
            body = self.rfile.read(int(self.headers["content-length"]))
            self._reply(json.dumps({"md5": hashlib.md5(body).hexdigest()}))
        else:
            super().do_GET()

    do_POST = do_TRACE = do_GET

    def _reply(self, text):
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())

    def _echo_chunks(self):
        """Answer each chunk before the next is sent, which no buffering relay could get through."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while size := int(self.rfile.readline(), 16):
            self.wfile.write(b"%x\r\n%b" % (size, self.rfile.read(size + 2)))
        self.wfile.write(b"0\r\n" + self.rfile.readline())


class _Banner(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            self.wfile.write(b"220 ready\n")
            self.wfile.write(self.rfile.read().upper())


class _Socks(socketserver.BaseRequestHandler):
    """Wants the login `me`, `hunter2`, and leads every connection to the host that it is on."""

    def handle(self):
        with suppress(OSError, ValueError), self.request.makefile("rwb", 0) as client:
            if 2 not in client.read(client.read(2)[1]):
                return client.write(b"\5\xff")
            client.write(b"\5\2")
            login = client.read(client.read(2)[1]), client.read(client.read(1)[0])
            client.write(b"\1" + bytes([login != (b"me", b"hunter2")]))
            *_, kind = client.read(4)
            host = socket.inet_ntoa(client.read(4)) if kind == 1 else client.read(client.read(1)[0])
            port = int.from_bytes(client.read(2))
            self.server.sites.proxied.append((host if kind == 1 else host.decode(), port))
            with self.server.sites.connect(self.request.getsockname()[0], port) as server:
                client.write(b"\5\0\0\3\4here\0\0")
                _relay(self.request, server)
        return None


def _relay(one, other):
    """In one thread, since two must not use one TLS socket."""
    peer = {one: other, other: one}
    while True:
        pending = [each for each in peer if isinstance(each, ssl.SSLSocket) and each.pending()]
        for source in pending or select.select(peer, [], [])[0]:
            if not (chunk := source.recv(1 << 16)):
                return
            peer[source].sendall(chunk)


class Sites(ExitStack):
    """One server for every address of a namespace, with a certificate for `names`."""

    def __init__(self, namespace, folder, names):
        super().__init__()
        self.folder, self.authority = folder, trustme.CA()
        self.seen, self.proxied = [], []
        self._namespace = namespace
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.authority.issue_cert(*names).configure_cert(self._tls)

    def __enter__(self):
        with linux.inside("net", self._namespace):
            for port in 80, *TLS_PORTS:
                self._serve(ThreadingHTTPServer, port, partial(_Site, self), tls=port != 80)
            self._serve(socketserver.ThreadingTCPServer, BANNER_PORT, _Banner, tls=False)
            for port in PROXY_PORT, TLS_PROXY_PORT:
                self._serve(socketserver.ThreadingTCPServer, port, _Socks, tls=port != PROXY_PORT)
            websockets = serve(self._echo_messages, "0.0.0.0", WEBSOCKET_PORT, ssl=self._tls)
        threading.Thread(target=websockets.serve_forever, daemon=True).start()
        self.callback(websockets.shutdown)
        return self

    def connect(self, address, port):
        with linux.inside("net", self._namespace):
            return socket.create_connection((address, port), WAIT_TIMEOUT)

    def _serve(self, kind, port, handler, *, tls):
        server = kind(("0.0.0.0", port), handler, bind_and_activate=False)
        server.sites, server.request_queue_size = self, 1024
        socketserver.TCPServer.server_bind(server)  # HTTP's own would look the host's name up.
        server.server_activate()
        if tls:
            server.socket = self._tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.enter_context(serving(server))

    def _echo_messages(self, connection):
        request = connection.request
        headers = {name.lower(): value for name, value in request.headers.raw_items()}
        self.seen.append(Seen(connection.local_address[0], request.path, headers))
        with suppress(ConnectionClosed):
            for message in connection:
                connection.send(message)
