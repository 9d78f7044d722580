"""The Quart application: the key check, validation and errors around every operation."""

import json
import logging
from contextlib import suppress
from functools import cache, partial
from typing import Any, cast
from urllib.parse import unquote, urlsplit

import trio
from pydantic import BaseModel, ValidationError
from quart import Response, request
from quart_trio import QuartTrio
from werkzeug.datastructures import Headers
from werkzeug.exceptions import HTTPException, RequestTimeout

from aenv.api import auth
from aenv.api.asgi import Receive, Scope, Send, header, send_reply
from aenv.api.connection import while_connected
from aenv.api.control.openapi import describe
from aenv.api.control.operations import Operation, Query, Reply
from aenv.api.control.routes import (
    builds,
    cold_starts,
    exports,
    gc,
    images,
    keys,
    listing,
    metrics,
    nodes,
    sandboxes,
    snapshots,
    telemetry,
    templates,
    unsupported,
    uploads,
)
from aenv.api.control.services import Services
from aenv.api.exchange import Exchange
from aenv.api.statuses import error_body, http_status
from aenv.config import KIB, MIB
from aenv.errors import AenvError, Busy, InvalidRequest, TooLarge, Unauthenticated
from aenv.tasks import time_limit

MAX_BODY_SIZE = 1 * MIB
BODY_TIMEOUT = 60.0
MAX_MATCHED_PATH_SIZE = 1 * KIB  # Before authentication.
RETRY_AFTER = 1

OPERATIONS = [
    *sandboxes.routes,
    *cold_starts.routes,
    *listing.routes,
    *telemetry.routes,
    *snapshots.routes,
    *templates.routes,
    *builds.routes,
    *images.routes,
    *exports.routes,
    *nodes.routes,
    *keys.routes,
    *gc.routes,
    *unsupported.routes,
]
_OPEN_ROUTES = {"GET /openapi.json"} | {
    f"{x.method} {x.path}" for x in OPERATIONS if not x.needs_key
}

log = logging.getLogger(__name__)


class ControlPlane:
    """Serves the control routes, of which all but the open ones come after `authenticate`."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._archive_slots = trio.CapacityLimiter(uploads.MAX_CONCURRENT_ARCHIVES)
        self._app = _application(services)
        self._routes = self._app.url_map.bind("")

    def is_open(self, scope: Scope) -> bool:
        """Say whether a request is for one of the routes that need no credential."""
        return self._route_of(scope) in _OPEN_ROUTES

    async def serve_open(self, scope: Scope, send: Send) -> None:
        """Serve an open route. It sees only the method and path, so its cost is fixed."""
        await self._answer({**scope, "headers": [], "query_string": b""}, None, send)

    async def authenticate(self, scope: Scope) -> None:
        """Require the API key, or for the upload of an archive its signature."""
        credentials, started_at = self._services.credentials, trio.current_time()
        if _is_put(scope, uploads.ARCHIVE_PREFIX):
            digest = scope["path"].removeprefix(uploads.ARCHIVE_PREFIX)
            return auth.check_upload(credentials, scope, digest)
        key = auth.api_key(header(scope, "x-api-key"), header(scope, "authorization"))
        try:
            return await credentials.check_key(key)
        except Unauthenticated as error:
            if route := self._route_of(scope):
                _observe(self._services, route, http_status(error), started_at)
            raise

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services = self._services
        if _is_put(scope, uploads.ARCHIVE_PREFIX):
            await uploads.receive_archive(services, self._archive_slots, scope, receive, send)
        elif _is_put(scope, uploads.BLOB_PREFIX):
            await uploads.receive_blob(services, scope, receive, send)
        elif scope["method"] == "GET" and scope["path"].startswith(exports.FILES_PREFIX):
            await exports.send_files(services, scope, receive, send)
        else:
            with while_connected(scope):
                await self._answer(scope, Exchange(scope, receive, send), send)

    async def _answer(self, scope: Scope, exchange: Exchange | None, send: Send) -> None:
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
            cast(Any, {"exchange": exchange}),
            send_push_promise=cast(Any, None),
        )
        response = cast(Response, await self._app.handle_request(asked))
        encoded = [(name.lower().encode(), value.encode()) for name, value in response.headers]
        await send_reply(send, response.status_code, encoded, await response.get_data(False))

    def _route_of(self, scope: Scope) -> str | None:
        path = scope["raw_path"]
        if path.startswith(b"/") and len(path) <= MAX_MATCHED_PATH_SIZE:
            with suppress(HTTPException):
                return str(self._routes.match(path.decode(), scope["method"])[0])
        return None


def control_plane(services: Services) -> ControlPlane:
    for module in listing, nodes, telemetry:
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
            partial(_handle_timed, services, operation),
            methods=[operation.method],
        )
    app.add_url_rule("/openapi.json", "GET /openapi.json", _serve_openapi)
    app.add_url_rule("/metrics", "GET /metrics", partial(_serve_metrics, services))
    app.register_error_handler(HTTPException, _http_error_response)
    return app


def _is_put(scope: Scope, prefix: str) -> bool:
    return bool(scope["method"] == "PUT" and scope["path"].startswith(prefix))


async def _handle_timed(services: Services, operation: Operation, /, **path: str) -> Response:
    route, started_at = f"{operation.method} {operation.path}", trio.current_time()
    status: int | str = "abandoned"
    try:
        response = await _handle(services, operation, path)
        status = response.status_code
        return response
    except Exception:
        status = 500
        raise
    finally:
        _observe(services, route, status, started_at)


def _observe(services: Services, route: str, status: int | str, started_at: float) -> None:
    elapsed = trio.current_time() - started_at
    services.manager.metrics.requests.labels(route, status).observe(elapsed)
    log.debug("%s: %s in %.1f ms", route, status, elapsed * 1000)


async def _handle(services: Services, operation: Operation, path: dict[str, str]) -> Response:
    try:
        if "query" not in operation.inputs:  # Else `POST /gc?dryRun=true` would delete.
            await _parse("query", Query)
        arguments: dict[str, object] = {name: unquote(value) for name, value in path.items()}
        for name, model in operation.inputs.items():
            arguments[name] = await _parse(name, model)
        result = await operation.handler(services, **arguments)
    except AenvError as error:
        return _error_response(error, is_logged=operation.needs_key)
    reply = result if isinstance(result, Reply) else Reply(result)
    output = operation.output
    content = output.dump_json(reply.content, exclude_unset=True) if output else ""
    return _json(content, reply.status or operation.statuses[0], reply.headers)


async def _serve_metrics(services: Services) -> Response:
    try:
        return Response(await metrics.render(services), content_type=metrics.CONTENT_TYPE)
    except AenvError as error:
        return _error_response(error)


def _error_response(error: AenvError, *, is_logged: bool = True) -> Response:
    if is_logged and http_status(error) in (500, 503):
        log.error("%s %s: %s", request.method, request.path, error)
    retry = {"Retry-After": str(RETRY_AFTER)} if isinstance(error, Busy) else {}
    return _json(json.dumps(error_body(error)), http_status(error), retry)


async def _parse(part: str, model: type[BaseModel]) -> BaseModel:
    try:
        if part == "body":
            return model.model_validate_json(await _read_body() or b"{}")
        if part == "query":
            return model.model_validate({k: ",".join(v) for k, v in request.args.lists()})
        return model.model_validate({name.lower(): value for name, value in request.headers})
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        where = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "extra_forbidden":
            raise InvalidRequest(f"unknown field {where!r} in the {part}") from None
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"invalid {where or part}: {reason}") from None


async def _read_body() -> bytearray:
    exchange: Exchange = cast(Scope, request.scope)["exchange"]
    if (request.content_length or 0) <= MAX_BODY_SIZE:
        with suppress(TooLarge), time_limit(BODY_TIMEOUT, RequestTimeout()):
            return await exchange.read_all(MAX_BODY_SIZE)
    raise TooLarge(f"the body is over its limit of {MAX_BODY_SIZE} bytes")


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
