"""Holds something in a guest frozen. The agent thaws it if we disconnect."""

import contextlib
from collections.abc import AsyncIterator

from aenv.vm.guest.link import Link
from aenv.vm.guest.wire import Call


@contextlib.asynccontextmanager
async def frozen_by(link: Link, call: Call, subject: str) -> AsyncIterator[None]:
    async with link.connection(reserved=True) as connection:
        (reply,) = await connection.exchange(call)
        reply.status.check(f"cannot freeze {subject}")
        yield
        if not link.closed:  # A pause ends the guest while it is frozen.
            (reply,) = await connection.exchange(("thaw",))
            reply.status.check(f"cannot thaw {subject}")
