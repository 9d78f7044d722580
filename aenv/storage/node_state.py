"""A node's pins and its running sandboxes, written to the store in batches."""

import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

import msgpack
import trio

from aenv.errors import AenvError, Conflict, Damaged, Unavailable
from aenv.storage.envelope import wrap_packed
from aenv.storage.records import NodeState, SandboxRecord
from aenv.storage.stores.base import Store, Version
from aenv.storage.table import Table

BATCH_INTERVAL = 1.0
# The state is rewritten even without a change, since a collector waits for two writes.
REWRITE_INTERVAL = 3.0
LAYER_PIN_LENGTH = 12

log = logging.getLogger(__name__)


def node_state_name(node_id: str, incarnation: str) -> str:
    return f"{node_id}-{incarnation}"


def parse_node_state_name(name: str) -> tuple[str, str]:
    node_id, _, incarnation = name.partition("-")
    return node_id, incarnation


def layer_pin(layer_id: str) -> str:
    """Shorten an id, to keep node state small. A collision only keeps a layer for a while."""
    return layer_id[:LAYER_PIN_LENGTH]


class _Encoder:
    """Encodes node states. A sandbox's entry is encoded again only when its record has changed."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[SandboxRecord, bytes]] = {}  # Of the last state, by id.

    def encode(self, state: NodeState) -> bytes:
        self.entries = {record.id: self._entry(record) for record in state.running}
        packer, fields = msgpack.Packer(), state.model_dump(exclude={"running"})
        parts = [packer.pack_map_header(len(fields) + 1)]
        parts += [packer.pack(each) for pair in fields.items() for each in pair]
        parts += [packer.pack("running"), packer.pack_array_header(len(self.entries))]
        parts += [packed for _, packed in self.entries.values()]
        return wrap_packed(NodeState.folder, b"".join(parts), state.format_version)

    def _entry(self, record: SandboxRecord) -> tuple[SandboxRecord, bytes]:
        if (known := self.entries.get(record.id)) and known[0] is record:
            return known
        return record, msgpack.packb(record.summary())


@dataclass
class _StoredCopy:
    """What is known of the store's copy of one incarnation's node state."""

    name: str
    version: Version | None = None
    sequence: int = 0
    content: NodeState | None = None
    running: Collection[str] = field(default_factory=set)  # As of the last write that succeeded.
    in_doubt: bool = False  # Whether a write that failed may have landed all the same.


class NodeStateWriter:
    """Keeps the store's copy of the node state up to date.

    It writes by compare-and-swap, so that a delayed write cannot land on a later one, and so that
    state which another node has deleted stays deleted. Its pins have then lapsed, and `on_lapse`
    is called.
    """

    def __init__(
        self,
        store: Store,
        name: Callable[[], str],
        current_state: Callable[[], Awaitable[NodeState]],
        on_lapse: Callable[[], None] = lambda: None,
    ) -> None:
        self._table = Table(store, NodeState)
        self._encoder = _Encoder()
        self._name = name
        self._current_state = current_state
        self._on_lapse = on_lapse
        self._copy = _StoredCopy(name())
        self._writing = trio.Lock()
        self._flushes_requested = self._flushes_served = self._flushes_failed = 0
        self._failure = ""
        self._written_at = 0.0

    @property
    def is_failing(self) -> bool:
        """Whether a regular write is overdue, which is how an outage of the store first shows."""
        return trio.current_time() > self.fails_at

    @property
    def fails_at(self) -> float:
        return self._written_at + REWRITE_INTERVAL + 2 * BATCH_INTERVAL

    def lists(self, sandbox_id: str) -> bool:
        """Whether the store's copy has that sandbox among its running ones."""
        return self._copy.name == self._name() and sandbox_id in self._copy.running

    async def require_listed(self, sandbox_id: str) -> None:
        if not self.lists(sandbox_id):
            await self.flush()

    async def flush(self) -> None:
        """Return once what the node holds now is in the store. Callers share writes."""
        ticket = self._flushes_requested = self._flushes_requested + 1
        async with self._writing:
            if self._flushes_served >= ticket:
                return
            # Or each waiter would wait out a hung store in turn.
            if ticket <= self._flushes_failed:
                raise Unavailable(self._failure)
            try:
                await self._write(force=True)
            except Unavailable as error:
                self._flushes_failed, self._failure = self._flushes_requested, str(error)
                raise

    async def run(self) -> None:
        while True:
            await trio.sleep(BATCH_INTERVAL)
            try:
                async with self._writing:
                    is_due = trio.current_time() >= self._written_at + REWRITE_INTERVAL
                    await self._write(force=is_due)
            except AenvError as error:
                log.debug("cannot write the node state: %s", error)
            except Exception:  # One sandbox's record must not end the others.
                log.exception("cannot write the node state")

    async def _write(self, *, force: bool) -> None:
        if self._copy.name != self._name():
            self._copy = _StoredCopy(self._name())
        copy = self._copy
        if copy.in_doubt:
            await self._read_back(copy)
        # Read only now that the previous write is known to be stored. Collectors count on that.
        requested, content = self._flushes_requested, await self._current_state()
        if content == copy.content and not force:
            return
        copy.in_doubt, copy.content = True, None
        numbered = content.replace(sequence=copy.sequence + 1)
        encoded = self._encoder.encode(numbered)
        try:
            copy.version = await self._table.swap_encoded(copy.name, copy.version, encoded)
        except Conflict:
            await self._read_back(copy)
            raise Unavailable("an earlier write of the node state came between") from None
        copy.in_doubt, copy.content, copy.sequence = False, content, numbered.sequence
        copy.running = self._encoder.entries
        self._flushes_served, self._written_at = requested, trio.current_time()

    async def _read_back(self, copy: _StoredCopy) -> None:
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
