"""Opens what a build starts from, on a disk of the size that it asks for."""

from dataclasses import replace
from typing import NamedTuple

from aenv.config import MIB
from aenv.errors import InvalidRequest
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import BuildRecord, Startup
from aenv.template.builds.build_store import BuildLog
from aenv.template.builds.services import BuildServices
from aenv.template.images.references import Login
from aenv.template.whole_disk import whole_disk


class Base(NamedTuple):
    snapshot: Snapshot  # Its CPUs and memory are the build's defaults.
    is_template: bool
    startup: Startup | None = None


async def open_template(
    services: BuildServices, name: str, build: BuildRecord, log: BuildLog, pins: Pins
) -> Base:
    resolved = (await services.catalog.resolve(name)).build
    snapshot = await services.catalog.open(resolved.snapshot_id, pins)
    if (size := build.disk_size or snapshot.disk.size) < snapshot.disk.size:
        raise InvalidRequest(
            f"diskSizeMB is less than the {snapshot.disk.size // MIB} MiB of {name}: "
            "a template's disk can grow, and not shrink"
        )
    if size > snapshot.disk.size:
        whole = await whole_disk(services.booter, snapshot, resolved, pins)
        snapshot = await services.machines.grow(whole, size, pins, log.write)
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
