"""Routes each request to the control plane, the console, envd, a guest's port or another node."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import trio

from aenv import logs
from aenv.api import auth, proxy
from aenv.api.anonymous import AnonymousLookup
from aenv.api.asgi import Message, Receive, Scope, Send, header, send_json
from aenv.api.audience import Audience, Processes, audience_of_control, idempotency_key, is_create
from aenv.api.connection import connection_of, mark_authorized
from aenv.api.control.app import ControlPlane, error_body_at
from aenv.api.control.services import Services
from aenv.api.destination import (
    ENVD_PORT,
    Destination,
    find_destination,
    sandbox_in_path,
    volume_in_path,
)
from aenv.api.envd.routes import serve_envd
from aenv.api.statuses import http_status
from aenv.api.web import origin
from aenv.api.web.console import Console, is_for_console
from aenv.cluster.forwarding import Forwarder
from aenv.errors import (
    AenvError,
    BadGateway,
    Forbidden,
    GuestGone,
    NotFound,
    QuotaExceeded,
    Unauthenticated,
)
from aenv.ids import is_id, new_id
from aenv.p2p.mesh import AbortableStream
from aenv.sandbox.protocols import OwnershipLost
from aenv.sandbox.sandbox import Sandbox
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.records import SandboxRecord, VolumeRecord
from aenv.tasks import first_error, race
from aenv.vm.guest import Guest

REQUEST_ID = b"x-request-id"

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_CORS = [(b"access-control-allow-origin", b"*"), (b"access-control-expose-headers", b"*")]
_RETRY_AFTER = b"retry-after", b"1"
_NOT_FOUND = "The sandbox was not found"  # The SDKs match on these words.

_Serve = Callable[[], Awaitable[None]]


@dataclass
class _Request:
    original: Scope  # As a peer gets it.
    scope: Scope  # As a guest gets it.
    destination: Destination | None
    receive: Receive
    reply: "_Reply"


class Router:
    """Checks a request's credential first. Only then does it find, forward to or wake anything."""

    def __init__(
        self,
        control: ControlPlane,
        services: Services,
        forwarder: Forwarder | None,
        processes: Processes | None = None,
        *,
        is_first_hop: bool,
    ) -> None:
        """Past the first hop, a request is forwarded again only if its sandbox has moved."""
        self._control = control
        self._console = Console()
        self._services = services
        self._manager = services.manager
        self._peers = services.peers
        self._credentials = services.credentials
        self._migrator = services.migrator
        self._signers = services.signers
        self._anonymous = AnonymousLookup(services.manager, services.store, self._peers, forwarder)
        self._forwarder = forwarder
        self._processes = processes
        self._is_first_hop = is_first_hop

    async def __call__(self, original: Scope, receive: Receive, send: Send) -> None:
        original, request_id = _with_request_id(original)
        reply = _Reply(original, send, request_id if self._is_first_hop else None)
        try:
            with logs.context(request=request_id), first_error():
                scope, destination = find_destination(original)
                reply.destination = destination
                request = _Request(original, scope, destination, receive, reply)
                origin.refuse_service_worker(original)
                if destination is None and is_for_console(scope):
                    await self._console.serve(scope, reply.send)
                elif destination is None and scope["path"] != "/files":
                    await self._route_control(request)
                elif destination is None or destination.port == ENVD_PORT:
                    await self._route_envd(request)
                else:
                    await self._route_port(request, destination)
        except AenvError as error:
            await reply.fail(error)

    async def _route_control(self, request: _Request) -> None:
        scope, send, forwarder = request.scope, request.reply.send, self._forwarder
        if scope["type"] != "http":
            raise NotFound("the control plane has no WebSockets, and this one names no sandbox")
        if self._control.is_open(scope):
            return await self._control.serve_open(scope, send)
        caller = await self._control.authenticate(scope)
        mark_authorized(scope)
        serve = partial(self._control.serve, caller, scope, request.receive, send)
        if sandbox_id := sandbox_in_path(scope):
            return await self._on_owner(request, sandbox_id, serve)
        key = idempotency_key(scope)
        if reference := volume_in_path(scope):
            volume, writer_id = await self._locate_volume(caller.team.id, reference)
            key, serve = volume.id if volume else None, partial(serve, volume)
            if writer_id:
                return await self._on_owner(request, writer_id, serve)
        if forwarder and key and self._is_first_hop:
            # Nodes of every release must agree on who serves the administrator's create.
            version = 1 if caller.is_admin and is_create(scope) else FORMAT_VERSION
            stream = await forwarder.to_node(self._peers.responsible_node(key, version))
            if stream is not None:
                return await self._forward(request, stream)
        if await self._pass_on(request, audience_of_control(scope)):
            return None
        return await self._serve_here(request, "", serve)

    async def _locate_volume(
        self, team: str, reference: str
    ) -> tuple[VolumeRecord | None, str | None]:
        """Find a volume, whose id chooses a node to serve it, and its writer's id if it has one.

        The handler meets any error again, and reports it in the form that its callers expect.
        """
        services, volume = self._services.of(team), None
        with suppress(AenvError):
            volume = await services.volumes.find(reference)
            if holder := await services.volume_access.find_holder(volume):
                return volume, holder.id
        return volume, None

    async def _route_envd(self, request: _Request) -> None:
        scope, destination, credentials = request.scope, request.destination, self._credentials
        request.reply.extra_headers = _CORS
        if scope["type"] != "http":
            raise NotFound("envd has no WebSockets")
        if scope["method"] == "OPTIONS":
            return await _answer_preflight(scope, request.reply.send)
        if destination is None:
            signature = auth.FileSignature(scope["method"], scope["query_string"])
            sandbox_id = await self._signers.find(signature, ask_peers=self._is_first_hop)
        else:
            sandbox_id = destination.sandbox_id
            is_health = (scope["method"], scope["path"]) == ("GET", "/health")
            if is_health and not auth.has_access_token(credentials, scope, sandbox_id):
                return await self._route_anonymous(request, destination)
            auth.check_envd_access(credentials, scope, sandbox_id)
        mark_authorized(scope)
        self._signers.remember(sandbox_id)
        return await self._on_owner(
            request, sandbox_id, partial(self._to_envd, request, sandbox_id)
        )

    async def _route_port(self, request: _Request, destination: Destination) -> None:
        request.reply.is_confined = self._is_first_hop and origin.is_shared(request.original)
        if not auth.has_traffic_token(self._credentials, request.scope, destination.sandbox_id):
            return await self._route_anonymous(request, destination)
        mark_authorized(request.scope)
        serve = partial(self._to_port, request, destination.sandbox_id)
        return await self._on_owner(request, destination.sandbox_id, serve)

    async def _route_anonymous(self, request: _Request, destination: Destination) -> None:
        """Serve a public sandbox. Of a private one, envd's `/health` only says whether it runs."""
        sandbox_id, port = destination
        if await self._pass_on(request, sandbox_id):
            return
        found = await self._anonymous.find(sandbox_id)
        if found is None:
            raise GuestGone(_NOT_FOUND)
        if not isinstance(found, SandboxRecord):
            await self._forward(request, found)
        elif found.settings.network.public:
            mark_authorized(request.scope)
            serve = self._to_envd if port == ENVD_PORT else self._to_port
            try:
                await self._on_owner(request, sandbox_id, partial(serve, request, sandbox_id))
            except QuotaExceeded:  # Its text has the team's name and usage.
                raise QuotaExceeded("the sandbox cannot resume: its team is at its quota") from None
        elif port != ENVD_PORT:
            raise Forbidden(f"the sandbox is not public: send its token as {auth.TRAFFIC_TOKEN}")
        elif found.visible_state == "running":
            await _answer_no_content(request.reply.send, [])
        else:
            raise GuestGone(_NOT_FOUND)

    async def _pass_on(self, request: _Request, audience: str | Audience) -> bool:
        """Relay a request that is for another process of this node, and say whether it was."""
        if self._processes is None:
            return False
        stream = await self._processes.to_process(audience, is_first_hop=self._is_first_hop)
        if stream is None:
            return False
        reply = request.reply
        reply.extra_headers = []  # That process adds its own.
        try:
            await proxy.to_peer(
                request.original, request.receive, reply.send, stream, keep_alive=False
            )
        finally:
            stream.abort()
        return True

    async def _on_owner(self, request: _Request, sandbox_id: str, serve: _Serve) -> None:
        if await self._pass_on(request, sandbox_id):
            return
        forwarder, reuse = self._forwarder, request.destination is not None
        if forwarder and (stream := await forwarder.to_owner(sandbox_id, reuse=reuse)):
            await self._forward(request, stream)
        else:
            await self._serve_here(request, sandbox_id, serve)

    async def _serve_here(self, request: _Request, sandbox_id: str, serve: _Serve) -> None:
        logged_id = sandbox_id if is_id(sandbox_id) else None
        try:
            with self._migrator.serving(sandbox_id), logs.context(sandbox=logged_id):
                return await serve()
        except OwnershipLost as lost:  # Only ever raised before the body is read.
            stream = await self._forwarder.to_owner(lost.sandbox_id) if self._forwarder else None
            if stream is None:
                raise
        return await self._forward(request, stream)

    async def _forward(self, request: _Request, stream: AbortableStream) -> None:
        destination, reply, is_reusable = request.destination, request.reply, False
        # The owner adds its own headers. A peer should find that owner, and not reuse this hop.
        reply.extra_headers = [] if self._is_first_hop else [(b"connection", b"close")]
        try:
            is_reusable = await proxy.to_peer(
                request.original, request.receive, reply.send, stream, keep_alive=bool(destination)
            )
        finally:
            if is_reusable and destination and self._forwarder:
                self._forwarder.pool.keep(destination.sandbox_id, stream)
            else:
                stream.abort()

    async def _to_envd(self, request: _Request, sandbox_id: str) -> None:
        # A signature that names no sandbox stops being one when its sandbox ends.
        is_named = request.destination is not None
        missing = GuestGone(_NOT_FOUND) if is_named else Unauthenticated("invalid signature")
        machine = await self._migrator.reach(await self._find(sandbox_id, missing))
        await serve_envd(request.scope, request.receive, request.reply.send, machine)

    async def _to_port(self, request: _Request, sandbox_id: str) -> None:
        assert request.destination is not None
        scope, receive, reply = request.scope, request.receive, request.reply
        sandbox = await self._find(sandbox_id, GuestGone(_NOT_FOUND))
        credentials = self._credentials
        network, port = sandbox.record.settings.network, request.destination.port
        guest = (await self._migrator.reach(sandbox)).guest
        tokens = credentials.access_token(sandbox.id), credentials.traffic_token(sandbox.id)
        host = network.mask_host and network.mask_host.replace("${PORT}", str(port))
        headers = proxy.guest_headers(
            scope, host, lambda text: any(x in text for x in tokens) or credentials.holds_key(text)
        )
        relay = partial(proxy.to_guest, scope, receive, reply.send, guest, port, headers, network)
        await race(relay, partial(reply.fail_when_gone, guest))

    async def _find(self, sandbox_id: str, missing: AenvError) -> Sandbox:
        with suppress(NotFound):
            return await self._manager.find(sandbox_id)
        raise missing


def _with_request_id(scope: Scope) -> tuple[Scope, str]:
    """Keep the caller's request id or add a new one, as a header so that it is forwarded too."""
    given = header(scope, REQUEST_ID.decode())
    if given is not None and _VALID_REQUEST_ID.fullmatch(given):
        return scope, given
    request_id, others = new_id(), (each for each in scope["headers"] if each[0] != REQUEST_ID)
    return {**scope, "headers": [*others, (REQUEST_ID, request_id.encode())]}, request_id


async def _answer_preflight(scope: Scope, send: Send) -> None:
    requested = header(scope, "access-control-request-headers") or "*"
    headers = [
        (b"access-control-allow-methods", b"GET, HEAD, POST"),
        (b"access-control-allow-headers", requested.encode("latin-1")),
        (b"access-control-max-age", b"7200"),
    ]
    await _answer_no_content(send, headers)


async def _answer_no_content(send: Send, headers: proxy.Headers) -> None:
    await send({"type": "http.response.start", "status": 204, "headers": headers})
    await send({"type": "http.response.body"})


class _Reply:
    """Sends a reply. A failure is an error status before it starts, and a reset afterwards."""

    def __init__(self, scope: Scope, send: Send, request_id: str | None) -> None:
        self._request_id = request_id
        self.extra_headers: list[tuple[bytes, bytes]] = []
        self.destination: Destination | None = None
        self.is_confined = False  # Whether a guest's server answers in the console's origin.
        self._scope = scope
        self._send = send
        self._is_started = self._has_failed = False

    @property
    def _is_from_guest(self) -> bool:
        """Whether it comes from a user's server, whose headers stay as they are."""
        return not self._has_failed and bool(
            self.destination and self.destination.port != ENVD_PORT
        )

    async def send(self, message: Message) -> None:
        if not self._is_started:
            headers = [*message.get("headers", ()), *self.extra_headers]
            if self.is_confined:
                headers = origin.confine(self._scope["path"], headers)
            if self._request_id and all(name != REQUEST_ID for name, _ in headers):
                headers.append((REQUEST_ID, self._request_id.encode()))
            is_refusal = message.get("status") == 429 and not self._is_from_guest
            if is_refusal and all(name.lower() != _RETRY_AFTER[0] for name, _ in headers):
                headers.append(_RETRY_AFTER)
            message = {**message, "headers": headers}
        if self._scope["type"] == "websocket":  # An HTTP reply rejects the handshake.
            message = {**message, "type": f"websocket.{message['type']}"}
        self._is_started = True
        await self._send(message)

    async def fail(self, error: AenvError) -> None:
        body, self._has_failed = error_body_at(self._scope["path"], error), True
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
