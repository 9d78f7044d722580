"""The client against an agent that lies, stalls or floods."""

import contextlib
import errno
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import pytest
import trio
import trio.testing

from aenv.errors import (
    Busy,
    GuestError,
    GuestGone,
    GuestUnresponsive,
    NewerFormat,
    PortClosed,
    TooLarge,
)
from aenv.vm.guest import PROTOCOL_VERSION, Guest, files, link, volume_files
from aenv.vm.guest.wire import encode
from tests.vm.guest.redirected_socket import RedirectedSocket

DONE = encode((0, 0, ""))
NO_ACCOUNTS = DONE * 6
STARTED = encode((1, 0, 42))

Script = Callable[[trio.SocketStream], Awaitable[None]]


@pytest.fixture
async def fake(nursery: trio.Nursery) -> AsyncIterator[Callable[[Script], Awaitable[Guest]]]:
    guests: list[Guest] = []

    async def start(script: Script) -> Guest:
        async def serve(stream: trio.SocketStream) -> None:
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.receive_some()
                await script(stream)

        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, serve, [listener])
        guests.append(Guest(lambda: RedirectedSocket(listener.socket.getsockname())))
        return guests[-1]

    yield start
    for guest in guests:
        guest.close()


def sending(once: bytes, *, then_repeat: bytes = b"") -> Script:
    async def script(stream: trio.SocketStream) -> None:
        await stream.send_all(once)
        while then_repeat:
            await stream.send_all(then_repeat)
        await trio.sleep_forever()

    return script


@pytest.mark.parametrize(
    "garbage",
    [
        b"HTTP/1.1 200 OK\r\n\r\n",
        NO_ACCOUNTS + DONE,
        NO_ACCOUNTS + encode((1, 0, -1)),
        NO_ACCOUNTS + STARTED + DONE,
        NO_ACCOUNTS + STARTED + STARTED,
        NO_ACCOUNTS + STARTED + encode((1, 1, 5)),
        NO_ACCOUNTS + STARTED + encode((1, 4, 1 << 40)),
        NO_ACCOUNTS + STARTED + encode((1, 4, 0)) * 2,
    ],
    ids=lambda data: data[-12:].hex(),
)
async def test_garbage_is_the_guests_error(fake: Any, garbage: bytes) -> None:
    guest = await fake(sending(garbage))
    with pytest.raises(GuestError, match="broke its protocol"):
        await guest.run(["true"])


async def test_hanging_up_is_the_guests_error(fake: Any) -> None:
    guest = await fake(trio.SocketStream.aclose)
    with pytest.raises(GuestError):
        await guest.usage()


@pytest.mark.parametrize("start", [b"", NO_ACCOUNTS + STARTED], ids=["reply", "output"])
async def test_a_flood_is_cut_short(fake: Any, start: bytes) -> None:
    guest = await fake(sending(start, then_repeat=encode((1, 1, bytes(60_000)))))
    with pytest.raises(TooLarge):
        await guest.run(["true"])


async def test_a_flood_of_nothing_can_be_cancelled(fake: Any) -> None:
    guest = await fake(sending(NO_ACCOUNTS + STARTED, then_repeat=encode((1, 1, b"")) * 10_000))
    with trio.move_on_after(0.2) as scope:
        await guest.run(["true"])
    assert scope.cancelled_caught


@pytest.mark.parametrize("answered", [b"", DONE], ids=["at once", "in the call"])
async def test_a_volumes_call_ends_if_the_guest_hangs(fake, monkeypatch, answered):
    monkeypatch.setattr(volume_files, "STALL_TIMEOUT", 0.1)
    guest = await fake(sending(answered))
    with pytest.raises(GuestUnresponsive, match=r"did not answer in 0\.1 s"):
        async with guest.volumes.files(0).opened() as volume:
            await volume.describe("/")


async def test_a_newer_agent_is_refused(fake: Any) -> None:
    guest = await fake(sending(encode((1, PROTOCOL_VERSION + 1, "who knows", "what")) + DONE))
    with pytest.raises(NewerFormat, match="upgrade aenv"):
        await guest.wait_booted()


async def test_closing_ends_open_and_later_calls(fake: Any) -> None:
    guest = await fake(sending(b""))

    async def sleep() -> None:
        with guest.while_running():
            await trio.sleep_forever()

    async def expect_gone(call: Callable[[], Awaitable[object]]) -> None:
        with pytest.raises(GuestGone):
            await call()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(expect_gone, guest.sync)
        nursery.start_soon(expect_gone, sleep)
        await trio.testing.wait_all_tasks_blocked(0.05)
        guest.close()
    await expect_gone(guest.usage)


async def test_a_listing_of_nothing_but_vanished_files_ends(fake, monkeypatch):
    monkeypatch.setattr(files, "MAX_VANISHED", 3)
    guest = await fake(sending(encode((1, b"gone", None)) * 4))
    with pytest.raises(GuestError, match="over 3 files vanished"):
        await guest.files.list("/", 1, "", lambda name, entry: None)


async def test_users_cannot_crowd_out_the_node(fake: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(link, "MAX_CONNECTIONS", 2)
    guest = await fake(sending(DONE))
    first, _ = await guest.dial(80), await guest.dial(80)
    with pytest.raises(Busy):
        await guest.dial(80)
    await guest.sync()
    await first.aclose()


async def test_bytes_right_after_a_dial_are_not_lost(fake: Any) -> None:
    stream = await (await fake(sending(DONE + b"greeting"))).dial(22)
    assert await stream.receive_some(5) + await stream.receive_some() == b"greeting"
    with pytest.raises(PortClosed, match="port is not open"):
        await (await fake(sending(encode((0, errno.ECONNREFUSED, ""))))).dial(22)
