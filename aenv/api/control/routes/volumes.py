"""Routes of volumes and their versions."""

import re
from functools import partial
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator
from typing_extensions import TypedDict

from aenv.api.control.access import READ, WRITE
from aenv.api.control.operations import Body, Routes
from aenv.api.control.replies import timestamp
from aenv.api.control.requests import ImageName
from aenv.api.control.services import Services
from aenv.api.credentials import Caller
from aenv.config import MAX_VOLUME_SIZE, MIB, MIN_VOLUME_SIZE
from aenv.storage import volumes
from aenv.storage.pins import Pins
from aenv.storage.records import VolumeRecord, VolumeVersion
from aenv.storage.table import MAX_CONCURRENT_READS
from aenv.tasks import gather

routes = Routes()

SizeInMib = Annotated[int, Field(ge=MIN_VOLUME_SIZE // MIB, le=MAX_VOLUME_SIZE // MIB)]


def _check_name(name: str) -> str:
    if not re.fullmatch(volumes.NAME, name):
        raise ValueError("use 1 to 128 letters, digits, '-' and '_'")
    return name


class NewVolume(Body):
    name: Annotated[str, AfterValidator(_check_name)]
    sizeMB: SizeInMib | None = Field(None, description="By default, the node's `volume_size`.")
    image: ImageName | None = Field(None, description="Begin with the files of this image.")
    source: str | None = Field(
        None,
        pattern=f"^{volumes.NAME}(@{volumes.VERSION_NAME})?$",
        description="Begin as a clone of `VOLUME` or `VOLUME@VERSION`.",
    )

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.source and (self.image or self.sizeMB):
            raise ValueError("a clone has the content and the size of its source")
        return self


class Growth(Body):
    sizeMB: SizeInMib


class NewVersion(Body):
    name: str | None = None


class VersionName(Body):
    name: str | None = Field(description="Null removes it.")


class VolumeInfo(TypedDict):
    volumeID: str
    name: str
    sizeMB: int
    storedBytes: int
    version: int
    holderID: str | None
    createdAt: str
    updatedAt: str


class VolumeDetail(VolumeInfo):
    token: str
    domain: str


class VersionInfo(TypedDict):
    version: int
    name: str | None
    createdAt: str
    sizeMB: int
    sandboxID: str | None


@routes.route("POST", "/volumes", WRITE, 201)
async def create(services: Services, caller: Caller, body: NewVolume) -> VolumeDetail:
    """Make a volume: empty, from an image, or as a clone."""
    await services.volumes.require_free_name(body.name)
    if body.source:
        reference, _, wanted = body.source.partition("@")
        version = volumes.find_version(await services.volumes.find(reference), wanted or None)
        return await _detail(services, caller, await services.volumes.clone(body.name, version))
    await services.volume_access.require_room()
    disks, size = services.volume_disks, body.sizeMB and body.sizeMB * MIB
    with Pins() as pins:
        if body.image:
            disk = (await disks.from_image(body.image, size, pins)).disk
            await services.volume_access.require_room(sum((await disk.layer_sizes()).values()))
        else:
            disk = (await disks.blank(size or services.config.volume_size, pins)).disk
        return await _detail(services, caller, await services.volumes.create(body.name, disk))


@routes.route("GET", "/volumes", READ, 200)
async def search(services: Services) -> list[VolumeInfo]:
    """List the team's volumes, by name."""
    found = sorted(await services.volumes.read_all(), key=lambda volume: volume.name)
    return await gather(
        (partial(_describe, services, x) for x in found), limit=MAX_CONCURRENT_READS
    )


@routes.route("GET", "/volumes/{volume}", READ, 200)
async def get(services: Services, caller: Caller, volume: str) -> VolumeDetail:
    """Describe a volume, by its id or its name."""
    return await _detail(services, caller, await services.volumes.find(volume))


@routes.route("PATCH", "/volumes/{volume}", WRITE, 200)
async def grow(services: Services, caller: Caller, volume: str, body: Growth) -> VolumeDetail:
    """Make a volume larger, even under a writer."""
    await services.volume_access.grow(volume, body.sizeMB * MIB)
    return await get(services, caller, volume)


@routes.route("DELETE", "/volumes/{volume}", WRITE, 204)
async def delete(services: Services, volume: str) -> None:
    """Delete a volume. Sandboxes, snapshots and clones keep what they have of it."""
    await services.volume_access.delete(volume)


@routes.route("GET", "/volumes/{volume}/versions", READ, 200)
async def list_versions(services: Services, volume: str) -> list[VersionInfo]:
    """List a volume's versions, newest first."""
    return [_describe_version(x) for x in reversed((await services.volumes.find(volume)).versions)]


@routes.route("POST", "/volumes/{volume}/versions", WRITE, 201)
async def commit(services: Services, volume: str, body: NewVersion) -> VersionInfo:
    """Commit what the volume's writer has written, and give the newest version."""
    found, name = await services.volumes.find(volume), body.name
    if name is not None:
        volumes.check_version_name(found, name, found.newest)
    committed = (await services.volume_access.commit(found)).newest
    if name is None:
        return _describe_version(committed)
    named = await services.volumes.change(
        found.id, lambda stored: volumes.with_commit_name(stored, committed, name)
    )
    return _describe_version(volumes.find_version(named, name))


@routes.route("PATCH", "/volumes/{volume}/versions/{version}", WRITE, 200)
async def name_version(
    services: Services, volume: str, version: str, body: VersionName
) -> VersionInfo:
    """Name a version, which keeps it for as long as the volume."""
    found = await services.volumes.find(volume)
    number = str(volumes.find_version(found, version).number)
    named = await services.volumes.change(
        found.id, lambda stored: volumes.with_version_name(stored, number, body.name)
    )
    return _describe_version(volumes.find_version(named, number))


@routes.route("DELETE", "/volumes/{volume}/versions/{version}", WRITE, 204)
async def delete_version(services: Services, volume: str, version: str) -> None:
    """Delete a version other than the newest."""
    found = await services.volumes.find(volume)
    await services.volumes.change(found.id, lambda x: volumes.without_version(x, version))


async def _describe(services: Services, volume: VolumeRecord) -> VolumeInfo:
    return {
        "volumeID": volume.id,
        "name": volume.name,
        "sizeMB": volume.newest.size // MIB,
        "storedBytes": volumes.stored_bytes(volume),
        "version": volume.newest.number,
        "holderID": await services.volume_access.name_holder(volume),
        "createdAt": timestamp(volume.created_at),
        "updatedAt": timestamp(volume.newest.created_at),
    }


async def _detail(services: Services, caller: Caller, volume: VolumeRecord) -> VolumeDetail:
    # Without a domain, the SDKs would send the token to E2B's.
    token = "" if caller.is_read_only else services.credentials.volume_token(volume.team, volume.id)
    return {**await _describe(services, volume), "token": token, "domain": services.domain}


def _describe_version(version: VolumeVersion) -> VersionInfo:
    return {
        "version": version.number,
        "name": version.name,
        "createdAt": timestamp(version.created_at),
        "sizeMB": version.size // MIB,
        "sandboxID": version.sandbox_id,
    }
