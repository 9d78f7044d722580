"""Starts a node's workers, and replaces each that ends."""

import logging
import os
import pickle
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import trio

from aenv.config import Config
from aenv.errors import HostError
from aenv.node.workers.board import Board
from aenv.node.workers.local_network import LocalNetwork
from aenv.sandbox.host import Host
from aenv.tasks import in_thread
from aenv.vm.isolation import spawning
from aenv.vm.isolation.cgroups import Cgroup
from aenv.vm.isolation.child_processes import KILL_TIMEOUT, RUN_FOLDER, Child
from aenv.vm.isolation.jailed_process import folder_prefix
from aenv.vm.network.hub import Hub

MAX_FAILED_STARTS = 5  # In a row, of a worker that has run before. The node then stops.
POLL_INTERVAL, RESTART_DELAY, EXIT_TIMEOUT = 0.05, 1.0, 30.0

log = logging.getLogger(__name__)


class Sockets(NamedTuple):
    """What the processes of a node reach each other by. It outlives them, so none misses a call."""

    network: LocalNetwork
    listeners: list[socket.socket]
    inboxes: list[tuple[int, int]]  # The sending and the receiving end of each.
    blocks: socket.socket
    board: Board

    @classmethod
    def create(cls, workers: int) -> "Sockets":
        network, processes = LocalNetwork.create(), range(workers + 1)
        pairs = (socket.socketpair(type=socket.SOCK_DGRAM) for _ in processes)
        inboxes = [(sender.detach(), receiver.detach()) for sender, receiver in pairs]
        listeners = [network.listen() for _ in processes]
        return cls(network, listeners, inboxes, network.listen(), Board.create(len(processes)))

    @property
    def ports(self) -> list[int]:
        return [listener.getsockname()[1] for listener in self.listeners]

    @property
    def senders(self) -> list[int]:
        return [sender for sender, _ in self.inboxes]


class WorkerSpec(NamedTuple):
    """All that a worker is started with. It inherits the descriptors under the same numbers."""

    config: Config
    node_id: str
    domain: str
    number: int
    is_replacement: bool
    hub: Hub
    cgroup: Cgroup
    network: LocalNetwork
    ports: list[int]
    blocks_port: int
    listener: int
    senders: list[int]
    inbox: int
    board: int

    @property
    def descriptors(self) -> list[int]:
        own = self.listener, self.inbox, self.board
        return [self.hub.namespace, self.network.namespace, *own, *self.senders]


class Supervisor:
    def __init__(
        self, config: Config, node_id: str, domain: str, host: Host, sockets: Sockets
    ) -> None:
        self.is_stopping = False
        self.on_end: Callable[[int], None] = lambda _: None
        self._failure, self._has_failed = "", trio.Event()
        self._config = config
        self._node_id = node_id
        self._domain = domain
        self._host = host
        self._sockets = sockets
        self._children: dict[int, Child] = {}
        self._indexes = range(1, len(sockets.listeners))

    def kill(self, index: int) -> None:
        self._children[index].signal(signal.SIGKILL)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for index in self._indexes:
                nursery.start_soon(self._keep_running, index)

    async def wait_until_ready(self) -> None:
        while not all(map(self._is_ready, self._indexes)):  # noqa: ASYNC110
            await trio.sleep(POLL_INTERVAL)

    async def raise_on_failure(self) -> NoReturn:
        """Raise once a worker cannot be started. The others run on, so that a stop can save."""
        await self._has_failed.wait()
        raise HostError(self._failure)

    def _fail(self, message: str) -> None:
        self._failure = message
        self._has_failed.set()

    async def _keep_running(self, index: int) -> None:
        if not (await self._run_once(index, is_replacement=False) or self.is_stopping):
            self._fail(f"worker {index} did not start; its message is above")
            return
        failures = 0
        while not self.is_stopping:
            log.error("worker %d ended, and its running sandboxes with it; starting another", index)
            await trio.sleep(RESTART_DELAY * failures)
            failures = 0 if await self._run_once(index, is_replacement=True) else failures + 1
            if failures == MAX_FAILED_STARTS:
                self._fail(f"worker {index} does not start again; its messages are above")
                return

    async def _run_once(self, index: int, *, is_replacement: bool) -> bool:
        """Run a worker until it ends, and return whether it was ever ready."""
        try:
            ours, child = self._spawn(self._spec(index, is_replacement))
        except OSError as error:
            log.error("cannot start worker %d: %s", index, error)
            return False
        self._children[index] = child
        grace = trio.CancelScope(shield=True)

        async def supervise() -> None:
            with grace:
                await child.supervise()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervise)
            try:
                with ours:  # Its close asks the worker to end.
                    await child.ended.wait()
            finally:
                grace.deadline = trio.current_time() + EXIT_TIMEOUT
        was_ready = self._is_ready(index)
        self._sockets.board.clear(index)
        self.on_end(index)
        await self._remove_leftovers(index)
        return was_ready

    async def _remove_leftovers(self, index: int) -> None:
        """Remove its VMMs' folders and cgroups. The kernel has seen to all else."""
        prefix, cgroup = folder_prefix(index - 1), self._host.cgroup

        def remove() -> bool:
            for folder in RUN_FOLDER.glob(f"{prefix}*"):
                shutil.rmtree(folder, ignore_errors=True)
            return cgroup.remove_children(prefix)

        with trio.move_on_after(KILL_TIMEOUT):
            while not await in_thread(remove):  # noqa: ASYNC110
                await trio.sleep(POLL_INTERVAL)

    def _spawn(self, spec: WorkerSpec) -> tuple[socket.socket, Child]:
        """Call this on the main thread, whose end is what the kernel kills the worker for."""
        ours, theirs = socket.socketpair()
        with theirs:
            ours.sendall(pickle.dumps(spec))
            command = [*map(os.fsencode, (sys.executable, "-P", "-m", "aenv.node.workers.worker"))]
            streams, steps = (theirs.fileno(), sys.stderr.fileno()), [spawning.DIE_WITH_PARENT]
            pid = spawning.spawn(command, os.environb, streams, spec.descriptors, steps)
        return ours, Child(pid, None)

    def _spec(self, index: int, is_replacement: bool) -> WorkerSpec:
        sockets = self._sockets
        return WorkerSpec(
            config=self._config,
            node_id=self._node_id,
            domain=self._domain,
            number=index,
            is_replacement=is_replacement,
            hub=self._host.hub,
            cgroup=self._host.cgroup,
            network=sockets.network,
            ports=sockets.ports,
            blocks_port=sockets.blocks.getsockname()[1],
            listener=sockets.listeners[index].fileno(),
            senders=sockets.senders,
            inbox=sockets.inboxes[index][1],
            board=sockets.board.descriptor,
        )

    def _is_ready(self, index: int) -> bool:
        return self._sockets.board.is_ready(index)
