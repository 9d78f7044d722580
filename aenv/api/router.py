"""One listener, two planes: a request that names a sandbox goes there, and the rest is control."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import h11
import trio

from aenv import logs
from aenv.api import envd, proxy
from aenv.api.asgi import App, Message, Receive, Scope, Send, header, query, send_json
from aenv.api.control.services import Services
from aenv.api.credentials import matches
from aenv.api.server import is_taken, reset_connection
from aenv.api.statuses import error_body, http_status
from aenv.cluster.forwarding import Forwarder
from aenv.errors import (
    AenvError,
    BadGateway,
    Forbidden,
    GuestGone,
    InvalidRequest,
    NotFound,
    Unauthenticated,
    Unavailable,
)
from aenv.ids import is_id, new_id
from aenv.p2p.mesh import PeerStream
from aenv.sandbox.protocols import OwnershipLost
from aenv.sandbox.sandbox import Sandbox
from aenv.tasks import first_error, race
from aenv.vm.guest import Guest

ENVD_PORT = 49983
PROXY_PREFIX = "/proxy"
TRAFFIC_TOKEN = "e2b-traffic-access-token"

REQUEST_ID = b"x-request-id"

_FIT_FOR_A_LOG = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_SANDBOX_HOST = re.compile(r"(\d{1,5})-([a-z0-9]+)\.")
_ABOUT_A_SANDBOX = re.compile(r"(?:/v2)?/sandboxes/([^/]+)")
_CORS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-expose-headers", b"*"),
]


class Destination(NamedTuple):
    sandbox_id: str
    port: int


class Router:
    def __init__(
        self, control: App, services: Services, forwarder: Forwarder | None, *, is_first_hop: bool
    ) -> None:
        """What was forwarded to this node is passed on again only if its sandbox leaves."""
        self._control = control
        self._manager = services.manager
        self._peers = services.peers
        self._credentials = services.credentials
        self._migrator = services.migrator
        self._forwarder = forwarder
        self._is_first_hop = is_first_hop
        self._peers.provide("signer", self._find_signer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope, request_id = _with_request_id(scope)
        reply = _Reply(scope, send, request_id if self._is_first_hop else None)
        try:
            with logs.about(request=request_id), first_error():
                await self._route(scope, receive, reply)
        except AenvError as error:
            await reply.fail(error)

    async def _route(self, original: Scope, receive: Receive, reply: "_Reply") -> None:
        scope, destination = _find_destination(original)
        reply.destination = destination
        subject, forwarder, stream = _subject_of(scope, destination), self._forwarder, None
        if forwarder and subject:
            stream = await forwarder.to_owner(subject, reuse=destination is not None)
        elif forwarder and self._is_first_hop:
            stream = await self._elsewhere(forwarder, scope)
        if stream is None:
            try:
                with self._migrator.serving(subject or ""), logs.about(sandbox=_if_id(subject)):
                    await self._answer(scope, receive, reply, destination)
            except OwnershipLost as lost:  # Only ever before the body is read.
                stream = await forwarder.to_owner(lost.sandbox_id) if forwarder else None
                if stream is None:
                    raise
        if forwarder and stream is not None:
            # The owner adds its own headers. A peer should find that owner, and not come by again.
            reply.extra_headers = [] if self._is_first_hop else [(b"connection", b"close")]
            keep_for = destination.sandbox_id if destination else None
            await _forward(forwarder, stream, original, receive, reply.send, keep_for)

    async def _answer(
        self, scope: Scope, receive: Receive, reply: "_Reply", destination: Destination | None
    ) -> None:
        if destination is None and scope["path"] != "/files":
            await self._control(scope, receive, reply.send)
        elif destination is None or destination.port == ENVD_PORT:
            await self._to_envd(scope, receive, reply, destination)
        else:
            await self._to_port(scope, receive, reply, destination)

    async def _elsewhere(self, forwarder: Forwarder, scope: Scope) -> PeerStream | None:
        """For a request that names no sandbox: a stream to the node to answer it, if another."""
        if scope["path"] == "/files" and "signature" in query(scope):
            signed = {"method": scope.get("method"), "query_string": scope["query_string"]}
            signer = await self._find_signer(**signed)
            if signer is None:
                answers, _ = await self._peers.ask_all("signer", **signed)
                signer = next(filter(None, answers.values()), None)
            return await forwarder.to_owner(signer) if signer else None
        if scope.get("method") == "POST" and (key := header(scope, "idempotency-key")):
            return await forwarder.to_node(self._peers.responsible_node(key))
        return None

    async def _find_signer(self, method: str | None, query_string: bytes) -> str | None:
        scope = {"method": method, "query_string": query_string}
        sandbox = self._match_signature(scope, self._manager.registry.reachable())
        return sandbox.id if sandbox else None

    async def _to_envd(
        self, scope: Scope, receive: Receive, reply: "_Reply", destination: Destination | None
    ) -> None:
        reply.extra_headers = _CORS
        if scope["type"] != "http":
            raise NotFound("envd has no WebSockets")
        if scope["method"] == "OPTIONS":
            return await _allow_cross_origin(scope, reply.send)
        if destination is None:
            # Under E2B_SANDBOX_URL, a signed URL names its sandbox only by its signature.
            sandbox = self._check_signature(scope, self._manager.registry.reachable())
        else:
            sandbox = await self._find(destination)
            self._check_access(scope, sandbox)
        machine = await self._migrator.reach(sandbox)
        settings = machine.settings
        target = envd.Target(machine.guest, settings.user, settings.workdir, machine.env)
        return await envd.serve_envd(scope, receive, reply.send, target)

    async def _to_port(
        self, scope: Scope, receive: Receive, reply: "_Reply", destination: Destination
    ) -> None:
        sandbox = await self._find(destination)
        network, credentials = sandbox.record.settings.network, self._credentials
        traffic_token = credentials.traffic_token(sandbox.id)
        if not network.public and not matches(header(scope, TRAFFIC_TOKEN), traffic_token):
            raise Forbidden(f"the sandbox is not public: send its token as {TRAFFIC_TOKEN}")
        target = proxy.Target(
            guest=(await self._migrator.reach(sandbox)).guest,
            port=destination.port,
            host=network.mask_host and network.mask_host.replace("${PORT}", str(destination.port)),
            secrets=(*credentials.valid_keys, credentials.access_token(sandbox.id), traffic_token),
        )
        forward = partial(proxy.forward, scope, receive, reply.send, target)
        await race(forward, partial(reply.fail_with, target.guest))

    async def _find(self, destination: Destination) -> Sandbox:
        with suppress(NotFound):
            return await self._manager.find(destination.sandbox_id)
        raise GuestGone("The sandbox was not found")  # The SDKs look for these words.

    def _check_access(self, scope: Scope, sandbox: Sandbox) -> None:
        token = header(scope, "x-access-token")
        if scope["path"] == "/health":
            return
        if token is None and scope["path"] == "/files" and "signature" in query(scope):
            self._check_signature(scope, iter([sandbox]))
        elif not matches(token, self._credentials.access_token(sandbox.id)):
            raise Unauthenticated("the access token (X-Access-Token) is missing or wrong")

    def _check_signature(self, scope: Scope, candidates: Iterator[Sandbox]) -> Sandbox:
        given = query(scope)
        if "signature" not in given:
            raise Unauthenticated("missing signature query parameter")
        if (sandbox := self._match_signature(scope, candidates)) is None:
            raise Unauthenticated("invalid signature")
        expiry = given.get("signature_expiration")
        if expiry and not (re.fullmatch(r"[0-9]{1,18}", expiry) and int(expiry) >= time.time()):
            raise Unauthenticated("signature is already expired")
        return sandbox

    def _match_signature(self, scope: Scope, candidates: Iterator[Sandbox]) -> Sandbox | None:
        given = query(scope)
        # The SDKs do not always escape the signature's plus signs.
        signature, expiry = given["signature"].replace(" ", "+"), given.get("signature_expiration")
        operation = "read" if scope["method"] in ("GET", "HEAD") else "write"
        signed = given.get("path", ""), operation, given.get("username", ""), expiry
        sign = self._credentials.file_signature
        return next((x for x in candidates if matches(signature, sign(x.id, *signed))), None)


async def _forward(
    forwarder: Forwarder,
    stream: PeerStream,
    scope: Scope,
    receive: Receive,
    send: Send,
    keep_for: str | None,
) -> None:
    """Relay a request to another node. The next request to sandbox `keep_for` reuses the stream."""
    headers, is_reusable = proxy.forwarded_headers(scope), False
    try:
        is_reusable = await proxy.relay(
            scope, receive, send, stream, headers, keep_alive=keep_for is not None
        )
    except (trio.BrokenResourceError, h11.ProtocolError) as error:
        raise Unavailable("the node that owns the sandbox broke off") from error
    finally:
        if is_reusable and keep_for:
            forwarder.pool.keep(keep_for, stream)
        else:
            stream.abort()


def _with_request_id(scope: Scope) -> tuple[Scope, str]:
    """The caller's or a new one, in a header, so that it reaches the sandbox's owner too."""
    given = header(scope, REQUEST_ID.decode())
    if given is not None and _FIT_FOR_A_LOG.fullmatch(given):
        return scope, given
    request_id, others = new_id(), (each for each in scope["headers"] if each[0] != REQUEST_ID)
    return {**scope, "headers": [*others, (REQUEST_ID, request_id.encode())]}, request_id


def _if_id(text: str | None) -> str | None:
    return text if text and is_id(text) else None


def _find_destination(scope: Scope) -> tuple[Scope, Destination | None]:
    """And the request as that sandbox should see it."""
    host = _SANDBOX_HOST.match((header(scope, "host") or "").lower())
    if host and is_id(host[2]):
        return scope, _destination(host[2], host[1])
    if sandbox_id := header(scope, "x-agentenv-sandbox-id"):
        port = header(scope, "x-agentenv-target-port") or header(scope, "e2b-sandbox-port")
    else:
        sandbox_id, port = header(scope, "e2b-sandbox-id"), header(scope, "e2b-sandbox-port")
    if scope["raw_path"].split(b"/")[1:2] == [PROXY_PREFIX[1:].encode()]:
        if sandbox_id is None:
            raise InvalidRequest(f"{PROXY_PREFIX} needs the header x-agentenv-sandbox-id")
        path, raw_path = (scope[key][len(PROXY_PREFIX) :] for key in ("path", "raw_path"))
        scope = {**scope, "path": path or "/", "raw_path": raw_path or b"/"}
    return scope, None if sandbox_id is None else _destination(sandbox_id, port or str(ENVD_PORT))


def _subject_of(scope: Scope, destination: Destination | None) -> str | None:
    """The sandbox that a request names, in either plane."""
    if destination is not None:
        return destination.sandbox_id
    about = _ABOUT_A_SANDBOX.match(scope["path"])
    return about[1] if about and is_id(about[1]) else None


def _destination(sandbox_id: str, port: str) -> Destination:
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise InvalidRequest(f"{port[:20]!r} is not a port number")
    return Destination(sandbox_id, int(port))


async def _allow_cross_origin(scope: Scope, send: Send) -> None:
    wanted = header(scope, "access-control-request-headers") or "*"
    headers = [
        (b"access-control-allow-methods", b"GET, HEAD, POST"),
        (b"access-control-allow-headers", wanted.encode("latin-1")),
        (b"access-control-max-age", b"7200"),
    ]
    await send({"type": "http.response.start", "status": 204, "headers": headers})
    await send({"type": "http.response.body"})


class _Reply:
    """Knows whether a reply has begun, and so how it can still fail."""

    def __init__(self, scope: Scope, send: Send, request_id: str | None) -> None:
        self._request_id = request_id
        self.extra_headers: list[tuple[bytes, bytes]] = []
        self.destination: Destination | None = None
        self._scope = scope
        self._send = send
        self._begun = False

    async def send(self, message: Message) -> None:
        if not self._begun:
            headers = [*message.get("headers", ()), *self.extra_headers]
            if self._request_id and all(name != REQUEST_ID for name, _ in headers):
                headers.append((REQUEST_ID, self._request_id.encode()))
            message = {**message, "headers": headers}
        if self._scope["type"] == "websocket":  # A reply in HTTP is its refusal.
            message = {**message, "type": f"websocket.{message['type']}"}
        self._begun = True
        await self._send(message)

    async def fail(self, error: AenvError) -> None:
        body = error_body(error)
        if self.destination and isinstance(error, GuestGone | BadGateway | Forbidden):
            body |= {"sandboxId": self.destination.sandbox_id, "port": self.destination.port}
        if not self._cut_short():
            await send_json(self.send, http_status(error), body)

    async def fail_with(self, guest: Guest) -> None:
        """Cancelling a handler is not enough: it may be writing to a client that does not read."""
        try:
            with guest.while_running():
                await trio.sleep_forever()
        except GuestGone:
            self._cut_short()
            raise

    def _cut_short(self) -> bool:
        """Says whether there was anything to cut."""
        if begun := self._begun or is_taken(self._scope):
            reset_connection(self._scope)
        return begun
