"""Wraps calls to the store, the block server, VMMs and guests, inside the node under test.

Each call first asks the test's `Injector` what to do. When a fault takes effect in here, a marker
file tells the test so.
"""

import errno
import inspect
import os
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from weakref import WeakSet

import trio

from aenv.errors import Unavailable
from aenv.storage.stores.base import Store, Stored
from aenv.storage.stores.directory import DirectoryStore

SOCKET_VARIABLE = "FAULTS_SOCKET"
# The prefix of a call that is periodic, or cleans up after a request, and so is no step of it.
BACKGROUND = "background "
REFUSALS = {"fail": "failed", "throttle": "answered SlowDown"}
# Each case waits until the machine that served a content call has ended by itself.
SERVER_IDLE_TIMEOUT = 2.0

_background_tasks = set()  # The code of their functions.
_outboxes = WeakSet()  # They are directory stores too, but no fault of the store reaches them.
_in_background = ContextVar("in_background", default=False)


def effect_marker(socket_path):
    return Path(f"{socket_path}.effect")


def install(*, is_node):
    DirectoryStore.__init__ = _noting_outboxes(DirectoryStore.__init__)
    for method, _ in inspect.getmembers(Store, inspect.iscoroutinefunction):
        intercept(
            DirectoryStore, method, "store", lambda key: str(key).split("/")[0].strip("0123456789.")
        )
    # Overlays and the frame cache are written with these, and may survive a full disk silently.
    os.pwrite = reporting_full_disk()(os.pwrite)
    Path.write_bytes = reporting_full_disk()(Path.write_bytes)
    if is_node:
        _install_in_node()


def _install_in_node():
    from aenv.api.credentials import Credentials
    from aenv.cluster.failover import Failover
    from aenv.cluster.membership import Membership
    from aenv.sandbox.manager import SandboxManager
    from aenv.sandbox.volumes import servers
    from aenv.storage.audit_log import AuditLog
    from aenv.storage.blocks.client import BlockClient
    from aenv.template.catalog import Catalog
    from aenv.vm.drivers import (
        base,
        selection,  # noqa: F401  It imports every driver.
    )
    from aenv.vm.guest.link import Connection
    from aenv.vm.isolation.child_processes import Launcher

    for function in Membership.hold_lease, SandboxManager.run, BlockClient.release:
        _background_tasks.add(function.__code__)
    for cls in AuditLog, BlockClient, Catalog, Failover:
        cls.run = _with_background_children(cls.run)
    Credentials.refresh_forever = _with_background_children(Credentials.refresh_forever)
    servers.IDLE_TIMEOUT = SERVER_IDLE_TIMEOUT

    intercept(BlockClient, "call", "blocks", str)
    intercept(Connection, "send", "guest", lambda call: call[0])
    intercept(Launcher, "spawn", "vmm")
    for interface in base.Vm, base.Driver:
        for method in interface.__abstractmethods__:
            if inspect.iscoroutinefunction(getattr(interface, method)):
                for subclass in interface.__subclasses__():
                    intercept(subclass, method, "vmm")


def _noting_outboxes(init):
    @wraps(init)
    def noting(self, root, *arguments, **keywords):
        init(self, root, *arguments, **keywords)
        if "outbox" in root.parts:
            _outboxes.add(self)

    return noting


def _with_background_children(function):
    """Mark the tasks that `function` itself starts. One that a request starts is not marked."""

    @wraps(function)
    async def marked(*arguments, **keywords):
        _in_background.set(True)
        return await function(*arguments, **keywords)

    return marked


def intercept(cls, method, component, describe=None):
    """Make each call of a method a step. `describe` labels it by its first argument."""
    real = getattr(cls, method)

    @wraps(real)
    async def intercepted(self, *arguments, **keywords):
        if self in _outboxes:
            return await real(self, *arguments, **keywords)
        about = describe(arguments[0]) if describe and arguments else ""
        action = await _ask(".".join(filter(None, [component, method.lstrip("_"), about])))
        if action in REFUSALS:
            _report_effect()
            raise Unavailable(f"the store {REFUSALS[action]}: injected")
        with reporting_full_disk():
            result = await real(self, *arguments, **keywords)
        if action == "lose":
            _report_effect()
            raise Unavailable("the store's reply was lost: injected")
        return _corrupt(result, action) if action in ("truncate", "flip") else result

    setattr(cls, method, intercepted)


@contextmanager
def reporting_full_disk():
    try:
        yield
    except (OSError, Unavailable) as error:
        if errno.ENOSPC in (getattr(each, "errno", None) for each in (error, error.__cause__)):
            _report_effect()
        raise


def _report_effect():
    effect_marker(os.environ[SOCKET_VARIABLE]).touch()


async def _ask(label):
    path = os.environ[SOCKET_VARIABLE]
    if not os.path.exists(path):  # noqa: ASYNC240, PTH110
        return ""
    if _in_background.get() or trio.lowlevel.current_task().coro.cr_code in _background_tasks:
        label = BACKGROUND + label
    # Shielded, so that a cancellation meets the product's code and not this.
    with trio.CancelScope(shield=True), suppress(OSError, trio.BrokenResourceError):
        async with await trio.open_unix_socket(path) as test:
            await test.send_all(label.encode())
            return (await test.receive_some()).decode()
    return ""


def _corrupt(result, how):
    if isinstance(result, Stored):
        return result._replace(content=_corrupt(result.content, how))
    if not result:
        return result
    _report_effect()
    middle = len(result) // 2
    rest = b"" if how == "truncate" else bytes([result[middle] ^ 1]) + result[middle + 1 :]
    return result[:middle] + rest
