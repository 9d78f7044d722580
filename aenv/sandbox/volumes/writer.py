"""Holds the volumes that one sandbox may write, and commits what it has written."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from aenv.errors import AenvError, NotFound, SandboxEnded, Unavailable
from aenv.sandbox.capturer import Capturer
from aenv.sandbox.event_log import EventLog
from aenv.sandbox.machine import Machine
from aenv.sandbox.protocols import OwnershipLost
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.state import SandboxState
from aenv.sandbox.volumes.shared_commits import SharedCommits
from aenv.sandbox.volumes.store import HoldLost, VolumeStore
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pins
from aenv.storage.records import VolumeMount, VolumeRecord
from aenv.tasks import gather, time_limit

COMMIT_TIMEOUT = 3600.0
RELEASE_TIMEOUT = 5.0


class VolumeWriter:
    """Its methods run as parts of the sandbox's commands, so its commits are in order.

    No machine means that the sandbox is paused.
    """

    def __init__(
        self, volumes: VolumeStore, state: SandboxState, capturer: Capturer, events: EventLog
    ) -> None:
        self._volumes = volumes.of(state.record.settings.team)
        self._state = state
        self._capturer = capturer
        self._events = events
        self._sandbox_id = state.record.id
        self.slots = [slot for slot, mount in enumerate(self._mounts) if mount.mode == "rw"]
        self._shared = {slot: SharedCommits() for slot in self.slots}

    def slot_of(self, volume_id: str) -> int:
        return next(slot for slot in self.slots if self._mounts[slot].volume_id == volume_id)

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """Take the volumes for a start, and give them back if that fails."""
        try:
            if self.slots:
                await self._hold()
            yield
        except BaseException:
            with trio.CancelScope(shield=True):
                await self.release()
            raise

    async def _hold(self) -> None:
        mounts = list(self._mounts)
        # In one order, so that of two sandboxes which want the same volumes one gets them all.
        for slot in sorted(self.slots, key=lambda slot: mounts[slot].volume_id):
            newest = (await self._volumes.hold(mounts[slot].volume_id, self._sandbox_id)).newest
            mounts[slot] = mounts[slot].replace(
                version=newest.number, snapshot_id=newest.snapshot_id
            )
        settings = self._state.record.settings.replace(volumes=tuple(mounts))
        self._state.record = self._state.record.replace(settings=settings)

    async def release(self) -> None:
        """If this fails, the next writer finds that the sandbox has ended, and does it."""

        async def release(slot: int) -> None:
            with trio.move_on_after(RELEASE_TIMEOUT), suppress(AenvError):
                await self._volumes.release(self._mounts[slot].volume_id, self._sandbox_id)

        if self.slots:
            await gather(partial(release, slot) for slot in self.slots)

    async def commit_one(self, machine: Machine | None, slot: int, until: float) -> VolumeRecord:
        """Commit what was written until that time. Calls that have queued share one attempt."""
        if machine is None:
            return await self._commit_paused(slot)
        if not self._shared[slot].is_needed(until):
            return await self._volumes.find(self._mounts[slot].volume_id)
        with self._shared[slot].attempt(), Pins() as pins:
            (view,) = await machine.seal_volumes(pins, [slot], force=False)
            return await self._commit(slot, view.stack)

    async def commit_all(self, machine: Machine | None) -> None:
        """Commit every volume, whatever the guest does."""
        if machine is None or not self.slots:
            return await self._for_each(self._commit_paused)
        with Pins() as pins:
            views = await machine.seal_volumes(pins, self.slots, force=True)
            stacks = {slot: view.stack for slot, view in zip(self.slots, views, strict=True)}
            return await self._for_each(lambda slot: self._commit_if_changed(slot, stacks[slot]))

    async def commit_at_end(self, machine: Machine | None, *, may_wait: bool) -> None:
        """With `may_wait`, an outage is raised, so that the sandbox stays with what it wrote."""
        try:
            await self.commit_all(machine)
        except AenvError as error:
            if self._state.lost:
                raise
            if may_wait and isinstance(error, Unavailable):
                advice = (
                    "try again, or kill it with `discardWrites=true` (`aenv rm --discard-writes`)"
                )
                raise Unavailable(f"{error}; {advice}") from error
            self._events.add(f"leaves its volumes as last committed, because {error}", "error")

    async def commit_captured(self, snapshot: Snapshot) -> None:
        """Commit every volume as it is in a capture that has just been taken."""

        async def commit(slot: int) -> None:
            await self._commit_if_changed(slot, snapshot.volumes[slot].stack, snapshot.id)

        await self._for_each(commit)

    async def _commit_paused(self, slot: int) -> VolumeRecord:
        """Commit a volume as it is in the pause's snapshot, unless the pause has done that."""
        volume = await self._volumes.find(self._mounts[slot].volume_id)
        if volume.newest.capture_id == self._capturer.pause_id:
            return volume
        # Another node may have resumed it. If that commits after this read, `after` refuses ours.
        await self._state.confirm()
        if self._state.lost:
            raise self._state.gone_error()
        with Pins() as pins:
            snapshot = await self._capturer.open_pause(pins)
            stack = snapshot.volumes[slot].stack
            return await self._commit_if_changed(slot, stack, snapshot.id, volume)

    async def _commit_if_changed(
        self,
        slot: int,
        stack: StackFile,
        capture_id: str | None = None,
        after: VolumeRecord | None = None,
    ) -> VolumeRecord:
        """Add no version that would only push an older one out."""
        volume = after or await self._volumes.find(self._mounts[slot].volume_id)
        if not await self._volumes.is_unchanged(volume.newest, stack):
            return await self._commit(
                slot, stack, after.newest.number if after else None, capture_id
            )
        return await self._volumes.match_capture(volume, capture_id) if capture_id else volume

    @property
    def _mounts(self) -> tuple[VolumeMount, ...]:
        return self._state.record.settings.volumes

    async def _commit(
        self, slot: int, stack: StackFile, after: int | None = None, capture_id: str | None = None
    ) -> VolumeRecord:
        mount = self._mounts[slot]
        version = self._volumes.new_version(mount.volume_id, stack)
        too_slow = Unavailable(f"the store took over {COMMIT_TIMEOUT:.0f} s for a volume's commit")
        with time_limit(COMMIT_TIMEOUT, too_slow):
            volume = await self._volumes.commit(
                version, holder=self._sandbox_id, after=after, capture_id=capture_id
            )
        self._events.add(f"committed volume {mount.name!r} as version {volume.newest.number}")
        return volume

    async def _for_each(self, commit: Callable[[int], Awaitable[object]]) -> None:
        """Commit each volume, but for those that are no longer this sandbox's to commit."""
        for slot in self.slots:
            name = self._mounts[slot].name
            try:
                await commit(slot)
            except (SandboxEnded, OwnershipLost):
                raise
            except Unavailable as error:
                raise Unavailable(f"cannot commit volume {name!r}: {error}") from error
            except (NotFound, HoldLost) as error:
                reason = "it was deleted" if isinstance(error, NotFound) else error
                self._events.warn(f"cannot commit volume {name!r}: {reason}")
