"""What a sandbox may be told in each state, and the state that follows."""

from typing import Literal

from aenv.errors import Conflict, NotFound, SandboxEnded
from aenv.storage.records import SandboxRecord, State

Order = Literal["connect", "pause", "capture", "rollback", "set_timeout", "configure", "end"]

TRANSITIONS: dict[tuple[State, Order], State] = {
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


def next_state(record: SandboxRecord, order: Order) -> State:
    if state := TRANSITIONS.get((record.state, order)):
        return state
    if record.state == "ended":
        raise ended_error(record)
    # E2B knows a paused sandbox to have no timeout, and its SDKs expect to hear "not found".
    refusal = NotFound if order == "set_timeout" else Conflict
    raise refusal(f"sandbox {record.id} is paused; connect to it first")


def ended_error(record: SandboxRecord) -> SandboxEnded:
    detail = f": {record.end_detail}" if record.end_detail else ""
    return SandboxEnded(
        f"sandbox {record.id} was not found: it has ended ({record.end_reason}{detail})",
        reason=str(record.end_reason),
        last_snapshot_id=record.snapshot_id,
    )
