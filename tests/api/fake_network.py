"""Fake hosts and DNS for guests to reach, in the tests' own namespaces, which have no way out."""

import os
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aenv.vm import linux

RESOLV_CONF = Path("/etc/resolv.conf")

HOST = "203.0.113.1"  # The node's own address on the link to the others.
PUBLIC, OTHER_PUBLIC = "203.0.113.10", "203.0.113.20"
PRIVATE = ("10.9.0.9", "172.16.9.9", "192.168.9.9", "100.64.9.9", "169.254.9.9")
PERMITTED = "10.8.0.8"
PORT = 7007
MTU = 1300


@contextmanager
def serving(server):
    server.daemon_threads, server.block_on_close = True, False
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    with server:
        yield
        server.shutdown()


class _Greeter(socketserver.StreamRequestHandler):
    """Answers each line with the caller's address and the size of the connection's segments."""

    def handle(self):
        segment = self.request.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        try:
            for _ in self.rfile:
                self.wfile.write(f"{self.client_address[0]} {segment}\n".encode())
        except ConnectionError:
            return


class _DatagramEcho(socketserver.DatagramRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read())


def greeter(address):
    return serving(socketserver.ThreadingTCPServer((address, PORT), _Greeter))


@contextmanager
def other_hosts(*more):
    """Serve every fake address from one namespace, whose only route back is to `HOST`."""
    addresses = (PUBLIC, OTHER_PUBLIC, PERMITTED, *PRIVATE, *more)
    with linux.inside("net"):
        namespace = linux.open_namespace("net")
    with ExitStack() as stack:
        stack.callback(os.close, namespace)
        far = f"/proc/{os.getpid()}/fd/{namespace}"
        _ip(f"link add near mtu {MTU} up type veth peer name far mtu 1500 netns {far}")
        stack.callback(_ip, "link delete near")
        _ip(f"address add {HOST}/32 dev near", *(f"route add {to} dev near" for to in addresses))
        with linux.inside("net", namespace):
            _ip(*(f"address add {each}/32 dev far" for each in addresses))
            _ip("link set lo up", "link set far up", f"route add {HOST} dev far")
            stack.enter_context(greeter("0.0.0.0"))
            stack.enter_context(serving(socketserver.UDPServer((PUBLIC, PORT), _DatagramEcho)))
        yield namespace


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class NameServer(ExitStack):
    """A DNS server on loopback, like systemd's. Every name under `aenv.test` is this host."""

    ADDRESS = "127.0.0.53"

    def __init__(self, address=ADDRESS):
        super().__init__()
        self.ADDRESS = address
        self.names = {"far.test": PUBLIC}

    def __enter__(self):
        self.asked = []
        answer = self._answer

        class ByDatagram(socketserver.DatagramRequestHandler):
            def handle(self):
                self.wfile.write(answer(self.rfile.read()))

        class ByStream(socketserver.StreamRequestHandler):
            def handle(self):
                while size := int.from_bytes(self.rfile.read(2)):
                    reply = answer(self.rfile.read(size))
                    self.wfile.write(len(reply).to_bytes(2) + reply)

        class StreamServer(socketserver.ThreadingTCPServer):
            allow_reuse_address = True

        self.enter_context(serving(socketserver.UDPServer((self.ADDRESS, 53), ByDatagram)))
        self.enter_context(serving(StreamServer((self.ADDRESS, 53), ByStream)))
        return self

    def _answer(self, query):
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode())
            at += 1 + query[at]
        self.asked.append(name := ".".join(labels))
        address = "127.0.0.1" if name.endswith(".aenv.test") else self.names.get(name)
        record = b""
        if address and query[at + 1 : at + 3] == b"\0\1":  # The type A.
            record = bytes.fromhex("c00c 0001 0001 00000000 0004") + socket.inet_aton(address)
        flags = b"\x81\x80" if address else b"\x81\x83"
        counts = b"\0\1" + int(bool(record)).to_bytes(2) + bytes(4)
        return query[:2] + flags + counts + query[12 : at + 5] + record
