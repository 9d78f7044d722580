"""Dispatches each of envd's requests to its handler."""

from aenv.api.asgi import Receive, Scope, Send
from aenv.api.connection import while_connected
from aenv.api.envd import filesystem, process
from aenv.api.envd.download import download
from aenv.api.envd.json_encoding import to_json
from aenv.api.envd.rpc import serve_rpc
from aenv.api.envd.upload import upload
from aenv.api.exchange import Exchange
from aenv.errors import AenvError, GuestGone, NotFound
from aenv.sandbox.machine import Machine

# How long the rest of a refused upload is read, so that its sender receives the error.
DISCARD_TIMEOUT = 30

_METHODS = process.METHODS | filesystem.METHODS


async def serve_envd(scope: Scope, receive: Receive, send: Send, machine: Machine) -> None:
    """Serve one request. An RPC's error is sent as its reply, except `GuestGone`; others raise."""
    exchange = Exchange(scope, receive, send)
    with machine.guest.while_running(exchange.interrupt_write), while_connected(scope):
        try:
            await _route(exchange, machine)
        except AenvError as error:
            if not isinstance(error, GuestGone) and not exchange.started:
                await exchange.discard_body(DISCARD_TIMEOUT)
            raise


async def _route(exchange: Exchange, machine: Machine) -> None:
    match exchange.scope["method"], exchange.scope["path"]:
        case "POST", path if path in _METHODS:
            await serve_rpc(exchange, machine, _METHODS[path])
        case "POST", "/files":
            await upload(exchange, machine)
        case "GET" | "HEAD", "/files":
            await download(exchange, machine)
        case "GET", "/health":
            await exchange.start(204)
            await exchange.finish()
        case "GET", "/envs":
            await exchange.reply_json(200, to_json(machine.env))
        case method, path:
            raise NotFound(f"a sandbox has no route {method} {path}")
