"""Makes the diffs of a whole node, so that the rollouts of a group share the work on their base."""

from collections import Counter
from functools import partial
from pathlib import Path

import trio

from aenv.errors import Busy, Conflict, GuestError, NotComparable, TooLarge, Unavailable, VmmError
from aenv.node.diffs.disk_cache import DiskCache, Segment, WholeDisk
from aenv.node.diffs.jobs import Base, DiffJob, IndexJob
from aenv.node.diffs.readers import Readers
from aenv.sandbox.host import Host
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.team_slots import Slots
from aenv.storage.blocks.client import StackFile
from aenv.storage.diff.options import Options
from aenv.storage.pins import Pins
from aenv.tasks import KeyedLock, gather, time_limit
from aenv.template.whole_disk import write_out_memory

MAX_DIFFS_PER_TEAM = 1024  # Under way or waiting.
# These count against no quota and not against max_sandboxes, or the group that fills a node
# could never be scored.
MAX_MACHINES = 8
MACHINE_TIMEOUT = 120.0
MAX_SEGMENTS = 16  # Each search of an index looks in all of them.


class NodeDiffer:
    def __init__(self, host: Host, nursery: trio.Nursery) -> None:
        self._host = host
        self._cache = DiskCache(nursery)
        self._readers = Readers(host.launcher)
        self._machines = Slots(MAX_MACHINES)
        self._opening = KeyedLock[str]()
        self._indexing = KeyedLock[str]()
        self._under_way = Counter[str]()

    async def compare(
        self, team: str, old: Snapshot, new: Snapshot, options: Options, output: Path
    ) -> None:
        if self._under_way[team] >= MAX_DIFFS_PER_TEAM:
            raise Busy(f"the team has {MAX_DIFFS_PER_TEAM} diffs under way on this node")
        self._under_way[team] += 1
        try:
            with Pins() as pins:
                base, disk = await gather(
                    [
                        partial(self._open_base, team, old, pins),
                        partial(self._open, team, new, pins),
                    ]
                )
                described = await _describe(base, disk.stack)
                job = DiffJob(str(disk.stack.path), described, str(output), old.id, options)
                await self._read(team, job, base.stack, disk.stack)
        except OSError as error:
            raise Unavailable(f"the host cannot make a diff: {error}") from error
        finally:
            self._under_way -= Counter([team])

    async def _open(self, team: str, snapshot: Snapshot, pins: Pins) -> WholeDisk:
        async with self._opening.hold(snapshot.id):
            if disk := self._cache.get(snapshot.id, pins):
                return disk
            # A template, which is of no sandbox, was written out before its capture.
            if snapshot.memory is None or snapshot.sandbox_id is None:
                return pins.add(WholeDisk(snapshot.team, snapshot.disk))
            stack = await self._write_out(team, snapshot, pins)
            return self._cache.put(snapshot.id, pins.add(WholeDisk(snapshot.team, stack)))

    async def _write_out(self, team: str, snapshot: Snapshot, pins: Pins) -> StackFile:
        if snapshot.memory and (reason := self._host.cannot_restore(snapshot.memory.platform)):
            raise NotComparable(f"cannot restore snapshot {snapshot.id} to read its disk: {reason}")
        async with self._machines.hold(team):
            if shortage := self._host.memory_pressure.shortage():
                raise Busy(shortage)
            try:
                with time_limit(MACHINE_TIMEOUT, Unavailable("it took too long")):
                    return await write_out_memory(self._host, snapshot, pins)
            except (Conflict, GuestError, Unavailable, VmmError) as error:
                kind = Conflict if isinstance(error, Conflict | GuestError) else Unavailable
                raise kind(
                    f"the memory of snapshot {snapshot.id} may hold writes that its disk lacks, "
                    f"and they cannot be saved: {error}"
                ) from error

    async def _open_base(self, team: str, snapshot: Snapshot, pins: Pins) -> WholeDisk:
        async with self._indexing.hold(snapshot.id):
            try:
                disk = await self._open(team, snapshot, pins)
                if not disk.index:
                    await self._build_index(team, disk)
                    self._cache.put(snapshot.id, disk)
            except (Conflict, TooLarge) as error:
                raise NotComparable(f"the base cannot be compared with: {error}") from error
            return disk

    async def _build_index(self, team: str, disk: WholeDisk) -> None:
        with Pins() as pins:
            similar = await self._find_similar(disk, pins)
            base = await _describe(similar, disk.stack) if similar else None
            segment = pins.add(Segment())
            job = IndexJob(str(disk.stack.path), base, segment.descriptor)
            await self._read(team, job, disk.stack, *([similar.stack] if similar else []))
            disk.set_index(*(similar.index if similar else ()), segment)

    async def _find_similar(self, disk: WholeDisk, pins: Pins) -> WholeDisk | None:
        """Find the indexed disk that differs least, such as an ancestor or another group's base."""
        others = [
            pins.add(x) for x in self._cache.indexed(disk.team) if len(x.index) < MAX_SEGMENTS
        ]
        position = await disk.stack.find_nearest([x.stack for x in others]) if others else None
        return None if position is None else others[position]

    async def _read(self, team: str, job: IndexJob | DiffJob, *stacks: StackFile) -> None:
        try:
            await self._readers.run(team, job)
        except Unavailable as error:  # The reader saw no more than EIO.
            for stack in stacks:
                if fault := await stack.fault():
                    raise Unavailable(f"{error}: {fault}") from error
            raise


async def _describe(base: WholeDisk, other: StackFile) -> Base:
    index = tuple(segment.descriptor for segment in base.index)
    return Base(str(base.stack.path), index, await base.stack.differences(other))
