"""The HTTP client of a node's API. httpx is slow to load, so it is imported at its first use."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from aenv.client.login import Login, find_login
from aenv.errors import AenvError, HostError, InvalidRequest, Unavailable

if TYPE_CHECKING:
    import ssl

    import httpx

CONNECT_TIMEOUT, REPLY_TIMEOUT = 10.0, 900.0
PAGE_SIZE, MAX_LISTED = 1000, 100_000

Json = dict[str, Any]

# What to do about an error, by the node's message. `\1` is what it names.
_HINTS = {
    r"sandbox (\w+) is paused": r"Resume it with `aenv resume \1`.",
    r"sandbox (\w+) was not found: it has ended": r"`aenv logs \1` tells what happened.",
    r"^sandbox .* was not found": "`aenv ls` lists the sandboxes.",
    r"^template .* was not found": "See `aenv template ls` and `aenv snapshot ls`.",
    r"^volume .* was not found": "`aenv volume list` lists them.",
    r"^volume '([\w-]+)' has no version": r"`aenv volume versions \1` lists them.",
    r"^node .* was not found": "`aenv nodes` lists them.",
    r"^team .* was not found": "`aenv team list` lists them.",
    r"would pass its quota": "`aenv team list` shows the team's usage.",
    r"^team (\S+) still has": r"`aenv team delete --force \1` does that.",
    r"no node has room": "Make room with `aenv pause` or `aenv rm`; `aenv top` shows the load.",
    r"is neither of sandbox (\w+) nor": r"`aenv tree \1` shows where it can go back to.",
    r"^(Not Found|Method Not Allowed): [A-Z]+ /": "The node may be older than this client.",
}


class ApiError(AenvError):
    """An error reply from the node."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, http: "httpx.Client", login: Login) -> None:
        self.http = http
        self.login = login
        self._unreachable: set[str] = set()

    @property
    def unreachable_nodes(self) -> str:
        """The nodes that were missing from any reply so far, separated by commas."""
        return ",".join(sorted(self._unreachable))

    def forget_unreachable_nodes(self) -> None:
        self._unreachable.clear()

    def call(self, method: str, path: str, **options: Any) -> Any:
        """Make a request, and return the reply's JSON if any. `options` are those of httpx."""
        return self._json(self.request(method, path, **options))

    def request(self, method: str, path: str, **options: Any) -> "httpx.Response":
        """Make a request. An error reply is raised with the node's own message."""
        with self.translating_errors():
            reply = self.http.request(method, path, **options)
        self.raise_for_status(reply)
        if unreachable := reply.headers.get("X-Unreachable-Nodes"):
            self._unreachable.update(unreachable.split(","))
        return reply

    def download(self, path: str, /, **query: Any) -> Iterator[bytes]:
        """Yield a reply's body as it comes. One that is cut short raises."""
        import httpx

        with self.translating_errors(), self.http.stream("GET", path, params=query) as reply:
            if not reply.is_success:
                reply.read()
                self.raise_for_status(reply)
            try:
                yield from reply.iter_bytes()
            except httpx.TransportError as error:
                raise Unavailable(f"the node's reply was cut short: {error}") from None

    def list_all(
        self, path: str, *, paged: bool = True, most: int | None = None, **query: object
    ) -> list[Json]:
        """Fetch every page of a list, or its first `most`. A parameter that is None is left out."""
        query = {name: value for name, value in query.items() if value is not None}
        query |= {"limit": min(most or PAGE_SIZE, PAGE_SIZE)} if paged else {}
        found: list[Json] = []
        while len(found) < MAX_LISTED:
            reply = self.request("GET", path, params=query)
            found += self._json(reply)
            if not (token := reply.headers.get("X-Next-Token")) or (most and len(found) >= most):
                return found[:most]
            query["nextToken"] = token
        raise AenvError(f"the list has over {MAX_LISTED:,} entries; narrow it with a filter")

    def list_nodes(self) -> list[Json] | None:
        """List the nodes. None for a team's key, which may not see them."""
        try:
            return self.list_all("/nodes", paged=False)
        except ApiError as error:
            if error.status != 403:
                raise
        return None

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        import httpx

        try:
            yield
        except UnicodeEncodeError:
            raise InvalidRequest(
                "names, labels, variables and a volume's paths must be UTF-8"
            ) from None
        except httpx.RequestError as error:
            hint = "Start it with `aenv serve`, or name another with `aenv auth URL`."
            if self.login.url_origin == "E2B_API_URL":
                hint = "Start it with `aenv serve`, or set E2B_API_URL to another."
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                hint = "Trust its authority with `aenv auth URL --ca-file FILE` or SSL_CERT_FILE."
            raise Unavailable(
                f"cannot reach the node at {self.login.url}: {error}\n{hint}"
            ) from None

    def raise_for_status(self, reply: "httpx.Response") -> None:
        if reply.is_success:
            return
        try:
            message = str(reply.json()["message"]).removesuffix("; connect to it first")
        except (ValueError, KeyError, TypeError):
            raise self._unexpected_reply(reply) from None
        # It may quote a guest, whose text must not pass for a line of ours.
        message = message.replace("\n", "\n  ")
        if reply.status_code == 401 and "E2b-Sandbox-Id" not in reply.request.headers:
            cause = "has expired" if "expired" in message else "is wrong or was revoked"
            message = (
                f"{self.login.url} refuses the key from {self.login.key_origin}, which {cause}\n"
                "`sudo aenv env` on the node's host prints the right one for its administrator, "
                "who makes a team's with `aenv key create`."
            )
        for pattern, hint in _HINTS.items():
            if found := re.search(pattern, message):
                raise ApiError(f"{message}\n{found.expand(hint)}", reply.status_code)
        raise ApiError(message, reply.status_code)

    def _json(self, reply: "httpx.Response") -> Any:
        try:
            return reply.json() if reply.content else None
        except ValueError:
            raise self._unexpected_reply(reply) from None

    def _unexpected_reply(self, reply: "httpx.Response") -> AenvError:
        return AenvError(
            f"{self.login.url} answered {reply.status_code} {reply.reason_phrase}, "
            f"and not as a node does; check {self.login.url_origin}"
        )


def segment(text: str) -> str:
    """Quote any text as one segment of a path. Bare dots would lead to another route."""
    return quote(text, safe="", errors="replace").replace(".", "%2E")


@contextmanager
def connect(login: Login | None = None, timeout: float | None = REPLY_TIMEOUT) -> Iterator[Client]:
    """Open a client. With a `timeout` of None, only connecting can time out."""
    import httpx

    login = login or find_login()
    if not login.url.startswith(("http://", "https://")):
        raise HostError(
            f"{login.url_origin} is {login.url!r}, and must begin with http:// or https://"
        )
    if not re.fullmatch(r"[!-~]+", login.key):
        raise HostError(f"{login.key_origin} holds no key; `aenv env` prints one")
    try:
        http = httpx.Client(
            base_url=login.url,
            headers={"X-API-Key": login.key},
            timeout=httpx.Timeout(
                timeout, connect=min(timeout or CONNECT_TIMEOUT, CONNECT_TIMEOUT)
            ),
            verify=_tls_context(login),
        )
    except httpx.InvalidURL as error:
        raise HostError(f"{login.url_origin} is {login.url!r}: {error}") from None
    except (ImportError, ValueError):  # SOCKS, or a scheme that httpx does not know.
        raise HostError(
            "cannot use the proxy in ALL_PROXY, HTTP_PROXY or HTTPS_PROXY\n"
            "Name an http:// one, or unset it."
        ) from None
    with http:
        yield Client(http, login)


def _tls_context(login: Login) -> "ssl.SSLContext":
    import ssl

    if login.url.startswith("http://"):  # Loading the system's authorities takes a while.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context = ssl.create_default_context(cafile=os.environ.get("SSL_CERT_FILE") or None)
    except OSError as error:
        raise HostError(f"cannot read SSL_CERT_FILE: {error}") from None
    try:
        if login.ca_pem is not None:
            context.load_verify_locations(cadata=login.ca_pem)
    except (ssl.SSLError, ValueError):
        raise HostError("--ca-file needs certificates in PEM, such as a node's ca.pem") from None
    return context
