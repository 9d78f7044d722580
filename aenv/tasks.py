"""Small additions to Trio."""

import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio

T = TypeVar("T")


@contextmanager
def first_error() -> Iterator[None]:
    """Around a nursery whose tasks are parts of one call: fail as that call would, ungrouped."""
    try:
        yield
    except BaseExceptionGroup as group:
        # No variable may hold an exception here: with its traceback, that would be a cycle.
        if group.split(trio.Cancelled)[1] is None:
            raise
        raise _first(group) from _first(group).__cause__


def _first(group: BaseExceptionGroup[BaseException]) -> BaseException:
    error: BaseException | None = group.split(trio.Cancelled)[1]
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    assert error is not None
    return error


async def gather(
    calls: Iterable[Callable[[], Awaitable[T]]], *, at_once: float = math.inf
) -> list[T]:
    """Run calls at once. The first to fail cancels the others."""
    results: dict[int, T] = {}
    waiting = list(enumerate(calls))[::-1]

    async def work() -> None:
        while waiting:
            position, call = waiting.pop()
            results[position] = await call()

    with first_error():
        async with trio.open_nursery() as nursery:
            for _ in range(int(min(len(waiting), at_once))):
                nursery.start_soon(work)
    return [results[position] for position in sorted(results)]


async def race(*calls: Callable[[], Awaitable[T]]) -> T:
    """Run calls at once. The first to end cancels the others."""
    results: list[T] = []

    async def run(call: Callable[[], Awaitable[T]]) -> None:
        results.append(await call())
        nursery.cancel_scope.cancel()

    with first_error():
        async with trio.open_nursery() as nursery:
            for call in calls:
                nursery.start_soon(run, call)
    return results[0]


@contextmanager
def time_limit(seconds: float, error: Exception) -> Iterator[None]:
    with trio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise error
