"""Moving sandboxes from this node to others: when it is full, and when it is drained."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import trio

from aenv import logs
from aenv.cluster.ownership import OwnershipLost, now
from aenv.cluster.peers import Peers
from aenv.cluster.placement import rank
from aenv.cluster.scheduler import MAX_ROUNDS, NO_ROOM, REFUSALS
from aenv.errors import AenvError, Busy, NotFound
from aenv.ids import origin_node
from aenv.p2p.mesh import Unreachable
from aenv.sandbox.machine import Machine
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.operations import SHORTEST_WAKE
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.size import Size
from aenv.storage.records import SandboxRecord
from aenv.storage.table import from_fields
from aenv.tasks import gather

MOVES_AT_ONCE = 4
# For the requests that are under way when a move begins. Longer ones end, as at any pause.
GRACE = 5.0
TELL_AGAIN_AFTER = 5.0

log = logging.getLogger(__name__)


class Migrator:
    def __init__(self, manager: SandboxManager, peers: Peers, tasks: trio.Nursery) -> None:
        self._manager = manager
        self._peers = peers
        self._tasks = tasks
        self._moving: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._requests: dict[str, set[trio.Event]] = {}
        peers.provide("is_here", self.is_here)
        peers.provide("resume", self._resume_for_peer)
        peers.provide("describe", self._describe)
        peers.provide("taken", self._confirm)
        peers.provide("drain", self._drain)
        if peers.mesh:
            manager.on_takeover = lambda record: tasks.start_soon(self._tell_former_owner, record)

    async def is_here(self, sandbox_id: str) -> bool:
        """Waits out a move, so that traffic never finds a sandbox between two nodes."""
        if moving := self._moving.get(sandbox_id):
            async with moving:
                pass
        sandbox = self._manager.registry.sandboxes.get(sandbox_id)
        if sandbox and sandbox.record.state == "paused":
            await sandbox.confirm()
        return self._manager.knows(sandbox_id)

    @contextmanager
    def serving(self, sandbox_id: str) -> Iterator[None]:
        """Around a request, straight after `is_here`. A move gives it time to finish."""
        requests, done = self._requests.setdefault(sandbox_id, set()), trio.Event()
        requests.add(done)
        try:
            yield
        finally:
            done.set()
            requests.remove(done)
            if not requests:
                del self._requests[sandbox_id]

    async def record_of(self, sandbox_id: str) -> SandboxRecord:
        """From its owner, wherever that is."""
        owner = self._manager.node_id
        if self._peers.mesh and not await self.is_here(sandbox_id):
            row = await self._manager.ownership.records.get(sandbox_id)
            owner = row.record.owner if row else origin_node(sandbox_id)
        try:
            record = await self._peers.call(owner, "describe", sandbox_id=sandbox_id)
        except Unreachable:
            record = await self._describe(sandbox_id)
        return from_fields(SandboxRecord, record, name=f"the reply of node {owner}")

    async def _describe(self, sandbox_id: str) -> dict[str, Any]:
        return (await self._manager.find(sandbox_id)).record.model_dump()

    async def connect(
        self, sandbox: Sandbox, timeout: int, *, reboot: bool, size: Size
    ) -> tuple[SandboxRecord, bool]:
        """As `Sandbox.connect`, but a node without room hands the resume on."""
        try:
            resumed = await sandbox.connect(timeout, reboot=reboot, size=size)
        except Busy:
            if not self._peers.heard() or sandbox.record.state != "paused":
                raise
            async with self._transit(sandbox.id):
                return await self._resume_elsewhere(sandbox, timeout, reboot, size), True
        return sandbox.record, resumed

    async def reach(self, sandbox: Sandbox) -> Machine:
        """As `Sandbox.reach`. Raises `OwnershipLost` if it had to be woken on another node."""
        try:
            return await sandbox.reach()
        except Busy:
            if sandbox.record.state != "paused":
                raise
        timeout = max(sandbox.record.settings.timeout, SHORTEST_WAKE)
        await self.connect(sandbox, timeout, reboot=False, size=Size())
        if sandbox.is_elsewhere:
            raise OwnershipLost(sandbox.id, await self._manager.ownership.records.get(sandbox.id))
        return await sandbox.reach()

    def _transit(self, sandbox_id: str) -> trio.Lock:
        """Held on both nodes during a move."""
        return self._moving.setdefault(sandbox_id, trio.Lock())

    async def _resume_elsewhere(
        self, sandbox: Sandbox, timeout: int, reboot: bool, size: Size
    ) -> SandboxRecord:
        await sandbox.commit_pause()
        us = self._manager.node_id
        order = {"sandbox_id": sandbox.id, "timeout": timeout, "reboot": reboot, "source": us}
        order["request"] = logs.current_request()
        refusal: AenvError = Busy(NO_ROOM)
        likely = rank(self._peers.candidates((), without=[us]))
        # Gossip lags, so a node that seems to have no room may have some by now.
        others = [peer.node_id for peer in self._peers.heard() if peer.node_id not in likely]
        try:
            for node_id in [*likely, *others][:MAX_ROUNDS]:
                try:
                    record = await self._peers.call(node_id, "resume", size=asdict(size), **order)
                except REFUSALS as error:
                    refusal = error
                else:
                    return from_fields(SandboxRecord, record, name=f"the reply of node {node_id}")
            raise refusal
        finally:
            await sandbox.confirm()

    async def _resume_for_peer(
        self,
        sandbox_id: str,
        timeout: int,
        reboot: bool,
        size: dict[str, Any],
        source: str,
        request: str | None,
    ) -> dict[str, Any]:
        self._manager.check_room()
        if (transit := self._transit(sandbox_id)).locked():  # Each node would wait for the other.
            raise Busy(f"sandbox {sandbox_id} is being moved already")
        async with transit:
            sandbox = await self._manager.find(sandbox_id)
            self._peers.note_source(sandbox.record.snapshot_id, source)
            with logs.about(request=request):
                await sandbox.connect(timeout, reboot=reboot, size=Size(**size))
        return sandbox.record.model_dump()

    async def _drain(self, drained: bool) -> dict[str, dict[str, str]]:
        """Says which node each running sandbox went to, or why it stayed."""
        self._manager.draining = drained
        report: dict[str, dict[str, str]] = {"moved": {}, "stayed": {}}

        async def move(sandbox: Sandbox) -> None:
            try:
                # A move that has begun is finished, even if whoever asked hangs up.
                with trio.CancelScope(shield=True):
                    if target := await self._move(sandbox):
                        report["moved"][sandbox.id] = target
            except NotFound:
                pass  # It ended meanwhile.
            except AenvError as error:
                report["stayed"][sandbox.id] = str(error)

        sandboxes = self._manager.with_machines() if drained else []
        await gather([partial(move, sandbox) for sandbox in sandboxes], at_once=MOVES_AT_ONCE)
        return report

    async def _move(self, sandbox: Sandbox) -> str | None:
        """The node that it went to, or None if it has stopped running by itself."""
        if not rank(self._peers.candidates((), without=[self._manager.node_id])):
            raise Busy("no other node has room")
        async with self._transit(sandbox.id):
            with trio.move_on_after(GRACE):
                for request in list(self._requests.get(sandbox.id, ())):
                    await request.wait()
            await sandbox.confirm()  # Waits for a start or a resume that is under way.
            if sandbox.record.state != "running":
                return None
            deadline = sandbox.record.end_at
            await sandbox.pause()
            left = max(0, math.ceil(deadline - now()))
            try:
                return (await self._resume_elsewhere(sandbox, left, False, Size())).owner
            except AenvError:
                with self._manager.readmitting(sandbox.id):
                    await (await self._manager.find(sandbox.id)).connect(left)
                raise

    async def _tell_former_owner(self, record: SandboxRecord) -> None:
        """Or it would go on listing the sandbox as paused."""
        while record.owner != self._manager.node_id:
            with suppress(AenvError):
                if await self._manager.members.lease_of(record.owner):
                    await self._peers.call(record.owner, "taken", sandbox_id=record.id)
                return
            await trio.sleep(TELL_AGAIN_AFTER)

    async def _confirm(self, sandbox_id: str) -> None:
        if sandbox := self._manager.registry.sandboxes.get(sandbox_id):
            await sandbox.confirm()
