"""A sandbox's state: the table of its transitions, and its record in memory and in the store."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

import trio

from aenv.errors import AenvError, Conflict, NotFound, SandboxEnded, Unavailable
from aenv.retry import retry
from aenv.sandbox.protocols import Claim, OwnershipLost
from aenv.storage.records import SandboxRecord, State

SAVE_TIMEOUT = 5.0
EXPECTED_ENDS = "killed", "timeout"

Action = Literal["connect", "pause", "capture", "rollback", "set_timeout", "configure", "end"]

TRANSITIONS: dict[tuple[State, Action], State] = {
    ("running", "connect"): "running",
    ("running", "set_timeout"): "running",
    ("running", "configure"): "running",
    ("running", "capture"): "running",
    ("running", "rollback"): "running",
    ("running", "pause"): "paused",
    ("running", "end"): "ended",
    ("paused", "connect"): "running",
    ("paused", "rollback"): "running",
    ("paused", "configure"): "paused",
    ("paused", "end"): "ended",
}

log = logging.getLogger(__name__)


def next_state(record: SandboxRecord, action: Action) -> State:
    """Return the state that follows the action, or raise if it is not allowed now."""
    if state := TRANSITIONS.get((record.visible_state, action)):
        return state
    if record.state == "ended":
        raise ended_error(record)
    # On E2B a paused sandbox has no timeout, and its SDKs expect "not found".
    kind = NotFound if action == "set_timeout" else Conflict
    raise kind(f"sandbox {record.id} is paused; connect to it first")


def ended_error(record: SandboxRecord) -> SandboxEnded:
    detail = f": {record.end_detail}" if record.end_detail else ""
    error = SandboxEnded(
        f"sandbox {record.id} was not found: it has ended ({record.end_reason}{detail})",
        reason=str(record.end_reason),
        last_snapshot_id=record.snapshot_id,
    )
    error.team = record.settings.team
    return error


def not_found_error(sandbox_id: str) -> NotFound:
    return NotFound(f"sandbox {sandbox_id!r} was not found")


def now() -> float:
    """Return the time to the millisecond, which is all that a JavaScript client can echo back."""
    return round(time.time(), 3)


class SandboxState:
    """One sandbox's record and deadline. It ends the sandbox if another node takes it over."""

    def __init__(
        self,
        record: SandboxRecord,
        claim: Claim,
        on_change: Callable[[], None],
        on_lost: Callable[[], Awaitable[None]],
    ) -> None:
        self.record = record
        self.claim = claim
        self.deadline = math.inf  # Of its timeout or its retention, by Trio's clock.
        self.timer = trio.CancelScope()  # The task waits in this, so it follows the deadline.
        self.lost: OwnershipLost | None = None
        self._on_change = on_change
        self._on_lost = on_lost

    def update(self, record: SandboxRecord) -> None:
        """Change the record on this node only."""
        self.record = record
        due = record.end_at if record.visible_state == "running" else record.expires_at
        self.deadline = math.inf if due is None else trio.current_time() + due - now()
        self.timer.deadline = self.deadline
        self._on_change()

    async def save(self, record: SandboxRecord) -> SandboxRecord:
        """Write a record to the store only."""
        try:
            return await self.claim.write(record)
        except OwnershipLost as lost:
            await self._give_up(lost)
            raise self.gone_error() from None

    async def try_to_save(self, record: SandboxRecord) -> None:
        """Save a change that has already happened here. Retries, and then only logs a failure."""

        async def save() -> None:
            with suppress(OwnershipLost, SandboxEnded):
                await self.save(record)

        try:
            await retry(save, SAVE_TIMEOUT)
        except Unavailable as error:
            log.warning("cannot record that sandbox %s is %s: %s", record.id, record.state, error)

    async def confirm(self) -> None:
        """Make the store agree, or give the sandbox up if another node has taken it."""
        try:
            if self.claim.in_doubt:
                await self.claim.write(self.record)
            else:
                await self.claim.confirm(self.record.id)
        except OwnershipLost as lost:
            await self._give_up(lost)

    def gone_error(self) -> AenvError:
        """Say why the sandbox takes no more commands on this node."""
        if self.lost is None:
            return ended_error(self.record)
        row = self.lost.row
        if row and row.record.state == "ended":
            return ended_error(row.record)
        return OwnershipLost(self.record.id, row)

    async def _give_up(self, lost: OwnershipLost) -> None:
        await self._on_lost()
        self.lost = lost
        self.update(self.record.replace(state="ended", end_reason="node_lost"))
