"""The node's components, as every handler receives them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import trio

from aenv.api.control.idempotency import IdempotentCreates
from aenv.api.credentials import Credentials
from aenv.api.signed_urls import SignerSearch
from aenv.cluster.migration import Migrator
from aenv.cluster.peers import Answers, Peers
from aenv.cluster.quotas import Quotas
from aenv.cluster.scheduler import Scheduler
from aenv.cluster.volume_access import VolumeAccess
from aenv.config import Config
from aenv.sandbox.egress import EgressServices
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.sandbox.statistics import Statistics
from aenv.sandbox.team_slots import Slots
from aenv.sandbox.volumes.store import VolumeStore
from aenv.storage.audit_log import AuditLog
from aenv.storage.diff.options import Options
from aenv.storage.gc.collector import Collector
from aenv.storage.pins import Pins
from aenv.storage.secret_store import SecretStore
from aenv.storage.stores.base import Store
from aenv.storage.volume_usage import VolumeUsage
from aenv.teams import DEFAULT_TEAM, TeamScoped
from aenv.template.boot import TemplateBooter
from aenv.template.builds.build_machines import BuildMachines
from aenv.template.builds.builder import Builder
from aenv.template.catalog import Catalog
from aenv.template.images.cold_start import ImageSpec
from aenv.template.images.converter import ImageConverter
from aenv.template.names import ResolvedTemplate
from aenv.template.volume_disks import VolumeDisks

MAX_LONG_LISTINGS = 8
MAX_ARCHIVE_UPLOADS = 256


class SizedTemplates(Protocol):
    async def open_at_size(
        self, template: ResolvedTemplate, size: Size, pins: Pins
    ) -> Snapshot: ...


class BootedImages(Protocol):
    async def open(self, spec: ImageSpec, pins: Pins) -> Snapshot: ...


class Differ(Protocol):
    async def compare(
        self, team: str, old: Snapshot, new: Snapshot, options: Options, output: Path
    ) -> None:
        """Write the diff of two root disks to a file or a pipe."""


@dataclass(frozen=True)
class Services(TeamScoped):
    """A handler gets the caller's team's view of them. `access` guards the sandboxes."""

    config: Config
    domain: str
    credentials: Credentials
    store: Store
    manager: SandboxManager
    peers: Peers
    scheduler: Scheduler
    migrator: Migrator
    catalog: Catalog
    booter: TemplateBooter
    sized_templates: SizedTemplates  # In a worker, this and `cold_starts` ask the main process.
    images: ImageConverter
    cold_starts: BootedImages
    builder: Builder
    build_machines: BuildMachines
    differ: Differ  # In a worker, it asks the main process.
    volumes: VolumeStore
    volume_disks: VolumeDisks
    volume_usage: VolumeUsage
    volume_access: VolumeAccess
    collector: Collector
    quotas: Quotas
    egress: EgressServices
    audit_log: AuditLog
    statistics: Callable[[], Awaitable[Statistics]]  # Of the whole node.
    creates: IdempotentCreates = field(default_factory=IdempotentCreates)
    long_listings: Slots = field(default_factory=lambda: Slots(MAX_LONG_LISTINGS))  # Of volumes.
    archive_uploads: trio.CapacityLimiter = field(
        default_factory=lambda: trio.CapacityLimiter(MAX_ARCHIVE_UPLOADS)
    )

    @property
    def secrets(self) -> SecretStore:
        return self.egress.secrets

    async def ask_all_for_team(self, method: str, /, **arguments: Any) -> Answers:
        """A node that knows no teams answers for the default one, and refuses to for any other."""
        named: dict[str, Any] = {} if self.team == DEFAULT_TEAM else {"team": self.team}
        return await self.peers.ask_all(method, **arguments, **named)

    @cached_property
    def signers(self) -> SignerSearch:
        return SignerSearch(
            self.credentials, self.manager.registry, self.manager.parked, self.peers
        )
