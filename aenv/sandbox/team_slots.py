"""Bounds work that a hostile guest, or a slow client, can make last for minutes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from aenv.fair_queue import FairLimiter
from aenv.tasks import KeyedLock


class Slots:
    """Teams take turns, and none gets more than half, so that no one team can stall the others."""

    def __init__(self, total: int) -> None:
        self._of_all = FairLimiter(total)
        self._of_team = KeyedLock[str](lambda: trio.Semaphore(total // 2))

    @asynccontextmanager
    async def hold(self, team: str) -> AsyncIterator[None]:
        async with self._of_team.hold(team), self._of_all.hold(team):
            yield
