"""One process's way to the other processes of its node."""

import heapq
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from aenv.errors import Unavailable
from aenv.ids import Shard, shard_of
from aenv.node.workers.board import Board
from aenv.node.workers.calls import Caller, Handler, WorkerGone, answer_calls
from aenv.node.workers.local_network import LocalNetwork, LocalStream, Purpose, StreamHandler
from aenv.tasks import KeyedLock, gather, time_limit

MAIN = 0
# A start stays with the worker that was asked, unless another has this many sandboxes fewer.
LOAD_SLACK = 8
# What needs a worker that is being started or replaced waits this long for it.
READY_TIMEOUT, READY_POLL_INTERVAL = 60.0, 0.05


class Siblings:
    """Processes are numbered: the main one is 0, and the workers follow."""

    def __init__(
        self,
        index: int,
        network: LocalNetwork,
        ports: Sequence[int],
        board: Board,
        nursery: trio.Nursery,
    ) -> None:
        self.index = index
        self.workers = range(1, len(ports))
        self.board = board
        self._network = network
        self._ports = ports
        self._nursery = nursery
        self._callers: dict[int, Caller] = {}
        self._connecting = KeyedLock[int]()
        self._methods: dict[str, Handler] = {}
        self._streams: dict[bytes, StreamHandler] = {}
        self.serve(Purpose.CALLS, partial(answer_calls, handlers=self._methods))

    @property
    def shard(self) -> Shard:
        """The sandboxes that are this process's. The main one's shard is empty."""
        return Shard(self.index - 1, len(self.workers))

    def owner_of(self, key: str) -> int:
        return self.workers[shard_of(key, len(self.workers))]

    def ready_workers(self) -> list[int]:
        entries = self.board.read()
        return [index for index in self.workers if entries[index].is_ready]

    def next_worker(self) -> int:
        """Take the workers in turn."""
        ready = self.ready_workers() or self.workers
        return ready[self.board.next_turn() % len(ready)]

    def divide(self, count: int) -> Counter[int]:
        """Share starts out among the workers, so that they end up equally loaded."""
        entries, turn = self.board.read(), self.board.next_turn() if count > 1 else 0
        ready = [index for index in self.workers if entries[index].is_ready] or self.workers
        least = min(entries[index].load for index in ready)
        if count == 1 and self.index in ready and entries[self.index].load < least + LOAD_SLACK:
            return Counter({self.index: 1})
        # Small differences count for nothing, so that a fork's children start side by side.
        loads = {x: max(0, entries[x].load - least - LOAD_SLACK) for x in ready}
        heap = sorted((loads[x], entries[x].load, (x + turn) % len(entries), x) for x in ready)
        shares = Counter[int]()
        for _ in range(count):
            load, *ties, index = heap[0]
            heapq.heapreplace(heap, (load + 1, ties[0], ties[1], index))
            shares[index] += 1
        return shares

    def handle(self, method: str, handler: Handler) -> None:
        self._methods[method] = handler

    def serve(self, purpose: Purpose, handler: StreamHandler) -> None:
        self._streams[purpose.value] = handler

    async def call(self, index: int, method: str, /, **arguments: object) -> Any:
        """Call any process, this one included."""
        await self.wait_until_ready(index)
        return await self.call_if_ready(index, method, **arguments)

    async def call_if_ready(self, index: int, method: str, /, **arguments: object) -> Any:
        """Raise `WorkerGone` rather than wait for a replacement, which may wait for the caller."""
        if index == self.index:
            return await self._methods[method](**arguments)
        if (caller := self._callers.get(index)) is None or caller.has_ended:
            caller = await self._connect(index)
        if not self.is_ready(index):
            raise WorkerGone("a worker of the node has ended")
        return await caller.call(method, arguments)

    def is_ready(self, index: int) -> bool:
        return index in (MAIN, self.index) or self.board.is_ready(index)

    async def wait_until_ready(self, index: int) -> None:
        if not self.is_ready(index):
            with time_limit(READY_TIMEOUT, Unavailable(f"the node's worker {index} is starting")):
                while not self.is_ready(index):  # noqa: ASYNC110
                    await trio.sleep(READY_POLL_INTERVAL)

    def hang_up(self, index: int) -> None:
        """End the calls to a worker that has ended. The last may wait at its listener."""
        if caller := self._callers.get(index):
            caller.hang_up()

    async def call_each(self, indexes: Iterable[int], method: str, /, **arguments: object) -> Any:
        return await gather(partial(self.call, index, method, **arguments) for index in indexes)

    async def call_running(
        self, indexes: Iterable[int], method: str, /, **arguments: object
    ) -> dict[int, Any]:
        """Call these processes. One that ends meanwhile is left out."""
        answers = {}

        async def call(index: int) -> None:
            with suppress(WorkerGone):
                answers[index] = await self.call_if_ready(index, method, **arguments)

        await gather(partial(call, index) for index in indexes)
        return answers

    async def open(self, index: int, purpose: Purpose, first: bytes = b"") -> LocalStream:
        stream = LocalStream(await self._network.connect(self._ports[index]))
        try:
            await stream.send_all(purpose.value + first)
        except BaseException as error:
            stream.abort()
            if isinstance(error, trio.BrokenResourceError):
                raise Unavailable("a worker of the node has ended") from error
            raise
        return stream

    async def accept_forever(self, listener: socket.socket) -> None:
        accepting = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
        await trio.serve_listeners(self._serve_stream, [accepting])

    async def _serve_stream(self, stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError):
            if purpose := await stream.receive_some(1):
                await self._streams[purpose](stream)

    async def _connect(self, index: int) -> Caller:
        async with self._connecting.hold(index):
            if (caller := self._callers.get(index)) is None or caller.has_ended:
                caller = Caller((await self.open(index, Purpose.CALLS)).stream)
                await self._nursery.start(caller.run)
                self._callers[index] = caller
            return caller
