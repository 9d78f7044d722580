"""Signals to the command line, which must not cut its cleaning up short."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from aenv.client.envd import signal_exit_code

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


def unwinding() -> AbstractContextManager[None]:
    """A signal that would end the process on the spot raises `SystemExit`."""
    return handling(lambda number: sys.exit(signal_exit_code(number)), *ENDING)
