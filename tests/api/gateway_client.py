"""Runs in a guest: what curl cannot say. Each argument is a call, and gets a line of output."""

import os
import socket
import ssl
import sys
from functools import cache


def _connect(host, port, name=None):
    plain = socket.create_connection((host, port), 60)
    return _context().wrap_socket(plain, server_hostname=name) if name else plain


@cache
def _context():
    return ssl.create_default_context()


def _read_until(stream, end):
    data = b""
    while not data.endswith(end) and (more := stream.recv(1)):
        data += more
    return data


def statuses(host, port, name, *requests):
    """Send requests in turn on one connection, and give each status."""
    stream, found = _connect(host, port, name), []
    for request in requests:
        stream.sendall(request.encode())
        head = _read_until(stream, b"\r\n\r\n")
        found.append(head.split()[1].decode())
        length = int(head.lower().partition(b"content-length:")[2].split()[0])
        while length:
            length -= len(stream.recv(length))
    return " ".join(found)


def talk(host, port, text):
    stream = _connect(host, port)
    stream.sendall(text.encode())
    if text:
        stream.shutdown(socket.SHUT_WR)
    return repr(stream.makefile("rb").read() if text else stream.recv(99))


def duplex(name):
    stream = _connect(name, 443, name)
    stream.sendall(f"POST /duplex HTTP/1.1\r\nHost: {name}\r\n".encode())
    stream.sendall(b"Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n")
    for word in b"one", b"two":
        stream.sendall(b"3\r\n%b\r\n" % word)
        assert _read_until(stream, word).endswith(word)
    return "echoed"


def websocket(name, port):
    stream = _connect(name, port, name)
    head = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
    head += f"Host: {name}:{port}\r\nSec-WebSocket-Key: {'A' * 22}==\r\n"
    stream.sendall(f"GET /chat HTTP/1.1\r\n{head}\r\n".encode())
    assert b" 101 " in _read_until(stream, b"\r\n\r\n")
    for word in b"one", b"two":
        stream.sendall(b"\x81\x83" + bytes(4) + word)
        assert _read_until(stream, word) == b"\x81\x03" + word
    return "echoed"


def ask(server, name):
    """Give the code of a name server's answer, and its address if it has one."""
    asker = socket.socket(type=socket.SOCK_DGRAM)
    labels = b"".join(bytes([len(each)]) + each.encode() for each in name.split("."))
    asker.connect((server, 53))
    asker.send(bytes.fromhex("0001 0100 0001 000000000000") + labels + b"\0\0\1\0\1")
    reply = asker.recv(512)
    return socket.inet_ntoa(reply[-4:]) if reply[7] else f"code {reply[3] & 15}"


def hold(host, count):
    """Open connections, and count those that are still open after the last."""
    request = f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()
    address, served, streams = socket.gethostbyname(host), 0, []
    for _ in range(count):
        try:
            streams.append(stream := _connect(address, 80))
            stream.sendall(request)
            served += bool(stream.recv(999))
        except ConnectionError:
            continue
    return served


if __name__ == "__main__":
    for call in sys.argv[1:]:
        try:
            print(eval(call))
        except OSError as error:
            print("refused" if isinstance(error, ConnectionError) else os.strerror(error.errno))
