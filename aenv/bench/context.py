"""What every scenario is given."""

import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import trio

from aenv.bench.baseline import BareSnapshot, BareVmm
from aenv.bench.node import BenchNode, run_node
from aenv.bench.release import Release
from aenv.bench.sizing import Room
from aenv.sandbox.host import Host

FULL_ROUNDS = 9


class NotRun(Exception):
    """This host lacks what a scenario needs. That is shown with its reason, and is no failure."""


@dataclass(frozen=True)
class BenchContext:
    node: BenchNode
    bare: BareVmm
    bare_base: BareSnapshot  # The bare VMM's counterpart of the template `base`.
    rounds: int
    environment: Mapping[str, str]  # The node's, for scenarios that start another.
    host: Host  # The benchmark's own, which the bare VMM runs on.
    against: Release | None = None

    @property
    def few_rounds(self) -> int:
        """For scenarios that take many seconds a round."""
        return max(1, self.rounds // 3)

    def scaled(self, count: int) -> int:
        """Scale down a count that a target names, in a run with few rounds."""
        return max(2, count * min(self.rounds, FULL_ROUNDS) // FULL_ROUNDS)

    def room(self) -> Room:
        return Room.of(self.host, self.node.home)

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        """Provide a folder on the disk of the node's home. After a failure, its logs are kept."""
        with tempfile.TemporaryDirectory(dir=self.node.home.parent) as name:
            try:
                yield Path(name)
            except Exception:
                for log in Path(name).glob("*.log"):
                    log.replace(self.node.home.with_name(log.name))
                raise

    @asynccontextmanager
    async def second_node(
        self, name: str, prefix: Sequence[str] = (), **settings: str
    ) -> AsyncIterator[BenchNode]:
        """Run a node with an empty cache, on the same store unless the settings name another."""
        home = self.node.home.with_name(name)
        environment = {**self.environment, "AENV_STORE": str(self.node.home / "store"), **settings}
        try:
            async with run_node(home, environment, prefix) as node:
                yield node
        finally:
            await trio.to_thread.run_sync(shutil.rmtree, home, True)
