"""One sandbox's record, as this node has it and as the store does."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from aenv.cluster.ownership import Claim, OwnershipLost, now
from aenv.errors import AenvError, SandboxEnded, Unavailable
from aenv.sandbox.lifecycle import ended_error
from aenv.storage.records import SandboxRecord

STORE_TRIES, STORE_RETRY = 3, 0.5

log = logging.getLogger(__name__)


class SandboxState:
    def __init__(
        self,
        record: SandboxRecord,
        claim: Claim,
        on_change: Callable[[], None],
        on_overtaken: Callable[[], Awaitable[None]],
    ) -> None:
        self.record = record
        self.claim = claim
        self.deadline = math.inf  # Of its timeout or its retention, by Trio's clock.
        self.overtaken: OwnershipLost | None = None
        self._on_change = on_change
        self._on_overtaken = on_overtaken

    def become(self, record: SandboxRecord) -> None:
        self.record = record
        due = record.end_at if record.state == "running" else record.expires_at
        self.deadline = math.inf if due is None else trio.current_time() + due - now()
        self._on_change()

    async def store(self, record: SandboxRecord) -> SandboxRecord:
        try:
            return await self.claim.write(record)
        except OwnershipLost as overtaken:
            await self._yield_to(overtaken)
            raise self.refusal() from None

    async def store_patiently(self, record: SandboxRecord) -> None:
        """For a change that has happened here, whatever the store says."""
        for _ in range(STORE_TRIES):
            try:
                with suppress(OwnershipLost, SandboxEnded):
                    await self.store(record)
            except Unavailable as error:
                log.warning(
                    "cannot record that sandbox %s is %s: %s", record.id, record.state, error
                )
                await trio.sleep(STORE_RETRY)
            else:
                return

    async def confirm(self) -> None:
        """Have the store agree, or let go of the sandbox if another node has taken it."""
        try:
            if self.claim.in_doubt:
                await self.claim.write(self.record)
            else:
                await self.claim.confirm(self.record.id)
        except OwnershipLost as overtaken:
            await self._yield_to(overtaken)

    def refusal(self) -> AenvError:
        """Why it takes no more orders here."""
        if self.overtaken is None:
            return ended_error(self.record)
        row = self.overtaken.row
        if row and row.record.state == "ended":
            return ended_error(row.record)
        return OwnershipLost(self.record.id, row)

    async def _yield_to(self, overtaken: OwnershipLost) -> None:
        await self._on_overtaken()
        self.overtaken = overtaken
        self.become(self.record.replace(state="ended", end_reason="node_lost"))
