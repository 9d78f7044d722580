"""The Quart application: access, validation, errors and the audit log around every operation."""

import json
import logging
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

import trio
from quart import Response, request
from quart_trio import QuartTrio
from werkzeug.datastructures import Headers
from werkzeug.exceptions import HTTPException

from aenv.api import auth
from aenv.api.asgi import Receive, Scope, Send, header, send_reply
from aenv.api.connection import connection_of, while_connected
from aenv.api.control import access
from aenv.api.control.access import ADMIN, OPEN, Access
from aenv.api.control.openapi import describe
from aenv.api.control.operations import Body, Operation, Query, Reply, Streamed
from aenv.api.control.parsing import parse
from aenv.api.control.routes import (
    audit,
    builds,
    cold_starts,
    diffs,
    exports,
    gc,
    history,
    images,
    keys,
    listing,
    metrics,
    nodes,
    sandboxes,
    secrets,
    snapshots,
    teams,
    telemetry,
    templates,
    uploads,
    volume_content,
    volumes,
)
from aenv.api.control.services import Services
from aenv.api.control.uploads import Upload
from aenv.api.credentials import VOLUME_TOKEN_PREFIX, Caller
from aenv.api.exchange import Exchange
from aenv.api.statuses import connect_code, error_body, http_status
from aenv.config import KIB
from aenv.errors import AenvError, Busy, Unauthenticated
from aenv.storage.records import VolumeRecord

MAX_MATCHED_PATH_SIZE = 1 * KIB  # Before authentication.
RETRY_AFTER = 1
LINK_KEY_ID = "upload link"  # In the audit log.

OPERATIONS = [
    *sandboxes.routes,
    *cold_starts.routes,
    *listing.routes,
    *telemetry.routes,
    *history.routes,
    *diffs.routes,
    *snapshots.routes,
    *templates.routes,
    *builds.routes,
    *images.routes,
    *uploads.routes,
    *exports.routes,
    *nodes.routes,
    *secrets.routes,
    *teams.routes,
    *keys.routes,
    *audit.routes,
    *gc.routes,
    *volumes.routes,
    *volume_content.routes,
]
_OPEN_ROUTES = {"GET /openapi.json"} | {
    f"{x.method} {x.path}" for x in OPERATIONS if x.access is OPEN
}

log = logging.getLogger(__name__)


class _Call(NamedTuple):
    """What an authenticated request brings, besides what Quart knows of it."""

    caller: Caller
    exchange: Exchange
    volume: VolumeRecord | None


class ControlPlane:
    """Serves the control routes, of which all but the open ones come after `authenticate`."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._app = _application(services)
        self._routes = self._app.url_map.bind("")

    @property
    def route_names(self) -> set[str]:
        """Every route that it serves, as its method and its path."""
        return set(self._app.view_functions)

    def is_open(self, scope: Scope) -> bool:
        """Say whether a request is for one of the routes that need no credential."""
        return self._route_of(scope) in _OPEN_ROUTES

    async def serve_open(self, scope: Scope, send: Send) -> None:
        """Serve an open route. It sees only the method and path, so its cost is fixed."""
        await self._answer({**scope, "headers": [], "query_string": b""}, send)

    async def authenticate(self, scope: Scope) -> Caller:
        """Require an API key, a volume's token, or for the upload of an archive its signature."""
        credentials, started_at = self._services.credentials, trio.current_time()
        if scope["method"] == "PUT" and scope["path"].startswith(auth.ARCHIVE_PREFIX):
            digest = scope["path"].removeprefix(auth.ARCHIVE_PREFIX)
            team = await credentials.find_team(auth.check_upload(credentials, scope, digest))
            return Caller(team, LINK_KEY_ID)
        key = auth.api_key(header(scope, "x-api-key"), header(scope, "authorization"))
        try:
            if key.startswith(VOLUME_TOKEN_PREFIX):
                return await auth.check_volume_token(credentials, scope, key)
            return await credentials.check_key(key)
        except Unauthenticated as error:
            if route := self._route_of(scope):
                _observe(self._services, route, http_status(error), started_at)
            raise

    async def serve(
        self,
        caller: Caller,
        scope: Scope,
        receive: Receive,
        send: Send,
        volume: VolumeRecord | None = None,
    ) -> None:
        """`volume` is the one that the request names, if it has been read already."""
        with while_connected(scope):
            await self._answer(scope, send, _Call(caller, Exchange(scope, receive, send), volume))

    async def _answer(self, scope: Scope, send: Send, call: _Call | None = None) -> None:
        """Call Quart in this task. Its ASGI entry would start two more, to notice a disconnect."""
        headers = [(name.decode(), value.decode("latin-1")) for name, value in scope["headers"]]
        # Route before decoding, since the name of a template may hold an escaped slash.
        path = scope["raw_path"].decode()
        asked = self._app.request_class(
            scope["method"],
            scope["scheme"],
            path if path.startswith("/") else urlsplit(path).path,
            scope["query_string"],
            Headers(headers),
            "",
            scope["http_version"],
            cast(Any, {"call": call}),
            send_push_promise=cast(Any, None),
        )
        response = cast(Response, await self._app.handle_request(asked))
        if call and call.exchange.started:  # The reply was `Streamed`.
            if response.status_code != 200:
                connection_of(scope).reset()
            return
        encoded = [(name.lower().encode(), value.encode()) for name, value in response.headers]
        await send_reply(send, response.status_code, encoded, await response.get_data(False))

    def _route_of(self, scope: Scope) -> str | None:
        path = scope["raw_path"]
        if path.startswith(b"/") and len(path) <= MAX_MATCHED_PATH_SIZE:
            with suppress(HTTPException):
                return str(self._routes.match(path.decode(), scope["method"])[0])
        return None


def control_plane(services: Services) -> ControlPlane:
    for module in audit, keys, listing, nodes, secrets, telemetry:
        module.register_peer_calls(services)
    return ControlPlane(services)


def _application(services: Services) -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None)
    app.config.update(PROVIDE_AUTOMATIC_OPTIONS=False)
    app.url_map.merge_slashes = False
    for operation in OPERATIONS:
        app.add_url_rule(
            operation.path.replace("{", "<").replace("}", ">"),
            f"{operation.method} {operation.path}",
            partial(_handle_recorded, services, operation),
            methods=[operation.method],
        )
    app.add_url_rule("/openapi.json", "GET /openapi.json", _serve_openapi)
    app.add_url_rule("/metrics", "GET /metrics", partial(_serve_metrics, services))
    app.register_error_handler(HTTPException, _http_error_response)
    return app


def _current_call() -> _Call | None:
    return cast(_Call | None, cast(Scope, request.scope)["call"])


async def _handle_recorded(services: Services, operation: Operation, /, **path: str) -> Response:
    """Handle a request, and record it in the metrics and the audit log."""
    route, started_at = f"{operation.method} {operation.path}", trio.current_time()
    arguments: dict[str, object] = {name: unquote(value) for name, value in path.items()}
    call, status, content = _current_call(), None, None
    caller = call.caller if call else None
    try:
        try:
            reply = await _handle(services, operation, call, arguments)
            response, content = _response(operation, reply), reply.content
        except AenvError as error:
            response = _error_response(error, is_logged=caller is not None)
        status = response.status_code
    except Exception:
        status = 500
        raise
    finally:
        _observe(services, route, status or "abandoned", started_at)
        rule = _rule_of(operation, arguments)
        if caller and access.is_audited(rule, operation.method):
            body = arguments.get("body")
            fields = vars(body) if isinstance(body, Body) else None
            made = content if operation.method == "POST" else None  # Others may echo users' data.
            access.audit(services, caller, rule, route, status, arguments, fields, made)
    if caller and caller.is_admin and operation.access is ADMIN and operation.method != "GET":
        await services.audit_log.try_to_flush()  # These are too rare, and too weighty, to batch.
    return response


def _rule_of(operation: Operation, arguments: dict[str, object]) -> Access:
    query = arguments.get("query")
    return (query.access if isinstance(query, Query) else None) or operation.access


def _observe(services: Services, route: str, status: int | str, started_at: float) -> None:
    elapsed = trio.current_time() - started_at
    services.manager.metrics.requests.labels(route, status).observe(elapsed)
    log.debug("%s: %s in %.1f ms", route, status, elapsed * 1000)


async def _handle(
    services: Services, operation: Operation, call: _Call | None, arguments: dict[str, object]
) -> Reply[Any]:
    """Check a request, add its parts to the `arguments` from its path, and run its handler."""
    if operation.access is OPEN:
        return _as_reply(await operation.handler(services))
    assert call is not None
    caller, exchange, volume = call
    access.require(operation.access, caller)
    services = services.of(caller.team.id)
    if "query" not in operation.inputs:  # Else `POST /gc?dryRun=true` would delete.
        await parse("query", Query, exchange)
    for name, model in operation.inputs.items():
        arguments[name] = await parse(name, model, exchange)
    access.require(_rule_of(operation, arguments), caller)
    if "sandbox_id" in arguments:
        await access.require_own_sandbox(services, str(arguments["sandbox_id"]))

    given = arguments.copy()  # The audit log needs the names.
    if operation.path.startswith(auth.CONTENT_PREFIX):
        given["volume"] = await access.find_volume(services, caller, str(given["volume"]), volume)
    if operation.takes_caller:
        given["caller"] = caller
    if operation.accepts:
        given["upload"] = Upload(exchange)
    if operation.media_types:
        given["reply"] = Streamed[Any](exchange)
    return _as_reply(await operation.handler(services, **given))


def _as_reply(result: object) -> Reply[Any]:
    return result if isinstance(result, Reply) else Reply(result)


def _response(operation: Operation, reply: Reply[Any]) -> Response:
    output = None if operation.media_types else operation.output
    content = output.dump_json(reply.content, exclude_unset=True) if output else ""
    return _json(content, reply.status or operation.statuses[0], reply.headers)


async def _serve_metrics(services: Services) -> Response:
    call = _current_call()
    assert call is not None
    try:
        content = await metrics.render(services, call.caller)
        return Response(content, content_type=metrics.CONTENT_TYPE)
    except AenvError as error:
        return _error_response(error)


def error_body_at(path: str, error: AenvError) -> dict[str, object]:
    """Format an error. For a volume's content, the SDKs expect a name as its `code`."""
    is_content = path.startswith(auth.CONTENT_PREFIX)
    return error_body(error) | ({"code": connect_code(error)[0]} if is_content else {})


def _error_response(error: AenvError, *, is_logged: bool = True) -> Response:
    if is_logged and http_status(error) in (500, 503):
        log.error("%s %s: %s", request.method, request.path, error)
    retry = {"Retry-After": str(RETRY_AFTER)} if isinstance(error, Busy) else {}
    return _json(json.dumps(error_body_at(request.path, error)), http_status(error), retry)


async def _serve_openapi() -> Response:
    return _json(_openapi_document(), 200, {})


@cache
def _openapi_document() -> bytes:
    return json.dumps(describe(OPERATIONS)).encode()


async def _http_error_response(error: HTTPException) -> Response:
    """Format Quart's own errors as the JSON that the SDKs expect."""
    status = error.code or 500
    body = {"code": status, "message": f"{error.name}: {request.method} {request.path[:200]}"}
    return _json(json.dumps(body), status, {k: v for k, v in error.get_headers() if k == "Allow"})


def _json(content: str | bytes, status: int, headers: dict[str, Any]) -> Response:
    return Response(content, status, headers, content_type="application/json")
