"""The node's own calls, against the real agent on a root disk with nothing on it."""

import time
from pathlib import Path

import pytest
import trio

from aenv.config import MIB
from aenv.errors import PortClosed, Unsupported
from aenv.sandbox.machine import Machine
from aenv.vm.guest import Completed, Guest
from aenv.vm.guest.link import Link
from aenv.vm.guest.processes import Command
from aenv.vm.network.nics import WORKLOAD
from tests.compatibility.formats.recording import RECORDING, comparable, load, record
from tests.vm.guest.empty_guest import TOOLS, booted

pytestmark = pytest.mark.vm


async def shell(guest: Guest, script: str) -> str:
    done = await guest.run(["/bin/bash", "-l", "-c", script], env=TOOLS)
    assert done.exit_code == 0, done
    return done.stdout.decode().strip()


async def check_recording(machine: Machine) -> None:
    """The agent still answers the recorded requests as it did. This needs a guest that is new."""
    exchanges = await record(machine.resources.slot.new_socket)
    assert comparable(exchanges) == comparable(load(RECORDING))
    await machine.guest.reset({})  # The recording ends the connections that are older than it.


async def check_commands(guest: Guest) -> None:
    done = await guest.run(["sh", "-c", "pwd; id -u >&2; exit 3"], user="7", env=TOOLS)
    assert done == Completed(3, b"/\n", b"7\n")
    assert await shell(guest, "cat /etc/resolv.conf") == f"nameserver {WORKLOAD.host_address}"
    usage = await guest.usage()
    assert 0 < usage.cpu_busy_ticks <= usage.cpu_total_ticks
    assert 0 < usage.memory_used < usage.memory_total < 256 * MIB
    assert 0 < usage.disk_used < usage.disk_total < 16 * MIB


async def check_reset(guest: Guest) -> None:
    await shell(guest, "date -s @1000; mount -t tmpfs covering /run")
    await guest.reset({"E2B_SANDBOX_ID": "new"})
    assert await shell(guest, "cat /run/e2b/.E2B_SANDBOX_ID") == "new"
    assert abs(int(await shell(guest, "date +%s")) - time.time()) < 600


async def check_freezing(guest: Guest, other: Link) -> None:
    root = (await guest.files.accounts()).user("root")
    async with guest.frozen():
        async with guest.processes.start(Command(["touch", "/late"], root, TOOLS)) as toucher:
            with trio.move_on_after(0.5) as waited:
                await toucher.next_event()
        assert waited.cancelled_caught
    await shell(guest, "touch /late")

    async with other.connection() as connection:
        (reply,) = await connection.exchange(("freeze", "/"))
        assert reply.status.errno == 0
    await shell(guest, "touch /thawed-by-hanging-up")
    await guest.sync()


async def check_dialling(guest: Guest) -> None:
    root = (await guest.files.accounts()).user("root")
    with pytest.raises(PortClosed):
        await guest.dial(7000)
    for port, address in enumerate(["127.0.0.1", "[::1]", WORKLOAD.guest_address], 7000):
        argv = ["httpd", "-f", "-p", f"{address}:{port}", "-h", "/.aenv/bin"]
        async with guest.processes.start(Command(argv, root, TOOLS)):
            await shell(guest, f"until netstat -ltn | grep -q :{port}; do sleep 0.1; done")
        async with await guest.dial(port) as stream:
            await stream.send_all(b"GET /bash HTTP/1.0\r\n\r\n")
            await stream.send_eof()
            reply = b"".join([piece async for piece in stream])
        head, _, body = reply.partition(b"\r\n\r\n")
        assert b"Content-Length: %d" % len(body) in head
        assert body.startswith(b"\x7fELF")


async def check_bad_calls(other: Link) -> None:
    with pytest.raises(Unsupported):
        (await other.call("from_the_future", 1)).status.check("a newer call")
    (hello,) = (await other.call("hello")).items
    for name in hello[1]:
        for arguments in ([None], [[b"a"], [], 1.5], [b"a\0b"] * 20):
            assert (await other.call(name, *arguments)).status.errno


async def test_an_empty_image(tmp_path: Path) -> None:
    """Run all the checks in one test, since a boot is slow."""
    async with booted(tmp_path) as machine:
        await check_recording(machine)
        other = Link(machine.resources.slot.new_socket)
        await check_commands(machine.guest)
        await check_reset(machine.guest)
        await check_freezing(machine.guest, other)
        await check_dialling(machine.guest)
        await check_bad_calls(other)
        other.close()
