"""Hands each request to its handler."""

from aenv.api.asgi import Receive, Scope, Send
from aenv.api.envd import filesystem, process
from aenv.api.envd.caller import Target
from aenv.api.envd.download import download
from aenv.api.envd.rpc import serve_rpc
from aenv.api.envd.upload import upload
from aenv.api.exchange import Exchange, open_exchange
from aenv.errors import AenvError, GuestGone, NotFound

# How long the rest of a refused upload is read, so that its sender gets to hear why.
SKIP_UPLOAD_SECONDS = 30

_METHODS = process.METHODS | filesystem.METHODS


async def serve_envd(scope: Scope, receive: Receive, send: Send, target: Target) -> None:
    """Answers the failures of RPCs itself, except `GuestGone`. The others are raised."""
    with target.guest.while_running():
        async with open_exchange(scope, receive, send) as exchange:
            try:
                await _route(exchange, target)
            except AenvError as error:
                if not isinstance(error, GuestGone) and not exchange.started:
                    await exchange.skip_body(SKIP_UPLOAD_SECONDS)
                raise


async def _route(exchange: Exchange, target: Target) -> None:
    match exchange.scope["method"], exchange.scope["path"]:
        case "POST", path if path in _METHODS:
            await serve_rpc(exchange, target, _METHODS[path])
        case "POST", "/files":
            await upload(exchange, target)
        case "GET" | "HEAD", "/files":
            await download(exchange, target)
        case "GET", "/health":
            await exchange.start(204)
            await exchange.finish()
        case "GET", "/envs":
            await exchange.reply_json(200, dict(target.env))
        case method, path:
            raise NotFound(f"a sandbox has no route {method} {path}")
