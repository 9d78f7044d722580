"""The Quart application: the key check, validation and errors around every operation."""

import json
import logging
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

import trio
from pydantic import BaseModel, ValidationError
from quart import Response, request
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from aenv.api import auth
from aenv.api.asgi import App, Receive, Scope, Send
from aenv.api.control.openapi import describe
from aenv.api.control.operations import Operation, Query, Reply
from aenv.api.control.routes import (
    builds,
    cold_starts,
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
from aenv.api.statuses import error_body, http_status
from aenv.config import MIB
from aenv.errors import AenvError, Busy, InvalidRequest, NotFound, TooLarge

MAX_BODY_SIZE = 1 * MIB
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
    *nodes.routes,
    *keys.routes,
    *gc.routes,
    *unsupported.routes,
]

log = logging.getLogger(__name__)


def control_plane(services: Services) -> App:
    for module in listing, nodes, telemetry:
        module.register_peer_calls(services)
    app = QuartTrio(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=MAX_BODY_SIZE, PROVIDE_AUTOMATIC_OPTIONS=False)
    app.url_map.merge_slashes = False
    for operation in OPERATIONS:
        app.add_url_rule(
            operation.path.replace("{", "<").replace("}", ">"),
            f"{operation.method} {operation.path}",
            partial(_handle_timed, services, operation),
            methods=[operation.method],
        )
    app.add_url_rule("/openapi.json", "openapi", _serve_openapi)
    app.add_url_rule("/metrics", "metrics", partial(_serve_metrics, services))
    app.register_error_handler(HTTPException, _http_error_response)
    archive_slots = trio.CapacityLimiter(uploads.MAX_CONCURRENT_ARCHIVES)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            raise NotFound("the control plane has no WebSockets, and this one names no sandbox")
        if scope["method"] == "PUT" and scope["path"].startswith(uploads.ARCHIVE_PREFIX):
            return await uploads.receive_archive(services, archive_slots, scope, receive, send)
        if scope["method"] == "PUT" and scope["path"].startswith(uploads.BLOB_PREFIX):
            return await uploads.receive_blob(services, scope, receive, send)
        # Route before decoding, since the name of a template may hold an escaped slash.
        return await cast(App, app)({**scope, "path": scope["raw_path"].decode()}, receive, send)

    return serve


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
        elapsed = trio.current_time() - started_at
        services.manager.metrics.requests.labels(route, status).observe(elapsed)
        log.debug("%s: %s in %.1f ms", route, status, elapsed * 1000)


async def _handle(services: Services, operation: Operation, path: dict[str, str]) -> Response:
    try:
        if operation.needs_key:
            await _check_key(services)
            if "query" not in operation.inputs:  # Else `POST /gc?dryRun=true` would delete.
                await _parse("query", Query)
        arguments: dict[str, object] = {name: unquote(value) for name, value in path.items()}
        for name, model in operation.inputs.items():
            arguments[name] = await _parse(name, model)
        result = await operation.handler(services, **arguments)
    except AenvError as error:
        return _error_response(error)
    reply = result if isinstance(result, Reply) else Reply(result)
    output = operation.output
    content = output.dump_json(reply.content, exclude_unset=True) if output else ""
    return _json(content, reply.status or operation.statuses[0], reply.headers)


async def _serve_metrics(services: Services) -> Response:
    try:
        await _check_key(services)
        return Response(await metrics.render(services), content_type=metrics.CONTENT_TYPE)
    except AenvError as error:
        return _error_response(error)


async def _check_key(services: Services) -> None:
    key = auth.api_key(*map(request.headers.get, ("X-API-Key", "Authorization")))
    await services.credentials.check_key(key)


def _error_response(error: AenvError) -> Response:
    if http_status(error) in (500, 503):
        log.error("%s %s: %s", request.method, request.path, error)
    retry = {"Retry-After": str(RETRY_AFTER)} if isinstance(error, Busy) else {}
    return _json(json.dumps(error_body(error)), http_status(error), retry)


async def _parse(part: str, model: type[BaseModel]) -> BaseModel:
    try:
        if part == "body":
            return model.model_validate_json(await request.get_data() or b"{}")
        if part == "query":
            return model.model_validate({k: ",".join(v) for k, v in request.args.lists()})
        return model.model_validate({name.lower(): value for name, value in request.headers})
    except RequestEntityTooLarge:
        raise TooLarge(f"the body is over its limit of {MAX_BODY_SIZE} bytes") from None
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        where = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "extra_forbidden":
            raise InvalidRequest(f"unknown field {where!r} in the {part}") from None
        reason = problem["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"invalid {where or part}: {reason}") from None


async def _serve_openapi() -> Response:
    return _json(json.dumps(describe(OPERATIONS)), 200, {})


async def _http_error_response(error: HTTPException) -> Response:
    """Format Quart's own errors as the JSON that the SDKs expect."""
    status = error.code or 500
    body = {"code": status, "message": f"{error.name}: {request.method} {request.path[:200]}"}
    return _json(json.dumps(body), status, {k: v for k, v in error.get_headers() if k == "Allow"})


def _json(content: str | bytes, status: int, headers: dict[str, Any]) -> Response:
    return Response(content, status, headers, content_type="application/json")
