"""Opens what a build starts from, on a disk of the size that it asks for."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from aenv.config import MIB
from aenv.errors import InvalidRequest
from aenv.image_names import Login
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import BuildRecord, Startup
from aenv.template.builds.build_store import BuildLog
from aenv.template.builds.services import BuildServices
from aenv.template.whole_disk import capture_whole_disk, has_whole_disk


class Base(NamedTuple):
    snapshot: Snapshot  # Its CPUs and memory are the build's defaults.
    is_template: bool
    startup: Startup | None = None


async def open_template(
    services: BuildServices,
    name: str,
    build: BuildRecord,
    log: BuildLog,
    pins: Pins,
    *,
    without_memory: bool = False,
) -> Base:
    resolved = (await services.catalog.resolve(name)).build
    snapshot = await services.catalog.open(resolved.snapshot_id, pins)
    if (size := build.disk_size or snapshot.disk.size) < snapshot.disk.size:
        raise InvalidRequest(
            f"diskSizeMB is less than the {snapshot.disk.size // MIB} MiB of {name}: "
            "a template's disk can grow, and not shrink"
        )
    if (without_memory or size > snapshot.disk.size) and not has_whole_disk(snapshot, resolved):
        capture = partial(capture_whole_disk, services.booter, snapshot, pins)
        snapshot = await services.cache.get_or_create(f"whole disk {snapshot.id}", capture, pins)
    if size > snapshot.disk.size:
        snapshot = await services.machines.grow(snapshot, size, pins, log.write)
    return Base(snapshot, True, resolved.startup)


async def open_image(
    services: BuildServices,
    name: str | None,
    login: Login | None,
    build: BuildRecord,
    log: BuildLog,
    pins: Pins,
) -> Base:
    """Open an image, whose tag is resolved anew. Without a name, the disk is empty."""
    images, config = services.images, services.config
    if name is None:
        snapshot = await images.open_empty(build.disk_size, pins)
    else:
        sizes = {"disk_size": build.disk_size, "free_space": build.free_space}
        snapshot = await images.open(name, pins, login=login, refresh=True, log=log.output, **sizes)
    guest = snapshot.guest.replace(cpus=config.base_cpus, memory=config.base_memory)
    return Base(replace(snapshot, guest=guest, original=snapshot), False)
