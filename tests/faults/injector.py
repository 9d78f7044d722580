"""The test's end of the seams: it names each step, and lets a fault strike at one of them."""

import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress


class Director(socketserver.ThreadingUnixStreamServer):
    request_queue_size = 1024

    def __init__(self, path, target, fault):
        super().__init__(str(path), _Step)
        self.steps = []
        self.has_struck = False
        self._counts = Counter()
        self._target, self._fault = target, fault
        self._lock = threading.Lock()

    def judge(self, label):
        """Steps go by what they do and how often that has been done, not by their order."""
        with self._lock:
            self._counts[label] += 1
            step = f"{label}.{self._counts[label]}"
            if not label.startswith("background "):
                self.steps.append(step)
            if step == self._target:
                self.has_struck = True
            elif not self.has_struck:
                return None
        if step == self._target:
            return self._fault.strike()
        return self._fault.linger(label.removeprefix("background "))


class _Step(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # The fault may have killed whoever asked.
            verdict = self.server.judge(self.request.recv(1024).decode())
            self.request.sendall((verdict or "").encode())


@contextmanager
def directing(path, target=None, fault=None):
    """A node asks only while the socket is there."""
    with Director(path, target, fault) as director:
        threading.Thread(target=director.serve_forever, args=[0.02]).start()
        try:
            yield director
        finally:
            path.unlink()
            director.shutdown()
