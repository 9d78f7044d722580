"""Uploads of build archives and image blobs. They use raw ASGI, since Quart buffers a body."""

import re
import tempfile
from collections.abc import AsyncIterator
from typing import IO

import trio

from aenv.api.asgi import Receive, Scope, Send, header, send_json
from aenv.api.connection import while_connected
from aenv.api.control.services import Services
from aenv.api.exchange import Exchange
from aenv.errors import AenvError, Busy, InvalidRequest, TooLarge, Unavailable
from aenv.image_names import DIGEST
from aenv.sandbox.disk_pressure import DiskPressure
from aenv.tasks import time_limit
from aenv.template.builds.uploads import MAX_UPLOAD_SIZE
from aenv.template.images.formats import Descriptor

ARCHIVE_PREFIX, BLOB_PREFIX = "/uploads/", "/images/blobs/"
STALL_TIMEOUT = 120.0
DISCARD_TIMEOUT = 5.0
MAX_CONCURRENT_ARCHIVES = 256


async def receive_archive(
    slots: trio.CapacityLimiter, services: Services, scope: Scope, receive: Receive, send: Send
) -> None:
    """`PUT /uploads/{digest}`: the files of a COPY step, at a signed URL."""
    digest = scope["path"].removeprefix(ARCHIVE_PREFIX)
    _check_size(int(header(scope, "content-length") or 0))
    if not slots.available_tokens:
        raise Busy(f"the node is already receiving {MAX_CONCURRENT_ARCHIVES} uploads")
    async with slots:
        try:
            # Spooled to a file, so that a slow client holds none of the store's threads.
            with tempfile.TemporaryFile(dir=services.config.home) as file:
                await _receive_into(file, receive, services.manager.host.disk_pressure)
                file.seek(0)
                await services.builder.uploads.put(digest, file)
        except OSError as error:
            raise Unavailable(f"the node cannot hold the upload: {error.strerror}") from None
    await send_json(send, 200, {})


async def _receive_into(file: IO[bytes], receive: Receive, disk: DiskPressure) -> None:
    while True:
        with time_limit(STALL_TIMEOUT, InvalidRequest("the upload has stalled")):
            message = await receive()
        if message["type"] != "http.request":
            raise InvalidRequest("the upload was cut short")
        _check_size(file.tell() + len(body := message.get("body", b"")))
        disk.require_room_for_upload(file.tell() + len(body), file.tell())
        await trio.to_thread.run_sync(file.write, body)
        if not message.get("more_body"):
            return


def _check_size(size: int) -> None:
    if size > MAX_UPLOAD_SIZE:
        raise TooLarge(f"an upload is limited to {MAX_UPLOAD_SIZE} bytes")


async def receive_blob(services: Services, scope: Scope, receive: Receive, send: Send) -> None:
    """`PUT /images/blobs/{digest}`: a part of an image from the client's own disk."""
    exchange = Exchange(scope, receive, send)
    with while_connected(scope):
        try:
            blob, disk = _descriptor(exchange), services.manager.host.disk_pressure
            await services.images.upload(blob, _chunks(exchange, blob.size, disk))
        except AenvError:
            await exchange.discard_body(DISCARD_TIMEOUT)
            raise
        await exchange.start(204)
        await exchange.finish()


def _descriptor(exchange: Exchange) -> Descriptor:
    digest = exchange.scope["path"].removeprefix(BLOB_PREFIX)
    length = exchange.header("content-length")
    if not re.fullmatch(DIGEST, digest):
        raise InvalidRequest(f"{digest[:100]!r} is not a digest: 'sha256:' and 64 hex digits")
    if not re.fullmatch(r"[0-9]{1,15}", length) or exchange.header("transfer-encoding"):
        raise InvalidRequest("a blob needs a Content-Length")
    return Descriptor(digest=digest, size=int(length))


async def _chunks(exchange: Exchange, size: int, disk: DiskPressure) -> AsyncIterator[bytes]:
    received = 0
    while True:
        disk.require_room_for_upload(size, received)  # Each time, as others take room too.
        with time_limit(STALL_TIMEOUT, InvalidRequest("the upload has stalled")):
            chunk = await exchange.read()
        if not chunk:
            return
        received += len(chunk)
        yield chunk
