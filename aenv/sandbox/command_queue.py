"""Hands work to a sandbox's task, so that a client that hangs up cannot cut it short."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import outcome
import trio

from aenv import logs
from aenv.errors import AenvError, Busy
from aenv.storage.pins import Pinnable, Pins

MAX_WAITING = 1024

T = TypeVar("T")


class _Command(NamedTuple):
    work: Callable[..., Awaitable[Any]]
    arguments: tuple[object, ...]
    pins: Pins
    request: str | None
    reply: trio.MemorySendChannel[outcome.Outcome[Any]] | None


class CommandQueue:
    """Commands run one at a time. A snapshot among their arguments stays pinned until then."""

    def __init__(self) -> None:
        self.task: trio.lowlevel.Task | None = None  # The one that runs them.
        self._waiting: deque[_Command] = deque()
        self._idle: trio.CancelScope | None = None
        self._closed_error: Callable[[], AenvError] | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def is_idle(self) -> bool:
        """Whether a command would run at once."""
        return self._idle is not None and not self._waiting

    @property
    def is_current_task(self) -> bool:
        return trio.lowlevel.current_task() is self.task

    async def submit(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Queue a command and wait for its result. It runs even if the caller is cancelled."""
        if self.is_current_task:  # It is part of another command.
            return await work(*arguments)
        if self._closed_error:
            raise self._closed_error()
        if len(self._waiting) >= MAX_WAITING:
            raise Busy(f"{MAX_WAITING} requests already wait for this sandbox")
        sender, receiver = trio.open_memory_channel[outcome.Outcome[T]](1)
        self._append(_Command(work, arguments, _pin(arguments), logs.current_request(), sender))
        return (await receiver.receive()).unwrap()

    def post(self, work: Callable[..., Awaitable[None]], *arguments: object) -> None:
        """Queue a command that nobody waits for. An `AenvError` from it is dropped."""
        if not self._closed_error:
            self._append(_Command(work, arguments, _pin(arguments), None, None))

    @contextmanager
    def until_next(self) -> Iterator[None]:
        """Cancel the block when a command arrives. None may be waiting already."""
        try:
            with trio.CancelScope() as self._idle:
                yield
        finally:
            self._idle = None

    async def run_next(self) -> None:
        work, arguments, pins, request, reply = self._waiting[0]
        try:
            with pins, logs.context(request=request):
                result: outcome.Outcome[Any] = outcome.Value(await work(*arguments))
        except Exception as error:  # The caller handles it, or reports it as a bug.
            result = outcome.Error(error)
        self._waiting.popleft()
        if reply is not None:
            reply.send_nowait(result)
        elif isinstance(result, outcome.Error) and not isinstance(result.error, AenvError):
            result.unwrap()

    def close(self, error: Callable[[], AenvError]) -> None:
        """Fail the waiting commands, and all later ones, with that error."""
        self._closed_error = error
        while self._waiting:
            command = self._waiting.popleft()
            command.pins.close()
            if command.reply:
                command.reply.send_nowait(outcome.Error(error()))

    def _append(self, command: _Command) -> None:
        self._waiting.append(command)
        if self._idle:
            self._idle.cancel()


def _pin(arguments: tuple[object, ...]) -> Pins:
    return Pins(*(each for each in arguments if isinstance(each, Pinnable)))
