"""Runs in a guest, as what the proxy forwards to. `http.server` would triple its start's time."""

import base64
import hashlib
import json
import os
import socket
import struct
import threading
import time
from socketserver import StreamRequestHandler, ThreadingTCPServer

LISTENERS = {8000: "0.0.0.0", 8001: "127.0.0.1", 8002: "::1", 8003: "169.254.0.2"}
LISTENERS |= {8004: "sandbox", 8005: "127.8.9.10", 8006: "::ffff:127.0.1.1"}
BLOCK = hashlib.shake_128(b"block").digest(1 << 16)

_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_CLOSE, _PING, _PONG = 8, 9, 10


class Handler(StreamRequestHandler):
    def handle(self):
        words = self.read_line().split(" ")
        if len(words) != 3 or not words[2].startswith("HTTP/"):
            return self.begin(400)
        self.method, self.path, _ = words
        self.fields = [line.split(":", 1) for line in iter(self.read_line, "")]
        self.headers = {name.lower(): value.strip() for name, value in self.fields}
        name, _, self.argument = self.path[1:].partition("/")
        return getattr(self, f"serve_{name}", self.serve_echo)()

    def read_line(self):
        return self.rfile.readline().decode("latin-1").rstrip("\r\n")

    def begin(self, status, *headers):
        self.wfile.write("\r\n".join([f"HTTP/1.1 {status} -", *headers, "", ""]).encode())

    def body(self):
        if "content-length" in self.headers:
            return self.rfile.read(int(self.headers["content-length"]))
        body = bytearray()
        while "transfer-encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        if "transfer-encoding" in self.headers:
            self.rfile.readline()
        return body

    def record(self, text):
        with open(f"/tmp/{self.argument}", "w") as file:
            file.write(text)

    def serve_echo(self):
        seen = {
            "method": self.method,
            "path": self.path,
            "headers": self.headers,
            "names": [name for name, _ in self.fields],
            "md5": hashlib.md5(self.body()).hexdigest(),
        }
        reply = json.dumps(seen).encode()
        self.begin(200, f"Content-Length: {len(reply)}", "Set-Cookie: a=1", "Set-Cookie: b=2")
        self.wfile.write(reply if self.method != "HEAD" else b"")

    def serve_blocks(self):
        self.begin(200, f"Content-Length: {int(self.argument) * len(BLOCK)}")
        for _ in range(int(self.argument)):
            self.wfile.write(BLOCK)

    def serve_verbatim(self):
        self.wfile.write(self.body())

    def serve_refusal(self):
        self.begin(413, "Content-Length: 2")
        self.wfile.write(b"no")

    def serve_events(self):
        self.begin(200, "Content-Type: text/event-stream")
        self.wfile.write(b"data: first\n\n")
        self.serve_silence()

    def serve_silence(self):
        self.record("waiting")
        try:
            self.rfile.read()
        finally:
            self.record("hung up")

    def switch(self):
        """Accept any upgrade, and greet in the same packet with what the request held."""
        seen = [self.headers.get(name) for name in ("connection", "http2-settings")]
        greeting = json.dumps([*seen, self.body().decode()])
        head = (
            f"HTTP/1.1 101 -\r\nConnection: Upgrade\r\nUpgrade: {self.headers.get('upgrade')}\r\n"
        )
        self.wfile.write(f"{head}X-Mine: kept\r\n\r\n{greeting}\n".encode())

    def serve_mirror(self):
        self.switch()
        while data := self.rfile.read1():
            self.wfile.write(data)
        self.wfile.write(b"after your end")

    def serve_sink(self):
        self.switch()
        self.connection.shutdown(socket.SHUT_WR)
        self.record(hashlib.md5(self.rfile.read()).hexdigest())

    def serve_patience(self):
        self.switch()
        try:
            self.rfile.read()
        except ConnectionResetError:
            self.record("reset")

    def serve_crash(self):
        if "upgrade" in self.headers:
            self.switch()
        else:
            self.begin(200)
        self.wfile.write(b"half")
        while not os.access(f"/tmp/{self.argument}", os.F_OK):
            time.sleep(0.05)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())

    def serve_websocket(self):
        key = self.headers["sec-websocket-key"] + _WEBSOCKET_GUID
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        headers = ["Upgrade: websocket", "Connection: Upgrade", f"Sec-WebSocket-Accept: {accept}"]
        if offered := self.headers.get("sec-websocket-protocol"):
            headers.append(f"Sec-WebSocket-Protocol: {offered.split()[-1]}")
        self.begin(101, *headers)
        self.send_frame(0x81, self.headers["host"].encode())
        while head := self.rfile.read(2):
            size = head[1] & 127
            size = int.from_bytes(self.rfile.read(2 if size == 126 else 8)) if size > 125 else size
            mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
            data = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)
            if data == b"leave":
                return self.send_frame(0x80 | _CLOSE, struct.pack(">H", 4002) + b"as asked")
            self.send_frame(0x80 | _PONG if head[0] & 15 == _PING else head[0], data)
            if head[0] & 15 == _CLOSE:
                return self.record(f"{int.from_bytes(data[:2])} {data[2:].decode()}")
        return self.record("hung up")

    def send_frame(self, first, data):
        size = bytes([len(data)]) if len(data) < 126 else b"\x7f" + len(data).to_bytes(8)
        self.wfile.write(bytes([first]) + size + data)


class Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, host, port):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), Handler)

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


if __name__ == "__main__":
    for port, host in LISTENERS.items():
        threading.Thread(target=Server(host, port).serve_forever, args=[None]).start()
    print("ready", flush=True)
