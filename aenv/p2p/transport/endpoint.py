"""An iroh endpoint on one address, with no relay and no discovery."""

import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import iroh
import trio

from aenv.config import Address
from aenv.errors import HostError
from aenv.p2p.transport import addresses, iroh_on_trio
from aenv.p2p.transport.connection import Connection, translate_errors
from aenv.p2p.transport.iroh_seccomp import confined
from aenv.p2p.wire import ALPN
from aenv.storage.records import Contact

KEY_SIZE = 32
CLOSE_TIMEOUT = 1.0
REBIND_RETRY_DELAY = 1.0

log = logging.getLogger(__name__)


class Transport:
    def __init__(self, endpoint: iroh.Endpoint, host: str, key: bytes) -> None:
        (bound,) = (each for each in endpoint.bound_sockets() if ("[" in each) == (":" in host))
        address = self.address = Address(host, int(bound.rpartition(":")[2]))
        self.contact = Contact(peer_id=str(endpoint.id()), address=str(address), protocols=(ALPN,))
        self.endpoint: iroh.Endpoint | None = endpoint
        self._key = key

    async def connect(self, contact: Contact) -> Connection:
        """Connect to a peer. Only the holder of the contact's key can answer."""
        if self.endpoint is None:
            raise trio.BrokenResourceError(f"this node has lost its UDP port {self.address}")
        with translate_errors():
            peer = iroh.EndpointId.from_string(contact.peer_id)
            where = iroh.EndpointAddr(peer, None, [contact.address])
            return Connection(await self.endpoint.connect(where, ALPN.encode()))

    async def accept(self) -> Callable[[], Awaitable[Connection]]:
        """Wait for a caller, and return its handshake to run apart, since it may be slow."""
        while True:
            with suppress(trio.BrokenResourceError), translate_errors():
                if self.endpoint and (incoming := await self.endpoint.accept_next()):
                    return partial(_handshake, incoming)
            await self._rebind()

    async def aclose(self) -> None:
        endpoint, self.endpoint = self.endpoint, None
        if endpoint is not None:
            timeout = trio.move_on_after(CLOSE_TIMEOUT, shield=True)
            with timeout, suppress(trio.BrokenResourceError), translate_errors():
                await endpoint.close()
            iroh_on_trio.free(endpoint)
        iroh_on_trio.free_dropped()

    async def _rebind(self) -> None:
        """Replace an endpoint that iroh closed on a socket error, with the lease's key and port."""
        await self.aclose()
        log.error("the UDP port %s is lost, and with it all peers; binding it again", self.address)
        await trio.sleep(REBIND_RETRY_DELAY)
        try:
            self.endpoint = await _bind(self.address, self._key)
        except HostError as error:
            log.error("%s", error)


@asynccontextmanager
async def open_transport(address: Address) -> AsyncIterator[Transport]:
    """Bind an endpoint with a new key. Port 0 means any free port."""
    address, key = await addresses.resolve(address), secrets.token_bytes(KEY_SIZE)
    transport = Transport(await _bind(address, key), address.host, key)
    try:
        yield transport
    finally:
        await transport.aclose()


async def _handshake(incoming: iroh.Incoming) -> Connection:
    with translate_errors():
        return Connection(await (await incoming.accept()).connect())


async def _bind(address: Address, key: bytes) -> iroh.Endpoint:
    try:
        _try_binding(address)  # iroh would not say why it cannot.
    except OSError as error:
        raise addresses.cannot_bind("UDP", address, error) from None

    iroh_on_trio.install()
    builder = iroh.EndpointBuilder()  # type: ignore[no-untyped-call]
    builder.apply_minimal()
    builder.relay_mode(iroh.RelayMode.disabled())
    builder.secret_key(key)
    builder.alpns([ALPN.encode()])
    builder.bind_addr(str(address))
    # iroh binds the wildcard of any family for which it is given no address.
    other_family = Address("127.0.0.1" if ":" in address.host else "::1", 0)
    with suppress(OSError):
        _try_binding(other_family)
        builder.bind_addr(str(other_family))
    try:
        return await confined(builder.bind)
    except iroh.IrohError as error:
        raise HostError(f"cannot bind UDP {address}: {error.message()}") from None


def _try_binding(address: Address) -> None:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind(address)
