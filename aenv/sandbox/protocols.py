"""What sandboxes need from the cluster. `aenv.cluster` implements it, also for a lone node."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from aenv.errors import Unavailable
from aenv.storage.records import Manifest, SandboxRecord
from aenv.storage.stores.base import Version
from aenv.storage.table import Row

SandboxRow = Row[SandboxRecord]


class OwnershipLost(Unavailable):
    """Another node has changed a sandbox's record. A retry will find that node."""

    wire_name = "Overtaken"

    def __init__(self, sandbox_id: str, row: SandboxRow | None) -> None:
        what = f"was taken over by node {row.record.owner}" if row else "was deleted"
        super().__init__(f"sandbox {sandbox_id} {what}")
        self.sandbox_id = sandbox_id
        self.row = row


class Claim(Protocol):
    """This node's right to write one sandbox's record. Its calls may raise `OwnershipLost`."""

    @property
    def version(self) -> Version | None: ...
    @property
    def in_doubt(self) -> bool: ...
    @property
    def may_be_stored(self) -> bool: ...
    async def write(self, record: SandboxRecord) -> SandboxRecord: ...
    async def confirm(self, sandbox_id: str) -> None: ...


class Owners(Protocol):
    """The store's record of which node owns each sandbox."""

    def new_claim(self) -> Claim: ...
    async def look_up(self, sandbox_id: str) -> SandboxRow | None: ...
    async def take_over(self, row: SandboxRow) -> tuple[SandboxRecord, Claim]: ...


class NodeLease(Protocol):
    """This node's membership of the cluster."""

    node_id: str
    is_rejoining: bool

    @property
    def incarnation(self) -> str: ...
    def resign(self) -> None: ...
    async def require_lease(self) -> None: ...
    async def confirm_lease(self) -> None: ...


class NodeStateAccess(Protocol):
    """The node's pins and running sandboxes in the store."""

    @property
    def is_failing(self) -> bool: ...
    async def flush(self) -> None: ...
    async def require_listed(self, sandbox_id: str) -> None: ...
    async def run(self) -> None: ...


class LayerLocator(Protocol):
    """Says which peers are likely to have the layers of a snapshot."""

    def locate_layers(self, manifest: Manifest) -> Mapping[str, Sequence[str]]: ...
