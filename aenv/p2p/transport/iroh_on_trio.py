"""Drives iroh's Rust futures from Trio, with no asyncio loop.

Its generated bindings await every future through one function, which `install` replaces. The names
are private, so the version of iroh is pinned and the tests check them.
"""

import ctypes
import functools
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio
from iroh import iroh_ffi

_ffi: Any = iroh_ffi
POLL_READY = 0


@dataclass
class _Poll:
    token: trio.lowlevel.TrioToken
    woken: trio.Event = field(default_factory=trio.Event)
    is_ready: bool = False


# Rust hands a callback nothing but a number.
pending_polls: dict[int, _Poll] = {}
_numbers = itertools.count(1)
_dropped: deque[Callable[[], None]] = deque()


@functools.cache
def install() -> None:
    _ffi._uniffi_rust_call_async = _await_future
    _ffi._UniffiRustBufferBuilder.write = _write_buffer
    for kind in vars(_ffi).values():
        if isinstance(kind, type) and "__del__" in vars(kind):
            _defer_freeing(kind)


def free_dropped() -> None:
    """Free the Rust side of the objects that Python no longer refers to."""
    with suppress(IndexError):  # Another thread took the last.
        while _dropped:
            _dropped.popleft()()


def free(*instances: Any, reason: str = "it is closed") -> None:
    """Free the Rust side of iroh objects now. To use one afterwards raises `BrokenResourceError`.

    A port stays bound while its endpoint, or any connection or stream of it, is not freed.
    """

    def refuse() -> None:
        raise trio.BrokenResourceError(reason)

    for instance in instances:
        name = f"uniffi_iroh_ffi_fn_free_{type(instance).__name__.lower()}"
        _ffi._uniffi_rust_call(getattr(_ffi._UniffiLib, name), vars(instance).pop("_handle"))
        instance._uniffi_clone_handle = refuse


def _defer_freeing(kind: Any) -> None:
    """Make a class's `__del__` queue the object for `free_dropped`, to avoid a deadlock.

    Rust calls `_wake` with a connection locked, Python may collect garbage in any call, and freeing
    a stream takes that same lock.
    """
    # As Python exits, this module's names may go before the last object does.
    finalize, drop, partial = kind.__del__, _dropped.append, functools.partial
    kind.__del__ = lambda self: drop(partial(finalize, self))


def _wake(number: int, outcome: int) -> None:
    """Receive a poll's result: within the poll if it is ready, or else later on any thread."""
    if (poll := pending_polls.pop(number, None)) is None:
        return
    if outcome == POLL_READY:
        poll.is_ready = True
    else:
        with suppress(trio.RunFinishedError):
            poll.token.run_sync_soon(poll.woken.set)


_wake_from_rust = _ffi._UNIFFI_RUST_FUTURE_CONTINUATION_CALLBACK(_wake)


async def _await_future(
    future: int,
    start_poll: Callable[[int, object, int], None],
    complete: object,
    free_future: Callable[[int], None],
    lift: Callable[[object], object],
    errors: object,
) -> object:
    number, has_waited = 0, False
    try:
        free_dropped()
        await trio.lowlevel.checkpoint_if_cancelled()
        while True:
            number = next(_numbers)
            poll = pending_polls[number] = _Poll(trio.lowlevel.current_trio_token())
            start_poll(future, _wake_from_rust, number)
            if poll.is_ready:
                break
            await poll.woken.wait()
            has_waited = True
        result = lift(_ffi._uniffi_rust_call_with_error(errors, complete, future))
    finally:
        pending_polls.pop(number, None)
        free_future(future)  # Which cancels it, if it has not ended.
    if not has_waited:
        await trio.lowlevel.cancel_shielded_checkpoint()
    return result


def _write_buffer(builder: Any, content: bytes) -> None:
    """Copy bytes into a Rust buffer. The generated method goes byte by byte, at 4 MB/s."""
    content = bytes(content)
    with builder._reserve(len(content)):
        start = ctypes.addressof(builder.rbuf.data.contents) + builder.rbuf.len
        ctypes.memmove(start, content, len(content))
