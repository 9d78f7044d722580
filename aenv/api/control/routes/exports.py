"""What `aenv export` reads: a snapshot's configuration, and its files."""

from typing import Any

from typing_extensions import TypedDict

from aenv.api.control.access import WRITE
from aenv.api.control.downloads import TAR
from aenv.api.control.operations import Routes, Streamed
from aenv.api.control.replies import timestamp
from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.sandbox.usage import ONE_BUILD
from aenv.storage.pins import Pins
from aenv.template.images.settings import image_config_of
from aenv.template.whole_disk import capture_whole_disk, has_whole_disk

routes = Routes()


class SnapshotConfig(TypedDict):
    immutableID: str
    createdAt: str
    diskSizeMB: int
    config: dict[str, Any]


@routes.route("GET", "/snapshots/{reference}/image-config", WRITE, 200)
async def image_config(services: Services, reference: str) -> SnapshotConfig:
    """Give the defaults of a snapshot or a template, as an OCI image's `config`.

    They hold the values of its variables, so a read-only key is refused.
    """
    resolved = await services.catalog.resolve(reference)
    with Pins() as pins:
        snapshot = await services.catalog.open(resolved.build.snapshot_id, pins)
    return {
        "immutableID": snapshot.id,
        "createdAt": timestamp(snapshot.created_at),
        "diskSizeMB": snapshot.disk.size // MIB,
        "config": image_config_of(snapshot.guest).to_json(),
    }


@routes.route("GET", "/exports/{reference}", WRITE, 200, media_types=[TAR])
async def send_files(services: Services, reference: str, reply: Streamed[None]) -> None:
    """Download the root disk of a snapshot or a template as a tar archive."""
    download = reply.open(TAR)
    with Pins() as pins:
        build = (await services.catalog.resolve(reference)).build
        snapshot = await services.catalog.open(build.snapshot_id, pins)
        async with services.booter.claim_quota(ONE_BUILD):  # It takes a build's machine.
            if not has_whole_disk(snapshot, build):
                snapshot = await capture_whole_disk(services.booter, snapshot, pins)
            await services.build_machines.archive(snapshot.disk, download.write)
        await download.finish()
