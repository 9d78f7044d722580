"""Routes each request to the control plane, to envd, to a guest's port, or to another node."""

import re
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from aenv import logs
from aenv.api import auth, proxy
from aenv.api.asgi import App, Message, Receive, Scope, Send, header, send_json
from aenv.api.control.services import Services
from aenv.api.envd.routes import serve_envd
from aenv.api.server import connection_of
from aenv.api.statuses import error_body, http_status
from aenv.cluster.forwarding import Forwarder
from aenv.errors import AenvError, BadGateway, Forbidden, GuestGone, InvalidRequest, NotFound
from aenv.ids import is_id, new_id
from aenv.p2p.mesh import PeerStream
from aenv.sandbox.protocols import OwnershipLost
from aenv.sandbox.sandbox import Sandbox
from aenv.tasks import first_error, race
from aenv.vm.guest import Guest

ENVD_PORT = 49983
PROXY_PREFIX = "/proxy"
REQUEST_ID = b"x-request-id"

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_SANDBOX_HOST = re.compile(r"(\d{1,5})-([a-z0-9]+)\.")
_SANDBOX_PATH = re.compile(r"(?:/v2)?/sandboxes/([^/]+)")
_CORS = [(b"access-control-allow-origin", b"*"), (b"access-control-expose-headers", b"*")]


class Destination(NamedTuple):
    sandbox_id: str
    port: int


class Router:
    def __init__(
        self, control: App, services: Services, forwarder: Forwarder | None, *, is_first_hop: bool
    ) -> None:
        """Past the first hop, a request is forwarded again only if its sandbox has moved."""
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
            with logs.context(request=request_id), first_error():
                await self._route(scope, receive, reply)
        except AenvError as error:
            await reply.fail(error)

    async def _route(self, original: Scope, receive: Receive, reply: "_Reply") -> None:
        scope, destination = _find_destination(original)
        reply.destination = destination
        sandbox_id, forwarder, stream = _named_sandbox(scope, destination), self._forwarder, None
        if forwarder and sandbox_id:
            stream = await forwarder.to_owner(sandbox_id, reuse=destination is not None)
        elif forwarder and self._is_first_hop:
            stream = await self._to_responsible_node(forwarder, scope)
        if stream is None:
            logged_id = sandbox_id if sandbox_id and is_id(sandbox_id) else None
            try:
                with self._migrator.serving(sandbox_id or ""), logs.context(sandbox=logged_id):
                    await self._serve_locally(scope, receive, reply, destination)
            except OwnershipLost as lost:  # Only ever raised before the body is read.
                stream = await forwarder.to_owner(lost.sandbox_id) if forwarder else None
                if stream is None:
                    raise
        if forwarder and stream is not None:
            # The owner adds its own headers. A peer should find that owner, and not reuse this hop.
            reply.extra_headers = [] if self._is_first_hop else [(b"connection", b"close")]
            is_reusable = False
            try:
                is_reusable = await proxy.to_peer(
                    original, receive, reply.send, stream, keep_alive=destination is not None
                )
            finally:
                if is_reusable and destination and destination.sandbox_id:
                    forwarder.pool.keep(destination.sandbox_id, stream)
                else:
                    stream.abort()

    async def _to_responsible_node(self, forwarder: Forwarder, scope: Scope) -> PeerStream | None:
        """Open a stream for a request that names no sandbox, if another node must answer it."""
        if auth.is_signed_url(scope):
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
        sandbox = auth.find_signer(self._credentials, scope, self._manager.registry.reachable())
        return sandbox.id if sandbox else None

    async def _serve_locally(
        self, scope: Scope, receive: Receive, reply: "_Reply", destination: Destination | None
    ) -> None:
        if destination is None and scope["path"] != "/files":
            await self._control(scope, receive, reply.send)
        elif destination is None or destination.port == ENVD_PORT:
            await self._to_envd(scope, receive, reply, destination)
        else:
            await self._to_port(scope, receive, reply, destination)

    async def _to_envd(
        self, scope: Scope, receive: Receive, reply: "_Reply", destination: Destination | None
    ) -> None:
        reply.extra_headers = _CORS
        if scope["type"] != "http":
            raise NotFound("envd has no WebSockets")
        if scope["method"] == "OPTIONS":
            return await _answer_preflight(scope, reply.send)
        if destination is None:
            # Under E2B_SANDBOX_URL, a signed URL names its sandbox only by its signature.
            candidates = self._manager.registry.reachable()
            sandbox = auth.check_signed_url(self._credentials, scope, candidates)
        else:
            sandbox = await self._find(destination)
            auth.check_envd_access(self._credentials, scope, sandbox)
        return await serve_envd(scope, receive, reply.send, await self._migrator.reach(sandbox))

    async def _to_port(
        self, scope: Scope, receive: Receive, reply: "_Reply", destination: Destination
    ) -> None:
        sandbox, credentials = await self._find(destination), self._credentials
        auth.check_port_access(credentials, scope, sandbox)
        mask, port = sandbox.record.settings.network.mask_host, destination.port
        guest = (await self._migrator.reach(sandbox)).guest
        tokens = credentials.access_token(sandbox.id), credentials.traffic_token(sandbox.id)
        host = mask and mask.replace("${PORT}", str(port))
        headers = proxy.guest_headers(scope, host, [*credentials.valid_keys, *tokens])
        relay = partial(proxy.to_guest, scope, receive, reply.send, guest, port, headers)
        await race(relay, partial(reply.fail_when_gone, guest))

    async def _find(self, destination: Destination) -> Sandbox:
        with suppress(NotFound):
            return await self._manager.find(destination.sandbox_id)
        raise GuestGone("The sandbox was not found")  # The SDKs match on these words.


def _with_request_id(scope: Scope) -> tuple[Scope, str]:
    """Keep the caller's request id or add a new one, as a header so that it is forwarded too."""
    given = header(scope, REQUEST_ID.decode())
    if given is not None and _VALID_REQUEST_ID.fullmatch(given):
        return scope, given
    request_id, others = new_id(), (each for each in scope["headers"] if each[0] != REQUEST_ID)
    return {**scope, "headers": [*others, (REQUEST_ID, request_id.encode())]}, request_id


def _find_destination(scope: Scope) -> tuple[Scope, Destination | None]:
    """Return the request as a guest should see it, and the guest port that it names, if any."""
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


def _named_sandbox(scope: Scope, destination: Destination | None) -> str | None:
    """The id of the sandbox that a request names, by its destination or by its path."""
    if destination is not None:
        return destination.sandbox_id
    match = _SANDBOX_PATH.match(scope["path"])
    return match[1] if match and is_id(match[1]) else None


def _destination(sandbox_id: str, port: str) -> Destination:
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise InvalidRequest(f"{port[:20]!r} is not a port number")
    return Destination(sandbox_id, int(port))


async def _answer_preflight(scope: Scope, send: Send) -> None:
    requested = header(scope, "access-control-request-headers") or "*"
    headers = [
        (b"access-control-allow-methods", b"GET, HEAD, POST"),
        (b"access-control-allow-headers", requested.encode("latin-1")),
        (b"access-control-max-age", b"7200"),
    ]
    await send({"type": "http.response.start", "status": 204, "headers": headers})
    await send({"type": "http.response.body"})


class _Reply:
    """Sends a reply. A failure is an error status before it starts, and a reset afterwards."""

    def __init__(self, scope: Scope, send: Send, request_id: str | None) -> None:
        self._request_id = request_id
        self.extra_headers: list[tuple[bytes, bytes]] = []
        self.destination: Destination | None = None
        self._scope = scope
        self._send = send
        self._is_started = False

    async def send(self, message: Message) -> None:
        if not self._is_started:
            headers = [*message.get("headers", ()), *self.extra_headers]
            if self._request_id and all(name != REQUEST_ID for name, _ in headers):
                headers.append((REQUEST_ID, self._request_id.encode()))
            message = {**message, "headers": headers}
        if self._scope["type"] == "websocket":  # An HTTP reply rejects the handshake.
            message = {**message, "type": f"websocket.{message['type']}"}
        self._is_started = True
        await self._send(message)

    async def fail(self, error: AenvError) -> None:
        body = error_body(error)
        if self.destination and isinstance(error, GuestGone | BadGateway | Forbidden):
            body |= {"sandboxId": self.destination.sandbox_id, "port": self.destination.port}
        if not self._reset_if_started():
            await send_json(self.send, http_status(error), body)

    async def fail_when_gone(self, guest: Guest) -> None:
        """Reset when the guest stops. Cancellation cannot end a write to a stalled client."""
        try:
            with guest.while_running():
                await trio.sleep_forever()
        except GuestGone:
            self._reset_if_started()
            raise

    def _reset_if_started(self) -> bool:
        connection = connection_of(self._scope)
        if is_started := self._is_started or connection.is_hijacked:
            connection.reset()
        return is_started
