"""An HTTP client whose request another thread can cut off."""

import http.client
import json
import socket
from contextlib import closing, suppress

from tests.support.harness import WAIT_TIMEOUT


class Unacknowledged(Exception):
    """The request was refused or cut off. It may have taken effect."""


class Client:
    def __init__(self, node):
        self._node = node
        self._socket = None
        self.was_cut_off = False  # Whether a connection ended before its reply came.

    def post(self, path, **body):
        return self.request("POST", path, json.dumps(body))

    def request(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self._node.port, timeout=WAIT_TIMEOUT)
        try:
            with closing(connection):
                connection.connect()
                self._socket = connection.sock
                connection.request(method, path, body, {"X-API-Key": self._node.key})
                reply = connection.getresponse()
                content = reply.read()
        except (ConnectionError, http.client.HTTPException) as error:  # A timeout fails the test.
            self.was_cut_off = True
            raise Unacknowledged(repr(error)) from error
        if reply.status >= 300:
            raise Unacknowledged(json.loads(content)["message"])
        return json.loads(content) if content else None

    def hang_up(self):
        if self._socket is not None:
            with suppress(OSError):  # The reply has come already.
                self._socket.shutdown(socket.SHUT_RDWR)
