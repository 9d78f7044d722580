"""The user's terminal: unbuffered input and output, raw mode, and restoring it afterwards."""

import os
import re
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STDIN, STDOUT, STDERR = range(3)

# What a program that is cut off leaves switched on: colours, a hidden cursor, no wrapping, the
# mouse, focus reports, bracketed paste, and application keys.
_PLAIN_MODES = b"\x1b[0m\x1b[?25h\x1b[?7h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l"
_PLAIN_MODES += b"\x1b[?2004l\x1b[?1l\x1b>"
_SWITCH_SCREEN, _MAIN_SCREEN = re.compile(rb"\x1b\[\?1049([hl])"), b"\x1b[?1049l"


def is_interactive() -> bool:
    return sys.platform != "win32" and os.isatty(STDIN) and os.isatty(STDOUT)


def terminal_size() -> dict[str, int]:
    columns, rows = os.get_terminal_size(STDOUT)
    return {"cols": columns or 80, "rows": rows or 24}


def write_all(descriptor: int, data: bytes) -> None:
    """Write unbuffered, since a thread could still hold a buffer's lock when the process exits."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Another program that shares it has made it non-blocking.
            select.select([], [descriptor], [])


def read_input(limit: int) -> Iterator[bytes]:
    """Yield standard input as it comes, each time with all that is available up to `limit`."""
    while True:
        data = bytearray()
        while not data or (len(data) < limit and _has_input(0)):
            try:
                piece = os.read(STDIN, limit - len(data))
            except BlockingIOError:
                _has_input(None)
                continue
            if not piece:
                yield from [bytes(data)] if data else []
                return
            data += piece
        yield bytes(data)


class Screen:
    """Shows a guest's output, and tracks what it takes to restore the terminal afterwards."""

    def __init__(self) -> None:
        self._is_attached, self._is_alternate, self._tail = True, False, b""

    def write(self, data: bytes) -> None:
        if switches := _SWITCH_SCREEN.findall(self._tail + data):
            self._is_alternate = switches[-1] == b"h"
        self._tail = (self._tail + data)[-len(_MAIN_SCREEN) :]
        if self._is_attached:
            write_all(STDOUT, data)

    def restore(self) -> None:
        self._is_attached = False
        # To leave the alternate screen when not on it would move the cursor.
        ending = _MAIN_SCREEN if self._is_alternate else b""
        ending += b"" if self._tail.rstrip(b"\r")[-1:] in (b"", b"\n") else b"\r\n"
        with suppress(OSError):
            write_all(STDOUT, ending + _PLAIN_MODES)


@contextmanager
def raw_screen() -> Iterator[Screen]:
    """Put the terminal in raw mode, so that every key goes to the guest, Ctrl-C too."""
    import tty

    with _input_mode(tty.setraw):
        screen = Screen()
        try:
            yield screen
        finally:
            screen.restore()


@contextmanager
def single_keys() -> Iterator[Callable[[float], str | None]]:
    """Yield a function that waits some seconds for a key, and returns it if one was pressed."""

    def next_key(seconds: float) -> str:
        return (os.read(STDIN, 1) or b"q").decode("latin-1") if _has_input(seconds) else ""

    if not is_interactive():
        yield time.sleep
        return
    import tty

    with _input_mode(tty.setcbreak):
        yield next_key


@contextmanager
def _input_mode(switch: Callable[[int, int], object]) -> Iterator[None]:
    import termios

    before = termios.tcgetattr(STDIN)
    try:
        switch(STDIN, termios.TCSANOW)  # What was typed ahead is kept.
        yield
    finally:
        with suppress(termios.error):  # The terminal may be gone.
            termios.tcsetattr(STDIN, termios.TCSANOW, before)


def _has_input(seconds: float | None) -> bool:
    return sys.platform != "win32" and bool(select.select([STDIN], [], [], seconds)[0])
