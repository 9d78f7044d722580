"""What the handlers work with."""

from dataclasses import dataclass, field

from aenv.api.control.idempotency import IdempotentCreates
from aenv.api.credentials import Credentials
from aenv.config import Config
from aenv.sandbox.fleet import Fleet
from aenv.sandbox.moves import Moves
from aenv.sandbox.peers import Peers
from aenv.sandbox.starts import Starts
from aenv.storage.collection import Collector
from aenv.storage.store import Store
from aenv.template.booting import Booter
from aenv.template.builds.builder import Builder
from aenv.template.catalog import Catalog
from aenv.template.images.cold import ColdStarts
from aenv.template.images.images import Images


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
