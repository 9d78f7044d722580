"""The cold start route: a sandbox from an image, with no template."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from aenv.api.control import replies, requests
from aenv.api.control.access import WRITE
from aenv.api.control.operations import Body, Routes
from aenv.api.control.requests import ImageName, Text
from aenv.api.control.routes import sandboxes
from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.errors import Unsupported
from aenv.sandbox.disks import MAX_DRIVES
from aenv.storage.records import DriveMount, NetworkSettings, SandboxRecord
from aenv.template.images.cold_start import Entrypoint, ImageDisk, ImageSpec

routes = Routes()


def _check_sub_path(path: str) -> str:
    if ".." in path.split("/"):
        raise ValueError("it must not hold '..'")
    return path.strip("/")


DiskSize = Annotated[int, Field(ge=1, le=1 << 30)]


class DriveSource(Body):
    image: ImageName


class AttachedDrive(Body):
    driveID: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    source: DriveSource
    readOnly: bool | None = Field(None, description="True by default.")
    mountPath: requests.MountPath | None = Field(
        None, description="By default, /mnt/ and the drive's id."
    )
    subPath: Annotated[requests.GuestPath, AfterValidator(_check_sub_path)] | None = Field(
        None, description="The folder of the image to show. By default, all of it."
    )
    diskSizeMB: DiskSize | None = None

    @property
    def mount(self) -> DriveMount:
        return DriveMount(
            id=self.driveID,
            path=self.mountPath or f"/mnt/{self.driveID}",
            read_only=self.readOnly is not False,
            sub_path=self.subPath or None,
        )


class ColdCreate(requests.NewSandbox):
    image: ImageName
    diskSizeMB: DiskSize | None = None
    attachedDrives: list[AttachedDrive] | None = Field(None, max_length=MAX_DRIVES)
    runEntrypoint: bool | None = Field(None, description="Run the image's ENTRYPOINT and CMD.")
    readyCmd: Text | None = Field(None, description="Succeeds once that has started.")
    systemd: bool | None = Field(None, description="Make the image's systemd its init.")
    extraBootArgs: str | None = Field(None, description="Not supported.")

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.extraBootArgs:
            raise Unsupported("kernel arguments (extraBootArgs) are not supported")
        if self.readyCmd and not self.runEntrypoint:
            raise ValueError("readyCmd needs runEntrypoint")
        mounts = [drive.mount for drive in self.attachedDrives or ()]
        if len({mount.id for mount in mounts}) < len(mounts):
            raise ValueError("two drives have the same driveID")
        if len({mount.path for mount in mounts}) < len(mounts):
            raise ValueError("two drives have the same mountPath")
        return self

    def spec(self, network: NetworkSettings) -> ImageSpec:
        # In the order of their paths, so that no drive covers another.
        drives = sorted(self.attachedDrives or (), key=lambda drive: drive.mount.path)
        disks = ((each.mount, _disk(each.source.image, each.diskSizeMB)) for each in drives)
        entrypoint = None
        if self.runEntrypoint:
            env = tuple(sorted((self.envVars or {}).items()))
            entrypoint = Entrypoint(env, network, self.readyCmd)
        root = _disk(self.image, self.diskSizeMB)
        return ImageSpec(root, self.size, tuple(disks), entrypoint, bool(self.systemd))


def _disk(image: str, mib: int | None) -> ImageDisk:
    return ImageDisk(image, mib and mib * MIB)


@routes.route("POST", "/sandboxes-cold", WRITE, 201)
async def create_cold(
    services: Services, body: ColdCreate, headers: requests.CreateHeaders
) -> replies.Connection:
    """Start a sandbox from an image, with further images as drives."""

    async def start() -> SandboxRecord:
        settings = await sandboxes.settings_of(services, body)
        return await sandboxes.start_from_images(services, settings, body.spec(settings.network))

    return await sandboxes.start_idempotently(services, body, headers, start)
