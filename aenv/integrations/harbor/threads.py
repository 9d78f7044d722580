"""Runs the blocking client from Harbor's asyncio loop, and passes cancellation on to it."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from aenv.client.threads import start_thread
from aenv.errors import AenvError

T = TypeVar("T")


class Cancelled(AenvError):
    """Nobody waits for the result any more."""


class Cancellation(threading.Event):
    def sleep(self, seconds: float = 0) -> None:
        """Sleep, or raise as soon as the work is cancelled."""
        if self.wait(seconds):
            raise Cancelled("it was cancelled")


class Work(Generic[T]):
    """A call in a thread of its own, which can be asked to stop."""

    def __init__(self, call: Callable[[Cancellation], T]) -> None:
        self.cancellation = Cancellation()
        self.future = start_thread(partial(call, self.cancellation), daemon=True)


async def in_thread(
    call: Callable[[Cancellation], T], discard: Callable[[T], object] = lambda result: None
) -> T:
    """`discard` gets a result that comes after the caller was cancelled."""
    work = Work(call)
    try:
        return await asyncio.wrap_future(work.future)
    except asyncio.CancelledError:
        work.cancellation.set()
        Work(lambda _: discard(work.future.result()))
        raise
