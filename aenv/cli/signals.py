"""Signals to the command line, which must not cut its cleaning up short."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


@contextmanager
def handling(handler: Callable[[signal.Signals], object], *names: str) -> Iterator[None]:
    """Leaves out those that this system lacks, and those that are ignored, as under `nohup`."""
    known = [signal.Signals[name] for name in names if name in signal.Signals.__members__]
    before = {
        each: signal.signal(each, lambda number, _: handler(signal.Signals(number)))
        for each in known
        if each.name not in ENDING or signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for each, old in before.items():
            signal.signal(each, old)


def exit_code(number: int) -> int:
    """As a shell reports a death by that signal."""
    return 128 + number


def unwinding() -> AbstractContextManager[None]:
    """A signal that would end the process on the spot raises `SystemExit`."""
    return handling(lambda number: sys.exit(exit_code(number)), *ENDING)
