"""One machine's gateway: its sockets in the slot, and a task for each connection and look-up."""

import logging
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager

import h11
import trio
from cachetools import TTLCache

from aenv import sockets
from aenv.errors import AenvError
from aenv.tasks import first_error
from aenv.vm import linux
from aenv.vm.network.gateway.connection import Connection, original_destination
from aenv.vm.network.gateway.dialer import Dialer, Node
from aenv.vm.network.gateway.name_server import NameServer
from aenv.vm.network.gateway.names import MAX_QUERY_SIZE, Names
from aenv.vm.network.gateway.policy import Policy
from aenv.vm.network.gateway.streams import PacedStream, Pacer, Work
from aenv.vm.network.nics import WORKLOAD
from aenv.vm.network.rules import GATEWAY_DNS_PORT, GATEWAY_PORT
from aenv.vm.network.slots import Slot

MAX_CONNECTIONS = 512
# A warning is not repeated for this long, and meanwhile only so many are given.
WARNING_INTERVAL, MAX_WARNINGS = 60.0, 64
ACCEPT_RETRY_DELAY = 0.1

Serve = Callable[[trio.socket.SocketType], Awaitable[None]]

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, slot: Slot, node: Node, warn: Callable[[str], None]) -> None:
        self._slot = slot
        self._node = node
        self._tell_user = warn
        self._policy = Policy()
        self._pacer = Pacer()
        self._names = Names(slot.new_socket)
        self._name_server = NameServer(self._names, lambda: self._policy, self._pacer, self._warn)
        self._connections: dict[Connection, trio.CancelScope] = {}
        self._accepted = 0
        self._warnings = TTLCache[str, None](MAX_WARNINGS + 1, WARNING_INTERVAL, trio.current_time)
        self._scope = trio.CancelScope()
        with ExitStack() as exits:
            with linux.inside("net", slot.namespace):
                # A fork's children use the same ports, and may get this slot next.
                linux.write_file("/proc/sys/net/ipv4/tcp_max_tw_buckets", b"0")
                self._streams = _listen(exits, socket.SOCK_STREAM, GATEWAY_PORT)
                self._dns_streams = _listen(exits, socket.SOCK_STREAM, GATEWAY_DNS_PORT)
                self._dns_datagrams = _listen(exits, socket.SOCK_DGRAM, GATEWAY_DNS_PORT)
            self._listeners = exits.pop_all()

    def set_policy(self, policy: Policy) -> None:
        """Apply a policy, and reset the connections that it would not have made."""
        self._policy = policy
        self._names.use(policy.dns_servers or ())
        for connection, scope in self._connections.items():
            if not connection.is_allowed():
                scope.cancel()

    async def run(self) -> None:
        with self._scope, self._listeners:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._accept_forever, self._streams, self._relay, nursery)
                nursery.start_soon(self._accept_forever, self._dns_streams, self._answer, nursery)
                await self._receive_queries(nursery)

    def close(self) -> None:
        """Reset all connections. The ports are free at once, for the slot's next machine."""
        self._scope.cancel()
        self._listeners.close()

    async def _accept_forever(
        self, listener: trio.socket.SocketType, serve: Serve, nursery: trio.Nursery
    ) -> None:
        while True:
            try:
                accepted, _ = await listener.accept()
            except OSError:  # The guest has reset it already, or the node has no descriptor left.
                await trio.sleep(ACCEPT_RETRY_DELAY)
                continue
            self._slot.has_sent = True
            if self._accepted < MAX_CONNECTIONS:
                self._accepted += 1
                nursery.start_soon(self._serve, serve, accepted)
            else:
                sockets.reset(accepted)
                self._warn(f"refused a connection: {MAX_CONNECTIONS} are open through the gateway")
            await self._pacer.wait_for(Work.CONNECTION)

    async def _receive_queries(self, nursery: trio.Nursery) -> None:
        async def answer(data: bytes, guest: tuple[str, int]) -> None:
            with self._contained():
                await self._name_server.serve_datagram(self._dns_datagrams, data, guest)

        while True:
            with self._contained():
                nursery.start_soon(answer, *await self._dns_datagrams.recvfrom(MAX_QUERY_SIZE))
                self._slot.has_sent = True
            await self._pacer.wait_for(Work.LOOK_UP)

    async def _serve(self, serve: Serve, accepted: trio.socket.SocketType) -> None:
        try:
            with self._contained():
                await serve(accepted)
        finally:
            self._accepted -= 1
            sockets.reset(accepted)  # Unless it has ended in good order.

    async def _answer(self, accepted: trio.socket.SocketType) -> None:
        await self._name_server.serve_stream(PacedStream(trio.SocketStream(accepted), self._pacer))
        accepted.close()

    async def _relay(self, accepted: trio.socket.SocketType) -> None:
        stream = sockets.TcpStream(trio.SocketStream(accepted))
        guest, policy = PacedStream(stream, self._pacer), lambda: self._policy
        dialer = Dialer(self._node, policy, self._names, self._slot.new_socket)
        destination = original_destination(accepted)
        connection = Connection(
            guest, destination, self._node, policy, self._names, dialer, self._pacer
        )
        try:
            with trio.CancelScope() as self._connections[connection]:
                await connection.serve()
                for each in accepted, *dialer.sockets:
                    each.close()
        finally:
            del self._connections[connection]
            for each in dialer.sockets:
                sockets.reset(each)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Keep one connection's trouble from all else."""
        try:
            with first_error():
                yield
        except AenvError as error:
            self._warn(str(error))
        except (OSError, trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError):
            pass  # Either end broke off, which the reset tells the other. h11 may quote a secret.
        except Exception:
            log.exception("the egress gateway failed")

    def _warn(self, message: str) -> None:
        if len(self._warnings) >= MAX_WARNINGS:
            message = f"leaves out further refusals, after {MAX_WARNINGS} in a minute"
        if message not in self._warnings:
            self._warnings[message] = None
            self._tell_user(f"egress: {message}")


def _listen(exits: ExitStack, kind: socket.SocketKind, port: int) -> trio.socket.SocketType:
    plain = exits.enter_context(socket.socket(type=kind))
    # A child of the node that has yet to exec may still hold the last gateway's socket.
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    plain.bind((WORKLOAD.host_address, port))
    if kind == socket.SOCK_STREAM:
        plain.listen(MAX_CONNECTIONS)
    return exits.enter_context(trio.socket.from_stdlib_socket(plain))
