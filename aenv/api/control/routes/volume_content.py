"""Routes of the files in a volume. A guest does the work, so the host never mounts one."""

from typing import Annotated

from pydantic import Field

from aenv.api.auth import CONTENT_PREFIX
from aenv.api.control.access import READ, WRITE
from aenv.api.control.downloads import TAR
from aenv.api.control.operations import Body, Query, Routes, Streamed
from aenv.api.control.services import Services
from aenv.api.control.uploads import BYTES, Upload
from aenv.api.control.volume_content.entries import VolumeEntry, entry_of, send_listing
from aenv.api.control.volume_content.opening import reading, writing
from aenv.api.control.volume_content.packing import pack
from aenv.api.control.volume_content.paths import volume_path
from aenv.api.control.volume_content.tar_reader import TarReader
from aenv.api.control.volume_content.unpacking import Unpacked, Unpacker
from aenv.errors import Conflict, InvalidRequest
from aenv.storage.records import VolumeRecord
from aenv.vm.guest.descriptions import MAX_ID, Attributes
from aenv.vm.guest.volume_files import DEFAULT_OWNER

FILE, DIRECTORY, PATH, ARCHIVE = (
    f"{CONTENT_PREFIX}{{volume}}/{kind}" for kind in ("file", "dir", "path", "archive")
)
JSON = "application/json"

Id = Annotated[int, Field(ge=0, le=MAX_ID)]
Mode = Annotated[int, Field(ge=0, le=0o7777)]

routes = Routes()


class AtPath(Query):
    path: str


class Listing(AtPath):
    depth: int = Field(1, ge=1)


class Owned(AtPath):
    uid: Id | None = None
    gid: Id | None = None


class NewEntry(Owned):
    mode: Mode | None = None
    force: bool | None = None

    @property
    def attributes(self) -> Attributes:
        return Attributes(self.uid, self.gid, self.mode)


class NewAttributes(Body):
    uid: Id | None = None
    gid: Id | None = None
    mode: Mode | None = None


@routes.route("GET", PATH, READ, 200)
async def describe(services: Services, volume: VolumeRecord, query: AtPath) -> VolumeEntry:
    """Describe a file, a directory or a link."""
    path = volume_path(query.path)
    async with reading(services, volume) as files:
        return entry_of(path, await files.describe(path))


@routes.route("GET", DIRECTORY, READ, 200, media_types=[JSON])
async def list_directory(
    services: Services,
    volume: VolumeRecord,
    query: Listing,
    reply: Streamed[list[VolumeEntry]],
) -> None:
    """List what is in a directory, down to `depth` levels."""
    path = volume_path(query.path)
    async with reading(services, volume) as files:
        turn = services.long_listings.hold(services.team)
        await send_listing(files, path, query.depth, turn, reply.open(JSON))


@routes.route("GET", FILE, WRITE, 200, 206, media_types=[BYTES])
async def read_file(
    services: Services, volume: VolumeRecord, query: AtPath, reply: Streamed[None]
) -> None:
    """Download a file, or one range of it."""
    path = volume_path(query.path)
    async with reading(services, volume) as files:
        file, download = await files.read_file(path), reply.open(BYTES)
        if span := download.choose_range(file.size):
            await file.start(span.start, unread := len(span))
            while chunk := await file.read():
                unread -= len(chunk)
                await download.write(chunk)
            if unread:
                raise Conflict(f"path {path!r} shrank while it was being read")
        await download.finish()


@routes.route("GET", ARCHIVE, WRITE, 200, media_types=[TAR])
async def read_archive(
    services: Services, volume: VolumeRecord, query: AtPath, reply: Streamed[None]
) -> None:
    """Download what is in a directory as a tar archive."""
    path = volume_path(query.path)
    async with reading(services, volume) as files:
        await pack(files, path, reply.open(TAR))


@routes.route("PUT", FILE, WRITE, 201, accepts=[BYTES])
async def write_file(
    services: Services, volume: VolumeRecord, query: NewEntry, upload: Upload
) -> VolumeEntry:
    """Upload a file, and make its directories. It replaces another unless `force` is false."""
    path = volume_path(query.path)
    if query.path.endswith("/"):
        raise InvalidRequest(f"path {query.path!r} ends in '/', so it cannot be a file")
    async with writing(services, volume) as (files, room):
        room.require(upload.announced_size)

        async def read() -> bytes:
            room.take(len(chunk := await upload.read()))
            return chunk

        await files.write_file(path, query.attributes, read, replace=query.force is not False)
        return entry_of(path, await files.describe(path))


@routes.route("PUT", ARCHIVE, WRITE, 201, accepts=[TAR, BYTES])
async def write_archive(
    services: Services, volume: VolumeRecord, query: Owned, upload: Upload
) -> Unpacked:
    """Unpack a tar archive into a directory, as one version."""
    path, owner = volume_path(query.path), Attributes(query.uid, query.gid).over(DEFAULT_OWNER)
    async with writing(services, volume) as (files, room), files.writer() as writer:
        return await Unpacker(writer, path, owner, room.take).unpack(TarReader(upload.read))


@routes.route("POST", DIRECTORY, WRITE, 201)
async def make_directory(services: Services, volume: VolumeRecord, query: NewEntry) -> VolumeEntry:
    """Make a directory. With `force`, its parents are made too, and it may exist already."""
    path = volume_path(query.path)
    async with writing(services, volume) as (files, _):
        await files.make_directory(path, query.attributes, force=bool(query.force))
        return entry_of(path, await files.describe(path, follow=True))


@routes.route("PATCH", PATH, WRITE, 200)
async def set_attributes(
    services: Services, volume: VolumeRecord, query: AtPath, body: NewAttributes
) -> VolumeEntry:
    """Change the owner or the mode of a file or a directory."""
    path = volume_path(query.path)
    async with writing(services, volume) as (files, _):
        await files.set_attributes(path, Attributes(body.uid, body.gid, body.mode))
        return entry_of(path, await files.describe(path, follow=True))


@routes.route("DELETE", PATH, WRITE, 204)
async def remove(services: Services, volume: VolumeRecord, query: AtPath) -> None:
    """Remove a file, a link, or a directory with all that is in it."""
    path = volume_path(query.path)
    async with writing(services, volume) as (files, _):
        await files.remove(path)
