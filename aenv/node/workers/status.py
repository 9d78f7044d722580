"""What the main process tells its workers every second, and what they report back."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import trio

from aenv.cluster.membership import LeaseView, Membership
from aenv.errors import AenvError
from aenv.node.workers.lending import Lender
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.p2p.mesh import Peer
from aenv.sandbox.manager import SandboxManager
from aenv.storage.layers.disk_budget import Usage
from aenv.storage.records import SandboxRecord
from aenv.storage.stores.base import Store


class Status(NamedTuple):
    number: int  # Calls may overtake each other.
    lease: LeaseView
    store_fails_at: float  # Unless a later status says otherwise. By the monotonic clock.
    peers: list[Peer]
    disk_usage: Usage
    stalled_disks: set[str]
    pending_templates: set[str]


class Report(NamedTuple):
    """A worker's part of the node state. Of its sandboxes it has only the changes."""

    number: int
    pins: set[str]
    layers: set[str]
    changed: list[dict[str, Any]]
    removed: list[str] | None  # None if all are, that `changed` lacks.


@dataclass
class WorkerState:
    """What a worker's reports add up to."""

    number: int = -1
    pins: set[str] = field(default_factory=set)
    layers: set[str] = field(default_factory=set)
    running: dict[str, SandboxRecord] = field(default_factory=dict)

    def add(self, report: Report) -> None:
        self.number, self.pins, self.layers, changed, removed = report
        for sandbox_id in list(self.running) if removed is None else removed:
            del self.running[sandbox_id]
        self.running |= {each["id"]: SandboxRecord.model_validate(each) for each in changed}


class Reporter:
    def __init__(self, manager: SandboxManager, lender: Lender) -> None:
        self._manager = manager
        self._lender = lender
        self._number = 0
        self._reported: Mapping[str, SandboxRecord] = {}

    def report(self, since: int) -> Report:
        """Report the changes since that report, or everything if the last one did not arrive."""
        is_known, snapshots = since == self._number, self._manager.snapshots
        before = self._reported if is_known else {}
        self._number += 1
        self._reported = now = {x.id: x.record for x in self._manager.registry.not_durable()}
        return Report(
            number=self._number,
            pins=snapshots.pinned_ids() | self._lender.take_lent(),
            layers=snapshots.exported_layers,
            changed=[x.summary() for name, x in now.items() if before.get(name) is not x],
            removed=[name for name in before if name not in now] if is_known else None,
        )


class WorkerMembership(Membership):
    """The node's lease as a worker knows it. The main process renews it, and watches others'."""

    def __init__(
        self, store: Store, node_id: str, siblings: Siblings, nursery: trio.Nursery
    ) -> None:
        super().__init__(store, node_id)
        self._siblings = siblings
        self._tasks = nursery
        self._reporting: set[str] = set()

    def suspect(self, node_id: str) -> None:
        async def report() -> None:
            with suppress(AenvError):
                await self._siblings.call(MAIN, "suspect", node_id=node_id)
            self._reporting.remove(node_id)

        if node_id not in self._reporting:
            self._reporting.add(node_id)
            self._tasks.start_soon(report)


class WorkerNodeState:
    """The node state as a worker writes it: through the main process, which asks for its report."""

    def __init__(self, siblings: Siblings) -> None:
        self.fails_at = 0.0
        self._siblings = siblings

    @property
    def is_failing(self) -> bool:
        return time.monotonic() > self.fails_at

    async def flush(self) -> None:
        await self._siblings.call(MAIN, "flush")

    async def require_listed(self, sandbox_id: str) -> None:
        await self._siblings.call(MAIN, "require_listed", sandbox_id=sandbox_id)

    async def run(self) -> NoReturn:
        await trio.sleep_forever()
