"""A command's output on its way to the user, while the main thread stays free for signals."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from aenv.cli.signals import ENDING, handling
from aenv.client.envd import Process, in_background

# Windows runs no signal handler during a wait.
WAKE_EVERY = 0.5


class Relay:
    def __init__(self) -> None:
        # Unlike other queues, this one may be written to by a signal handler.
        self._events: SimpleQueue[signal.Signals | Exception | None] = SimpleQueue()

    def interrupt(self, number: signal.Signals) -> None:
        self._events.put(number)

    @contextmanager
    def catching(self, *more_signals: str) -> Iterator[None]:
        with handling(self.interrupt, *ENDING, *more_signals):
            yield

    def run(
        self, process: Process, write: Callable[[str, bytes], None]
    ) -> Iterator[signal.Signals]:
        """Gives each signal that is caught, until the process ends or its output fails."""

        def pass_on() -> None:
            for channel, data in process.output():
                write(channel, data)
            self._events.put(None)

        in_background(pass_on, self._events.put)
        while (event := self._next()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event

    def _next(self) -> signal.Signals | Exception | None:
        while True:
            with suppress(Empty):
                return self._events.get(timeout=WAKE_EVERY)
