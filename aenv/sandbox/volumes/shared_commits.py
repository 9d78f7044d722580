"""Lets the calls that have queued for one volume share the result of one commit. No I/O."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import trio

from aenv.errors import AenvError


class SharedCommits:
    """Times are by Trio's clock. Its user must make one attempt at a time."""

    def __init__(self) -> None:
        self._committed_until = self._failed_at = -math.inf
        self._failure = AenvError()

    def is_needed(self, until: float) -> bool:
        """Whether writes up to that time need a commit. Raises if one has failed since then."""
        if until < self._committed_until:
            return False
        if until < self._failed_at:  # Or each caller would wait out an outage in turn.
            raise copy(self._failure)
        return True

    @contextmanager
    def attempt(self) -> Iterator[None]:
        began = trio.current_time()
        try:
            yield
        except AenvError as error:
            self._failed_at, self._failure = trio.current_time(), copy(error)
            raise
        self._committed_until = began
