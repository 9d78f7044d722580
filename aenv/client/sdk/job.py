"""Runs work that starts sandboxes so that no interruption can leak one.

The work runs in a thread, where neither Ctrl-C nor a cancellation reaches it. So a request that
starts sandboxes always gets its reply, and the clean-up, in a thread too, comes after that.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Generic, TypeVar

from e2b import SandboxException

from aenv.client.threads import start_thread

MAX_CONCURRENT_REQUESTS = 16
T = TypeVar("T")
R = TypeVar("R")


class Job(ABC, Generic[T]):
    """Blocking work that starts sandboxes, and knows how to end them."""

    def __init__(self) -> None:
        self.is_closed = threading.Event()
        self._starting = threading.Lock()

    @abstractmethod
    def run(self) -> T:
        """Do the work. Each request that starts a sandbox must be inside `starting`."""

    @abstractmethod
    def kill(self) -> None:
        """End every sandbox that it has started."""

    @contextmanager
    def starting(self) -> Iterator[None]:
        with self._starting:
            self.require_open()
            yield

    def require_open(self) -> None:
        if self.is_closed.is_set():
            raise SandboxException("the caller was interrupted")

    def close(self) -> None:
        """Stop the work, wait for any start that is under way, and kill what was started."""
        self.is_closed.set()
        with self._starting:
            self.kill()


@contextmanager
def running(job: Job[T], *, keep: bool = False) -> Iterator[T]:
    """Yield a job's result, and close it afterwards. With `keep`, only after an exception."""
    try:
        yield start_thread(job.run, daemon=True).result()
    except BaseException as error:
        with _noting_failure_on(error):
            start_thread(job.close).result()
        raise
    if not keep:
        start_thread(job.close).result()


@asynccontextmanager
async def running_async(job: Job[T], *, keep: bool = False) -> AsyncIterator[T]:
    """As `running`, without blocking the event loop."""
    try:
        yield await asyncio.wrap_future(start_thread(job.run, daemon=True))
    except BaseException as error:
        with _noting_failure_on(error):
            await asyncio.wrap_future(start_thread(job.close))
        raise
    if not keep:
        await asyncio.wrap_future(start_thread(job.close))


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, items))


@contextmanager
def _noting_failure_on(error: BaseException) -> Iterator[None]:
    """Keep a failed clean-up from hiding the exception that led to it."""
    try:
        yield
    except Exception as failure:
        error.add_note(f"The clean-up failed too: {failure}")
