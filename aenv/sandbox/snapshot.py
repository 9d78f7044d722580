"""A snapshot that is open on this node, and its conversion to and from a manifest."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import trio
import zstandard

from aenv.ids import new_id
from aenv.sandbox.usage import Usage
from aenv.storage.blocks.client import StackFile
from aenv.storage.layers.runs import Run
from aenv.storage.pins import Pinnable, Pins
from aenv.storage.records import (
    DriveMount,
    DriveRecord,
    GuestSettings,
    Manifest,
    MemoryRecord,
    Platform,
    SandboxRecord,
    SavedHistory,
    StackRecord,
    VolumeMount,
    VolumeViewRecord,
)
from aenv.teams import DEFAULT_TEAM


@dataclass(frozen=True)
class Memory:
    platform: Platform
    ram: StackFile
    tools: StackFile
    vmm_state: bytes


@dataclass(frozen=True)
class Drive:
    """A disk besides the root. It is mounted at a cold boot."""

    mount: DriveMount
    stack: StackFile


@dataclass(frozen=True)
class VolumeView:
    """A volume as one guest has it, whatever has become of the volume since."""

    mount: VolumeMount
    stack: StackFile


@dataclass(eq=False, kw_only=True)
class Snapshot(Pinnable):
    """The disks and memory of a machine. It is usable here from the moment that it is sealed."""

    guest: GuestSettings
    disk: StackFile
    drives: tuple[Drive, ...] = ()
    volumes: tuple[VolumeView, ...] = ()  # In the order of their slots.
    volume_id: str | None = None  # Set if it is no machine's, and `disk` is a version of a volume.
    memory: Memory | None
    parent: str | None = None
    sandbox_id: str | None = None
    team: str = DEFAULT_TEAM
    metadata: dict[str, str] = field(default_factory=dict)
    history: SavedHistory | None = None
    id: str = field(default_factory=new_id)
    created_at: float = field(default_factory=time.time)
    committed: bool = False
    # From another process of the node, which may have committed it since.
    is_borrowed: bool = False
    # The snapshot that this is a view of. Pinning the view pins that too.
    original: "Snapshot | None" = None
    # The blocks of RAM that a restore is likely to touch. Until asked, the block server has them.
    working_set: tuple[Run, ...] | None = None
    # If it came as another node's preview: set once that node has committed it.
    uploaded: trio.Event | None = None

    def acquire(self, exits: ExitStack) -> None:
        exits.enter_context(Pins(*self.stacks, *filter(None, [self.original])))

    @property
    def lost(self) -> trio.Event:
        """Set when the block server ends, which takes every open snapshot with it."""
        return self.disk.client.ended

    @property
    def is_committed(self) -> bool:
        return self.original.is_committed if self.original else self.committed

    @property
    def usage(self) -> Usage:
        """What a sandbox that runs it takes of a quota."""
        return Usage.of_sandbox(self.guest.cpus, self.guest.memory)

    @property
    def stacks(self) -> list[StackFile]:
        of_memory = [self.memory.ram, self.memory.tools] if self.memory else []
        return [self.disk, *(each.stack for each in self.drives + self.volumes), *of_memory]

    async def prefetch(self) -> None:
        if self.memory:
            await self.memory.ram.prefetch(await self.find_working_set(), map_in=True)

    async def find_working_set(self) -> tuple[Run, ...]:
        if self.working_set is None:
            self.working_set = await self.memory.ram.working_set() if self.memory else ()
        return self.working_set

    async def manifest(self, of_stacks: Sequence[StackRecord]) -> Manifest:
        records = dict(zip(self.stacks, of_stacks, strict=True))
        memory, saved = self.memory, None
        if memory:
            saved = MemoryRecord(
                platform=memory.platform,
                ram=records[memory.ram],
                tools=records[memory.tools],
                vmm_state=zstandard.compress(memory.vmm_state, level=1),
                working_set=await self.find_working_set(),
                host_kernel=os.uname().release,
            )
        return Manifest(
            id=self.id,
            team=self.team,
            created_at=self.created_at,
            parent=self.parent,
            sandbox_id=self.sandbox_id,
            guest=self.guest,
            disk=records[self.disk],
            drives=tuple(DriveRecord(mount=x.mount, stack=records[x.stack]) for x in self.drives),
            volumes=tuple(
                VolumeViewRecord(mount=x.mount, stack=records[x.stack]) for x in self.volumes
            ),
            volume_id=self.volume_id,
            memory=saved,
            metadata=self.metadata,
            history=self.history,
        )

    @classmethod
    def from_manifest(cls, manifest: Manifest, of_stacks: Sequence[StackFile]) -> "Snapshot":
        stacks = dict(zip(manifest.stacks, of_stacks, strict=True))
        memory, saved = None, manifest.memory
        if saved:
            state = zstandard.decompress(saved.vmm_state)
            memory = Memory(saved.platform, stacks[saved.ram], stacks[saved.tools], state)
        return cls(
            id=manifest.id,
            team=manifest.team,
            created_at=manifest.created_at,
            parent=manifest.parent,
            sandbox_id=manifest.sandbox_id,
            guest=manifest.guest,
            disk=stacks[manifest.disk],
            drives=tuple(Drive(drive.mount, stacks[drive.stack]) for drive in manifest.drives),
            volumes=tuple(VolumeView(view.mount, stacks[view.stack]) for view in manifest.volumes),
            volume_id=manifest.volume_id,
            memory=memory,
            metadata=manifest.metadata,
            history=manifest.history,
            working_set=saved.working_set if saved else (),
        )


@dataclass(frozen=True)
class Size:
    """The CPUs and memory that a request asks for. None keeps what the snapshot has."""

    # Its `repr` is part of the keys of the build cache, so keep the names.
    cpus: int | None = None
    memory: int | None = None

    def fits(self, cpus: int, memory: int) -> bool:
        return self.cpus in (None, cpus) and self.memory in (None, memory)

    def usage_after(self, paused: SandboxRecord) -> Usage:
        return Usage.of_sandbox(self.cpus or paused.cpus, self.memory or paused.memory)

    def cold_boot(self, snapshot: Snapshot) -> Snapshot:
        """Return a view of the snapshot that boots from its disks at this size."""
        cpus, memory = self.cpus or snapshot.guest.cpus, self.memory or snapshot.guest.memory
        guest = snapshot.guest.replace(cpus=cpus, memory=memory)
        return replace(snapshot, guest=guest, memory=None, original=snapshot)


SAME_SIZE = Size()
