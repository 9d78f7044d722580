"""The file that a page goes to. It is opened before the run, and changed only by a first page."""

import logging
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv.errors import InvalidRequest

STANDARD_OUTPUT = "-"

log = logging.getLogger(__name__)


class Destination:
    def __init__(self, descriptor: int, *, can_rewrite: bool) -> None:
        self._descriptor = descriptor
        self._can_rewrite = can_rewrite

    def save_draft(self, page: str) -> None:
        """Keep what has been measured, in case the run is killed. A stream gets no drafts."""
        try:
            if self._can_rewrite:
                self._write(page)
        except OSError as error:
            log.warning("cannot save the report so far: %s", error.strerror)

    def save(self, page: str) -> bool:
        """Write the page and return True, or else print it, so that the run is not lost."""
        try:
            self._write(page)
        except OSError as error:
            print(page, file=sys.stderr)
            log.error("cannot write the report, so it is printed above: %s", error.strerror)
            return False
        return True

    def _write(self, page: str) -> None:
        with open(self._descriptor, "wb", closefd=False) as file:
            if self._can_rewrite:
                file.seek(0)
            file.write(page.encode())
            if self._can_rewrite:
                file.truncate()


@contextmanager
def open_destination(name: str) -> Iterator[Destination]:
    if name == STANDARD_OUTPUT:
        yield Destination(1, can_rewrite=False)
        return
    is_new = not os.path.lexists(name)
    try:
        # Without O_NONBLOCK, a FIFO that nobody reads would hang here.
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
    except OSError as error:
        raise InvalidRequest(f"cannot write the report to {name!r}: {error.strerror}") from None
    try:
        os.set_blocking(descriptor, True)
        yield Destination(descriptor, can_rewrite=stat.S_ISREG(os.fstat(descriptor).st_mode))
    finally:
        if is_new and not os.fstat(descriptor).st_size:
            Path(name).unlink(missing_ok=True)
        os.close(descriptor)
