"""Keeps the records of templates in use, so that a create need not read the store.

A copy is trusted for a few seconds, and read again in the background. A node that moves or removes
a tag has every node forget its copy, or else waits those seconds out. So no create that begins
after the change was acknowledged starts from the old snapshot.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

import trio
from cachetools import TTLCache

from aenv.cluster.peers import MAX_CONCURRENT_ASKS, Peers
from aenv.errors import AenvError
from aenv.storage.node_state import parse_node_state_name
from aenv.storage.records import NodeState, TemplateRecord
from aenv.storage.stores.base import Store
from aenv.tasks import gather
from aenv.template.names import Reference

TRUSTED_FOR, REFRESH_INTERVAL = 3.0, 2.0
MAX_COPIES = 1024
# Only the latest names are read again, each for this long after its last use.
MAX_REFRESHED, REFRESHED_FOR = 16, 60.0


class Name(NamedTuple):
    """A template's name or id, and the team that asks for it."""

    team: str
    text: str


class _Copy(NamedTuple):
    record: TemplateRecord
    trusted_until: float


class TemplateCache:
    def __init__(
        self, store: Store, peers: Peers, read: Callable[[Name], Awaitable[TemplateRecord | None]]
    ) -> None:
        """`read` finds a template in the store."""
        self._store = store
        self._peers = peers
        self._read = read
        self._copies = TTLCache[Name, _Copy](MAX_COPIES, TRUSTED_FOR, trio.current_time)
        self._in_use = TTLCache[Name, None](MAX_REFRESHED, REFRESHED_FOR, trio.current_time)
        self._changes = 0
        peers.provide("forget_template", self._forget)

    def get(self, name: Name) -> TemplateRecord | None:
        copy = self._copies.get(name)
        if copy is None or trio.current_time() >= copy.trusted_until:
            return None
        self._in_use[name] = None
        return copy.record

    async def read(self, name: Name) -> TemplateRecord | None:
        if record := await self._refresh(name):
            self._in_use[name] = None
        return record

    async def announce_change(self, template_id: str) -> None:
        """Return once no node trusts a copy from before this call."""
        with trio.move_on_after(TRUSTED_FOR):
            with suppress(AenvError):
                forget = partial(self._peers.call, template_id=template_id)
                await forget(self._peers.node_id, "forget_template")
                states = await self._store.list(NodeState.folder)
                others = {parse_node_state_name(name)[0] for name in states} - {self._peers.node_id}
                calls = (partial(forget, node_id, "forget_template") for node_id in sorted(others))
                await gather(calls, limit=MAX_CONCURRENT_ASKS)
                return
            await trio.sleep_forever()

    async def refresh_forever(self) -> NoReturn:
        while True:
            await trio.sleep(REFRESH_INTERVAL)
            with trio.move_on_after(TRUSTED_FOR):
                await gather(partial(self._try_to_refresh, name) for name in list(self._in_use))

    async def _try_to_refresh(self, name: Name) -> None:
        with suppress(AenvError):  # A create will meet the trouble, and report it.
            await self._refresh(name)

    async def _refresh(self, name: Name) -> TemplateRecord | None:
        began, changes = trio.current_time(), self._changes
        record = await self._read(name)
        if record and changes == self._changes:
            self._copies[name] = _Copy(record, began + TRUSTED_FOR)
        return record

    async def _forget(self, template_id: str) -> None:
        self._changes += 1
        for name in list(self._copies):
            # A team's new template takes its name from a public one.
            own_id = Reference(name.text).id_in(name.team)
            if (copy := self._copies.get(name)) and template_id in (copy.record.id, own_id):
                self._copies.pop(name, None)
