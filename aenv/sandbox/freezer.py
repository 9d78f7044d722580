"""Has a guest freeze its file systems for a capture, within a time and unless it stalls."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial

import trio

from aenv.errors import AenvError, GuestError, GuestStalled, GuestUnresponsive
from aenv.retry import retry
from aenv.tasks import race, time_limit

FREEZE_TIMEOUT, THAW_TIMEOUT = 50.0, 10.0
STALLED = "the guest cannot write out its disk: the node's disk has no room"

Freeze = Callable[[], AbstractAsyncContextManager[None]]  # Of one file system.


class Freezer:
    def __init__(self, is_stalled: Callable[[], bool]) -> None:
        self._is_stalled = is_stalled
        self._has_abandoned_freeze = False

    async def freeze(
        self, until: AsyncExitStack, freezes: Sequence[Freeze], stall: trio.Event
    ) -> None:
        async def freeze_one(freeze: Freeze) -> None:
            await until.enter_async_context(freeze())

        async def freeze_all() -> None:
            # The guest refuses until it has finished, and undone, a freeze that a stall cut short.
            timeout = FREEZE_TIMEOUT if self._has_abandoned_freeze else 0
            with time_limit(FREEZE_TIMEOUT, GuestError("it did not answer")):
                for each in freezes:
                    await retry(partial(freeze_one, each), timeout, _is_refusal)

        try:
            if not self._is_stalled():
                await race(freeze_all, stall.wait)
        except AenvError as error:
            if not stall.is_set():
                raise GuestUnresponsive(f"the guest cannot write out its disk: {error}") from error
        if self._is_stalled() or stall.is_set():
            self._has_abandoned_freeze = True
            raise GuestStalled(STALLED)
        self._has_abandoned_freeze = False


async def thaw(frozen: AsyncExitStack) -> None:
    with trio.move_on_after(THAW_TIMEOUT), suppress(AenvError):
        await frozen.aclose()


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, AenvError)
