"""Routes that say how the files of a sandbox or a snapshot differ from an earlier snapshot's."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from aenv.api.control.access import READ, WRITE, Access
from aenv.api.control.downloads import TAR
from aenv.api.control.operations import Query, Repeatable, Routes, Streamed
from aenv.api.control.services import Services
from aenv.errors import InvalidRequest, NotFound
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import MAX_ANCESTORS
from aenv.storage.diff.options import Format, Options
from aenv.storage.manifests import Manifests
from aenv.storage.pins import Pins
from aenv.storage.records import VolumeMount
from aenv.template.whole_disk import capture_checked

MAX_FILTERS = 256
MEDIA_TYPES = {"json": "application/json", "patch": "text/x-diff", "tar": TAR}

routes = Routes()


def _normalized(path: str) -> str:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if not path.startswith("/") or ".." in names or "\0" in path:
        raise ValueError("a path must be absolute, without `..` or NUL")
    return "".join(f"/{name}" for name in names)


GuestPath = Annotated[str, AfterValidator(_normalized)]


class DiffQuery(Query):
    since: str | None = Field(
        None, min_length=1, description="A snapshot or template. By default, what it began as."
    )
    path: Annotated[list[GuestPath], Repeatable] = Field(
        [], max_length=MAX_FILTERS, description="Only these paths, and what is under them."
    )
    exclude: Annotated[list[GuestPath], Repeatable] = Field(
        [], max_length=MAX_FILTERS, description="Not these paths, nor what is under them."
    )
    root: GuestPath = Field(
        "/", validate_default=True, description="Like `path`. A patch's paths are relative to it."
    )
    format: Format = "json"

    @property
    def access(self) -> Access:
        return READ if self.format == "json" else WRITE  # The others give the content of files.

    def options(self, mounts: Iterable[VolumeMount]) -> Options:
        paths, excluded = (tuple(map(str.encode, x)) for x in (self.path, self.exclude))
        points = (PurePosixPath(mount.path) for mount in mounts)
        folders = tuple(str(x).encode() for point in points for x in (point, *point.parents))
        return Options(self.format, self.root.encode(), paths, excluded, folders)


class FileChange(TypedDict):
    path: str
    pathBase64: NotRequired[str]
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink", "fifo", "socket", "device"]
    size: int
    mode: int
    uid: int
    gid: int
    target: NotRequired[str]
    targetBase64: NotRequired[str]
    fields: NotRequired[list[Literal["content", "type", "mode", "owner", "target", "xattrs"]]]


class Diff(TypedDict):
    since: str
    truncated: bool
    changes: list[FileChange]


@routes.route("GET", "/sandboxes/{sandbox_id}/diff", READ, 200, media_types=MEDIA_TYPES.values())
async def of_sandbox(
    services: Services, sandbox_id: str, query: DiffQuery, reply: Streamed[Diff]
) -> None:
    """List the files that a running or paused sandbox has added, modified and deleted."""
    sandbox = await services.manager.find(sandbox_id)
    with Pins() as pins:
        old = await _open_base(services, query.since, sandbox.record.parent_snapshot_id, pins)
        new = await capture_checked(sandbox, pins)
        await _send(services, old, new, query.options(sandbox.record.settings.volumes), reply)


@routes.route("GET", "/snapshots/{reference}/diff", READ, 200, media_types=MEDIA_TYPES.values())
async def of_snapshot(
    services: Services, reference: str, query: DiffQuery, reply: Streamed[Diff]
) -> None:
    """List the files that were added, modified and deleted on the way to a snapshot."""
    build = (await services.catalog.resolve(reference)).build
    if query.since is None and build.sandbox_id is None:
        raise InvalidRequest("this is a template and no sandbox's snapshot, so it needs `since`")
    with Pins() as pins:
        new = await services.catalog.open(build.snapshot_id, pins)
        origin_id = None if query.since else await _find_origin(services, new)
        old = await _open_base(services, query.since, origin_id, pins)
        await _send(services, old, new, query.options(x.mount for x in new.volumes), reply)


async def _send(
    services: Services, old: Snapshot, new: Snapshot, options: Options, reply: Streamed[Diff]
) -> None:
    compare = partial(services.differ.compare, services.team, old, new, options)
    await reply.open(MEDIA_TYPES[options.format]).relay(compare)


async def _open_base(
    services: Services, since: str | None, origin_id: str | None, pins: Pins
) -> Snapshot:
    if since is not None and since != origin_id:  # That may be a public template's.
        build = (await services.catalog.resolve(since)).build
        return await services.catalog.open(build.snapshot_id, pins)
    if origin_id is not None:
        with suppress(NotFound):
            return await services.catalog.open(origin_id, pins)
    raise NotFound("the snapshot that its sandbox began as is gone; name another with `since`")


async def _find_origin(services: Services, snapshot: Snapshot) -> str | None:
    """Find the snapshot that a snapshot's sandbox began as."""
    assert snapshot.sandbox_id is not None
    with suppress(NotFound):
        return (await services.migrator.record_of(snapshot.sandbox_id)).parent_snapshot_id
    manifests, ancestor = Manifests(services.store), snapshot.parent
    for _ in range(MAX_ANCESTORS):  # The sandbox has ended.
        if ancestor is None or (row := await manifests.get(ancestor)) is None:
            break
        if row.record.sandbox_id != snapshot.sandbox_id:
            return ancestor
        ancestor = row.record.parent
    return None
