"""The HTTP server that `e2b_code_interpreter` talks to."""

import json
import re
import select
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, islice
from typing import Any
from urllib.parse import urlsplit

from .contexts import Contexts, HttpError

PORT = 49999
MAX_BODY_SIZE = 64 << 20

_TEXT_OR_INFINITY = re.compile(r'("(?:[^"\\]++|\\.)*+")|Infinity')


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        self.contexts = Contexts()
        self.contexts.default(None)  # Before listening: an open port means ready.
        super().__init__(("127.0.0.1", PORT), Handler)


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            self._route(self._read_body())
        except HttpError as error:
            self._reply(error.status, str(error))
        except (OSError, ValueError) as error:
            with suppress(OSError):
                self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))

    do_POST = do_DELETE = do_GET

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log nothing, since nobody reads this server's output."""

    def _route(self, body: dict[str, Any]) -> None:
        contexts = self.server.contexts
        match self.command, *urlsplit(self.path).path.strip("/").split("/"):
            case "POST", "execute":
                self._execute(body)
            case "GET", "contexts":
                self._reply(HTTPStatus.OK, [each.describe() for each in contexts.listed()])
            case "POST", "contexts":
                made = contexts.create(*_string_fields(body, "language", "cwd"))
                self._reply(HTTPStatus.OK, made.describe())
            case "POST", "contexts", context_id, "restart":
                contexts.find(context_id).restart()
                self._reply(HTTPStatus.OK, {})
            case "DELETE", "contexts", context_id:
                contexts.remove(context_id)
                self._reply(HTTPStatus.OK, {})
            case _:
                raise HttpError(HTTPStatus.NOT_FOUND, f"there is no {self.command} {self.path}")

    def _execute(self, body: dict[str, Any]) -> None:
        env = _variables(body.pop("env_vars", None) or {})
        code, context_id, language = _string_fields(body, "code", "context_id", "language")
        if code is None or (context_id and language):
            message = "give code, and at most one of context_id and language"
            raise HttpError(HTTPStatus.BAD_REQUEST, message)
        contexts = self.server.contexts
        context = contexts.find(context_id) if context_id else contexts.default(language)
        events = context.run(code, env, self._is_disconnected)
        first = list(islice(events, 1))  # Until then, a failure can still be a status.
        with suppress(OSError):
            self._begin(HTTPStatus.OK, "Transfer-Encoding", "chunked")
        for event in chain(first, events):
            self._send_chunk(_encode(event))
        self._send_chunk(b"")

    def _is_disconnected(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLRDHUP)
        return bool(poll.poll(0))

    def _read_body(self) -> dict[str, Any]:
        length = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not length.isdecimal():
            raise HttpError(HTTPStatus.LENGTH_REQUIRED, "a body needs a Content-Length")
        if int(length) > MAX_BODY_SIZE:
            message = f"a body is limited to {MAX_BODY_SIZE} bytes"
            raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        with suppress(ValueError, RecursionError):
            if isinstance(body := json.loads(self.rfile.read(int(length)) or b"{}"), dict):
                return body
        raise HttpError(HTTPStatus.BAD_REQUEST, "the body is not a JSON object")

    def _reply(self, status: HTTPStatus, content: object) -> None:
        body = json.dumps(content).encode()
        self._begin(status, "Content-Length", str(len(body)))
        self.wfile.write(body)

    def _begin(self, status: HTTPStatus, framing: str, value: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Connection", "close")
        self.send_header(framing, value)
        self.end_headers()

    def _send_chunk(self, data: bytes) -> None:
        with suppress(OSError):  # The cell is followed to its end, whether or not anyone listens.
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))


def _encode(event: object) -> bytes:
    """JSON has no word for infinity, but every parser reads a number that is too large as that."""
    line = json.dumps(event)
    if "Infinity" in line:
        line = _TEXT_OR_INFINITY.sub(lambda found: found[1] or "1e999", line)
    return f"{line}\n".encode()


def _string_fields(body: dict[str, Any], *names: str) -> list[str | None]:
    for name, value in body.items():
        if name not in names or not isinstance(value, str | None):
            message = f"the field {name!r} is unknown, or is not text"
            raise HttpError(HTTPStatus.BAD_REQUEST, message)
    return [body.get(name) for name in names]


def _variables(given: object) -> dict[str, str]:
    if isinstance(given, dict) and all(
        isinstance(value, str) and name and "=" not in name and "\0" not in name + value
        for name, value in given.items()
    ):
        return given
    message = "env_vars must map names without '=' to text without NUL"
    raise HttpError(HTTPStatus.BAD_REQUEST, message)


if __name__ == "__main__":
    Server().serve_forever()
