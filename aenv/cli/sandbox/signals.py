"""Signal handling that lets a command clean up, and pass signals on to a guest's process."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from queue import Empty, SimpleQueue

from aenv.client.envd import Process, signal_exit_code
from aenv.client.threads import in_background

# Windows runs no signal handler during a wait.
WAKE_INTERVAL = 0.5

_TERMINATING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


@contextmanager
def catch_signals(handler: Callable[[signal.Signals], object], *more: str) -> Iterator[None]:
    """Call `handler` for the signals that would terminate this process, and for `more`.

    Signals that this system lacks are left out, as are ignored terminating ones (under `nohup`).
    """
    known = filter(None, map(signal.Signals.__members__.get, (*_TERMINATING, *more)))
    before = {
        each: signal.signal(each, lambda number, _: handler(signal.Signals(number)))
        for each in known
        if each.name in more or signal.getsignal(each) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for each, old in before.items():
            signal.signal(each, old)


def exit_on_signal() -> AbstractContextManager[None]:
    """Turn a terminating signal into `SystemExit`, so that clean-up runs."""
    return catch_signals(lambda number: sys.exit(signal_exit_code(number)))


class Relay:
    """Copies a process's output in a thread, so that the main thread stays free for signals."""

    def __init__(self) -> None:
        # Unlike other queues, this one may be written to by a signal handler.
        self._events: SimpleQueue[signal.Signals | Exception | None] = SimpleQueue()

    def interrupt(self, number: signal.Signals) -> None:
        self._events.put(number)

    def run(
        self, process: Process, write: Callable[[str, bytes], None]
    ) -> Iterator[signal.Signals]:
        """Yield each signal given to `interrupt`, until the process ends or its output fails."""

        def copy_output() -> None:
            for channel, data in process.output():
                write(channel, data)
            self._events.put(None)

        in_background(copy_output, self._events.put)
        while (event := self._next()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event

    def _next(self) -> signal.Signals | Exception | None:
        while True:
            with suppress(Empty):
                return self._events.get(timeout=WAKE_INTERVAL)
