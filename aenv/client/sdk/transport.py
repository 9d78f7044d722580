"""Sends requests over the SDK's own connections, and raises its exceptions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import httpx
from e2b import (
    ConnectionConfig,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    SandboxException,
    SandboxNotFoundException,
    TimeoutException,
)
from e2b.api import api_exception_from_code, client_async, client_sync
from e2b.connection_config import REQUEST_TIMEOUT

from aenv.client.api import REPLY_TIMEOUT, Json

T = TypeVar("T")

_EXCEPTIONS: dict[int, type[Exception]] = {
    400: InvalidArgumentException,
    404: NotFoundException,
    413: InvalidArgumentException,
    507: NotEnoughSpaceException,
}


@dataclass(frozen=True)
class Call(Generic[T]):
    """One request, and how to read its reply."""

    method: str
    path: str
    read: Callable[[httpx.Response], T]
    query: Mapping[str, Any] = field(default_factory=dict)
    body: Json | None = None

    def to_request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        query = {name: value for name, value in self.query.items() if value is not None}
        return http.build_request(self.method, self.path, params=query, json=self.body)


class Api:
    """A node's API, as one set of the SDK's options reaches it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def send(self, call: Call[T], *, retry: bool = True) -> T:
        """Without `retry`, newer SDKs do not repeat a request that was refused."""
        http = self._client(retry=retry)
        with translating_errors(http):
            return call.read(checked(http.send(call.to_request(http))))

    async def send_async(self, call: Call[T]) -> T:
        http = client_async.get_api_client(self._config()).get_async_httpx_client()
        with translating_errors(http):
            return call.read(checked(await http.send(call.to_request(http))))

    @contextmanager
    def stream(self, call: Call[Any]) -> Iterator[Iterator[bytes]]:
        """Yield the reply's body as it arrives."""
        http = self._client(retry=True)
        with translating_errors(http):
            reply = http.send(call.to_request(http), stream=True)
            try:
                yield checked(reply).iter_bytes()
            finally:
                reply.close()

    def _client(self, *, retry: bool) -> httpx.Client:
        config = self._config()
        if not retry:
            config.retries = 0
        return client_sync.get_api_client(config).get_httpx_client()

    def _config(self) -> ConnectionConfig:
        config = ConnectionConfig(**self.options)
        if config.request_timeout == REQUEST_TIMEOUT:  # Too short for a wide fork or a large diff.
            config.request_timeout = REPLY_TIMEOUT
        return config


@contextmanager
def translating_errors(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError:
        raise InvalidArgumentException("labels, names and paths must be valid Unicode") from None
    except httpx.TimeoutException as error:
        raise TimeoutException(f"{http.base_url} did not answer within request_timeout") from error
    except httpx.RequestError as error:
        raise SandboxException(f"the connection to {http.base_url} failed: {error}") from error


def checked(reply: httpx.Response) -> httpx.Response:
    if reply.is_success:
        return reply
    reply.read()
    try:
        message = str(reply.json()["message"])
    except (ValueError, KeyError, TypeError):
        message = reply.reason_phrase
    raise exception_for(reply.status_code, message)


def exception_for(status: int, message: str) -> Exception:
    kind = _EXCEPTIONS.get(status, SandboxException)
    if status == 404 and message.startswith("sandbox "):
        kind = SandboxNotFoundException
    error = api_exception_from_code(status, message, kind)
    vars(error)["status_code"] = status  # Only newer SDKs set it.
    return error


def status_of(error: Exception) -> int | None:
    return getattr(error, "status_code", None)
