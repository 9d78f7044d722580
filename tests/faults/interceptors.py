"""Runs inside the node and its block server, which ask the test before each call across a seam."""

import inspect
import os
from contextlib import suppress
from functools import wraps

import trio

from aenv.errors import Unavailable
from aenv.storage.stores.base import Store, Stored
from aenv.storage.stores.directory import DirectoryStore

SOCKET_VARIABLE = "FAULTS_SOCKET"
# These tasks run by the clock, or clean up behind a request, so their calls are no step of it.
BACKGROUND = (".hold_lease", "SandboxManager.run", "Failover.run", "_stale_pages", ".release")


def install(*, is_node):
    for method, _ in inspect.getmembers(Store, inspect.iscoroutinefunction):
        _watch(
            DirectoryStore, method, "store", lambda key: str(key).split("/")[0].strip("0123456789.")
        )
    if not is_node:
        return
    from aenv.storage.blocks.client import BlockClient
    from aenv.vm.drivers import (
        base,
        selection,  # noqa: F401  It imports every driver.
    )
    from aenv.vm.guest.link import Connection
    from aenv.vm.isolation.launcher import Launcher

    _watch(BlockClient, "call", "blocks", str)
    _watch(Connection, "send", "guest", lambda call: call[0])
    _watch(Launcher, "spawn", "vmm")
    for interface in base.Vm, base.Driver:
        for method in interface.__abstractmethods__:
            if inspect.iscoroutinefunction(getattr(interface, method)):
                for kind in interface.__subclasses__():
                    _watch(kind, method, "vmm")


def _watch(kind, method, seam, describe=None):
    """`describe` says what a call is about, from its first argument."""
    real = getattr(kind, method)

    @wraps(real)
    async def watched(self, *arguments, **keywords):
        about = describe(arguments[0]) if describe and arguments else ""
        verdict = await _ask(".".join(filter(None, [seam, method.lstrip("_"), about])))
        if verdict == "fail":
            raise Unavailable("the store failed: injected")
        result = await real(self, *arguments, **keywords)
        if verdict == "lose":
            raise Unavailable("the store's reply was lost: injected")
        return _spoil(result, verdict) if verdict in ("truncate", "flip") else result

    setattr(kind, method, watched)


async def _ask(label):
    path = os.environ[SOCKET_VARIABLE]
    if not os.path.exists(path):  # noqa: ASYNC240, PTH110
        return ""
    if trio.lowlevel.current_task().name.endswith(BACKGROUND):
        label = f"background {label}"
    # Shielded, so that a cancellation meets the product's code and not this.
    with trio.CancelScope(shield=True), suppress(OSError, trio.BrokenResourceError):
        async with await trio.open_unix_socket(path) as test:
            await test.send_all(label.encode())
            return (await test.receive_some()).decode()
    return ""


def _spoil(result, how):
    if isinstance(result, Stored):
        return result._replace(content=_spoil(result.content, how))
    if not result:
        return result
    middle = len(result) // 2
    rest = b"" if how == "truncate" else bytes([result[middle] ^ 1]) + result[middle + 1 :]
    return result[:middle] + rest
