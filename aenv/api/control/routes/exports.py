"""What `aenv export` reads: a snapshot's configuration, and its files."""

from typing import Any
from urllib.parse import unquote

from typing_extensions import TypedDict

from aenv.api.asgi import Receive, Scope, Send
from aenv.api.connection import while_connected
from aenv.api.control.access import WRITE
from aenv.api.control.downloads import Download
from aenv.api.control.operations import Routes
from aenv.api.control.replies import timestamp
from aenv.api.control.services import Services
from aenv.api.exchange import Exchange
from aenv.config import MIB
from aenv.sandbox.usage import ONE_BUILD
from aenv.storage.pins import Pins
from aenv.template.images.settings import image_config_of
from aenv.template.whole_disk import capture_whole_disk, has_whole_disk

FILES_PREFIX = "/exports/"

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


async def send_files(services: Services, scope: Scope, receive: Receive, send: Send) -> None:
    """`GET /exports/{reference}`: the root disk as a tar archive. Quart would buffer it."""
    download = Download(Exchange(scope, receive, send), "application/x-tar")
    with while_connected(scope), Pins() as pins:
        reference = unquote(scope["raw_path"].decode().removeprefix(FILES_PREFIX))
        build = (await services.catalog.resolve(reference)).build
        snapshot = await services.catalog.open(build.snapshot_id, pins)
        async with services.booter.claim_quota(ONE_BUILD):  # It takes a build's machine.
            if not has_whole_disk(snapshot, build):
                snapshot = await capture_whole_disk(services.booter, snapshot, pins)
            await services.build_machines.archive(snapshot.disk, download.write)
        await download.finish()
