"""Starts from images. Only the first of each kind boots: the others restore what it left."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import trio

from aenv.errors import InvalidRequest, Unauthenticated
from aenv.sandbox.host import Host
from aenv.sandbox.snapshot import Drive, Size, Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import DriveMount, Startup
from aenv.tasks import gather
from aenv.template.boot import Booter, supervise
from aenv.template.guest_commands import run_script
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache


class ImageDisk(NamedTuple):
    image: str
    size: int | None = None


class ImageSpec(NamedTuple):
    root: ImageDisk
    size: Size
    drives: tuple[tuple[DriveMount, ImageDisk], ...] = ()


@dataclass
class _Attempt:
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    waiters: int = 0
    result: Snapshot | Exception = field(init=False)


class ColdStarts:
    def __init__(
        self,
        host: Host,
        images: ImageConverter,
        booter: Booter,
        cache: SnapshotCache,
        tasks: trio.Nursery,
    ) -> None:
        self._host = host
        self._images = images
        self._booter = booter
        self._cache = cache
        self._tasks = tasks
        self._attempts: dict[ImageSpec, _Attempt] = {}

    async def open(self, spec: ImageSpec, pins: Pins) -> Snapshot:
        """Equal wishes share one attempt, which goes on for as long as any of them waits."""
        if (attempt := self._attempts.get(spec)) is None:
            attempt = self._attempts[spec] = _Attempt()
            self._tasks.start_soon(self._run, spec, attempt)
        attempt.waiters += 1
        try:
            await attempt.done.wait()
            if isinstance(attempt.result, Exception):
                raise attempt.result
            return pins.add(attempt.result)
        finally:
            attempt.waiters -= 1
            if not attempt.waiters:
                attempt.scope.cancel()
                self._forget(spec, attempt)

    async def _run(self, spec: ImageSpec, attempt: _Attempt) -> None:
        with attempt.scope, Pins() as pins:
            try:
                attempt.result = await self._prepare(spec, pins)
            except Exception as error:  # It is for those who wait, and must not end the node.
                attempt.result = error
            self._forget(spec, attempt)
            attempt.done.set()
            await trio.sleep_forever()  # Keeps the result pinned until every waiter has it.

    def _forget(self, spec: ImageSpec, attempt: _Attempt) -> None:
        if self._attempts.get(spec) is attempt:
            del self._attempts[spec]

    async def _prepare(self, spec: ImageSpec, pins: Pins) -> Snapshot:
        root, *others = opened = await gather(
            partial(self._images.open, disk.image, pins, disk_size=disk.size)
            for disk in [spec.root, *(disk for _, disk in spec.drives)]
        )
        mounts = [mount for mount, _ in spec.drives]
        drives = tuple(map(Drive, mounts, (snapshot.disk for snapshot in others)))
        cold = replace(spec.size.cold_boot(root), drives=drives)
        made_of = [snapshot.id for snapshot in opened], cold.guest, mounts
        key = f"booted {made_of!r} {self._host.platform!r} {self._host.assets.revision}"
        if known := await self._cache.get(key, pins):
            return known
        try:
            return await self._cache.put(key, await self._boot(cold, pins), pins)
        except Unauthenticated:
            raise InvalidRequest(
                f"image {spec.root.image}: its USER, {root.guest.user!r}, has no account in it"
            ) from None

    async def _boot(self, cold: Snapshot, pins: Pins) -> Snapshot:
        async with self._booter.machine(cold) as machine:
            await supervise(machine, partial(run_script, machine.guest, "adapt-image.sh"))
            return await self._booter.finish(machine, pins, Startup(), None)
