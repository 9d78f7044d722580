"""Decides when this node starts one more machine. A refusal for lack of room becomes a 429."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from copy import copy
from typing import NamedTuple, NoReturn, Protocol

import trio

from aenv.config import Config
from aenv.errors import AenvError, Busy, Unavailable
from aenv.ids import new_id
from aenv.sandbox.host import Host
from aenv.sandbox.protocols import NodeLease
from aenv.sandbox.registry import SandboxRegistry
from aenv.sandbox.start_queue import MustQueue, StartQueue
from aenv.sandbox.usage import Usage

POLL_INTERVAL = 0.1  # Nothing announces free memory or disk, or room on a peer.


# Takes a team, a name and a usage. It counts that during its block, or raises `QuotaExceeded`.
ClaimQuota = Callable[[str, str, Usage], AbstractAsyncContextManager[None]]


class Demand(NamedTuple):
    """What one process, or several, take of the node's limits."""

    holding: int = 0  # Machines that run, start, or have been granted room.
    starting: int = 0  # Those of them that have yet to take their memory.
    queued: int = 0


class OtherWorkers(Protocol):
    def publish(self, own: Demand) -> None: ...
    def others(self) -> Demand: ...


class Admission:
    def __init__(
        self, config: Config, host: Host, registry: SandboxRegistry, lease: NodeLease
    ) -> None:
        self.capacity = config.max_sandboxes
        self.is_open = self.is_stopping = self.is_drained = False
        self.queue = StartQueue(config.room_timeout)
        self.has_room_elsewhere: Callable[[], bool] = lambda: False  # If so, no start waits here.
        self.other_workers: OtherWorkers | None = None
        self.claim_quota: ClaimQuota = lambda *_: nullcontext()
        self._host = host
        self._registry = registry
        self._lease = lease
        self._readmitted: set[str] = set()
        self._has_queue = trio.Event()
        registry.on_release = self._advance

    @property
    def load(self) -> int:
        """How many machines run, start, or wait to."""
        own, others = self._demand(), self._others()
        return own.holding + own.queued + others.holding + others.queued

    @property
    def holding(self) -> int:
        """How many machines run or start."""
        return self._demand().holding + self._others().holding

    @property
    def is_accepting(self) -> bool:
        """Whether peers should offer this node work, apart from its count of sandboxes."""
        if not self.is_open or self.is_stopping or self.is_drained:
            return False
        return not self._host_shortage(0)

    def require_open(self) -> None:
        """Refuse peers, which can call before the node has recovered, and as its tasks end."""
        if not self.is_open:
            raise Unavailable("the node is starting or stopping")

    def require_running(self) -> None:
        if self.is_stopping:
            raise Unavailable("the node is stopping")

    def require_accepting(self, name: str) -> None:
        """Raise if the node starts nothing, however much room it has."""
        if refusal := self._refusal(name):
            raise refusal

    def require_room(self) -> None:
        """Raise unless there is room now for one more machine, besides all that wait."""
        waiting = len(self.queue) + self._others().queued
        if refusal := self._refusal(None) or self.queue.shortage or self._shortage(waiting):
            raise copy(refusal)

    def turn(
        self, name: str, team: str, *, wait_for_room: bool = True
    ) -> AbstractAsyncContextManager[None]:
        """Wait until that machine may start. Its turn and its room are kept during the block."""
        self.require_accepting(name)
        return self.queue.hold(name, team, self._advance, wait_for_room=wait_for_room)

    def admit(self, name: str) -> None:
        """Count one more machine, until it pauses or ends.

        Raises `MustQueue` unless it has its `turn`, or need not wait for one.
        """
        self.require_accepting(name)
        is_granted = name in self.queue.granted
        if not is_granted and (self.queue or not self._has_turn or self._claim()):
            raise MustQueue("the node has no room for another start at the moment")
        self.queue.dismiss(name)
        self._registry.admitted.add(name)
        self._registry.starting.add(name)
        self._registry.restoring.add(name)
        self._publish()

    def dismiss(self, name: str) -> None:
        """Wake the requests that wait to start a sandbox which has ended."""
        self.queue.dismiss(name)
        self._advance()

    async def run(self) -> NoReturn:
        """Look for room while starts wait."""
        while True:
            await self._has_queue.wait()
            await trio.sleep(POLL_INTERVAL)
            self._has_queue = trio.Event()
            self._advance()
            if (shortage := self.queue.shortage) and self.has_room_elsewhere():
                while (name := self.queue.first) is not None:
                    self.queue.dismiss(name, shortage)

    @asynccontextmanager
    async def reserve(self, team: str) -> AsyncIterator[None]:
        """Admit a machine that is no sandbox, such as a build's. It waits in the same line."""
        async with self.turn(name := new_id(), team):
            self.admit(name)
        self._registry.restoring.discard(name)  # A boot is too long to keep a turn for.
        try:
            self._advance()
            yield
        finally:
            self._registry.remove(name)

    @contextmanager
    def readmitting(self, sandbox_id: str) -> Iterator[None]:
        """Let a drained node take back a sandbox that it could not move."""
        self._readmitted.add(sandbox_id)
        try:
            yield
        finally:
            self._readmitted.discard(sandbox_id)

    @property
    def _has_turn(self) -> bool:
        under_way = len(self._registry.restoring) + len(self.queue.granted)
        return under_way < self._host.starts.total_tokens

    def _advance(self) -> None:
        """Let the first in line start, for as long as there are turns and room."""
        queue = self.queue
        while (name := queue.first) is not None:
            if refusal := self._refusal(name):
                queue.dismiss(name, refusal)
                continue
            was_full, shortage = queue.shortage, self._claim()
            if shortage and not was_full and self.has_room_elsewhere():
                queue.dismiss(name, shortage)
                continue
            queue.record_shortage(shortage)
            if shortage or not self._has_turn:
                break
            queue.grant(name)
        if queue:
            self._has_queue.set()
        self._publish()

    def _refusal(self, name: str | None) -> AenvError | None:
        """Say why no start can be taken, if waiting would not help."""
        if not self.is_open:
            return Unavailable("the node is starting or stopping")
        if self.is_stopping:
            return Unavailable("the node is stopping")
        if self._lease.is_rejoining:
            return Unavailable("the node was given up for dead, and has yet to join again")
        if self.is_drained and name not in self._readmitted:
            return Busy("the node is drained")
        return None

    def _shortage(self, ahead: int = 0) -> Busy | None:
        """Say what one more machine lacks. Those `ahead` of it count, but take no memory yet."""
        own, others = self._demand(), self._others()
        if own.holding + others.holding + ahead >= self.capacity:
            return Busy(f"the node already runs {self.capacity} sandboxes (max_sandboxes)")
        shortage = self._host_shortage(own.starting + others.starting)
        return Busy(shortage) if shortage else None

    def _claim(self) -> Busy | None:
        """As `_shortage`, but other workers count the machine first, so only one gets a place."""
        self._publish(more=1)
        if shortage := self._shortage():
            self._publish()
        return shortage

    def _demand(self, more: int = 0) -> Demand:
        registry, more = self._registry, more + len(self.queue.granted)
        return Demand(len(registry.admitted) + more, len(registry.starting) + more, len(self.queue))

    def _others(self) -> Demand:
        return self.other_workers.others() if self.other_workers else Demand()

    def _publish(self, more: int = 0) -> None:
        if self.other_workers:
            self.other_workers.publish(self._demand(more))

    def _host_shortage(self, starting: int) -> str | None:
        if shortage := self._host.memory_pressure.shortage(starting):
            self._host.stopped.drop_all()
            return shortage
        return self._host.disk_pressure.shortage()
