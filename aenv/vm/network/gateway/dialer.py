"""Makes a gateway's connections: to an address, to a name that it resolves, or through a proxy."""

import os
import socket
import ssl
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address
from typing import Protocol

import trio

from aenv.domains import parse_name
from aenv.sockets import TcpStream
from aenv.tasks import time_limit
from aenv.vm.network.gateway import socks
from aenv.vm.network.gateway.names import Names, NewSocket
from aenv.vm.network.gateway.policy import Policy, Proxy, Refused
from aenv.vm.network.tls import TlsStream

# An address gets the shorter time if there are others to try.
CONNECT_TIMEOUT, NEXT_ADDRESS_AFTER = 30.0, 3.0
HANDSHAKE_TIMEOUT = 30.0
# The guest's own probes end at the gateway, and a NAT on the way forgets a silent connection.
KEEP_ALIVE_AFTER = 60

_UNKNOWN_ADDRESS = IPv4Address(0)


class Node(Protocol):
    """What the gateway of one sandbox needs from its node."""

    def permits(self, address: IPv4Address) -> bool:
        """Whether the operator lets guests reach that address."""

    async def client_context(self, authorities: str | None) -> ssl.SSLContext:
        """Set up TLS that trusts these authorities, or by default those of the host."""

    async def server_context(self, name: str) -> ssl.SSLContext:
        """Set up TLS with a certificate for that name, from the authority that guests trust."""

    async def fill_in_secrets(self, text: str) -> str: ...

    async def decrypt_password(self, encrypted: bytes) -> bytes: ...


class Dialer:
    """Connects for one of the guest's connections. The caller closes its `sockets`."""

    def __init__(
        self,
        node: Node,
        policy: Callable[[], Policy],
        names: Names,
        new_socket: NewSocket,
    ) -> None:
        self.sockets: list[trio.socket.SocketType] = []
        self._node = node
        self._policy = policy
        self._names = names
        self._new_socket = new_socket
        self._reached: tuple[IPv4Address, str | None] | None = None

    def is_allowed(self) -> bool:
        """Whether the address that it has reached is still allowed."""
        return self._reached is None or self._policy().allows_address(*self._reached)

    async def dial(
        self, host: IPv4Address | str, port: int, proxy: Proxy | None
    ) -> trio.abc.Stream:
        name = host if isinstance(host, str) else None
        found = (host,) if isinstance(host, IPv4Address) else await self._resolve(host, proxy)
        allowed = [x for x in found if self._node.permits(x)]
        allowed = [x for x in allowed if self._policy().allows_address(x, name)]
        if found and not allowed:
            raise Refused(f"the address {found[0]} is denied")
        if proxy and (allowed or self._policy().allows_name(name)):
            self._reached = allowed[0] if allowed else _UNKNOWN_ADDRESS, name
            stream = await self._open_proxy(proxy)
            # A proxy may know names that the node does not, so it gets those that are allowed.
            target = host if self._policy().allows_name(name) else allowed[0]
            await self._request(proxy, stream, target, port)
            return stream
        address, stream = await self._connect(allowed, port)
        self._reached = address, name
        if not self.is_allowed():
            raise Refused(f"the address {address} is denied")
        return stream

    async def start_tls(
        self, stream: trio.abc.Stream, name: str, authorities: str | None = None
    ) -> trio.abc.Stream:
        context = await self._node.client_context(authorities)
        secure = TlsStream(stream, context, name)
        try:
            with time_limit(HANDSHAKE_TIMEOUT, Refused(f"{name} does not answer to TLS")):
                await secure.do_handshake()
        except trio.BrokenResourceError as error:
            if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                reason = cause.verify_message
                raise Refused(f"the certificate of {name} is not valid: {reason}") from None
            raise Refused(f"TLS with {name} failed") from None
        return secure

    async def _resolve(self, name: str, proxy: Proxy | None) -> Sequence[IPv4Address]:
        try:
            return await self._names.resolve(name)
        except Refused:
            if proxy is None:
                raise
        return ()

    async def _open_proxy(self, proxy: Proxy) -> trio.abc.Stream:
        host, port = proxy.address
        try:
            found = await self._names.resolve(host) if parse_name(host) else [IPv4Address(host)]
            if found and not any(map(self._node.permits, found)):
                raise Refused(f"the address {found[0]} is denied")
            _, stream = await self._connect(list(filter(self._node.permits, found)), port)
            if proxy.tls_name:
                return await self.start_tls(stream, proxy.tls_name, proxy.authorities)
            return stream
        except Refused as error:
            raise Refused(f"the egress proxy {proxy.address} cannot be used: {error}") from None

    async def _request(
        self, proxy: Proxy, stream: trio.abc.Stream, host: IPv4Address | str, port: int
    ) -> None:
        password = await self._node.decrypt_password(proxy.password) if proxy.password else b""
        login = (proxy.username.encode(), password) if proxy.username else None
        try:
            with time_limit(CONNECT_TIMEOUT, Refused("the egress proxy does not answer")):
                await socks.request_connection(stream, login, host, port)
        except trio.BrokenResourceError:
            raise Refused("the egress proxy closed the connection") from None

    async def _connect(
        self, addresses: Sequence[IPv4Address], port: int
    ) -> tuple[IPv4Address, trio.abc.Stream]:
        failure = "the name has no IPv4 address"
        for address in addresses:
            timeout = CONNECT_TIMEOUT if address == addresses[-1] else NEXT_ADDRESS_AFTER
            failure = f"{address} does not answer"
            self.sockets.append(connection := self._new_socket(socket.SOCK_STREAM))
            try:
                with trio.move_on_after(timeout):
                    await connection.connect((str(address), port))
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEP_ALIVE_AFTER)
                    return address, TcpStream(trio.SocketStream(connection))
            except OSError as error:
                failure = f"{address} cannot be reached: {os.strerror(error.errno or 0).lower()}"
            self.sockets.pop().close()
        raise Refused(failure)
