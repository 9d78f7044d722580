"""Runs the blocking client from Harbor's asyncio loop, and passes cancellation on to it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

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
    """A call in a thread of its own. A pool would make short calls wait behind agents' commands."""

    def __init__(self, call: Callable[[Cancellation], T]) -> None:
        self.cancellation = Cancellation()
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()  # So that no waiter can cancel it for the rest.
        threading.Thread(target=self._run, args=[call], daemon=True).start()

    def _run(self, call: Callable[[Cancellation], T]) -> None:
        try:
            self.future.set_result(call(self.cancellation))
        except BaseException as error:
            self.future.set_exception(error)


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
