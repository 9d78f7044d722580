"""A client that another thread can make hang up."""

import http.client
import json
import socket
from contextlib import closing, suppress

from tests.support.harness import PATIENCE


class Unacknowledged(Exception):
    """The request was refused or cut off. It may have taken effect."""


class Caller:
    def __init__(self, node):
        self._node = node
        self._socket = None

    def post(self, path, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._node.port, timeout=PATIENCE)
        try:
            with closing(connection):
                connection.connect()
                self._socket = connection.sock
                connection.request("POST", path, json.dumps(body), {"X-API-Key": self._node.key})
                reply = connection.getresponse()
                content = reply.read()
        except (ConnectionError, http.client.HTTPException) as error:  # A timeout fails the test.
            raise Unacknowledged(repr(error)) from error
        if reply.status >= 300:
            raise Unacknowledged(json.loads(content)["message"])
        return json.loads(content) if content else None

    def hang_up(self):
        with suppress(OSError):  # It has had its answer.
            self._socket.shutdown(socket.SHUT_RDWR)
