"""What a sandbox uses of its node."""

from collections.abc import Callable
from dataclasses import dataclass

from aenv.config import Config
from aenv.sandbox.hooks import Extension
from aenv.sandbox.host import Host
from aenv.sandbox.metrics import Meters
from aenv.sandbox.snapshot_store import Snapshots


@dataclass(frozen=True)
class Surroundings:
    config: Config
    host: Host
    snapshots: Snapshots
    meters: Meters
    extension: Extension
    admit: Callable[[str], None]  # Raises unless the node has room to run that sandbox.
