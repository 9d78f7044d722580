"""The node's components, as every handler receives them."""

from dataclasses import dataclass, field
from functools import cached_property

from aenv.api.control.idempotency import IdempotentCreates
from aenv.api.credentials import Credentials
from aenv.api.signed_urls import SignerSearch
from aenv.cluster.migration import Migrator
from aenv.cluster.peers import Peers
from aenv.cluster.scheduler import Scheduler
from aenv.config import Config
from aenv.sandbox.manager import SandboxManager
from aenv.storage.gc.collector import Collector
from aenv.storage.stores.base import Store
from aenv.template.boot import TemplateBooter
from aenv.template.builds.builder import Builder
from aenv.template.catalog import Catalog
from aenv.template.images.cold_start import ColdStarts
from aenv.template.images.converter import ImageConverter


@dataclass(frozen=True)
class Services:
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
    images: ImageConverter
    cold_starts: ColdStarts
    builder: Builder
    collector: Collector
    creates: IdempotentCreates = field(default_factory=IdempotentCreates)

    @cached_property
    def signers(self) -> SignerSearch:
        return SignerSearch(
            self.credentials, self.manager.registry, self.manager.parked, self.peers
        )
