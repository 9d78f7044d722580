"""A byte stream to a port inside the guest, relayed by the agent."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import trio

from aenv.errors import PortClosed
from aenv.vm.guest.files import read_calls
from aenv.vm.guest.link import Connection, Disconnected, Link
from aenv.vm.guest.listeners import is_loopback, listening_addresses
from aenv.vm.network.nics import WORKLOAD

# Only an address that the guest's firewall drops takes this long to refuse.
CONNECT_TIMEOUT_MS = 5000
# The kernel lists listeners first, so this covers about 1,500 of each family.
MAX_TABLE_SIZE = 256 << 10

_HOSTS = ("127.0.0.1", "::1", WORKLOAD.guest_address)


class Tunnel(trio.abc.HalfCloseableStream):
    def __init__(self, link: Link, connection: Connection) -> None:
        self._link = link
        self._connection = connection
        self._closed = False
        self._sent_eof = False
        self._was_reset = False

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._sent_eof:
            raise trio.ClosedResourceError("cannot send after send_eof")
        with self._as_stream():
            await self._connection.send_bytes(data)

    async def wait_send_all_might_not_block(self) -> None:
        with self._as_stream():
            await self._connection.wait_writable()

    async def send_eof(self) -> None:
        await trio.lowlevel.checkpoint()
        if not self._sent_eof:
            self._sent_eof = True
            with self._as_stream():
                self._connection.send_eof()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        with self._as_stream():
            data = await self._connection.receive_bytes(max_bytes)
        if not data and self._was_reset:  # The kernel reports a reset once, and a send saw it.
            raise trio.BrokenResourceError("the server reset the connection")
        return data

    async def aclose(self) -> None:
        self._connection.close()
        self.abort()
        await trio.lowlevel.checkpoint()

    def abort(self) -> None:
        """Reset the connection, so that the server cannot take what it got for the whole."""
        self._closed = True
        self._link.release(self._connection, reuse=False)

    @contextlib.contextmanager
    def _as_stream(self) -> Iterator[None]:
        """Translate failures to those of Trio's streams, but let `GuestGone` through."""
        if self._closed:
            raise trio.ClosedResourceError
        try:
            yield
        except Disconnected as error:
            self._was_reset |= isinstance(error.__cause__, ConnectionResetError)
            kind = trio.ClosedResourceError if self._closed else trio.BrokenResourceError
            raise kind(str(error)) from error


async def dial_listener(link: Link, port: int, *, loopback: bool) -> Tunnel:
    try:
        return await dial(link, port, _HOSTS if loopback else [WORKLOAD.guest_address])
    except PortClosed:
        _, v4, _, _, v6, _ = await link.exchange(
            *read_calls("/proc/net/tcp", MAX_TABLE_SIZE),
            *read_calls("/proc/net/tcp6", MAX_TABLE_SIZE),
            limit=2 * MAX_TABLE_SIZE,
        )
        found = listening_addresses(v4.content() + b"\n" + v6.content(), port)
        if not (hosts := [host for host in found if loopback or not is_loopback(host)]):
            raise
    return await dial(link, port, hosts)


async def dial(link: Link, port: int, hosts: Sequence[str] = _HOSTS) -> Tunnel:
    if not 0 < port < 1 << 16:
        raise PortClosed(f"the port is not open: {port} is not a port number")
    connection = await link.acquire()
    try:
        (reply,) = await connection.exchange(("dial", hosts, port, CONNECT_TIMEOUT_MS))
        if reply.status.errno:
            reason = os.strerror(reply.status.errno).lower()
            raise PortClosed(f"the sandbox is running but port is not open: {port}: {reason}")
    except BaseException as error:
        link.release(connection, reuse=isinstance(error, PortClosed))
        raise
    return Tunnel(link, connection)
