"""Cold starts from images. The first start of a spec boots; later ones restore its snapshot."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import trio

from aenv.errors import InvalidRequest, Unauthenticated
from aenv.image_config import ImageConfig
from aenv.sandbox.egress import EgressServices
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec
from aenv.sandbox.snapshot import Drive, Size, Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import DriveMount, NetworkSettings, Startup
from aenv.tasks import gather
from aenv.teams import TeamScoped
from aenv.template.boot import TemplateBooter, supervise
from aenv.template.guest_commands import run_script
from aenv.template.images.converter import ImageConverter
from aenv.template.images.settings import image_config_of
from aenv.template.snapshot_cache import SnapshotCache


class ImageDisk(NamedTuple):
    image: str
    size: int | None = None


class Entrypoint(NamedTuple):
    """Asks for the image's own command. It starts before the snapshot, so it takes these now."""

    env: tuple[tuple[str, str], ...]
    network: NetworkSettings
    ready: str | None


class ImageSpec(NamedTuple):
    root: ImageDisk
    size: Size
    drives: tuple[tuple[DriveMount, ImageDisk], ...] = ()
    entrypoint: Entrypoint | None = None
    systemd: bool = False


@dataclass
class _Attempt:
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)
    waiters: int = 0
    result: Snapshot | Exception = field(init=False)


class ColdStarts(TeamScoped):
    def __init__(
        self,
        host: Host,
        images: ImageConverter,
        booter: TemplateBooter,
        cache: SnapshotCache,
        egress: EgressServices,
        nursery: trio.Nursery,
    ) -> None:
        self._host = host
        self._images = images
        self._booter = booter
        self._cache = cache
        self._egress = egress
        self._nursery = nursery
        self._attempts: dict[str, _Attempt] = {}

    async def open(self, spec: ImageSpec, pins: Pins) -> Snapshot:
        """Return a booted snapshot. Equal specs share one attempt, which runs while any waits."""
        if (attempt := self._attempts.get(key := self._key(spec))) is None:
            attempt = self._attempts[key] = _Attempt()
            self._nursery.start_soon(self._run, spec, attempt)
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
                self._unregister(spec, attempt)

    async def _run(self, spec: ImageSpec, attempt: _Attempt) -> None:
        with attempt.scope, Pins() as pins:
            try:
                attempt.result = await self._prepare(spec, pins)
            except Exception as error:  # The waiters raise it. It must not stop the node.
                attempt.result = error
            self._unregister(spec, attempt)
            attempt.done.set()
            await trio.sleep_forever()  # Keeps the result pinned until every waiter has it.

    def _unregister(self, spec: ImageSpec, attempt: _Attempt) -> None:
        if self._attempts.get(key := self._key(spec)) is attempt:
            del self._attempts[key]

    def _key(self, spec: ImageSpec) -> str:
        return repr((self.team, spec))

    async def _prepare(self, spec: ImageSpec, pins: Pins) -> Snapshot:
        root, *others = opened = await gather(
            partial(self._images.open, disk.image, pins, disk_size=disk.size)
            for disk in [spec.root, *(disk for _, disk in spec.drives)]
        )
        mounts = [mount for mount, _ in spec.drives]
        drives = tuple(map(Drive, mounts, (snapshot.disk for snapshot in others)))
        cold = replace(spec.size.cold_boot(root), drives=drives)
        image = image_config_of(root.guest) if spec.entrypoint else ImageConfig()
        if spec.entrypoint and not image.argv:
            raise InvalidRequest(f"image {spec.root.image}: it has no ENTRYPOINT and no CMD to run")
        cold.guest = cold.guest.replace(systemd=spec.systemd or image.starts_systemd)
        inputs: tuple[object, ...] = [snapshot.id for snapshot in opened], cold.guest, mounts
        if spec.entrypoint or spec.systemd:
            inputs += spec.entrypoint, spec.systemd
        key = f"booted {inputs!r} {self._host.platform!r} {self._host.assets.revision}"
        if cached := await self._cache.get(key, pins):
            return cached
        try:
            return await self._cache.put(key, await self._boot(cold, image, spec, pins), pins)
        except Unauthenticated:
            raise InvalidRequest(
                f"image {spec.root.image}: its USER, {root.guest.user!r}, has no account in it"
            ) from None

    async def _boot(
        self, cold: Snapshot, image: ImageConfig, spec: ImageSpec, pins: Pins
    ) -> Snapshot:
        launch, startup, guest = LaunchSpec(), Startup(), cold.guest
        if wanted := spec.entrypoint:
            launch = LaunchSpec(
                env=dict(wanted.env), network=wanted.network, egress_services=self._egress
            )
            commands = {
                "command": image.start_command,
                "ready": wanted.ready or image.health_command,
            }
            startup = Startup(user=guest.user, workdir=guest.workdir or "/", **commands)
        booter = self._booter
        async with booter.claim_quota(cold.usage), booter.open_machine(cold, launch) as machine:
            await supervise(machine, partial(run_script, machine.guest, "adapt-image.sh"))
            return await booter.finalize(machine, pins, startup, None)
