"""Runs one check, and turns its result, errors and logged warnings into a finding."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import trio

from aenv.errors import AenvError, Unavailable
from aenv.tasks import time_limit

# Longer than a guest may take to start, so that its own error comes first.
CHECK_TIMEOUT = 400.0


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    message: str  # For a warning or a failure, it ends with the fix.


def run_check(name: str, check: Callable[[], Awaitable[str]]) -> Finding:
    """Run a check. It returns what it saw, fails by raising and warns by logging, like a node."""

    async def bounded() -> str:
        with time_limit(
            CHECK_TIMEOUT, Unavailable(f"it hung for {CHECK_TIMEOUT:.0f} s; see `dmesg`")
        ):
            return await check()

    with logged_warnings() as warnings:
        try:
            seen = trio.run(bounded)
        except (AenvError, OSError) as error:
            return Finding(name, "failed", "\n".join([str(error), *warnings]))
    return Finding(name, "warning" if warnings else "ok", "\n".join([seen, *warnings]))


def skip(name: str, failed: str) -> Finding:
    return Finding(name, "skipped", f"fix {failed} first")


@contextmanager
def logged_warnings() -> Iterator[list[str]]:
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logging.getLogger("aenv").addHandler(collector := Collector(logging.WARNING))
    try:
        yield messages
    finally:
        logging.getLogger("aenv").removeHandler(collector)
