"""Routes that receive build archives and image blobs."""

import re
import tempfile
from collections.abc import AsyncIterator
from typing import IO

import trio
from pydantic import Field

from aenv.api.auth import ARCHIVE_PREFIX
from aenv.api.control.access import LINK, WRITE
from aenv.api.control.operations import Headers, Query, Routes
from aenv.api.control.services import Services
from aenv.api.control.uploads import BYTES, Upload
from aenv.errors import Busy, InvalidRequest, TooLarge, Unavailable
from aenv.image_names import DIGEST
from aenv.sandbox.disk_pressure import DiskPressure
from aenv.template.builds.uploads import MAX_UPLOAD_SIZE
from aenv.template.images.formats import Descriptor

routes = Routes()


class UploadLinkQuery(Query):
    team: str | None = None
    expires: str
    signature: str


class BlobHeaders(Headers):
    length: str = Field("", alias="content-length")
    encoding: str = Field("", alias="transfer-encoding")


@routes.route("PUT", ARCHIVE_PREFIX + "{digest}", LINK, 200, accepts=[BYTES])
async def receive_archive(
    services: Services, digest: str, query: UploadLinkQuery, upload: Upload
) -> dict[str, str]:
    """Upload the files of a COPY step, at the URL that was given for them."""
    _check_size(upload.announced_size)
    if not (slots := services.archive_uploads).available_tokens:
        raise Busy(f"the node is already receiving {slots.total_tokens} uploads")
    async with slots:
        try:
            # Spooled to a file, so that a slow client holds none of the store's threads.
            with tempfile.TemporaryFile(dir=services.config.home) as file:
                await _receive_into(file, upload, services.manager.host.disk_pressure)
                file.seek(0)
                await services.builder.uploads.put(digest, file)
        except OSError as error:
            raise Unavailable(f"the node cannot hold the upload: {error.strerror}") from None
    return {}


async def _receive_into(file: IO[bytes], upload: Upload, disk: DiskPressure) -> None:
    while chunk := await upload.read():
        _check_size(size := file.tell() + len(chunk))
        disk.require_room_for_upload(size, file.tell())
        await trio.to_thread.run_sync(file.write, chunk)


def _check_size(size: int) -> None:
    if size > MAX_UPLOAD_SIZE:
        raise TooLarge(f"an upload is limited to {MAX_UPLOAD_SIZE} bytes")


@routes.route("PUT", "/images/blobs/{digest}", WRITE, 204, accepts=[BYTES])
async def receive_blob(
    services: Services, digest: str, headers: BlobHeaders, upload: Upload
) -> None:
    """Upload a layer, a configuration or a manifest of an image from the client's own disk."""
    if not re.fullmatch(DIGEST, digest):
        raise InvalidRequest(f"{digest[:100]!r} is not a digest: 'sha256:' and 64 hex digits")
    if not re.fullmatch(r"[0-9]{1,15}", headers.length) or headers.encoding:
        raise InvalidRequest("a blob needs a Content-Length")
    blob = Descriptor(digest=digest, size=int(headers.length))
    disk = services.manager.host.disk_pressure
    await services.images.upload(blob, _chunks(upload, blob.size, disk))


async def _chunks(upload: Upload, size: int, disk: DiskPressure) -> AsyncIterator[bytes]:
    received = 0
    while True:
        disk.require_room_for_upload(size, received)  # Each time, as others take room too.
        if not (chunk := await upload.read()):
            return
        received += len(chunk)
        yield chunk
