"""Relays guests' DNS queries to the host's resolvers, which only the host may be able to reach."""

import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from aenv.tasks import first_error
from aenv.vm import linux
from aenv.vm.network.rules import RESOLVER

PORT = 53
MAX_DATAGRAM = 4096
MAX_QUERIES_PER_GUEST = 64
SERVER_TIMEOUT = 2.0
TCP_SESSION_TIMEOUT = 10.0
RESOLV_CONF = Path("/etc/resolv.conf")


class Resolver:
    def __init__(self, hub: int) -> None:
        self._hub = hub
        self._open: Counter[str] = Counter()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        with linux.inside("net", self._hub):
            datagrams, streams = trio.socket.socket(type=socket.SOCK_DGRAM), trio.socket.socket()
        with datagrams, streams:
            await datagrams.bind((str(RESOLVER), PORT))
            await streams.bind((str(RESOLVER), PORT))
            streams.listen()
            async with trio.open_nursery() as nursery:
                listeners = [trio.SocketListener(streams)]
                await nursery.start(trio.serve_listeners, self._relay_stream, listeners)
                task_status.started()
                while True:
                    query, guest = await datagrams.recvfrom(MAX_DATAGRAM)
                    nursery.start_soon(self._relay_datagram, datagrams, query, guest)

    async def _relay_datagram(
        self, datagrams: trio.socket.SocketType, query: bytes, guest: tuple[str, int]
    ) -> None:
        with self._track_query(guest[0]) as servers:
            for server in servers:
                family = socket.AF_INET6 if ":" in server else socket.AF_INET
                with (
                    trio.move_on_after(SERVER_TIMEOUT),
                    suppress(OSError),
                    trio.socket.socket(family, socket.SOCK_DGRAM) as upstream,
                ):
                    await upstream.connect((server, PORT))
                    await upstream.send(query)
                    await datagrams.sendto(await upstream.recv(MAX_DATAGRAM), guest)
                    return
            # Fail now, or the guest's resolver waits out its own timeouts.
            with suppress(OSError):
                await datagrams.sendto(_server_failure(query), guest)

    async def _relay_stream(self, guest: trio.SocketStream) -> None:
        with (
            trio.move_on_after(TCP_SESSION_TIMEOUT),
            suppress(OSError, trio.BrokenResourceError),
            self._track_query(guest.socket.getpeername()[0]) as servers,
        ):
            for server in servers:
                with suppress(OSError, trio.TooSlowError), first_error():
                    with trio.fail_after(SERVER_TIMEOUT):
                        upstream = await trio.open_tcp_stream(server, PORT)
                    async with upstream, trio.open_nursery() as nursery:
                        nursery.start_soon(_copy, guest, upstream)
                        nursery.start_soon(_copy, upstream, guest)
                    return

    @contextmanager
    def _track_query(self, guest: str) -> Iterator[list[str]]:
        """Count a query, and yield the servers to ask: none if its guest has too many open."""
        self._open[guest] += 1
        try:
            yield _host_servers() if self._open[guest] <= MAX_QUERIES_PER_GUEST else []
        finally:
            self._open[guest] -= 1
            if not self._open[guest]:
                del self._open[guest]


def _host_servers() -> list[str]:
    try:
        lines = [line.split() for line in RESOLV_CONF.read_text(errors="replace").splitlines()]
    except OSError:
        lines = []
    return [line[1] for line in lines if len(line) > 1 and line[0] == "nameserver"] or ["127.0.0.1"]


def _server_failure(query: bytes) -> bytes:
    """Turn a query into an answer with the code SERVFAIL."""
    return query[:2] + b"\x81\x82" + query[4:]


async def _copy(source: trio.SocketStream, target: trio.SocketStream) -> None:
    async for chunk in source:
        await target.send_all(chunk)
    await target.send_eof()
