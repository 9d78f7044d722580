"""Queues in which teams take turns, so that one team's burst does not starve another."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import trio

K = TypeVar("K", bound=Hashable)


class FairQueue(Generic[K]):
    """Each team's entries keep their order, and the teams are served round robin."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, OrderedDict[K, None]] = OrderedDict()
        self._teams: dict[K, str] = {}

    def __len__(self) -> int:
        return len(self._teams)

    def count(self, team: str) -> int:
        return len(self._lines.get(team, ()))

    @property
    def first(self) -> K | None:
        return next(iter(next(iter(self._lines.values()), ())), None)

    def oldest_of_each_team(self) -> list[K]:
        return [next(iter(line)) for line in self._lines.values()]

    def add(self, team: str, entry: K) -> None:
        self._lines.setdefault(team, OrderedDict())[entry] = None
        self._teams[entry] = team

    def serve(self, entry: K) -> None:
        """Remove an entry, and put the rest of its team behind the other teams."""
        self._lines.move_to_end(self._teams[entry])
        self.discard(entry)

    def discard(self, entry: K) -> None:
        if (team := self._teams.pop(entry, None)) is not None:
            del self._lines[team][entry]
            if not self._lines[team]:
                del self._lines[team]


class FairLimiter:
    """Like `trio.CapacityLimiter`, with a `FairQueue` of those who wait."""

    def __init__(self, total: int) -> None:
        self.available = total
        self._waiting = FairQueue[trio.Event]()

    @asynccontextmanager
    async def hold(self, team: str) -> AsyncIterator[None]:
        self._waiting.add(team, granted := trio.Event())
        try:
            self._grant()
            await granted.wait()
            yield
        finally:
            self._waiting.discard(granted)
            self.available += granted.is_set()
            self._grant()

    def _grant(self) -> None:
        while self.available and (granted := self._waiting.first) is not None:
            self._waiting.serve(granted)
            self.available -= 1
            granted.set()
