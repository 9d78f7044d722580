"""Images that a client has uploaded from its own disk to the store, blob by blob."""

import hashlib
import io
import os
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial

import trio

from aenv.config import MIB, Config
from aenv.errors import InvalidRequest, NotFound, TooLarge, Unavailable
from aenv.storage.stores.base import Store
from aenv.tasks import first_error
from aenv.teams import TeamScoped
from aenv.template.images.formats import (
    MAX_DOCUMENT_SIZE,
    Descriptor,
    Image,
    Manifest,
)

CHUNK_SIZE = 4 * MIB


class Blobs(TeamScoped):
    """The store, as far as it holds the blobs that one team has uploaded."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def put(self, digest: str, chunks: Iterable[bytes]) -> None:
        await self._store.put(self._key(digest), chunks)

    async def read(self, digest: str, offset: int, length: int) -> bytes:
        if (content := await self._store.get_range(self._key(digest), offset, length)) is None:
            raise NotFound(f"blob {digest} was not uploaded, or has expired; run `aenv pull` again")
        return content

    def _key(self, digest: str) -> str:
        return f"uploads/{self.own_name(digest.replace(':', '-'))}"


async def store_blob(
    blobs: Blobs, config: Config, blob: Descriptor, chunks: AsyncIterable[bytes]
) -> None:
    """Verify and store a blob. It is spooled, so that a slow client holds no store thread."""
    if blob.size > config.max_image_size:
        raise TooLarge(f"the blob is over {config.max_image_size // MIB} MiB (see max_image_size)")
    digest, pending = hashlib.sha256(), bytearray()
    try:
        with tempfile.TemporaryFile(dir=config.home) as spool:

            def flush() -> None:
                digest.update(pending)
                spool.write(pending)
                pending.clear()

            async for chunk in chunks:
                pending.extend(chunk)
                if len(pending) >= CHUNK_SIZE:
                    await trio.to_thread.run_sync(flush)
            await trio.to_thread.run_sync(flush)
            if (found := f"sha256:{digest.hexdigest()}") != blob.digest:
                raise InvalidRequest(f"blob {blob.digest} is damaged: its digest is {found}")
            spool.seek(0)
            await blobs.put(blob.digest, iter(partial(spool.read, CHUNK_SIZE), b""))
    except OSError as error:
        raise Unavailable(f"cannot receive the blob: {error.strerror}") from error


class UploadedImage:
    def __init__(self, blobs: Blobs, manifest_digest: str) -> None:
        self._read = blobs.read
        self._manifest_digest = manifest_digest

    async def describe(self) -> Image:
        content = await self._read(self._manifest_digest, 0, MAX_DOCUMENT_SIZE + 1)
        blob = Manifest.parse(content, "manifest").config
        configuration = await self._read(blob.digest, 0, MAX_DOCUMENT_SIZE + 1)
        return Image.parse(self._manifest_digest, content, configuration)

    @asynccontextmanager
    async def stream(self, blob: Descriptor) -> AsyncIterator[int]:
        reading, writing = os.pipe()
        with io.FileIO(reading), first_error():
            async with trio.lowlevel.FdStream(writing) as pipe, trio.open_nursery() as nursery:
                nursery.start_soon(self._feed, blob.digest, pipe)
                yield reading
                nursery.cancel_scope.cancel()

    async def _feed(self, digest: str, pipe: trio.lowlevel.FdStream) -> None:
        offset = 0
        while chunk := await self._read(digest, offset, CHUNK_SIZE):
            await pipe.send_all(chunk)
            offset += len(chunk)
        await pipe.aclose()
