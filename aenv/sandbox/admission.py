"""Decides when this node starts one more machine. A refusal for lack of room becomes a 429."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from copy import copy
from typing import NoReturn

import trio

from aenv.config import Config
from aenv.errors import AenvError, Busy, Unavailable
from aenv.ids import new_id
from aenv.sandbox.host import Host
from aenv.sandbox.protocols import NodeLease
from aenv.sandbox.registry import SandboxRegistry
from aenv.sandbox.start_queue import MustQueue, StartQueue

POLL_INTERVAL = 0.1  # Nothing announces free memory or disk, or room on a peer.


class Admission:
    def __init__(
        self, config: Config, host: Host, registry: SandboxRegistry, lease: NodeLease
    ) -> None:
        self.capacity = config.max_sandboxes
        self.is_open = self.is_stopping = self.is_drained = False
        self.queue = StartQueue(config.room_timeout)
        self.has_room_elsewhere: Callable[[], bool] = lambda: False  # If so, no start waits here.
        self._host = host
        self._registry = registry
        self._lease = lease
        self._readmitted: set[str] = set()
        self._has_queue = trio.Event()
        registry.on_release = self._advance

    @property
    def load(self) -> int:
        """How many machines run, start, or wait to."""
        return len(self._registry.admitted) + len(self.queue.granted) + len(self.queue)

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

    def require_accepting(self, name: str) -> None:
        """Raise if the node starts nothing, however much room it has."""
        if refusal := self._refusal(name):
            raise refusal

    def require_room(self) -> None:
        """Raise unless there is room now for one more machine, besides all that wait."""
        if refusal := self._refusal(None) or self.queue.shortage or self._shortage(len(self.queue)):
            raise copy(refusal)

    def turn(self, name: str, *, wait_for_room: bool = True) -> AbstractAsyncContextManager[None]:
        """Wait until that machine may start. Its turn and its room are kept during the block."""
        self.require_accepting(name)
        return self.queue.hold(name, self._advance, wait_for_room=wait_for_room)

    def admit(self, name: str) -> None:
        """Count one more machine, until it pauses or ends.

        Raises `MustQueue` unless it has its `turn`, or need not wait for one.
        """
        self.require_accepting(name)
        is_granted = name in self.queue.granted
        if not is_granted and (self.queue or not self._has_turn or self._shortage()):
            raise MustQueue("the node has no room for another start at the moment")
        self.queue.dismiss(name)
        self._registry.admitted.add(name)
        self._registry.starting.add(name)
        self._registry.restoring.add(name)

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

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Admit a machine that is no sandbox, such as a build's."""
        self.require_room()
        self._registry.admitted.add(name := new_id())
        self._registry.starting.add(name)
        try:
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
            was_full, shortage = queue.shortage, self._shortage()
            if shortage and not was_full and self.has_room_elsewhere():
                queue.dismiss(name, shortage)
                continue
            queue.record_shortage(shortage)
            if shortage or not self._has_turn:
                break
            queue.grant(name)
        if queue:
            self._has_queue.set()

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
        granted = len(self.queue.granted)
        if len(self._registry.admitted) + granted + ahead >= self.capacity:
            return Busy(f"the node already runs {self.capacity} sandboxes (max_sandboxes)")
        shortage = self._host_shortage(len(self._registry.starting) + granted)
        return Busy(shortage) if shortage else None

    def _host_shortage(self, starting: int) -> str | None:
        if shortage := self._host.memory_pressure.shortage(starting):
            self._host.stopped.drop_all()
            return shortage
        return self._host.disk_pressure.shortage()
