"""Lets one process use a snapshot that another has open, even before its commit.

All share one block server, so a loan only names its files, and their pages are cached once.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from aenv.node.workers.calls import WorkerGone
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.snapshot import Drive, Memory, Snapshot, VolumeView
from aenv.storage.layers.runs import Run
from aenv.storage.pins import Pins
from aenv.storage.records import (
    DriveMount,
    GuestSettings,
    Platform,
    SavedHistory,
    StackRecord,
    VolumeMount,
)


class Loan(NamedTuple):
    id: str
    team: str
    created_at: float
    parent: str | None
    sandbox_id: str | None
    guest: GuestSettings
    metadata: dict[str, str]
    history: SavedHistory | None
    committed: bool
    files: list[tuple[str, int, StackRecord | None]]  # As in `Snapshot.stacks`.
    mounts: list[DriveMount]
    volumes: list[VolumeMount]
    volume_id: str | None
    memory: tuple[Platform, bytes] | None
    working_set: tuple[Run, ...]
    cold_boot: GuestSettings | None  # If what is lent is a view that boots from its disks.


class Lender:
    def __init__(self, siblings: Siblings, manager: SandboxManager) -> None:
        self._siblings = siblings
        self._manager = manager
        self._snapshots = manager.snapshots
        self._lent: set[str] = set()
        manager.snapshots.find_uncommitted = self._ask_around
        siblings.handle("lend", self._lend_by_id)

    async def lend(self, snapshot: Snapshot) -> Loan:
        """Describe a snapshot, which must stay pinned until the other process has borrowed it."""
        lent = snapshot.original or snapshot
        self._lent.add(lent.id)
        return Loan(
            id=lent.id,
            team=lent.team,
            created_at=lent.created_at,
            parent=lent.parent,
            sandbox_id=lent.sandbox_id,
            guest=lent.guest,
            metadata=lent.metadata,
            history=lent.history,
            committed=lent.committed,
            files=[(stack.path.name, stack.size, stack.record) for stack in lent.stacks],
            mounts=[drive.mount for drive in lent.drives],
            volumes=[view.mount for view in lent.volumes],
            volume_id=lent.volume_id,
            memory=(lent.memory.platform, lent.memory.vmm_state) if lent.memory else None,
            working_set=await lent.find_working_set(),
            cold_boot=snapshot.guest if snapshot.original else None,
        )

    def take_lent(self) -> set[str]:
        """List what was lent since the last call, to be reported as pinned once more.

        Processes report at different moments, so a pin that moves could be missed in both.
        """
        lent, self._lent = self._lent, set()
        return lent

    async def borrow(self, loan: Loan, pins: Pins) -> Snapshot:
        snapshot = await self._snapshots.open_once(loan.id, lambda: self._open(loan, pins), pins)
        snapshot.committed |= loan.committed
        if loan.cold_boot is None:
            return snapshot
        return pins.add(replace(snapshot, guest=loan.cold_boot, memory=None, original=snapshot))

    async def _open(self, loan: Loan, pins: Pins) -> Snapshot:
        blocks = await self._manager.host.blocks.client()
        stacks = iter([await blocks.borrow(*file, pins) for file in loan.files])
        disk = next(stacks)
        drives = tuple(Drive(mount, next(stacks)) for mount in loan.mounts)
        volumes = tuple(VolumeView(mount, next(stacks)) for mount in loan.volumes)
        memory = None
        if loan.memory:
            (platform, vmm_state), (ram, tools) = loan.memory, stacks
            memory = Memory(platform, ram, tools, vmm_state)
        return Snapshot(
            id=loan.id,
            team=loan.team,
            created_at=loan.created_at,
            parent=loan.parent,
            sandbox_id=loan.sandbox_id,
            guest=loan.guest,
            metadata=loan.metadata,
            history=loan.history,
            disk=disk,
            drives=drives,
            volumes=volumes,
            volume_id=loan.volume_id,
            memory=memory,
            working_set=loan.working_set,
            is_borrowed=True,
        )

    async def _lend_by_id(self, snapshot_id: str) -> Loan | None:
        if (snapshot := self._snapshots.find_open(snapshot_id)) is None:
            return None
        self._snapshots.keep(snapshot)
        return await self.lend(snapshot)

    async def _ask_around(self, snapshot_id: str, pins: Pins) -> Snapshot | None:
        for index in MAIN, *self._siblings.ready_workers():
            if index != self._siblings.index:
                with suppress(WorkerGone):
                    ask = self._siblings.call_if_ready(index, "lend", snapshot_id=snapshot_id)
                    if loan := await ask:
                        return await self.borrow(loan, pins)
        return None
