"""Everything in the store but layers. docs/internals/storage.md describes the format.

No snapshot holds a path or an address of a host. Times are Unix seconds.
"""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from aenv.domains import looks_like_domain
from aenv.teams import DEFAULT_TEAM

State = Literal["running", "paused", "ended"]
MountMode = Literal["rw", "ro", "private"]
BuildStatus = Literal["waiting", "building", "ready", "error"]
EndReason = Literal[
    "killed", "timeout", "out_of_memory", "panic", "shutdown", "crashed", "node_lost"
]


class Value(BaseModel):
    # Fields of a later release are kept, so that they outlast a rewrite by this one.
    model_config = ConfigDict(frozen=True, extra="allow")

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    @property
    def format_version(self) -> int:
        """2 if a reader of version 1 would show it to the wrong team, or drop a restriction."""
        return 1 if vars(self).get("team", DEFAULT_TEAM) == DEFAULT_TEAM else 2


class Record(Value):
    """A value that is stored on its own, as `<folder>/<name>`."""

    folder: ClassVar[str]


class StackRecord(Value):
    size: int
    layers: tuple[str, ...]  # Oldest first.


class Platform(Value):
    """What made a snapshot of RAM, and so what may restore it."""

    vmm: str
    vmm_version: str
    cpu: str
    kernel: str
    agent_protocol: int


class GuestSettings(Value):
    cpus: int
    memory: int
    user: str = "user"
    workdir: str | None = None
    env: dict[str, str] = {}
    extension_params: str = "{}"  # JSON. What a sandbox that starts from it has by default.
    # A `repr` of these settings is in cache keys, which must not change for those who lack these.
    image_config: str = Field("{}", repr=False)  # JSON. The rest of its image's, such as `Cmd`.
    systemd: bool = Field(False, repr=False)  # Whether a boot makes systemd the init.


class MemoryRecord(Value):
    platform: Platform
    ram: StackRecord
    tools: StackRecord  # The drive that this kernel has mounted.
    vmm_state: bytes  # Compressed with zstd.
    working_set: tuple[tuple[int, int], ...] = ()  # Runs of the blocks of `ram` to load ahead.
    host_kernel: str | None = None  # The release of the Linux that the VMM ran on.


class DriveMount(Value):
    id: str
    path: str  # Empty if it is not mounted.
    read_only: bool
    sub_path: str | None = None  # The folder of the drive that shows at `path`.


class DriveRecord(Value):
    mount: DriveMount
    stack: StackRecord


class VolumeMount(Value):
    volume_id: str
    name: str
    path: str
    mode: MountMode
    version: int  # The one that it began with.
    # That version's manifest. None if the mount came with the snapshot that its sandbox began as.
    snapshot_id: str | None = None


class VolumeViewRecord(Value):
    """A volume as one guest has it."""

    mount: VolumeMount
    stack: StackRecord


class HistoryChunk(Value):
    end: int  # The index that follows its last entry.
    size: int  # Before compression.
    content: bytes  # Compressed with zstd.


class SavedHistory(Value):
    count: int = 0  # Of all the entries that it has had.
    dropped: int = 0  # Of the oldest.
    has_gap: bool = False  # Whether something happened that was never recorded.
    chunks: tuple[HistoryChunk, ...] = ()
    recent: bytes = b""  # What follows the chunks, not compressed.
    # The pid, the index and the start of commands that were not seen to end.
    unfinished: tuple[tuple[int, int, float], ...] = ()

    @property
    def stored_size(self) -> int:
        return len(self.recent) + sum(len(chunk.content) for chunk in self.chunks)


class EndedHistory(Record):
    """The history of a sandbox that has ended, under its id."""

    folder = "histories"

    team: str
    ended_at: float
    history: SavedHistory


class Manifest(Record):
    folder = "snapshots"

    id: str
    team: str = DEFAULT_TEAM
    created_at: float
    parent: str | None  # History only: the parent may be long gone.
    sandbox_id: str | None  # The sandbox that it was taken of.
    guest: GuestSettings
    disk: StackRecord
    drives: tuple[DriveRecord, ...] = ()
    volumes: tuple[VolumeViewRecord, ...] = ()  # In the order of their slots.
    volume_id: str | None = None  # Set if it is no machine's, and `disk` is a version of a volume.
    memory: MemoryRecord | None  # Without it, a start is a cold boot.
    metadata: dict[str, str] = {}  # That sandbox's, at the time.
    history: SavedHistory | None = None
    # Only these two ever change; see `Manifests`.
    fate: Literal["live", "condemned", "deleted"] = "live"
    revivals: int = 0

    @property
    def stacks(self) -> list[StackRecord]:
        of_memory = [self.memory.ram, self.memory.tools] if self.memory else []
        return [self.disk, *(each.stack for each in self.drives + self.volumes), *of_memory]

    @property
    def format_version(self) -> int:
        boots_systemd = self.guest.systemd and self.memory is None
        return 2 if self.volumes or self.volume_id or boots_systemd else super().format_version

    def without_bulk(self) -> Self:
        """Leave out what makes up most of its size, and only a restore needs."""
        return self.replace(memory=None, history=None)

    @property
    def layer_ids(self) -> frozenset[str]:
        return frozenset(layer for stack in self.stacks for layer in stack.layers)


class CachedSnapshot(Record):
    """A snapshot that could be made again, under a hash of what it was made from."""

    folder = "cached"

    snapshot_id: str
    used_at: float


class ImageRecord(Record):
    """What a registry last said of an image, under a hash of its name with a tag or a digest."""

    folder = "images"

    digest: str
    manifest: bytes
    configuration: bytes
    resolved_at: float


class Startup(Value):
    """What turns a template's disk, once booted, into the template."""

    command: str | None = None
    ready: str | None = None
    user: str = "root"
    workdir: str | None = None


class Build(Value):
    id: str
    snapshot_id: str
    created_at: float
    parent: str | None = None  # That snapshot's parent.
    sandbox_id: str | None = None  # The sandbox that it was taken of.
    recipe: str | None = None  # A hash of its inputs, if it is the `base` that aenv made.
    startup: Startup | None = None  # A snapshot of a sandbox has none, and cannot be made again.
    cpus: int = 0
    memory: int = 0
    disk_size: int = 0
    metadata: dict[str, str] = {}  # That sandbox's, at the time.


class TemplateRecord(Record):
    """A named snapshot. One without tags is deleted."""

    folder = "templates"

    id: str
    team: str = DEFAULT_TEAM
    name: str | None
    created_at: float
    tags: dict[str, Build]
    public: bool | None = None  # Until it is set, only the `base` that aenv made is.

    @property
    def public_tags(self) -> dict[str, Build]:
        if self.public is None:
            return {tag: build for tag, build in self.tags.items() if build.recipe}
        return self.tags if self.public else {}


class VolumeVersion(Value):
    number: int
    snapshot_id: str
    created_at: float
    size: int
    layers: dict[str, int]  # The bytes that each takes in the store, by a prefix of its id.
    name: str | None = None
    sandbox_id: str | None = None  # The writer that committed it.
    capture_id: str | None = None  # The writer's snapshot that has the same content.


class VolumeRecord(Record):
    """A volume, named `<team>/<hash of its name>`. One without versions is deleted."""

    folder = "volumes"

    id: str = ""
    team: str = ""
    name: str = ""
    created_at: float = 0
    versions: tuple[VolumeVersion, ...] = ()  # Oldest first.
    holder: str | None = None  # The one sandbox that may commit.
    pending: str | None = None  # The manifest of a commit that has begun.

    @property
    def newest(self) -> VolumeVersion:
        return self.versions[-1]

    @property
    def snapshot_ids(self) -> set[str]:
        return {*(version.snapshot_id for version in self.versions), *filter(None, [self.pending])}


class BuildRecord(Record):
    """The progress of a build. Its result, if any, is in the tags of its template."""

    folder = "builds"

    id: str
    team: str = DEFAULT_TEAM
    template_id: str
    name: str
    tags: tuple[str, ...]
    status: BuildStatus = "waiting"
    created_at: float
    updated_at: float
    # As asked for, and once it is ready as built.
    cpus: int | None = None
    memory: int | None = None
    disk_size: int | None = None
    free_space: int | None = None
    node_id: str = ""  # The node that started it.
    incarnation: str = ""
    failure: str | None = None
    failed_step: str | None = None

    @property
    def key(self) -> str:
        return f"{self.template_id}/{self.id}"


class LogLine(Value):
    time: float
    level: Literal["info", "warn", "error"]
    message: str
    step: str


class LogPage(Record):
    """A page of a build log, named `<build id>.<page number>`. Only the last ever changes."""

    folder = "build-logs"

    lines: tuple[LogLine, ...]


class ProxySettings(Value):
    """A SOCKS5 proxy for a sandbox's connections."""

    address: str
    username: str | None = None
    password: bytes | None = None  # Encrypted.
    tls: bool = False
    server_name: str | None = None
    authorities: str | None = None  # PEM.


class NetworkSettings(Value):
    allow_internet: bool | None = None
    allow_out: tuple[str, ...] = ()  # Addresses, networks and domains, as they were given.
    deny_out: tuple[str, ...] = ()
    public: bool = True
    mask_host: str | None = None
    rules: dict[str, tuple[dict[str, str], ...]] = {}  # By domain, the headers of each rule.
    dns_servers: tuple[str, ...] | None = None
    proxy: ProxySettings | None = None
    https_ports: tuple[int, ...] = ()
    expose_localhost: bool = True

    @property
    def format_version(self) -> int:
        is_restricted = self.rules or self.proxy or self.https_ports or not self.expose_localhost
        return 2 if is_restricted or any(map(looks_like_domain, self.allow_out)) else 1


class SandboxSettings(Value):
    """The options that a sandbox was created with. Forks inherit them."""

    template_id: str
    team: str = DEFAULT_TEAM
    alias: str | None = None
    metadata: dict[str, str] = {}
    env: dict[str, str] = {}
    network: NetworkSettings = NetworkSettings()
    on_timeout: Literal["pause", "pause_disk", "kill"] = "pause"
    auto_resume: bool = False
    timeout: int = 300  # Also how long it runs after traffic has woken it.
    paused_retention: int | None = None  # None keeps it for ever.
    extension_params: str = "{}"  # JSON.
    volumes: tuple[VolumeMount, ...] = ()  # In the order of their slots.

    @property
    def format_version(self) -> int:
        return 2 if self.volumes else max(super().format_version, self.network.format_version)


class SandboxRecord(Record):
    folder = "sandboxes"

    id: str
    state: State
    owner: str
    incarnation: str  # The owner's, when it last wrote this.
    epoch: int  # Rises with every resume and takeover, so that later can be told from earlier.
    settings: SandboxSettings
    cpus: int
    memory: int
    disk_size: int
    snapshot_id: str  # Its newest committed snapshot, or the one that it started from.
    has_memory: bool = True  # Whether that snapshot includes RAM.
    parent_sandbox_id: str | None
    parent_snapshot_id: str
    started_at: float
    end_at: float  # The deadline while it runs; afterwards, when it stopped running.
    end_reason: EndReason | None = None
    end_detail: str | None = None
    # Equal to `started_at` if the node paused it by itself, for a stop or a move. `end_at` is then
    # still its deadline. A release that lacks this field voids it by resuming the sandbox.
    suspended_run: float | None = None

    def summary(self) -> dict[str, Any]:
        """Return its fields without the bulk of its settings, which no ended sandbox needs."""
        fields = self.model_dump(exclude_defaults=True, exclude={"settings"})
        needed = {"template_id", "team", "volumes"}
        kept = self.settings.model_dump(include=needed, exclude_defaults=True)
        return fields | {"settings": kept}

    @property
    def format_version(self) -> int:
        return self.settings.format_version

    @property
    def is_suspended(self) -> bool:
        return self.state == "paused" and self.suspended_run == self.started_at

    @property
    def visible_state(self) -> State:
        """The state that its user sees, to whom a suspended sandbox is still running."""
        return "running" if self.is_suspended else self.state

    @property
    def expires_at(self) -> float | None:
        """When it is deleted if it stays paused."""
        retention = self.settings.paused_retention
        return self.end_at + retention if self.visible_state == "paused" and retention else None


class Contact(Value):
    """How peers reach a clustered node."""

    peer_id: str
    address: str
    protocols: tuple[str, ...] = ("aenv/1",)  # The ALPNs that it answers to.
    # Of its block server: the hash of its certificate, and its TCP address.
    frames_peer_id: str | None = None
    frames_address: str | None = None


class Lease(Record):
    """A node's heartbeat. It is alive while `beat` keeps changing, by each observer's clock."""

    folder = "leases"

    node_id: str
    incarnation: str  # New at every start of the node, and after it was given up for dead.
    beat: int
    released: bool = False  # By the node as it stopped, or by another that saw it fall silent.
    contact: Contact | None = None


class NodeState(Record):
    """What a node is using, written in batches."""

    folder = "holdings"

    pins: tuple[str, ...]  # Of snapshots.
    running: tuple[SandboxRecord, ...]  # Stored as their summaries.
    layers: tuple[str, ...] = ()  # Prefixes of their ids.
    sequence: int = 0  # Rises by one with every write.

    @property
    def format_version(self) -> int:
        """Whoever reads it may record its sandboxes as lost, in the version that it knows."""
        return max((record.format_version for record in self.running), default=1)


class GcLock(Record):
    """The lock of garbage collection. A collection takes it by writing a new token."""

    folder = "collection"

    token: str


class Quota(Value):
    """The most that a team may have at once. None is no limit."""

    sandboxes: int | None = None
    cpus: int | None = None
    memory: int | None = None
    builds: int | None = None
    storage: int | None = None  # The bytes of its volumes.

    @property
    def has_limits(self) -> bool:
        """Whether a start needs a grant."""
        return any(x is not None for x in (self.sandboxes, self.cpus, self.memory, self.builds))


class Team(Value):
    id: str  # Random, so that a later team of the same name inherits nothing.
    name: str
    created_at: float
    quota: Quota = Quota()
    is_being_deleted: bool = False


class ApiKey(Value):
    id: str
    team: str
    name: str
    read_only: bool
    created_at: float
    expires_at: float | None

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class CredentialsRecord(Record):
    """Who may call the cluster. It is one record, so that one read tells a node all of it."""

    folder = "secrets"

    api_key: str
    token_seed: bytes
    old_api_key: str | None = None
    old_api_key_until: float = 0
    teams: dict[str, Team] = {}  # By id.
    keys: dict[str, ApiKey] = {}  # By the key's SHA-256.


class SecretRecord(Record):
    """The newest version of a team's secret, named `<team>/<id>`."""

    folder = "team-secrets"

    id: str
    name: str
    version: int
    value: bytes  # Encrypted.
    metadata: dict[str, str]
    created_at: float
    updated_at: float
    token: str | None = None  # The random part of its placeholder, if that is randomized.
    created_by: str | None = None  # A hash of the request, if it had an idempotency key.


class KeyCheck(Record):
    """Tells whether a node has the key that the store's secrets are encrypted with."""

    folder = "key-checks"

    fingerprint: bytes


class AuditEntry(Value):
    id: str
    time: float
    team_name: str
    key_id: str
    action: str
    objects: tuple[str, ...]
    status: int | None  # None if the caller hung up first.
    request_id: str


class AuditPage(Record):
    """One process's entries, as `<team>/<first microsecond>-<writer>`. Only its last changes."""

    folder = "audit"

    entries: tuple[AuditEntry, ...]


class Authority(Record):
    """A private certificate authority, in PEM: of one of the nodes' domains, or for guests."""

    folder = "authorities"

    certificate: bytes
    key: bytes


KINDS: dict[str, type[Record]] = {kind.folder: kind for kind in Record.__subclasses__()}
