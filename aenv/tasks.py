"""Small additions to Trio, for running calls concurrently."""

import _thread
import errno
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Generic, TypeVar, TypeVarTuple

import outcome
import trio

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Ts = TypeVarTuple("Ts")

THREAD_RETRY_DELAY = 0.01


@contextmanager
def first_error() -> Iterator[None]:
    """Raise a nursery's first error in place of its exception group."""
    try:
        yield
    except BaseExceptionGroup as group:
        # No variable may hold an exception here: with its traceback, that would be a cycle.
        if group.split(trio.Cancelled)[1] is None:
            raise
        raise first_of(group) from first_of(group).__cause__


def first_of(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """Return the first error in a group, however deep, that is no cancellation."""
    error: BaseException | None = group.split(trio.Cancelled)[1]
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    assert error is not None
    return error


async def gather(
    calls: Iterable[Callable[[], Awaitable[T]]], *, limit: float = math.inf
) -> list[T]:
    """Return the results of calls, run `limit` at a time. The first to fail cancels the others."""
    results: dict[int, T] = {}
    waiting = list(enumerate(calls))[::-1]
    if len(waiting) == 1:  # A task would cost more than most calls do.
        with first_error():
            return [await waiting[0][1]()]

    async def work() -> None:
        while waiting:
            position, call = waiting.pop()
            results[position] = await call()

    with first_error():
        async with trio.open_nursery() as nursery:
            for _ in range(int(min(len(waiting), limit))):
                nursery.start_soon(work)
    return [results[position] for position in sorted(results)]


async def race(first: Callable[[], Awaitable[T]], *others: Callable[[], Awaitable[T]]) -> T:
    """Run calls concurrently. The first to end gives the result, and cancels the others."""
    results: list[T] = []

    async def run(call: Callable[[], Awaitable[T]]) -> None:
        results.append(await call())
        nursery.cancel_scope.cancel()

    with first_error():
        async with trio.open_nursery() as nursery:
            for call in others:
                nursery.start_soon(run, call)
            await run(first)
    return results[0]


@asynccontextmanager
async def beside(work: Callable[[], Awaitable[None]] | None) -> AsyncIterator[None]:
    """Do the work during the block, and wait for both."""
    if work is None:
        yield
        return
    with first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            yield


async def in_thread(
    work: Callable[[*Ts], T],
    *arguments: *Ts,
    limiter: trio.CapacityLimiter | None = None,
    abandon_on_cancel: bool = False,
) -> T:
    """Like `trio.to_thread.run_sync`, but wait for as long as the host has no thread to give."""
    has_started = False

    def start() -> T:
        nonlocal has_started
        has_started = True
        return work(*arguments)

    while True:
        try:
            return await trio.to_thread.run_sync(
                start, limiter=limiter, abandon_on_cancel=abandon_on_cancel
            )
        except RuntimeError:
            if has_started:
                raise
        await trio.sleep(THREAD_RETRY_DELAY)


async def in_own_thread(work: Callable[[], T]) -> T:
    """Run `work` in a throwaway thread, which it may change permanently, and wait for its end."""
    await trio.lowlevel.checkpoint_if_cancelled()
    token, task = trio.lowlevel.current_trio_token(), trio.lowlevel.current_task()
    try:
        _thread.start_new_thread(
            lambda: token.run_sync_soon(trio.lowlevel.reschedule, task, outcome.capture(work)), ()
        )
    except RuntimeError:
        raise OSError(errno.EAGAIN, "the node may start no more threads") from None
    result: T = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
    return result


@contextmanager
def time_limit(seconds: float, error: Exception) -> Iterator[None]:
    """Like `trio.fail_after`, but raise the given error."""
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise error


class KeyedLock(Generic[K]):
    """A lock for each key, which exists only while a task holds it or waits for it."""

    def __init__(self, new_lock: Callable[[], trio.Lock | trio.Semaphore] = trio.Lock) -> None:
        self._new_lock = new_lock
        self._locks: dict[K, trio.Lock | trio.Semaphore] = {}
        self.in_use: Counter[K] = Counter()

    @asynccontextmanager
    async def hold(self, key: K) -> AsyncIterator[None]:
        if key not in self._locks:
            self._locks[key] = self._new_lock()
        self.in_use[key] += 1
        try:
            async with self._locks[key]:
                yield
        finally:
            self.in_use[key] -= 1
            if not self.in_use[key]:
                del self.in_use[key], self._locks[key]
