"""A create that is repeated with the same key gives the first one's sandbox."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

import trio

from aenv.errors import Conflict

MAX_KEYS = 100_000


class IdempotentCreates:
    def __init__(self) -> None:
        self._done: OrderedDict[str, tuple[str, str]] = OrderedDict()
        self._busy: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    async def once(self, key: str, request: str, create: Callable[[], Awaitable[str]]) -> str:
        """`request` is a digest of what was asked. A create that fails leaves its key unused."""
        async with self._busy.setdefault(key, trio.Lock()):
            if key not in self._done:
                self._done[key] = request, await create()
                if len(self._done) > MAX_KEYS:
                    self._done.popitem(last=False)
            first_request, sandbox_id = self._done[key]
        if request != first_request:
            raise Conflict(f"the Idempotency-Key {key!r} was used for a different request")
        return sandbox_id
