"""Runs blocking work in a thread of its own. In a pool, short calls would wait for long ones."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def start_thread(work: Callable[[], T], *, daemon: bool = False) -> Future[T]:
    """Unless it is a `daemon`, the interpreter waits for it, also after a second Ctrl-C."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # So that no waiter can cancel it for the rest.

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="aenv.client", daemon=daemon).start()
    return future


def in_background(
    work: Callable[[], object], on_error: Callable[[Exception], object] = lambda _: None
) -> None:
    """Run `work` in a daemon thread, since it may block in a read forever."""

    def run() -> None:
        try:
            work()
        except Exception as error:
            with suppress(RuntimeError):  # The command has ended, and closed its client.
                on_error(error)

    threading.Thread(target=run, daemon=True).start()
