"""Idempotency keys: a create that is repeated with the same key returns the first one's sandbox."""

from collections.abc import Awaitable, Callable

from cachetools import FIFOCache

from aenv.errors import Conflict
from aenv.tasks import KeyedLock
from aenv.teams import TeamScoped

MAX_KEYS = 100_000


class IdempotentCreates(TeamScoped):
    def __init__(self) -> None:
        self._done: FIFOCache[tuple[str, str], tuple[str, str]] = FIFOCache(MAX_KEYS)
        self._locks = KeyedLock[tuple[str, str]]()

    async def once(self, key: str, request: str, create: Callable[[], Awaitable[str]]) -> str:
        """Create once per key. `request` is the body's digest. A failure leaves the key unused."""
        async with self._locks.hold(own := (self.team, key)):
            if own not in self._done:
                self._done[own] = request, await create()
            first_request, sandbox_id = self._done[own]
        if request != first_request:
            raise Conflict(f"the Idempotency-Key {key!r} was used for a different request")
        return sandbox_id
