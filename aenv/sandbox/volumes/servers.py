"""Small machines that serve the files of volumes which no running sandbox holds.

A volume's file system is hostile input, so only a guest's kernel ever mounts it.
"""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import trio

from aenv.errors import Busy
from aenv.sandbox.egress import OFFLINE
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Snapshot, VolumeView
from aenv.sandbox.team_slots import Slots
from aenv.sandbox.volumes.shared_commits import SharedCommits
from aenv.sandbox.volumes.store import VolumeStore
from aenv.storage.pins import Pins
from aenv.storage.records import VolumeMount, VolumeRecord
from aenv.tasks import KeyedLock, time_limit

# They count against no quota and not against max_sandboxes, or a full node could not be read.
MAX_SERVERS, MAX_IDLE_SERVERS = 64, 8
IDLE_TIMEOUT = 20.0
QUEUE_TIMEOUT = 50.0  # The SDKs wait for 60.
SLOT = 0

log = logging.getLogger(__name__)


class VolumeServer:
    """A machine with one volume. It holds nothing: a commit fails if anyone else came first."""

    def __init__(self, machine: Machine, volumes: VolumeStore, volume: VolumeRecord) -> None:
        self.machine = machine
        self.users = 0
        self.is_reusable = True  # Once it is idle.
        self.lifetime = trio.CancelScope(deadline=trio.current_time() + IDLE_TIMEOUT)
        self._volumes = volumes
        self._volume = volume  # As of the version that it has.
        self._committing = trio.Lock()
        self._shared = SharedCommits()
        self._pending: str | None = None

    def serves(self, volume: VolumeRecord) -> bool:
        """Whether it has that record's newest version, or a later one."""
        newest = volume.newest
        return newest.number <= self._volume.newest.number or newest.snapshot_id == self._pending

    async def commit(self) -> VolumeRecord:
        """Commit what has been written. Calls that have queued share one commit."""
        until = trio.current_time()
        async with self._committing:
            if self._shared.is_needed(until):
                volumes, number = self._volumes, self._volume.newest.number
                with self._shared.attempt(), Pins() as pins:
                    (view,) = await self.machine.seal_volumes(pins, [SLOT], force=False)
                    version = volumes.new_version(self._volume.id, view.stack)
                    self._pending = version.id
                    self._volume = await volumes.commit(version, holder=None, after=number)
            return self._volume


class VolumeServers:
    def __init__(
        self, host: Host, volumes: VolumeStore, open_template: Callable[[Pins], Awaitable[Snapshot]]
    ) -> None:
        self._host = host
        self._volumes = volumes
        self._open_template = open_template
        self._slots = Slots(MAX_SERVERS)
        self._starting = KeyedLock[str]()
        self._by_volume: dict[str, VolumeServer] = {}

    @asynccontextmanager
    async def open(self, volume: VolumeRecord) -> AsyncIterator[VolumeServer]:
        async with self._starting.hold(volume.id):
            server = self._by_volume.get(volume.id)
            if server is None or not server.serves(volume) or _is_ending(server):
                self.drop(volume.id)
                server = await self._host.background.start(self._run, volume)
                assert isinstance(server, VolumeServer)
        server.users, server.lifetime.deadline = server.users + 1, math.inf
        try:
            yield server
        finally:
            server.users -= 1
            if not server.users:
                server.lifetime.deadline = trio.current_time() + IDLE_TIMEOUT * server.is_reusable
                idle = (x.lifetime for x in self._by_volume.values() if not x.users)
                for lifetime in sorted(idle, key=lambda x: x.deadline)[:-MAX_IDLE_SERVERS]:
                    lifetime.cancel()

    def drop(self, volume_id: str) -> None:
        """Close a volume's server, once its calls have ended."""
        if server := self._by_volume.pop(volume_id, None):
            server.is_reusable = False
            if not server.users:
                server.lifetime.cancel()

    async def _run(self, volume: VolumeRecord, task_status: trio.TaskStatus[VolumeServer]) -> None:
        async with AsyncExitStack() as exits:
            with time_limit(QUEUE_TIMEOUT, Busy("the node serves too many volumes' files")):
                await exits.enter_async_context(self._slots.hold(volume.team))
            machine = await exits.enter_async_context(aclosing(await self._restore(volume)))
            server = VolumeServer(machine, self._volumes.of(volume.team), volume)
            self._by_volume[volume.id] = server
            exits.callback(self._forget, volume.id, server)
            task_status.started(server)
            with server.lifetime:
                _, evidence = await machine.wait_for_end()
                log.warning("the machine that served volume %s ended: %s", volume.id, evidence)

    def _forget(self, volume_id: str, server: VolumeServer) -> None:
        if self._by_volume.get(volume_id) is server:
            del self._by_volume[volume_id]

    async def _restore(self, volume: VolumeRecord) -> Machine:
        if shortage := self._host.memory_pressure.shortage():
            raise Busy(shortage)
        mount = VolumeMount(
            volume_id=volume.id,
            name=volume.name,
            path="/volume",
            mode="private",
            version=volume.newest.number,
        )
        with Pins() as pins:
            template = await self._open_template(pins)
            view = VolumeView(mount, await self._volumes.open(volume.newest.snapshot_id, pins))
            spec = LaunchSpec(team=volume.team, network=OFFLINE, volumes=(view,))
            return await Machine.restore(self._host, template, spec)


def _is_ending(server: VolumeServer) -> bool:
    return server.lifetime.cancel_called or not server.machine.resources.is_intact
