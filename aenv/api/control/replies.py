"""Reply models of the sandbox routes, with the field names that the SDKs read."""

from datetime import UTC, datetime
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from aenv.api.control.network import NetworkInfo, describe
from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.storage.records import EndReason, MountMode, SandboxRecord, State, VolumeMount

# The SDKs unlock features by this. It is the E2B daemon's version whose behaviour aenv has.
ENVD_VERSION = "0.6.13"


class Error(TypedDict):
    code: int
    message: str
    error_code: NotRequired[str]
    endReason: NotRequired[EndReason]
    lastSnapshotID: NotRequired[str]


class _Identity(TypedDict):
    sandboxID: str
    templateID: str
    alias: NotRequired[str]
    clientID: str
    nodeID: str
    envdVersion: str
    cpuCount: int
    memoryMB: int
    parentSandboxID: str | None
    parentSnapshotID: str


class _Access(TypedDict):
    domain: str
    envdAccessToken: str
    trafficAccessToken: str | None


class Connection(_Identity, _Access):
    pass


class MountedVolume(TypedDict):
    name: str
    path: str
    mode: MountMode
    volumeID: str
    version: int  # The one that it began with.


class _Described(_Identity):
    state: State
    startedAt: str
    endAt: str
    expiresAt: str | None
    pausedRetentionSeconds: int | None
    diskSizeMB: int
    metadata: dict[str, str]
    volumeMounts: list[MountedVolume]


class Listed(_Described):
    endReason: NotRequired[EndReason | None]
    endDetail: NotRequired[str | None]


class Lifecycle(TypedDict):
    autoResume: bool
    onTimeout: Literal["kill", "pause"]


class Detail(_Described, _Access):
    lifecycle: Lifecycle
    network: NetworkInfo
    allowInternetAccess: bool | None
    lastSnapshotID: str
    pauseMode: NotRequired[Literal["full", "filesystem"]]


class Forked(TypedDict):
    sandbox: NotRequired[Connection]
    error: NotRequired[Error]


def timestamp(seconds: float) -> str:
    moment = datetime.fromtimestamp(round(seconds, 3), UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def connection(services: Services, record: SandboxRecord) -> Connection:
    services.signers.remember(record.id)  # Its first call may be a signed URL.
    return {**_identity(record), **_access(services, record)}


def listed(record: SandboxRecord) -> Listed:
    reply = cast(Listed, _described(record))
    if record.state == "ended":
        reply["state"] = "ended"
        reply.update({"endReason": record.end_reason, "endDetail": record.end_detail})
    return reply


def _described(record: SandboxRecord) -> _Described:
    return {
        **_identity(record),
        "state": "paused" if record.visible_state == "paused" else "running",
        "startedAt": timestamp(record.started_at),
        "endAt": timestamp(record.end_at),
        "expiresAt": None if record.expires_at is None else timestamp(record.expires_at),
        "pausedRetentionSeconds": record.settings.paused_retention,
        "diskSizeMB": record.disk_size // MIB,
        "metadata": record.settings.metadata,
        "volumeMounts": list(map(mount, record.settings.volumes)),
    }


def mount(volume: VolumeMount) -> MountedVolume:
    return {
        "name": volume.name,
        "path": volume.path,
        "mode": volume.mode,
        "volumeID": volume.volume_id,
        "version": volume.version,
    }


def detail(services: Services, record: SandboxRecord, *, may_write: bool) -> Detail:
    settings, network = record.settings, record.settings.network
    reply: Detail = {
        **_described(record),
        **_access(services, record),
        "lifecycle": {
            "autoResume": settings.auto_resume,
            "onTimeout": "kill" if settings.on_timeout == "kill" else "pause",
        },
        "network": describe(network, with_headers=may_write),
        "allowInternetAccess": network.allow_internet,
        "lastSnapshotID": record.snapshot_id,
        "pauseMode": "full" if record.has_memory else "filesystem",
    }
    if not may_write:  # With a token, a read-only key could run commands.
        reply.update({"envdAccessToken": "", "trafficAccessToken": None})
    if record.visible_state != "paused":
        del reply["pauseMode"]
    return reply


def _identity(record: SandboxRecord) -> _Identity:
    reply: _Identity = {
        "sandboxID": record.id,
        "templateID": record.settings.template_id,
        "clientID": record.owner,
        "nodeID": record.owner,
        "envdVersion": ENVD_VERSION,
        "cpuCount": record.cpus,
        "memoryMB": record.memory // MIB,
        "parentSandboxID": record.parent_sandbox_id,
        "parentSnapshotID": record.parent_snapshot_id,
    }
    if record.settings.alias:
        reply["alias"] = record.settings.alias
    return reply


def _access(services: Services, record: SandboxRecord) -> _Access:
    credentials, public = services.credentials, record.settings.network.public
    return {
        "domain": services.domain,
        "envdAccessToken": credentials.access_token(record.id),
        "trafficAccessToken": None if public else credentials.traffic_token(record.id),
    }
