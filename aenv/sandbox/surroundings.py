"""What a sandbox uses of its node."""

from collections.abc import Callable
from dataclasses import dataclass

from aenv.config import Config
from aenv.sandbox.hooks import HookClient
from aenv.sandbox.host import Host
from aenv.sandbox.metrics import Metrics
from aenv.sandbox.snapshot_store import SnapshotStore


@dataclass(frozen=True)
class Surroundings:
    config: Config
    host: Host
    snapshots: SnapshotStore
    metrics: Metrics
    extension: HookClient
    admit: Callable[[str], None]  # Raises unless the node has room to run that sandbox.
