"""Leases, which say which nodes are alive. No two clocks are ever compared.

A node rewrites its lease every few seconds. A peer that sees it unchanged for a while, by its own
clock and with the store answering throughout, revokes it by compare-and-swap. The node finds that
out at its next renewal, and must then drop all that it runs, since the others report it lost.
A node that cannot rule out a revocation answers for no sandbox until it has renewed its lease.
"""

import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from aenv.errors import AenvError, Conflict, Damaged, Unavailable
from aenv.p2p.gossip.protocol import Gossip
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.node_state import parse_node_state_name
from aenv.storage.records import Contact, Lease, NodeState
from aenv.storage.stores.base import Store, Version
from aenv.storage.table import Row, Table
from aenv.tasks import time_limit

RENEW_INTERVAL = 3.0
REVOKE_AFTER = 5 * RENEW_INTERVAL
POLL_INTERVAL = RENEW_INTERVAL
TRUSTED_FOR = REVOKE_AFTER - RENEW_INTERVAL
RENEWAL_TIMEOUT = 20.0  # How long a request waits for the lease.
RECENT = 600.0

_ANY_INCARNATION = ""

OnRevoked = Callable[[], Awaitable[None]]

log = logging.getLogger(__name__)


class LeaseView(NamedTuple):
    """A node's lease, as its main process tells its workers of it."""

    incarnation: str
    trusted_until: float  # By the monotonic clock, which processes share.
    is_rejoining: bool
    resigned: str | None
    others: dict[str, int]


class Membership:
    def __init__(
        self,
        store: Store,
        node_id: str,
        contact: Contact | None = None,
        gossip: Gossip | None = None,
        incarnation: str | None = None,
    ) -> None:
        self.node_id = node_id
        # Until a new incarnation is in the store, the others would take what it starts for lost.
        self.is_rejoining = False
        self.releases_lease = True  # When it stops.
        # The other nodes with state in the store, as last seen, and the format version each reads.
        self.others: dict[str, int] = {}
        self._store = store
        self._gossip = gossip or Gossip(node_id)  # Being heard only delays a revocation.
        self._leases = Table(store, Lease)
        self._lease = Lease(
            node_id=node_id, incarnation=incarnation or _new_incarnation(), beat=0, contact=contact
        )
        self._version: Version | None = None
        self._renewed_at = 0.0
        self._trusted_until = -math.inf  # No peer can have revoked the lease before this.
        self._renewed = trio.Event()
        self._resigned: str | None = None
        self._watched: set[str] = set()
        self._nursery: trio.Nursery | None = None  # While it holds its lease.

    @property
    def incarnation(self) -> str:
        return self._lease.incarnation

    def view(self) -> LeaseView:
        until = time.monotonic() + self._trusted_until - trio.current_time()
        return LeaseView(self.incarnation, until, self.is_rejoining, self._resigned, self.others)

    def follow(self, view: LeaseView) -> None:
        """Go by a lease that another process holds."""
        incarnation, until, self.is_rejoining, self._resigned, self.others = view
        if incarnation != self.incarnation:
            self._lease = self._lease.replace(incarnation=incarnation)
        self._trusted_until = trio.current_time() + until - time.monotonic()
        self._renewed.set()
        self._renewed = trio.Event()

    async def hold_lease(
        self, on_revoked: OnRevoked, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Renew this node's lease until cancelled, and then release it."""
        began = trio.current_time()
        try:
            await self._leases.update(self.node_id, lambda _: self._lease)
        except Damaged:
            await self._leases.put(self.node_id, self._lease)
        self._record_renewal(began)
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._trust_while_heard)
                task_status.started()
                while True:
                    await trio.sleep_until(began + RENEW_INTERVAL)
                    began = trio.current_time()
                    await self._try_to_renew(on_revoked)
        finally:
            self._nursery = None
            if self.releases_lease:
                with trio.move_on_after(RENEW_INTERVAL, shield=True), suppress(AenvError):
                    await self._leases.put(self.node_id, self._lease.replace(released=True))

    async def require_lease(self) -> None:
        """Return once it is certain that the others do not report this node's sandboxes as lost."""
        if not self._is_trusted:
            doubt = "the node cannot renew its lease, and may have been given up for dead"
            with time_limit(RENEWAL_TIMEOUT, Unavailable(doubt)):
                while not self._is_trusted:
                    await self._renewed.wait()

    async def confirm_lease(self) -> None:
        """Raise unless the store shows that no failover of this incarnation has begun."""
        lease = await self.lease_of(self.node_id)
        is_ours = lease and lease.incarnation in (self.incarnation, _ANY_INCARNATION)
        if not is_ours or self._resigned == self.incarnation:
            raise Unavailable("this node was given up for dead, and has yet to join again")

    @property
    def _is_trusted(self) -> bool:
        return trio.current_time() < self._trusted_until and not self.is_rejoining

    async def _trust_while_heard(self) -> None:
        """Go on through an outage of the store: peers revoke no node that they hear."""
        while True:
            await trio.sleep(RENEW_INTERVAL)
            heard = sum(map(self._gossip.is_heard, self.others))
            if self._is_trusted and 2 * heard >= len(self.others):
                self._trusted_until = trio.current_time() + TRUSTED_FOR

    async def _try_to_renew(self, on_revoked: OnRevoked) -> None:
        try:
            try:
                await self.renew(on_revoked)
            except Conflict:  # Find out at once whether that was a revocation.
                await self.renew(on_revoked)
        except AenvError as error:
            log.warning("cannot renew the node's lease: %s", error)
        except Exception:  # Such as one sandbox's, as all are dropped.
            log.exception("cannot renew the node's lease")

    def _record_renewal(self, began: float) -> None:
        self._renewed_at, self.is_rejoining = trio.current_time(), False
        self._trusted_until = max(self._trusted_until, began + TRUSTED_FOR)
        self._renewed.set()
        self._renewed = trio.Event()

    def resign(self) -> None:
        """Join again at the next renewal, as after a revocation."""
        self._resigned = self.incarnation

    async def recent_node_ids(self) -> list[str]:
        """List the nodes whose lease was written lately. Former nodes' leases stay for ever."""
        leases = await self._store.walk(Lease.folder)
        newest = max((lease.modified for lease in leases), default=0)
        return [lease.name for lease in leases if lease.modified > newest - RECENT]

    async def list_node_states(self) -> list[str]:
        """List each incarnation of a node that runs, or whose failover is not finished."""
        names, others = await self._store.list(NodeState.folder), dict[str, int]()
        for node_id, incarnation in map(parse_node_state_name, names):
            if node_id != self.node_id:
                version = _version_of(incarnation)
                others[node_id] = min(version, others.get(node_id, version))
        self.others = others
        return names

    async def find_outdated_nodes(self) -> list[str]:
        """List the nodes that hold a lease now, and cannot read all that this one may write."""
        states = map(parse_node_state_name, await self.list_node_states())
        return [
            node_id
            for node_id, incarnation in states
            if _version_of(incarnation) < FORMAT_VERSION
            and await self.is_alive(node_id, incarnation)
        ]

    async def lease_of(self, node_id: str) -> Lease | None:
        """Return a node's lease, or None if it was released or revoked."""
        row = await self._read(node_id)
        return row.record if row and not row.record.released else None

    async def is_alive(self, node_id: str, incarnation: str | None = None) -> bool:
        """Say whether a node holds its lease. Asking starts a watch, so ask again later."""
        if node_id == self.node_id:
            return incarnation in (None, self.incarnation)
        lease = await self.lease_of(node_id)
        if lease is None:
            return False
        if incarnation is not None and lease.incarnation not in (incarnation, _ANY_INCARNATION):
            return False
        self.suspect(node_id)
        return True

    def suspect(self, node_id: str) -> None:
        """Watch that node's lease until it changes, or revoke it."""
        if self._nursery and node_id not in self._watched and not self._gossip.is_heard(node_id):
            self._watched.add(node_id)
            self._nursery.start_soon(self._watch, node_id)

    async def _read(self, node_id: str) -> Row[Lease] | None:
        """Read a lease. A damaged one counts as held until it is rewritten or revoked."""
        try:
            return await self._leases.get(node_id)
        except Damaged:
            version = await self._leases.version_of_damaged(node_id)
            return Row(Lease(node_id=node_id, incarnation=_ANY_INCARNATION, beat=0), version)

    async def renew(self, on_revoked: OnRevoked) -> None:
        """Rewrite the lease once. If it was revoked, call `on_revoked` and join anew."""
        has_resigned = self._resigned == self.incarnation
        # The version is unknown at first, and after a write that may or may not have landed.
        if self._version is None or has_resigned:
            row = await self._read(self.node_id)
            if row is None or row.record.released or has_resigned:
                log.error("the other nodes gave this one up for dead; it joins again, empty")
                self.is_rejoining = True
                await on_revoked()
                self._lease = self._lease.replace(incarnation=_new_incarnation())
            self._version = row.version if row else None
        version, self._version = self._version, None
        self._lease = self._lease.replace(beat=self._lease.beat + 1)
        began = trio.current_time()
        self._version = await self._leases.swap(self.node_id, version, self._lease)
        self._record_renewal(began)

    async def _watch(self, node_id: str) -> None:
        try:
            with suppress(AenvError):  # An outage proves nothing. Whoever cares will ask again.
                first = await self._poll(node_id)
                for _ in range(round(REVOKE_AFTER / POLL_INTERVAL)):
                    await trio.sleep(POLL_INTERVAL)
                    if first is None or await self._poll(node_id) != first:
                        return
                if first and not first.record.released and not self._gossip.is_heard(node_id):
                    await self._leases.swap(
                        node_id, first.version, first.record.replace(released=True)
                    )
                    log.warning("node %s fell silent, and its lease is revoked", node_id)
        finally:
            self._watched.remove(node_id)

    async def _poll(self, node_id: str) -> Row[Lease] | None:
        """Read a lease, but raise if a slow or read-only store could explain its silence."""
        with time_limit(POLL_INTERVAL, Unavailable("the store is slow")):
            row = await self._read(node_id)
        if trio.current_time() - self._renewed_at > 2 * RENEW_INTERVAL:
            raise Unavailable("the store takes no writes")
        return row


def _new_incarnation() -> str:
    """Every node lists the others' incarnations anyway, so this tells them its version for free."""
    return f"{secrets.token_hex(8)}.{FORMAT_VERSION}"


def _version_of(incarnation: str) -> int:
    """The newest format version that a node reads. The first release names none."""
    version = incarnation.partition(".")[2]
    return int(version) if version.isdecimal() else 1
