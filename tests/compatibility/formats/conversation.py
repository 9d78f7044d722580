"""What the node says to an agent in the recording, and what it must make of the answers."""

import signal
import stat
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import pytest

from aenv.errors import InvalidRequest, NotFound, PortClosed, Unsupported
from aenv.vm.guest import Completed, Guest
from aenv.vm.guest.accounts import User
from aenv.vm.guest.entries import Entry
from aenv.vm.guest.files import write_calls
from aenv.vm.guest.link import Link
from aenv.vm.guest.processes import Channel, Command, Exit, Output, TerminalSize
from aenv.vm.guest.watches import Change, EventKind, Watch
from tests.vm.guest.empty_guest import TOOLS

USER = User("dev", 1000, 100, (100, 27), "/")
PREFIX = "user.e2b."


async def _send_all(socket: Any, data: bytes) -> None:
    while data:
        data = data[await socket.send(data) :]


async def converse(new_socket: Callable[[], Any]) -> None:
    guest, link = Guest(new_socket), Link(new_socket)
    with (
        patch("aenv.vm.guest.guest.time", SimpleNamespace(time_ns=lambda: 1_750_000_000 * 10**9)),
        patch("aenv.vm.guest.guest.os", SimpleNamespace(urandom=bytes)),
        patch("aenv.vm.guest.watches.secrets", SimpleNamespace(token_hex=lambda _: "watcher")),
        # The sockets here record or replay, which the short cuts to the descriptor would bypass.
        patch("aenv.vm.guest.link._SMALL_CALLS_SIZE", 0),
        patch("aenv.sockets.send_all", _send_all),
        patch("aenv.vm.guest.link.Connection._receive", lambda self: self._socket.recv(1 << 18)),
    ):
        await guest.reset({"E2B_SANDBOX_ID": "recorded"})
        await _plain_calls(link)
        await _files(guest)
        await _watches(guest)
        await _processes(guest)
        await _machine(guest)
    guest.close()
    link.close()


async def _plain_calls(link: Link) -> None:
    """Make the calls that `Guest` has no method for."""
    replies = await link.exchange(
        ("set_hostname", "recorded"),
        ("mkdir", "/work", 0o755, 0, 0),
        ("mount", "none", "/work", "tmpfs", 0, "size=1m"),
        ("unmount", "/work", 0),
        ("symlink", "file", "/work/link"),
        *write_calls("/etc/passwd", b"dev:x:1000:100::/work:/bin/sh\n")[:2],
        ("fchmod", 0o600),
        ("close",),
    )
    assert [reply.status.errno for reply in replies] == [0] * 9
    with pytest.raises(Unsupported):
        (await link.call("from_the_future")).status.check("a newer call")


async def _files(guest: Guest) -> None:
    files = guest.files
    for metadata in {"old": "1"}, {"key": "value"}:
        async with files.writer("/work/new/draft", USER, PREFIX, metadata) as writer:
            await writer.write(b"some text")
    await files.rename("/work/new/draft", "/work/file")
    async with files.reader("/work/link") as reader:
        await reader.start(5, 3)
        assert (reader.size, await reader.read(), await reader.read()) == (9, b"tex", b"")

    found: dict[str, Entry] = {}
    await files.list("/work", 2, PREFIX, found.__setitem__)
    assert {name: (each.mode, each.uid, each.xattrs) for name, each in found.items()} == {
        "file": (stat.S_IFREG | 0o644, 1000, {"key": "value"}),
        "link": (stat.S_IFLNK | 0o777, 0, {"key": "value"}),
        "new": (stat.S_IFDIR | 0o755, 1000, {}),
    }
    link = await files.stat("/work/link", PREFIX)
    assert (link.target, link.target_mode, link.size) == ("/work/file", stat.S_IFREG | 0o644, 4)
    assert 1_750_000_000 - 1 <= link.modified_ns / 10**9 < 1_750_003_600
    with pytest.raises(NotFound):
        await files.stat("/work/none", PREFIX)


async def _watches(guest: Guest) -> None:
    watch = Watch("/work", recursive=True, with_entries=False, xattr_prefix=PREFIX)
    assert not await guest.watches.is_on_network("/work")
    name, kept = await guest.watches.keep(watch), list[Change]()
    async with guest.watches.stream(watch) as changes:
        await guest.files.remove("/work/link")
        assert await changes.next() == Change(EventKind.DELETE, "/work", "link", None)
    await guest.watches.drain(name, kept.append)
    assert kept == [Change(EventKind.DELETE, "/work", "link", None)]
    await guest.watches.end(name)


async def _processes(guest: Guest) -> None:
    processes = guest.processes
    done = await guest.run(["sh", "-c", "echo $(id -u) $PWD >&2; exit 3"], user="dev", env=TOOLS)
    assert done == Completed(3, b"", b"1000 /work\n")
    with pytest.raises(InvalidRequest, match="does not exist"):
        await guest.run(["true"], cwd="/none")

    async with processes.start(Command(["cat"], USER, TOOLS, stdin=True, label=b"mine")) as cat:
        assert await processes.labels() == {cat.pid: b"mine"}
        await processes.write(cat.pid, b"echo", terminal=False)
        assert await cat.next_event() == Output(Channel.STDOUT, b"echo")
        await processes.close_stdin(cat.pid)
        assert await cat.next_event() == Exit(0)

    on_terminal = Command(["sleep", "600"], USER, TOOLS, terminal=TerminalSize(80, 24))
    async with processes.start(on_terminal) as started:
        pid = started.pid
    async with processes.follow(pid) as sleeper:
        await processes.resize(pid, TerminalSize(100, 30))
        await processes.write(pid, b"x", terminal=True)
        assert await sleeper.next_event() == Output(Channel.TERMINAL, b"x")
        await processes.signal(pid, signal.SIGKILL)
        assert await sleeper.next_event() == Exit(-signal.SIGKILL)


async def _machine(guest: Guest) -> None:
    with pytest.raises(PortClosed):
        await guest.dial(6000)
    assert await guest.run(["httpd", "-p", "6000"], env=TOOLS) == Completed(0, b"", b"")
    await (await guest.dial(6000)).aclose()
    async with guest.frozen():
        usage = await guest.usage()
    assert 0 < usage.cpu_busy_ticks <= usage.cpu_total_ticks
    assert 0 < usage.memory_used < usage.memory_total < 256 << 20
    assert 0 < usage.disk_used < usage.disk_total < 16 << 20
    await guest.sync()
