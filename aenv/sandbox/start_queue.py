"""Keeps starts in order while they wait for their turn, or for room on the node."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field

import trio

from aenv.errors import AenvError, Busy
from aenv.fair_queue import FairQueue

MAX_QUEUED = 8192  # For each team.


class MustQueue(Busy):
    """A start cannot begin now. Whoever asked for it should wait for a turn, and ask again."""


@dataclass(eq=False)
class _Place:
    joined_at: float  # By the queue's count of the time without room.
    users: int = 0  # Requests that resume one sandbox share a place.
    refusal: AenvError | None = None
    decided: trio.Event = field(default_factory=trio.Event)


class StartQueue:
    """Teams take turns. Only time without room counts against a start's `room_timeout`."""

    def __init__(self, room_timeout: float) -> None:
        self.granted: dict[str, _Place] = {}  # Each has a turn and room, which it has yet to use.
        self.shortage: Busy | None = None  # What the first in line waits for, if it is room.
        self._room_timeout = room_timeout
        self._waiting: dict[str, _Place] = {}
        self._order = FairQueue[str]()
        self._impatient: set[str] = set()  # They wait for a turn, but not for room.
        self._full_for = self._checked_at = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, name: str) -> bool:
        return name in self._waiting or name in self.granted

    @property
    def first(self) -> str | None:
        return self._order.first

    @asynccontextmanager
    async def hold(
        self, name: str, team: str, on_change: Callable[[], None], *, wait_for_room: bool
    ) -> AsyncIterator[None]:
        """Wait in line. The block runs once the name is granted or dismissed."""
        known = self._waiting.get(name) or self.granted.get(name)
        place = known or self._join(name, team, wait_for_room)
        place.users += 1
        try:
            on_change()
            if not place.decided.is_set():
                await place.decided.wait()
            if place.refusal:
                raise copy(place.refusal)  # One error may refuse many tasks.
            yield
        finally:
            place.users -= 1
            if not place.users and place in (self._waiting.get(name), self.granted.get(name)):
                self.dismiss(name)
                on_change()

    def grant(self, name: str) -> None:
        place = self._waiting[name]
        self._order.serve(name)
        self.dismiss(name)
        self.granted[name] = place

    def dismiss(self, name: str, refusal: AenvError | None = None) -> None:
        """Take a name out, and wake those who wait for it."""
        self.granted.pop(name, None)
        self._impatient.discard(name)
        self._order.discard(name)
        if place := self._waiting.pop(name, None):
            place.refusal = refusal
            place.decided.set()
        if not self._waiting:
            self.shortage = None

    def record_shortage(self, shortage: Busy | None) -> None:
        """Note whether the node is full now, and refuse those who have waited long enough."""
        self._count_time()
        self.shortage = shortage
        if shortage:
            for name in list(self._impatient):
                self.dismiss(name, shortage)
            while late := list(filter(self._is_late, self._order.oldest_of_each_team())):
                for name in late:
                    self.dismiss(name, shortage)

    def _is_late(self, name: str) -> bool:
        return self._full_for - self._waiting[name].joined_at >= self._room_timeout

    def _join(self, name: str, team: str, wait_for_room: bool) -> _Place:
        if self._order.count(team) >= MAX_QUEUED:
            raise Busy(f"{MAX_QUEUED} starts already wait for their turn on the node")
        self._order.add(team, name)
        self._count_time()
        place = self._waiting[name] = _Place(self._full_for)
        if not wait_for_room:
            self._impatient.add(name)
        return place

    def _count_time(self) -> None:
        before, self._checked_at = self._checked_at, trio.current_time()
        if self.shortage:
            self._full_for += self._checked_at - before
