"""A node's interface to its peers: streams, calls, and what gossip reports about them."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

import trio

from aenv.errors import AenvError
from aenv.p2p.gossip import protocol as gossip
from aenv.p2p.gossip.partners import Partners
from aenv.p2p.gossip.protocol import Advert, Gossip, Load, Peer
from aenv.p2p.rpc import Rpc
from aenv.p2p.transport.address_book import AddressBook
from aenv.p2p.transport.connection_manager import ConnectionManager
from aenv.p2p.transport.stream import AbortableStream, PeerStream
from aenv.p2p.wire import Unreachable
from aenv.storage.records import Contact, Lease

if TYPE_CHECKING:
    from aenv.p2p.transport.endpoint import Transport

__all__ = ["AbortableStream", "Advert", "Load", "Mesh", "Peer", "PeerAccess", "Unreachable"]

Describe = Callable[[], Awaitable[Advert]]

ROUND_INTERVAL = 1.0
EXCHANGE_TIMEOUT = 10.0

log = logging.getLogger(__name__)


class Leases(Protocol):
    """The cluster's membership records. `aenv.cluster.membership` implements this."""

    async def recent_node_ids(self) -> list[str]: ...
    async def lease_of(self, node_id: str) -> Lease | None: ...


class PeerAccess(Protocol):
    """What a process needs of a mesh, which may be in another process of its node."""

    def peers(self) -> list[Peer]: ...
    def is_heard(self, node_id: str) -> bool: ...
    def provide(self, method: str, handler: Callable[..., Awaitable[Any]]) -> None: ...
    async def call(self, node_id: str, method: str, /, **arguments: object) -> Any: ...
    async def open(self, node_id: str, protocol: str, question: bytes = b"") -> AbortableStream: ...
    def serve(
        self, protocol: str, handler: Callable[[AbortableStream, str], Awaitable[None]]
    ) -> None: ...


class Mesh:
    def __init__(self, transport: "Transport", leases: Leases, state: Gossip) -> None:
        self._leases = leases
        self._address_book = AddressBook(self._contact_of)
        self._connection_manager = ConnectionManager(transport, state.node_id, self._address_book)
        self._gossip = state
        self.is_heard = state.is_heard
        self._partners = Partners(state.node_id)
        rpc = Rpc(self._connection_manager)
        self.serve, self.open = self._connection_manager.serve, self._connection_manager.open
        self.provide, self.call = rpc.provide, rpc.call
        self.serve(gossip.PROTOCOL, self._answer_exchange)

    def peers(self) -> list[Peer]:
        """Return the other nodes with a recent report, whether it came directly or not."""
        return list(self._gossip.heard().values())

    async def run(
        self, describe: Describe, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Serve peers and gossip, under the node's lease. Ready after trying its first contacts."""
        async with trio.open_nursery() as nursery:
            await self._advertise(describe)
            await nursery.start(self._connection_manager.run)
            await self._list_leases()
            async with trio.open_nursery() as exchanges:
                for node_id in self._partners.first_contacts():
                    exchanges.start_soon(self._exchange, node_id)
            task_status.started()
            nursery.start_soon(self._keep_advertising, describe)
            while True:
                await trio.sleep(ROUND_INTERVAL)
                self._gossip.next_round()
                for node_id in self._partners.next_round(self._gossip.heard()):
                    nursery.start_soon(self._exchange, node_id)
                if self._partners.needs_listing:
                    nursery.start_soon(self._list_leases)

    async def _keep_advertising(self, describe: Describe) -> None:
        """Refresh the advert apart from the rounds, so that a slow `describe` cannot stop them."""
        while True:
            await trio.sleep(ROUND_INTERVAL)
            await self._advertise(describe)

    async def _advertise(self, describe: Describe) -> None:
        with suppress(AenvError):  # Keep the previous advert.
            self._gossip.advertise(await describe())

    async def _list_leases(self) -> None:
        with trio.move_on_after(EXCHANGE_TIMEOUT), suppress(AenvError):
            self._partners.update_leases(await self._leases.recent_node_ids())

    async def _contact_of(self, node_id: str) -> Contact | None:
        lease = await self._leases.lease_of(node_id)
        if lease is None or lease.contact is None:
            self._partners.forget(node_id)
            return None
        return lease.contact

    async def _exchange(self, node_id: str) -> None:
        try:
            with trio.fail_after(EXCHANGE_TIMEOUT):
                async with await self.open(node_id, gossip.PROTOCOL) as stream:
                    await stream.send_message(gossip.DIGEST.encode(self._gossip.digest()))
                    answer = await stream.receive_message(gossip.MAX_MESSAGE_SIZE)
                    news = self._gossip.conclude(gossip.ANSWER.decode(answer))
                    await stream.send_message(gossip.NEWS.encode(news))
                    await stream.receive_some(1)  # The peer closes once it has the news.
        except (AenvError, trio.BrokenResourceError, trio.TooSlowError) as error:
            log.debug("no gossip with node %s: %r", node_id, error)
        except Exception:  # One failed exchange must not end the node.
            log.exception("gossip with node %s failed", node_id)

    async def _answer_exchange(self, stream: PeerStream, node_id: str) -> None:
        with trio.move_on_after(EXCHANGE_TIMEOUT):
            digest = gossip.DIGEST.decode(await stream.receive_message(gossip.MAX_MESSAGE_SIZE))
            await stream.send_message(gossip.ANSWER.encode(self._gossip.answer(node_id, digest)))
            news = await stream.receive_message(gossip.MAX_MESSAGE_SIZE)
            self._gossip.learn(gossip.NEWS.decode(news))
