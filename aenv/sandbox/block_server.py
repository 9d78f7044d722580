"""Starts the block server's process, and restarts it if it ends."""

import logging
import os
import secrets
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import trio

from aenv.config import MIB, Config, parse_address
from aenv.errors import HostError, Unavailable
from aenv.storage.blocks.channel import Channel
from aenv.storage.blocks.client import BlockClient
from aenv.storage.layers.disk_budget import Capacity
from aenv.tasks import in_thread, time_limit
from aenv.vm import linux
from aenv.vm.isolation.child_processes import RUN_FOLDER, Child, Launcher

MOUNT = RUN_FOLDER / "blocks"
# What all guests together may have written that the kernel has not yet handed to the block server.
# A capture must wait for its guest's share.
MIN_DIRTY, MAX_DIRTY = 4 * MIB, 128 * MIB
RESTART_TIMEOUT = 30.0

_MOUNT_OPTIONS = "rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"

Connect = Callable[[], Awaitable[trio.SocketStream]]

log = logging.getLogger(__name__)


class Blocks(ABC):
    """A process's way to the node's block server, whichever one runs at the moment."""

    latest_client: BlockClient

    def __init__(self, home: Path) -> None:
        self.home = home
        # What the node's lease must say of the block server, once that runs.
        self.contact_fields: dict[str, str] = {}
        # Awaited when disks stall or recover. It must have their guests stopped before it returns.
        self.on_stalls: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self._waiting = trio.lowlevel.ParkingLot()  # For a restart.

    @abstractmethod
    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None: ...

    @abstractmethod
    async def restart(self) -> None: ...

    async def held_layers(self) -> list[str]:
        return await (await self.client()).held_layers()

    async def client(self) -> BlockClient:
        if self.latest_client.ended.is_set():
            with time_limit(RESTART_TIMEOUT, Unavailable("the block server is starting again")):
                while self.latest_client.ended.is_set():
                    await self._waiting.park()
        return self.latest_client

    async def _use(
        self,
        client: BlockClient,
        replies: AsyncIterator[list[Any]],
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Make it the latest client, until its server ends."""
        async with trio.open_nursery() as nursery:
            await nursery.start(client.run, replies)
            self.latest_client = client
            self._waiting.unpark_all()
            task_status.started()


class SharedBlockServer(Blocks):
    """The block server as a worker sees it. The main process runs it, and watches its disk."""

    def __init__(self, home: Path, connect: Connect) -> None:
        super().__init__(home)
        self._connect = connect

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        while True:
            async with await self._connect() as stream:
                replies = (channel := Channel(stream)).messages()
                if await anext(replies, None) is not None:  # Its greeting.
                    await self._use(BlockClient(channel, MOUNT, None), replies, task_status)
                    task_status = trio.TASK_STATUS_IGNORED

    async def restart(self) -> None:
        """Leave that to the main process, which does it after all of its workers."""


class BlockServer(Blocks):
    def __init__(
        self,
        launcher: Launcher,
        config: Config,
        stack_mode: int,
        listener: socket.socket | None = None,
    ) -> None:
        """Workers connect to `listener`."""
        super().__init__(config.home)
        self._launcher = launcher
        self._listener = [listener.fileno()] if listener else []
        self._module = "aenv.storage.blocks.server"
        self._settings: dict[str, Any] = {
            "home": str(config.home),
            "store": config.store_location,
            "cache_size": config.cache_size,
            "disk_reserve": config.disk_reserve,
            "stack_mode": stack_mode,
            "log": (config.log_format, config.log_level),
        }
        if config.cluster is not None:
            self._module = "aenv.p2p.frames.block_server"
            self._settings["cluster"] = {
                "node_id": (config.home / "node-id").read_text().strip(),
                "address": config.cluster._replace(port=config.frames_port),
                "key": secrets.token_bytes(32),
                "fetches": config.peer_frames,
            }
        self.process: Child

    async def restart(self) -> None:
        """Kill the block server, which ends every stack and every machine."""
        client = await self.client()
        await self.process.kill()
        await client.ended.wait()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        MOUNT.mkdir()
        while True:
            await self._run_once(task_status)
            task_status = trio.TASK_STATUS_IGNORED
            log.error("the block server ended, and the running sandboxes with it; starting another")

    async def _run_once(self, task_status: trio.TaskStatus[None]) -> None:
        ours, theirs = trio.socket.socketpair()
        async with AsyncExitStack() as exits:
            exits.enter_context(ours)
            # Once the server alone holds the device, its end fails all that waits on the mount.
            with theirs, open("/dev/fuse", "r+b", buffering=0) as file:  # noqa: ASYNC230
                device = file.fileno()
                options = f"fd={device},{_MOUNT_OPTIONS}"
                linux.mount_fuse(MOUNT, options)
                exits.callback(linux.unmount, MOUNT)
                command = [sys.executable, "-P", "-m", self._module]
                self.process = await self._launcher.spawn(
                    command,
                    stdin=theirs.fileno(),
                    pass_fds=[device, *self._listener],
                    keep_output=False,
                )
                exits.push_async_callback(self.process.kill)
            channel = Channel(trio.SocketStream(ours))
            await channel.send(self._settings | {"device": device, "listeners": self._listener})
            replies = channel.messages()
            self._check_start(*await anext(replies, ["its message is above", {}]))
            await in_thread(_bound_write_back, self.home)
            await self._use(BlockClient(channel, MOUNT, self._on_stalls), replies, task_status)

    async def _on_stalls(self) -> None:
        await self.on_stalls()

    def _check_start(self, failure: str | None, contact_fields: dict[str, str]) -> None:
        if failure is not None:
            raise HostError(f"the block server did not start: {failure}")
        self.contact_fields = contact_fields
        if contact_fields:  # The next one must have the same key and port, or the lease would lie.
            self._settings["cluster"]["address"] = parse_address(contact_fields["frames_address"])


def _bound_write_back(home: Path) -> None:
    """Limit dirty pages. Before Linux 6.2, or with /sys read-only, FUSE's limit of 1% stays."""
    # They still arrive after a guest is stalled, and each byte also needs room for its commit.
    limit = min(max(Capacity.of(home).margin // 4, MIN_DIRTY), MAX_DIRTY)
    with suppress(OSError):
        Path(f"/sys/class/bdi/0:{os.minor(MOUNT.stat().st_dev)}/max_bytes").write_text(str(limit))
