"""The block server of a clustered node. Its own port keeps frame traffic off the HTTP loop."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import trio

from aenv.config import Address
from aenv.p2p.frames.certificate import Identity
from aenv.p2p.frames.exchange import FrameExchange
from aenv.p2p.frames.tls_port import FramePort, listen
from aenv.p2p.transport.address_book import NonBlockingAddressBook
from aenv.storage.blocks import server
from aenv.storage.layers.frame_cache import FrameCache
from aenv.storage.records import Contact, Lease
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.tasks import first_error


@asynccontextmanager
async def join_peers(
    settings: Mapping[str, Any], store: Store, cache: FrameCache
) -> AsyncIterator[tuple[FrameExchange, dict[str, str]]]:
    """Serve frames to peers. Yields the exchange, and the contact fields for the node's lease."""
    leases = Table(store, Lease)

    async def look_up(node_id: str) -> Contact | None:
        row = await leases.get(node_id)
        contact = row.record.contact if row and not row.record.released else None
        if contact is None or contact.frames_peer_id is None or contact.frames_address is None:
            return None
        return contact.replace(peer_id=contact.frames_peer_id, address=contact.frames_address)

    identity = Identity(settings["key"])
    async with await listen(Address(*settings["address"])) as listener:
        address = Address(*listener.socket.getsockname()[:2])
        with first_error():
            async with trio.open_nursery() as nursery:
                address_book = NonBlockingAddressBook(look_up, nursery)
                port = FramePort(settings["node_id"], identity, address_book, address.host)
                exchange = FrameExchange(port, cache, nursery, fetches=settings["fetches"])
                nursery.start_soon(port.serve, listener, exchange.serve)
                nursery.start_soon(exchange.close_idle_streams)
                yield exchange, {"frames_peer_id": identity.peer_id, "frames_address": str(address)}
                nursery.cancel_scope.cancel()


if __name__ == "__main__":
    server.main(join_peers)
