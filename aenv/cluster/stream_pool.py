"""A pool of idle streams to the owners of sandboxes, which later requests to a guest reuse."""

import trio

from aenv.p2p.mesh import AbortableStream

KEPT_FOR = 30.0
MAX_PER_SANDBOX = 4
MAX_SANDBOXES = 4096


class StreamPool:
    def __init__(self) -> None:
        # By sandbox, each with its deadline, soonest first.
        self._idle: dict[str, list[tuple[float, AbortableStream]]] = {}

    def take(self, sandbox_id: str) -> AbortableStream | None:
        idle = self._idle.get(sandbox_id, [])
        while idle:
            deadline, stream = idle.pop()
            if trio.current_time() < deadline and not stream.is_suspect:
                return stream
            stream.abort()
        return None

    def keep(self, sandbox_id: str, stream: AbortableStream) -> None:
        is_full = len(self._idle) >= MAX_SANDBOXES and sandbox_id not in self._idle
        if is_full or len(self._idle.get(sandbox_id, ())) >= MAX_PER_SANDBOX:
            stream.abort()
        else:
            self._idle.setdefault(sandbox_id, []).append((trio.current_time() + KEPT_FOR, stream))

    async def close_unused(self) -> None:
        while True:
            await trio.sleep(KEPT_FOR)
            for sandbox_id, idle in list(self._idle.items()):
                while idle and idle[0][0] <= trio.current_time():
                    idle.pop(0)[1].abort()
                if not idle:
                    del self._idle[sandbox_id]
