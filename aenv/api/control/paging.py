"""Pagination of lists that are sorted by time and id. A token names the last entry returned."""

import base64
import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from pydantic import Field

from aenv.api.control.operations import Query, Reply
from aenv.errors import InvalidRequest
from aenv.sandbox.selection import Position

DEFAULT_PAGE_SIZE, MAX_PAGE = 100, 1000

T = TypeVar("T")
R = TypeVar("R")


class Paged(Query):
    limit: int = Field(DEFAULT_PAGE_SIZE, ge=1, le=MAX_PAGE)
    nextToken: str | None = None

    @property
    def after(self) -> Position | None:
        if not self.nextToken:
            return None
        try:
            time, _, name = base64.urlsafe_b64decode(self.nextToken).decode().partition(" ")
            if math.isfinite(float(time)):
                return float(time), name
        except ValueError:
            pass
        raise InvalidRequest("invalid nextToken: give back the last page's X-Next-Token")

    def page(
        self, entries: Iterable[T], position: Callable[[T], Position], render: Callable[[T], R]
    ) -> Reply[list[R]]:
        """Build one page from `entries`, which must be sorted and start past `after`."""
        chosen = list(islice(entries, self.limit + 1))
        reply = Reply([render(entry) for entry in chosen[: self.limit]])
        if len(chosen) > self.limit:
            time, name = position(chosen[-2])
            token = base64.urlsafe_b64encode(f"{time!r} {name}".encode())
            reply.headers["X-Next-Token"] = token.decode()
        return reply
