"""Commits what the node's last stop left in the outbox, if the node still owns it.

This happens under the former lease, before the node takes a new one. While that lease is held, no
peer records the sandboxes as lost, and its node state keeps every collector from deleting.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from aenv.cluster.membership import RENEW_INTERVAL, Membership
from aenv.errors import Conflict, Damaged, HostError, Unavailable
from aenv.retry import retry
from aenv.storage.manifests import Manifests
from aenv.storage.outbox import Outbox
from aenv.storage.records import Lease, SandboxRecord, TemplateRecord
from aenv.storage.stores.base import Store
from aenv.storage.table import Table
from aenv.tasks import gather, race

STORE_TIMEOUT = 600.0  # For each step. The start then fails, and the outbox stays.
MAX_CONCURRENT_WRITES = 8

log = logging.getLogger(__name__)


class _Revoked(Exception):
    pass


async def commit_outbox(outbox: Outbox, store: Store, node_id: str) -> None:
    if row := await outbox.leases.get(node_id):
        try:
            await _Recovery(outbox, store, row.record).run()
        except _Revoked:
            log.error("the other nodes gave this one up for dead, so its outbox is dropped")
    await outbox.clear()


class _Recovery:
    def __init__(self, outbox: Outbox, store: Store, lease: Lease) -> None:
        self._outbox = outbox
        self._store = store
        self._lease = lease
        self._members = Membership(store, lease.node_id, incarnation=lease.incarnation)

    async def run(self) -> None:
        read = partial(Table(self._store, Lease).get, self._lease.node_id)
        if (row := await retry(read, STORE_TIMEOUT)) is None:
            raise HostError(
                f"{self._outbox.folder} holds sandboxes of another store; "
                "start the node with that store once, or delete the folder to drop them"
            )
        if row.record.incarnation != self._lease.incarnation:
            raise _Revoked
        await self._renew()
        await race(self._commit_all, self._keep_renewing)

    async def _renew(self) -> None:
        async def give_up() -> None:
            raise _Revoked

        renew = partial(self._members.renew, give_up)
        await retry(renew, STORE_TIMEOUT, lambda error: isinstance(error, Unavailable | Conflict))

    async def _keep_renewing(self) -> None:
        while True:
            await trio.sleep(RENEW_INTERVAL)
            await self._renew()

    async def _commit_all(self) -> None:
        outbox = self._outbox
        for manifest, _ in await outbox.manifests.scan():  # In turn, since they share layers.
            await self._step(partial(outbox.upload, manifest, self._store))
        sandboxes = [row.record for row in await outbox.sandboxes.scan()]
        writes = [partial(self._step, partial(self._record, each)) for each in sandboxes]
        await gather(writes, limit=MAX_CONCURRENT_WRITES)
        for template, _ in await outbox.templates.scan():
            await self._step(partial(self._publish, template))
        log.info("committed what the last stop left in the outbox")

    async def _step(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await retry(work, STORE_TIMEOUT)
        except Damaged as error:  # The rest can still be saved.
            log.error("cannot commit a part of the outbox: %s", error)

    async def _require_committed(self, snapshot_id: str) -> None:
        if await Manifests(self._store).get(snapshot_id) is None:
            raise Damaged(f"snapshot {snapshot_id} is not in the store")
        await self._members.require_lease()

    async def _record(self, paused: SandboxRecord) -> None:
        def pause(stored: SandboxRecord | None) -> SandboxRecord:
            if stored is None:
                return paused
            # Anything else was written after the pause: by this node, or by a new owner.
            ran_here = (stored.state, stored.owner) == ("running", paused.owner)
            return paused if ran_here and stored.epoch <= paused.epoch else stored

        await self._require_committed(paused.snapshot_id)
        await Table(self._store, SandboxRecord).update(paused.id, pause)

    async def _publish(self, template: TemplateRecord) -> None:
        ((tag, build),) = template.tags.items()

        def add(stored: TemplateRecord | None) -> TemplateRecord:
            if stored is None or not stored.tags:
                return template
            if tag in stored.tags and stored.tags[tag].created_at >= build.created_at:
                return stored
            # It was acknowledged, so the limit on tags must not drop it.
            return stored.replace(tags=stored.tags | template.tags)

        await self._require_committed(build.snapshot_id)
        await Table(self._store, TemplateRecord).update(template.id, add)
