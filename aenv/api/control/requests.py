"""Request models that several routes share, with the names that the SDKs send, and limits."""

import posixpath
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    RootModel,
    SecretStr,
    Tag,
)

from aenv.api.control.network import Egress, Network
from aenv.api.control.operations import Body, Headers, Query
from aenv.config import KIB, MIB, Durability
from aenv.errors import InvalidRequest, Unsupported
from aenv.image_names import MAX_LENGTH, Login
from aenv.sandbox import labels
from aenv.sandbox.egress import EgressServices
from aenv.sandbox.snapshot import Size
from aenv.sandbox.volumes.mounts import MAX_MOUNTS, overlap
from aenv.storage.records import NetworkSettings
from aenv.template.names import check_tag
from aenv.vm.guest.exec_limits import check_environment
from aenv.vm.guest.guest import IDENTITY_FOLDER

YEAR = 365 * 86400
MAX_FORKS, MAX_CLUSTER_FORKS = 100, 1024
MAX_ENV_SIZE = 512 * KIB
MAX_TEXT_SIZE = 120 * KIB  # Linux takes no argument above 128 KiB.
MAX_TAGS = 100
MAX_CPUS = 32
MIN_MEMORY_MIB, MAX_MEMORY_MIB = 128, 256 * 1024
# The guest's own file systems, which a drive or a volume must not cover.
RESERVED_PATHS = ("/dev", "/proc", "/sys", "/.aenv")
# A guest cannot work without these. A volume may lie in one, but not in the identity's folder.
SYSTEM_PATHS = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr", "/usr/bin", "/usr/lib")


def _float_to_int(value: object) -> object:
    """Accept a whole float, since the Python SDK sends `timeout=60.0` unchanged."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def max_total_size(limit: int) -> AfterValidator:
    def check(pairs: dict[str, str]) -> dict[str, str]:
        if sum(len(f"{key}={value}".encode()) for key, value in pairs.items()) > limit:
            raise ValueError(f"keys and values are over their limit of {limit} bytes")
        return pairs

    return AfterValidator(check)


def _check_text(text: str) -> str:
    if "\0" in text or len(text.encode()) > MAX_TEXT_SIZE:
        raise ValueError(f"it holds a NUL, or is over its limit of {MAX_TEXT_SIZE} bytes")
    return text


def _check_env(env: dict[str, str]) -> dict[str, str]:
    try:
        check_environment(env)
    except InvalidRequest as error:
        raise ValueError(str(error)) from None
    return env


def _check_mount_path(path: str) -> str:
    clean = posixpath.normpath("/" + path.lstrip("/"))
    if not path.startswith("/") or clean == "/":
        raise ValueError("it must be an absolute path other than /")
    if any(f"{clean}/".startswith(f"{folder}/") for folder in RESERVED_PATHS):
        raise ValueError(f"it must lie outside {', '.join(RESERVED_PATHS)}")
    return clean


def _check_volume_path(path: str) -> str:
    if path in SYSTEM_PATHS or overlap(path, IDENTITY_FOLDER):
        raise ValueError(f"{path} is reserved for the guest's system")
    return path


def _unsupported(feature: str) -> AfterValidator:
    """Reject an option of E2B's that aenv lacks, unless it is empty."""

    def check(value: object) -> None:
        if value:
            raise Unsupported(f"{feature} are not supported")

    return AfterValidator(check)


Seconds = Annotated[int, Field(ge=0, le=10 * YEAR), BeforeValidator(_float_to_int)]
Retention = Annotated[int, Field(ge=1, le=101 * YEAR), BeforeValidator(_float_to_int)]
Reference = Annotated[str, Field(min_length=1, max_length=300)]
ImageName = Annotated[str, Field(min_length=1, max_length=MAX_LENGTH)]
Text = Annotated[str, AfterValidator(_check_text)]
Tags = Annotated[list[Annotated[str, AfterValidator(check_tag)]], Field(max_length=MAX_TAGS)]
Metadata = Annotated[dict[str, str], max_total_size(labels.MAX_SIZE)]
MetadataChanges = Annotated[dict[str, str | None], Field(max_length=labels.MAX_CHANGES)]
MetadataOfChildren = Annotated[
    Annotated[list[MetadataChanges], Field(min_length=1, max_length=MAX_CLUSTER_FORKS), Tag("list")]
    | Annotated[MetadataChanges, Tag("object")],
    # Or an error would be about the form that the caller did not mean.
    Discriminator(lambda given: "list" if isinstance(given, list) else "object"),
]
Env = Annotated[dict[str, str], max_total_size(MAX_ENV_SIZE), AfterValidator(_check_env)]
GuestPath = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]
MountPath = Annotated[GuestPath, AfterValidator(_check_mount_path)]


class Sized(Body):
    cpuCount: int | None = Field(None, ge=1, le=MAX_CPUS)
    memoryMB: int | None = Field(None, ge=MIN_MEMORY_MIB, le=MAX_MEMORY_MIB, multiple_of=2)

    @property
    def size(self) -> Size:
        return Size(self.cpuCount, self.memoryMB and self.memoryMB * MIB)


class Registry(Body):
    model_config = ConfigDict(extra="allow")  # So that another kind is refused as a whole.

    type: str
    username: str | None = None
    password: SecretStr | None = None
    serviceAccountJson: SecretStr | None = None

    def login(self) -> Login:
        if self.type not in ("registry", "gcp"):
            raise Unsupported(
                f"registries of type {self.type[:20]!r} are not supported; "
                "give a user name and a password (for ECR: AWS and `aws ecr get-login-password`)"
            )
        if self.model_extra:
            raise InvalidRequest(f"unknown field {min(self.model_extra)[:200]!r} in the registry")
        if self.type == "gcp" and self.serviceAccountJson:
            return Login("_json_key", self.serviceAccountJson.get_secret_value())
        if self.type == "registry" and self.username and self.password:
            return Login(self.username, self.password.get_secret_value())
        raise InvalidRequest("fromImageRegistry lacks its credentials")


class InternetSwitch(Body):
    """Both spellings are in use, and a misspelling must not leave the door open."""

    allow_internet_access: bool | None = None
    allowInternetAccess: bool | None = None

    @property
    def allow_internet(self) -> bool | None:
        given = [self.allow_internet_access, self.allowInternetAccess]
        return min((each for each in given if each is not None), default=None)


class NetworkUpdate(Egress, InternetSwitch):
    pass


class AutoResume(Body):
    enabled: bool


class VolumeMount(Body):
    name: str = Field(description="`VOLUME[@VERSION][:rw|:ro|:private]`.")
    path: Annotated[MountPath, AfterValidator(_check_volume_path)]


class NewSandbox(Sized, InternetSwitch):
    timeout: Seconds | None = None
    metadata: Metadata | None = None
    envVars: Env | None = None
    autoPause: bool | None = None
    autoPauseMemory: bool | None = None
    autoResume: AutoResume | None = None
    pausedRetentionSeconds: Retention | None = None
    network: Network | None = None
    customExtensionParams: dict[str, Any] | None = Field(
        None, description="For the node's hooks. By default, those of the snapshot."
    )
    secure: bool | None = Field(None, description="A token is always issued, and always needed.")
    volumeMounts: Annotated[
        Annotated[list[VolumeMount], Field(max_length=MAX_MOUNTS)] | None,
        BeforeValidator(lambda given: given or None),  # An empty value of any type is as none.
    ] = None
    mcp: dict[str, Any] | None = Field(None, description="The SDK starts the gateway by itself.")
    iam: Annotated[Any, _unsupported("workload identities (iam)")] = None

    async def network_settings(self, services: EgressServices) -> NetworkSettings:
        return await (self.network or Network()).settings(self.allow_internet, services)


class Create(NewSandbox):
    templateID: Reference


class CreateHeaders(Headers):
    key: str | None = Field(None, alias="idempotency-key", pattern=r"^[!-~]{1,255}$")


class Connect(Sized):
    timeout: Seconds | None = None
    memory: bool | None = Field(None, description="False boots a paused sandbox from its disk.")


class Resume(Connect):
    autoPause: bool | None = None


_DURABILITY = "`sealed` answers before the commit. By default, the node's setting."


class Pause(Body):
    memory: bool | None = Field(None, description="False keeps only the disk.")
    durability: Durability | None = Field(None, description=_DURABILITY)
    requireHealthyGuest: bool | None = None


class Kill(Query):
    discardWrites: bool = Field(False, description="Leave its volumes as last committed.")


class MergePatch(RootModel[dict[str, Any]]):
    """As in RFC 7386: null removes a key, objects merge, and all else replaces."""


class Timeout(Body):
    timeout: Seconds


class Refresh(Body):
    duration: Seconds | None = None


class PausedRetention(Body):
    pausedRetentionSeconds: Retention | None = Field(description="Null keeps it for ever.")


class Fork(Body):
    count: int | None = Field(
        None, ge=1, le=MAX_CLUSTER_FORKS, description=f"Up to {MAX_FORKS} on a lone node."
    )
    spread: bool | None = Field(None, description="Share the children out, even with room here.")
    timeout: Seconds | None = None
    metadata: MetadataOfChildren | None = Field(
        None,
        description="An object for each child, or one for all. It is merged over the source's.",
    )

    @property
    def labels(self) -> list[MetadataChanges]:
        """The changes for each child."""
        if not isinstance(self.metadata, list):
            return [self.metadata or {}] * (self.count or 1)
        if self.count not in (None, given := len(self.metadata)):
            raise InvalidRequest(
                f"invalid metadata: it has {given} objects for {self.count} children"
            )
        return self.metadata


class Relabel(Body):
    metadata: MetadataChanges = Field(description="It is merged, and null removes a key.")


class TakeSnapshot(Body):
    name: Reference | None = None
    memory: bool | None = Field(None, description="False keeps only the disk.")
    durability: Durability | None = Field(None, description=_DURABILITY)


class Rollback(Body):
    snapshotID: Reference | None = Field(None, description="By default, the one it began as.")
    timeout: Seconds | None = Field(None, description="By default, the time that it has left.")
