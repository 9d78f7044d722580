"""How requests hand work to a sandbox's task, so that hanging up cannot cut the work short."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import outcome
import trio

from aenv import logs
from aenv.errors import AenvError, Busy

MAX_WAITING = 1024

T = TypeVar("T")
_Giver = trio.MemorySendChannel[outcome.Outcome[Any]]
_Waiting = tuple[Callable[[], Awaitable[Any]], _Giver | None]


class CommandQueue:
    def __init__(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self._arrived = trio.Event()
        self._refusal: Callable[[], AenvError] | None = None

    async def give(self, work: Callable[[], Awaitable[T]]) -> T:
        """Once given, an order is carried out whether or not anyone waits for its result."""
        if self._refusal:
            raise self._refusal()
        if len(self._waiting) >= MAX_WAITING:
            raise Busy(f"{MAX_WAITING} requests already wait for this sandbox")
        sender, receiver = trio.open_memory_channel[outcome.Outcome[T]](1)
        request = logs.current_request()

        async def work_for_request() -> T:
            with logs.about(request=request):
                return await work()

        self._waiting.append((work_for_request, sender))
        self._arrived.set()
        return (await receiver.receive()).unwrap()

    def post(self, work: Callable[[], Awaitable[None]]) -> None:
        """An order that nobody waits for."""

        async def work_quietly() -> None:
            with suppress(AenvError):
                await work()

        if not self._refusal:
            self._waiting.append((work_quietly, None))
            self._arrived.set()

    @property
    def any_waiting(self) -> bool:
        return bool(self._waiting)

    async def wait(self) -> None:
        while not self._waiting:
            self._arrived = trio.Event()
            await self._arrived.wait()

    async def carry_out_next(self) -> None:
        work, sender = self._waiting[0]
        try:
            result: outcome.Outcome[Any] = outcome.Value(await work())
        except Exception as error:  # The giver's to handle, or to report as a bug.
            result = outcome.Error(error)
        self._waiting.popleft()
        if sender is None:
            result.unwrap()
        else:
            sender.send_nowait(result)

    def close(self, refusal: Callable[[], AenvError]) -> None:
        self._refusal = refusal
        while self._waiting:
            if sender := self._waiting.popleft()[1]:
                sender.send_nowait(outcome.Error(refusal()))
