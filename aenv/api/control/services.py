"""What the handlers work with."""

from dataclasses import dataclass, field

from aenv.api.control.idempotency import IdempotentCreates
from aenv.api.credentials import Credentials
from aenv.cluster.migration import Moves
from aenv.cluster.peers import Peers
from aenv.cluster.scheduler import Starts
from aenv.config import Config
from aenv.sandbox.manager import Fleet
from aenv.storage.gc.collector import Collector
from aenv.storage.stores.base import Store
from aenv.template.boot import Booter
from aenv.template.builds.builder import Builder
from aenv.template.catalog import Catalog
from aenv.template.images.cold_start import ColdStarts
from aenv.template.images.converter import Images


@dataclass(frozen=True)
class Services:
    config: Config
    domain: str
    credentials: Credentials
    store: Store
    fleet: Fleet
    peers: Peers
    starts: Starts
    moves: Moves
    catalog: Catalog
    booter: Booter
    images: Images
    cold_starts: ColdStarts
    builder: Builder
    collector: Collector
    creates: IdempotentCreates = field(default_factory=IdempotentCreates)
