"""A node's pins and its running sandboxes, written to the store in batches."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from aenv.errors import AenvError, Conflict, Damaged, Unavailable
from aenv.storage.records import NodeState
from aenv.storage.stores.base import Store, Version
from aenv.storage.table import Table

BATCH_EVERY = 1.0
# Even without a change, since a collector waits for two writes.
REWRITE_EVERY = 3.0
LAYER_PIN_LENGTH = 12

log = logging.getLogger(__name__)


def node_state_name(node_id: str, incarnation: str) -> str:
    return f"{node_id}-{incarnation}"


def parse_node_state_name(name: str) -> tuple[str, str]:
    node_id, _, incarnation = name.partition("-")
    return node_id, incarnation


def layer_pin(layer_id: str) -> str:
    """A prefix keeps holdings small. A collision only spares a layer for a while."""
    return layer_id[:LAYER_PIN_LENGTH]


@dataclass
class _Copy:
    """What is known of the store's copy of one incarnation's holdings."""

    name: str
    version: Version | None = None
    sequence: int = 0
    content: NodeState | None = None
    in_doubt: bool = False  # Whether a write that failed may have landed all the same.


class NodeStateWriter:
    """Keeps the store's copy of the node's holdings close behind the truth.

    It swaps, so that a write which was held up cannot land on a later one, and so that holdings
    which another node has deleted stay deleted. Their pins have lapsed, and `on_lapse` is told.
    """

    def __init__(
        self,
        store: Store,
        name: Callable[[], str],
        gather: Callable[[], Awaitable[NodeState]],
        on_lapse: Callable[[], None] = lambda: None,
    ) -> None:
        self._table = Table(store, NodeState)
        self._name = name
        self._gather = gather
        self._on_lapse = on_lapse
        self._copy = _Copy(name())
        self._writing = trio.Lock()
        self._flushes_asked = self._flushes_served = 0
        self._written_at = 0.0

    async def flush(self) -> None:
        """Return once what the node holds now is in the store. Callers share writes."""
        ticket = self._flushes_asked = self._flushes_asked + 1
        async with self._writing:
            if self._flushes_served < ticket:
                await self._write(even_unchanged=True)

    async def run(self) -> None:
        while True:
            await trio.sleep(BATCH_EVERY)
            try:
                async with self._writing:
                    is_due = trio.current_time() >= self._written_at + REWRITE_EVERY
                    await self._write(even_unchanged=is_due)
            except AenvError as error:
                log.debug("cannot write the node's holdings: %s", error)
            except Exception:  # One sandbox's record must not end the others.
                log.exception("cannot write the node's holdings")

    async def _write(self, *, even_unchanged: bool) -> None:
        if self._copy.name != self._name():
            self._copy = _Copy(self._name())
        copy = self._copy
        if copy.in_doubt:
            await self._read_back(copy)
        # Gathered only now that the write before is known to be stored. Collectors count on that.
        asked, content = self._flushes_asked, await self._gather()
        if content == copy.content and not even_unchanged:
            return
        copy.in_doubt, copy.content = True, None
        numbered = content.replace(sequence=copy.sequence + 1)
        try:
            copy.version = await self._table.swap(copy.name, copy.version, numbered)
        except Conflict:
            await self._read_back(copy)
            raise Unavailable("an earlier write of the node's holdings came between") from None
        copy.in_doubt, copy.content, copy.sequence = False, content, numbered.sequence
        self._flushes_served, self._written_at = asked, trio.current_time()

    async def _read_back(self, copy: _Copy) -> None:
        try:
            row = await self._table.get(copy.name)
        except Damaged as error:
            # Should a number be used twice, a collector only waits for one write more.
            copy.version = await self._table.version_of_damaged(copy.name)
            log.warning("%s, and is written again", error)
        else:
            if row:
                copy.version, copy.sequence = row.version, row.record.sequence
            elif copy.version is not None:
                if copy.name == self._name():
                    self._on_lapse()
                raise Unavailable("this node was given up for dead, and has yet to join again")
        copy.in_doubt = False
